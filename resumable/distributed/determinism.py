"""Making torch choose its kernels by their inputs alone."""

import contextlib
import os
from collections.abc import Iterator

import torch
import torch._dynamo

# With one graph for each input shape, this many shapes of one function are compiled before the run gives up.
_MAX_COMPILED_SHAPES = 128
# Left alone, torch.compile picks a kernel by the shapes that this process happened to see first.
_ONE_GRAPH_PER_SHAPE = {
    "automatic_dynamic_shapes": False,
    "recompile_limit": _MAX_COMPILED_SHAPES,
    "accumulated_recompile_limit": 100 * _MAX_COMPILED_SHAPES,
    "fail_on_recompile_limit_hit": True,
}


@contextlib.contextmanager
def pinned(deterministic: bool, threads: int) -> Iterator[None]:
    """Fix the settings of torch that affect a result's bits, and put the process's own settings back afterwards.

    Args:
        deterministic: Whether torch may only use deterministic kernels, chosen by their inputs alone.
        threads: How many threads torch computes on.
    """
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
            undo.enter_context(torch._dynamo.config.patch(_ONE_GRAPH_PER_SHAPE))
        yield


def advice(error: BaseException) -> str | None:
    """Explain an error that `pinned` has caused, and say how to fix it.

    Args:
        error: Any error that ended the run.

    Returns:
        The message, or None if the error has another cause.
    """
    if isinstance(error, RuntimeError) and "does not have a deterministic implementation" in str(error):
        kernel, _, _ = str(error).partition(" does not have")
        cause = f"The kernel {kernel} has no deterministic form. Avoid it"
    elif isinstance(error, torch._dynamo.exc.FailOnRecompileLimitHit):
        cause = f"torch.compile met over {_MAX_COMPILED_SHAPES} input shapes. Pad batches to fewer shapes"
    else:
        return None
    return (
        f"{cause}, or pass deterministic=False to Run. That is recorded; a resume then restores all state "
        "and the data order, but rounding may differ."
    )
