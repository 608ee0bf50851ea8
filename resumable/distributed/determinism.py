"""Making torch choose its kernels by their inputs alone."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch._dynamo
import torch.utils.deterministic

from resumable.devices import exact_kernels
from resumable.distributed.inexact_kernels import InexactKernels

# Where each input shape needs a graph of its own, this many of one function are compiled before the run gives up.
_MAX_COMPILED_SHAPES = 128
# Left alone, torch.compile stops compiling after 8 graphs, and those are the ones that this process needed first.
_ALWAYS_COMPILED = {
    "recompile_limit": _MAX_COMPILED_SHAPES,
    "accumulated_recompile_limit": 100 * _MAX_COMPILED_SHAPES,
    "fail_on_recompile_limit_hit": True,
}
# For the libraries that do not follow torch's setting: transformers' flash-attn, and Transformer Engine.
_VARIABLES = {"FLASH_ATTENTION_DETERMINISTIC": "1", "NVTE_ALLOW_NONDETERMINISTIC_ALGO": "0"}
_settings: Any = torch.utils.deterministic  # They are properties, which type checkers do not see.


@contextlib.contextmanager
def pinned(
    deterministic: bool | None, threads: int, device: torch.device, inexact: InexactKernels, fills_on_cpu: bool = True
) -> Iterator[None]:
    """Fix the settings of torch that affect a result's bits, and put the process's own settings back afterwards.

    Args:
        deterministic: None uses deterministic kernels where they exist. True also refuses the others, as does None
            if the script has told torch so. False leaves the choice to torch.
        threads: How many threads torch computes on.
        device: Where the run computes.
        inexact: Gets the kernels that run although they have no deterministic form.
        fills_on_cpu: Whether the CPU fills each new tensor with NaN even where torch is not strict.
    """
    with contextlib.ExitStack() as undo:
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        was_on = torch.are_deterministic_algorithms_enabled()
        was_lenient = torch.is_deterministic_algorithms_warn_only_enabled()
        undo.callback(torch.use_deterministic_algorithms, was_on, warn_only=was_lenient)
        if deterministic is None or deterministic:
            is_strict = deterministic or (was_on and not was_lenient)
            torch.use_deterministic_algorithms(True, warn_only=not is_strict)
            _choose_kernels_by_inputs(undo)
            if not (is_strict or (fills_on_cpu and device.type == "cpu")):
                # Filling each new tensor with NaN takes a tenth of a GPU's step, and only helps code that has a bug.
                undo.callback(setattr, _settings, "fill_uninitialized_memory", _settings.fill_uninitialized_memory)
                _settings.fill_uninitialized_memory = False
            undo.enter_context(exact_kernels.installed(device))
            undo.enter_context(inexact.listening())
        else:
            torch.use_deterministic_algorithms(False)
        yield


def pin_again(is_strict: bool) -> None:
    """Within `pinned`, take back what a line such as `cudnn.benchmark = True` has changed since.

    Args:
        is_strict: Whether a kernel with no deterministic form is an error.
    """
    if torch._C._get_cudnn_benchmark():
        torch.backends.cudnn.benchmark = False
    if not torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(True, warn_only=not is_strict)


def _choose_kernels_by_inputs(undo: contextlib.ExitStack) -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # It stays, as cuBLAS reads it once.
    for name in _VARIABLES.keys() - os.environ.keys():
        os.environ[name] = _VARIABLES[name]
        undo.callback(os.environ.pop, name, None)
    undo.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
    torch.backends.cudnn.benchmark = False
    # cuDNN's attention has no deterministic form. torch passes it over only where it is strict.
    undo.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
    torch.backends.cuda.enable_cudnn_sdp(False)
    undo.enter_context(torch._dynamo.config.patch(_ALWAYS_COMPILED))


def advice(error: BaseException) -> str | None:
    """Explain an error that `pinned` has caused, and say how to fix it.

    Args:
        error: Any error that ended the run.

    Returns:
        The message, or None if the error has another cause.
    """
    if isinstance(error, RuntimeError) and "does not have a deterministic implementation" in str(error):
        kernel, _, _ = str(error).partition(" does not have")
        return (
            f"The kernel {kernel} has no deterministic form. Avoid it, or leave out deterministic=True and "
            "torch.use_deterministic_algorithms(True). It then runs, and the run records that its bits cannot be "
            "promised."
        )
    if isinstance(error, torch._dynamo.exc.FailOnRecompileLimitHit):
        return (
            f"torch.compile needs over {_MAX_COMPILED_SHAPES} graphs for one function, as for that many input shapes. "
            "Pad batches to fewer shapes, or pass deterministic=False to Run. That is recorded; a resume then restores "
            "all state and the data order, but rounding may differ."
        )
    return None
