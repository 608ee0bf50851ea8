"""The device that the tests run on, which `pytest --device` chooses. Importing this sets it up.

It travels in the environment, so pytest's workers, the ranks and launched scripts all get the same one.
"""

import contextlib
import importlib.util
import os
import warnings
from unittest import mock

import pytest
import torch

from tests.support import simulated_device
from tests.support.simulated_device import host_waits

DEVICE = os.environ.get("TEST_DEVICE", "cpu")

if DEVICE == "sim":
    simulated_device.install()
if DEVICE == "cuda":
    # cuBLAS reads this once, and a test may use it before any run has set it.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    # Otherwise merely asking whether there is a GPU starts CUDA, and the server that forks the ranks may ask.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")

_CUDAS_WARNING = "called a synchronizing CUDA operation"


def needs_deepspeed():
    """Skip on a GPU machine without DeepSpeed. It is not imported here, as that takes seconds and starts CUDA."""
    if DEVICE == "cuda" and not importlib.util.find_spec("deepspeed"):
        pytest.skip("needs DeepSpeed")


@contextlib.contextmanager
def waits():
    """Give a list that gains a (kind, "file:line") whenever the host waits for the device. On the CPU it stays empty.

    CUDA does not say why it waits, so a test for both devices can only rely on the number of waits and their places.
    """
    with host_waits.waits() as found, _noting_cudas_waits() if DEVICE == "cuda" else contextlib.nullcontext():
        yield found


@contextlib.contextmanager
def _noting_cudas_waits():
    show_other_warning = warnings.showwarning

    def show(message, *args, **kwargs):
        if _CUDAS_WARNING in str(message):
            host_waits.note("synchronizing operation")
        else:
            show_other_warning(message, *args, **kwargs)

    with contextlib.ExitStack() as undo:
        undo.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("always", f".*{_CUDAS_WARNING}")
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        warnings.showwarning = show
        # The debug mode does not report these.
        undo.enter_context(_noting_calls(torch.cuda, "device synchronize"))
        undo.enter_context(_noting_calls(torch.accelerator, "device synchronize"))
        undo.enter_context(_noting_calls(torch.cuda.Event, "event synchronize"))
        undo.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
        torch.cuda.set_sync_debug_mode("warn")
        yield


def _noting_calls(owner, kind):
    synchronize = owner.synchronize

    def noting(*args, **kwargs):
        host_waits.note(kind)
        return synchronize(*args, **kwargs)

    return mock.patch.object(owner, "synchronize", noting)
