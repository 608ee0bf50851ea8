import pytest

from tests.soak import FAULTS, soak


@pytest.mark.exhaustive
@pytest.mark.timeout(900)  # It starts hundreds of processes, beside the other tests.
def test_a_slice_of_the_soak(tmp_path):
    dealt, runs, _ = soak(tmp_path, faults=48, seed=1)
    assert runs >= 2 and all(dealt[fault] for fault in FAULTS)
