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


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def _no_outer_seed():
    """A run without a seed takes the one from torch.manual_seed, which an earlier test may have called."""
    torch.seed()
