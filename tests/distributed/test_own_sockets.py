"""A rank's forks do not hold its connections open."""

import os
import time

import pytest
import torch.distributed as dist

from resumable.distributed.process_group import World
from tests.support.ranks import on_ranks, wait_until


def leave_beside_a_fork(folder):
    world = World("cpu", timeout=20)
    if world.rank == 0:
        began = time.monotonic()
        for collective in lambda: world.gather(None), dist.barrier:
            with pytest.raises(RuntimeError):
                collective()
        (folder / "heard").touch()
        return time.monotonic() - began
    if not (fork := os.fork()):
        time.sleep(60)
        os._exit(0)
    world.leave()
    wait_until((folder / "heard").exists)
    os.kill(fork, 9)
    return None


@pytest.mark.slow
def test_the_others_hear_at_once_of_a_rank_that_leaves_while_its_fork_lives(tmp_path):
    seconds, _ = on_ranks(2, leave_beside_a_fork, tmp_path)
    assert seconds < 10
