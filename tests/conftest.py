import gc
import importlib
import os
import re
import signal

import hypothesis
import pytest
import torch

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
hypothesis.settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.support")

# Tests that run inside a cluster's job must not requeue it, and none may look for a cloud's credentials.
for name in [name for name in os.environ if name.startswith(("SLURM_", "AWS_", "FSSPEC_"))]:
    del os.environ[name]
os.environ.update(AWS_EC2_METADATA_DISABLED="true", HF_HUB_OFFLINE="1")
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true")

# nohup and a shell's `&` make a process ignore these signals. The programs that tests start would inherit that, and
# then not react to a test's signal. With a handler here, they start with the default action instead.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda number, frame: None)

# The models are tiny, and tests run side by side.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

# The devices that a test with this marker runs on. A test with none of them runs on the CPU.
DEVICES_BY_MARKER = {
    "gpu": ["cuda"],
    "simulated": ["sim"],
    "accelerator": ["sim", "cuda"],
    "device": ["cpu", "sim", "cuda"],
}
NAMES_A_DEVICE = re.compile(rf"mark\.({'|'.join(DEVICES_BY_MARKER)})\b|on_devices\(")


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="also run the cases that are left to `make soak`")
    parser.addoption("--device", choices=["cpu", "sim", "cuda"], default="cpu", help="run this device's tests on it")


def pytest_configure(config):
    device = config.getoption("device")
    if device == "cuda" and not torch.cuda.device_count():
        raise pytest.UsageError("--device cuda needs a CUDA GPU, but torch finds none. Try --device sim.")
    os.environ["TEST_DEVICE"] = device
    # It reads the variable, so it cannot be imported earlier.
    importlib.import_module("tests.support.devices")


def pytest_ignore_collect(collection_path, config):
    """Do not even import the CPU's own tests for another device. A GPU machine may lack the packages that they need."""
    is_for_cpu_only = collection_path.match("test_*.py") and not NAMES_A_DEVICE.search(collection_path.read_text())
    if is_for_cpu_only and config.getoption("device") != "cpu":
        return True
    return None


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not is_selected(item, config)])
    # With the slow tests first, no worker is left alone with a long one at the end.
    items[:] = sorted(
        (item for item in items if is_selected(item, config)), key=lambda item: not is_marked(item, "slow")
    )


def is_selected(item, config):
    if is_marked(item, "exhaustive") and not config.getoption("exhaustive"):
        return False
    return config.getoption("device") in devices_of(item)


def devices_of(item):
    """A test's own markers come before its file's, and of several the narrowest counts."""
    for markers in item.own_markers, list(item.iter_markers()):
        names = {marker.name for marker in markers}
        for name, devices in DEVICES_BY_MARKER.items():
            if name in names:
                return devices
    return ["cpu"]


def is_marked(item, name):
    return item.get_closest_marker(name) is not None


@pytest.fixture(autouse=True, scope="session")
def _own_caches(tmp_path_factory):
    """Indexes of remote corpora would otherwise stay in the home folder."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


def pytest_collection_finish():
    # Each full collection would walk all of torch's objects again, which never become garbage.
    gc.freeze()


@pytest.fixture(autouse=True)
def _no_outer_seed():
    """A run without a seed takes the one from torch.manual_seed, which an earlier test may have called."""
    torch.seed()


@pytest.fixture
def replayed(tmp_path):
    """A run that fails after step 11, and replays from step 8."""
    from tests.support import toy  # Not before the device has been chosen.
    from tests.support.faults import without_rescue

    path = tmp_path / "[bold]run"
    with without_rescue(), pytest.raises(ZeroDivisionError):
        toy.train(path, save_every=8, before=lambda run: 1 / (11 - run.progress.step))
    toy.train(path)
    return path
