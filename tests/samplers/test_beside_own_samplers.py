"""A user's own module named `samplers` and ours do not hide each other."""

import os
import subprocess
import sys

import pytest

import resumable as rs
from tests.support.launchers import ENVIRONMENT

BESIDE_OWN_SAMPLERS = """
import pickle, torch, resumable as rs
{own}
data = rs.samplers.Mixture([torch.ones(4, 2), torch.zeros(4, 2)], [1, 1])
sampler = pickle.loads(pickle.dumps(rs.samplers.Mixture)) and rs.samplers.StatefulDistributedSampler(data, 2)
with rs.Run("run", verbose=False) as run:
    run.fit(torch.nn.Linear(2, 1), lambda model, x: model(x).mean(), train=rs.Loader(data, sampler))
{own}
assert RASampler == "theirs" and run.progress.step == 4
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("files", "own"),
    [
        (["samplers.py"], "from samplers import RASampler"),
        (["samplers/__init__.py", "samplers/base.py"], "from samplers.base import RASampler"),
        (["samplers/repeated.py"], "from samplers.repeated import RASampler"),
    ],
    ids=["module", "package", "folder"],
)
def test_beside_a_users_own_samplers(tmp_path, files, own):
    for name in files:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text('RASampler = "theirs"')
    script = BESIDE_OWN_SAMPLERS.format(own=own)
    (tmp_path / "train.py").write_text(script if len(files) == 1 else script.replace(own, "", 1))
    subprocess.run([sys.executable, "train.py"], cwd=tmp_path, env=os.environ | ENVIRONMENT, check=True)


def test_both_names_give_the_same_samplers():
    import samplers

    assert all(getattr(rs.samplers, name) is getattr(samplers, name) for name in samplers.__all__)
