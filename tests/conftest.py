import gc
import os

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

# The models are tiny, and tests run side by side.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="also run the cases that are left to `make soak`")


def pytest_collection_modifyitems(config, items):
    left_out = [] if config.getoption("exhaustive") else [item for item in items if is_marked(item, "exhaustive")]
    config.hook.pytest_deselected(items=left_out)
    # With the slow tests first, no worker is left alone with a long one at the end.
    items[:] = sorted((item for item in items if item not in left_out), key=lambda item: not is_marked(item, "slow"))


def is_marked(item, name):
    return item.get_closest_marker(name) is not None


def pytest_runtest_setup(item):
    if is_marked(item, "gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


def pytest_collection_finish():
    # Each full collection would walk all of torch's objects again, which never become garbage.
    gc.freeze()


@pytest.fixture(autouse=True)
def _no_outer_seed():
    """A run without a seed takes the one from torch.manual_seed, which an earlier test may have called."""
    torch.seed()
