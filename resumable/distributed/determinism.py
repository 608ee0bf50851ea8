"""Making torch choose its kernels by their inputs alone."""

import contextlib
import os
from collections.abc import Iterator

import torch
import torch._dynamo

# With one graph for each input shape, this many shapes of one function are compiled before the run gives up.
_MAX_COMPILED_SHAPES = 128


@contextlib.contextmanager
def pinned(deterministic: bool, threads: int) -> Iterator[None]:
    """Choose kernels by their inputs alone, and put the process's own settings back afterwards."""
    with contextlib.ExitStack() as undo:
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        undo.callback(
            torch.use_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        torch.use_deterministic_algorithms(deterministic)
        if deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            undo.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
            torch.backends.cudnn.benchmark = False
            # Left alone, torch.compile picks a kernel by the shapes that this process happened to see first.
            one_graph_per_shape = {
                "automatic_dynamic_shapes": False,
                "recompile_limit": _MAX_COMPILED_SHAPES,
                "accumulated_recompile_limit": 100 * _MAX_COMPILED_SHAPES,
                "fail_on_recompile_limit_hit": True,
            }
            undo.enter_context(torch._dynamo.config.patch(one_graph_per_shape))
        yield


def advice(error: BaseException) -> str | None:
    """The cure for an error that pinning caused."""
    if isinstance(error, RuntimeError) and "does not have a deterministic implementation" in str(error):
        cause = f"The kernel {str(error).split(' does not have')[0]} has no deterministic form. Avoid it"
    elif isinstance(error, torch._dynamo.exc.FailOnRecompileLimitHit):
        cause = f"torch.compile met over {_MAX_COMPILED_SHAPES} input shapes. Pad batches to fewer shapes"
    else:
        return None
    return (
        f"{cause}, or pass deterministic=False to Run. That is recorded; a resume then restores all state "
        "and the data order, but rounding may differ."
    )
