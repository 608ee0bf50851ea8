"""Where CUDA's kernels differ from the CPU's in more than rounding."""

import warnings

import torch

from tests.support.simulated_device import memory

_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index"}
_TAKES_LENGTHS_ON_HOST = {"_ctc_loss", "_ctc_loss_backward", "_pack_padded_sequence"}
# The host needs the result, or its shape.
_READ_BY_HOST = {"nonzero", "masked_select", "_unique2", "unique_dim", "unique_consecutive", "bincount", "equal"}
# The names are those that CUDA's messages give.
_NOT_DETERMINISTIC = {
    "_ctc_loss_backward": "ctc_loss_backward_gpu",
    "nll_loss2d_forward": "nll_loss2d_forward_out_cuda_template",
    "_adaptive_avg_pool2d_backward": "adaptive_avg_pool2d_backward_cuda",
    "grid_sampler_2d_backward": "grid_sampler_2d_backward_cuda",
}
_NO_REDUCTION = 0
_HOW_TO_REPORT = (
    "file an issue at https://github.com/pytorch/pytorch/issues to help us prioritize adding deterministic support "
    "for this operation."
)


def check_devices(name, args, tensors, outputs):
    """Of the host's tensors, only single numbers and indices may take part, and none may be written to."""
    if name in _TAKES_LENGTHS_ON_HOST:
        return
    if name in _INDEXING:
        tensors = [args[0], *(value for value in args[2:] if isinstance(value, torch.Tensor))]
    if any(tensor.is_cpu and tensor.ndim for tensor in tensors) or any(tensor.is_cpu for tensor in outputs):
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"{memory.NAME}:0 and cpu! (in {name})"
        )


def kind_of_wait(name, args, kwargs):
    """Why the host waits for this kernel, or None if it does not."""
    if name == "_local_scalar_dense":
        return "item"
    if name in _READ_BY_HOST or (name == "repeat_interleave" and kwargs.get("output_size") is None):
        return name
    if name in _INDEXING:
        return _wait_of_indexing([index for index in args[1] if index is not None], values=args[2:3])
    return None


def _wait_of_indexing(indices, values):
    if any(index.is_cpu and index.ndim for index in indices):
        return "blocking copy to device"
    has_mask = any(index.dtype == torch.bool for index in indices)
    # torch turns `tensor[mask] = number` into masked_fill_.
    is_fill = len(indices) == 1 and any(not torch.is_tensor(value) or value.numel() == 1 for value in values)
    return "nonzero" if has_mask and not is_fill else None


def check_determinism(name, args):
    if name not in _NOT_DETERMINISTIC or not torch.are_deterministic_algorithms_enabled():
        return
    if name == "nll_loss2d_forward" and args[3] == _NO_REDUCTION:
        return
    problem = f"{_NOT_DETERMINISTIC[name]} does not have a deterministic implementation, but you set"
    if not torch.is_deterministic_algorithms_warn_only_enabled():
        raise RuntimeError(
            f"{problem} 'torch.use_deterministic_algorithms(True)'. You can turn off determinism just for this "
            "operation, or you can use the 'warn_only=True' option, if that's acceptable for your application. "
            f"You can also {_HOW_TO_REPORT}"
        )
    warnings.warn(
        f"{problem} 'torch.use_deterministic_algorithms(True, warn_only=True)'. You can {_HOW_TO_REPORT}",
        UserWarning,
        stacklevel=1,
    )
