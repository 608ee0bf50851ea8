"""An export's weights and info come from one checkpoint, also while the run saves and prunes."""

import pytest

import resumable as rs
from resumable.tools.export import read_weights
from tests.support import toy


@pytest.mark.parametrize(("keep_last", "step"), [(1, 4), (9, 2)])
def test_the_run_may_save_between_the_info_and_the_weights(tmp_path, monkeypatch, keep_last, step):
    options = {"keep_last": keep_last, "keep_best": 0}
    toy.train_until(tmp_path, 2, **options)
    view = rs.read(tmp_path)

    def move_on_first(*args, **more):
        monkeypatch.undo()
        toy.train_until(tmp_path, 4, **options)
        return view.weights(*args, **more)

    monkeypatch.setattr(view, "weights", move_on_first)
    weights = read_weights(view, ["last"], model=None, raw=False)
    assert view.progress.step == 4
    assert weights.info["step"] == step
    assert toy.same_bits(weights.tensors, view.weights(step))


def test_another_error_does_not_pass_for_a_prune(tmp_path):
    toy.train_until(tmp_path, 2)
    with pytest.raises(rs.ResumableError) as error:
        read_weights(rs.read(tmp_path), ["last"], model="absent", raw=False)
    assert error.value.kind == "no_such_model"
