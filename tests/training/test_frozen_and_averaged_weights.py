"""Starting from other weights, freezing, the moving average, and averaging bundles."""

import functools

import pytest
import safetensors.torch
import torch
from torch import nn

import resumable as rs
from resumable.tools.cli.export import export
from tests.support import toy
from tests.support.errors import raises
from tests.support.ranks import on_ranks
from tests.support.reference import values

NO_MATCH = "pattern_matches_nothing"
ENGINES = pytest.mark.parametrize("engine", ["ddp", "fsdp", rs.DeepSpeed(stage=2), rs.DeepSpeed(stage=3)], ids=str)


def train(path, module=toy.Net, setup=None, **options):
    return toy.train(path, model=lambda: rs.Model(module, **setup or {}), **options)


@pytest.fixture
def sources(tmp_path):
    weights = toy.train(tmp_path / "source", max_steps=3, run={"seed": 9})
    export(str(tmp_path / "source"), tmp_path / "source.safetensors")
    torch.save({"epoch": 3, "state_dict": {f"module.{k}": v for k, v in weights.items()}}, tmp_path / "source.pt")
    return weights


@pytest.mark.parametrize("name", ["source", "source.safetensors", "source.pt"])
def test_starting_from_other_weights(tmp_path, sources, name):
    init = rs.Weights(tmp_path / name, exclude="head", rename={"module.": ""})
    setup = {"init": init, "freeze": ["first", "head.b*"]}
    train(tmp_path / "unbroken", setup=setup)
    with toy.preempted():
        train(tmp_path / "run", setup=setup, stop_at=2)
    (tmp_path / name).rename(tmp_path / "gone")  # Only the first start reads it.
    weights = train(tmp_path / "run", setup=setup)
    assert toy.outcome(tmp_path / "run") == toy.outcome(tmp_path / "unbroken")
    assert [key for key in weights if torch.equal(weights[key], sources[key])] == [
        "first.weight",
        "first.bias",
        "unused.weight",
        "unused.bias",
    ]
    assert (
        "Left as built: head.weight, head.bias. Not used: head.bias, head.weight."
        in rs.read(tmp_path / "run").starts[0]["notes"][0]
    )


class Payload:
    pass


@pytest.mark.parametrize(
    ("setup", "expected"),
    [
        (lambda folder: {"freeze": "frist"}, [NO_MATCH, "freeze", "frist"]),
        (lambda folder: {"init": rs.Weights(folder / "source", include="x")}, [NO_MATCH, "include", "'x'"]),
        (lambda folder: {"init": rs.Weights(folder / "source", exclude="x")}, [NO_MATCH, "exclude", "'x'"]),
        (lambda folder: {"init": folder / "prefixed.pt"}, ["init_no_match", "rename="]),
        (lambda folder: {"init": folder / "wide.safetensors"}, ["init_shape", "head.bias", "(9,)", "exclude="]),
        (lambda folder: {"init": folder / "pickled.pt"}, ["init_unreadable"]),
        (lambda folder: {"leave_out": "head"}, ["trained_left_out", "head.bias"]),
    ],
)
def test_mistakes_are_named(tmp_path, sources, setup, expected):
    safetensors.torch.save_file({"head.bias": torch.ones(9)}, tmp_path / "wide.safetensors")
    torch.save({"head.bias": Payload()}, tmp_path / "pickled.pt")
    torch.save({"net.head.bias": torch.ones(3)}, tmp_path / "prefixed.pt")
    with raises(*expected):
        train(tmp_path / "run", setup=setup(tmp_path))


def test_a_module_that_is_left_out_comes_from_the_script_and_must_be_the_same(tmp_path, sources):
    setup = {"init": tmp_path / "source.safetensors", "freeze": "first", "leave_out": "first"}
    train(tmp_path / "unbroken", setup=setup)
    toy.with_stops(train, tmp_path / "run", setup=setup, stop_at="every step")
    assert toy.outcome(tmp_path / "run") == toy.outcome(tmp_path / "unbroken")
    assert not [key for key in rs.read(tmp_path / "run").weights() if key.startswith("first")]
    with raises(rs.SettingsChanged, "base"):
        train(tmp_path / "run", setup=setup | {"init": None})


class WithTeacher(toy.Net):
    def __init__(self):
        super().__init__()
        self.teacher = nn.Linear(5, 60_000).requires_grad_(False)

    def forward(self, frames):
        return super().forward(frames) + self.teacher(frames)[:, :3]


def with_a_large_frozen_part(folder, engine):
    job = {"module": WithTeacher, "run": {"engine": engine}, "max_steps": 4, "setup": {"average": 0.9}, "keep_last": 4}
    train(folder / "unbroken", validate_every=1, **job)
    toy.with_stops(train, folder / "stopped", stop_at="every step", validate_every=1, **job)
    train(folder / "unvalidated", **job | {"valid": None, "setup": {}})


@pytest.mark.slow
@ENGINES
def test_frozen_weights_and_the_moving_average_on_every_engine(tmp_path, engine):
    on_ranks(2, with_a_large_frozen_part, tmp_path, engine)
    assert toy.outcome(tmp_path / "stopped") == toy.outcome(tmp_path / "unbroken")
    assert {file.name.partition(".")[0] for file in tmp_path.glob("stopped/bundles/shared/*")} == {"frozen_1_1"}
    view = rs.read(tmp_path / "stopped")
    assert toy.same_bits(view.weights(raw=True), rs.read(tmp_path / "unvalidated").weights())
    expected = view.weights(3)["tied.weight"].lerp(view.weights(4, raw=True)["tied.weight"], 1 - 4 / 13)
    torch.testing.assert_close(view.weights(4)["tied.weight"], expected)
    with toy.open_run(tmp_path / "scoring") as run:
        (model := WithTeacher()).load_state_dict(view.weights())
        score = run.validate(model, toy.loss, toy.loader(toy.Sequences(11, augment=False)))["valid/loss"]
    assert values(tmp_path / "stopped", "valid/loss")[-1] == pytest.approx(score, rel=1e-5)


def test_a_frozen_part_that_is_written_to_is_stored_anew_and_old_copies_go(tmp_path):
    def script(path, stops):
        with toy.open_run(path) as run:
            model, _ = run.prepare(WithTeacher(), toy.adamw)
            for step in run.steps(toy.loader(), max_steps=7, save_every=1):
                for batch in step:
                    step.backward(toy.loss(model, batch))
                step.update()
                model.teacher.bias.data[0] += step.every(2)
                if stops:
                    run.preempt()

    script(tmp_path / "unbroken", False)
    toy.with_stops(script, tmp_path / "stopped", True)
    assert toy.outcome(tmp_path / "stopped") == toy.outcome(tmp_path / "unbroken")
    assert [len(list(tmp_path.glob(f"{name}/bundles/shared/*"))) for name in ("stopped", "unbroken")] == [1, 1]


def test_another_base_is_used_when_named(tmp_path):
    def other():
        model = WithTeacher()
        nn.init.ones_(model.teacher.bias)
        return model

    train(tmp_path, WithTeacher, max_steps=2)
    train(tmp_path, other, max_steps=3, run={"may_change": ["base"]})
    assert (train(tmp_path, other, max_steps=4)["teacher.bias"] == 1).all()


@pytest.mark.parametrize(
    ("options", "tag", "sign"),
    [({}, "valid/loss", 1), ({"by": "valid/acc", "mode": "max"}, "valid/acc", -1), ({"which": "last"}, None, 0)],
)
def test_averaging_bundles(tmp_path, options, tag, sign):
    toy.train(tmp_path / "run", validate_every=2, save_every=2, keep_last=9)
    view = rs.read(tmp_path / "run")
    ranked = sorted(view.history(tag), key=lambda point: sign * point[1])[:3] if tag else [(14, 0), (16, 0), (18, 0)]
    chosen = [view.weights(step) for step, _ in sorted(ranked)]
    export(str(tmp_path / "run"), tmp_path / "mean", average=3, **options)
    mean = safetensors.torch.load_file(tmp_path / "mean")
    toy.Net().load_state_dict(mean)
    assert torch.equal(mean.pop("norm.num_batches_tracked"), chosen[-1]["norm.num_batches_tracked"])
    for name, tensor in mean.items():
        assert torch.equal(tensor, (sum(weights[name].double() for weights in chosen) / 3).float())
    with raises("too_few_checkpoints", 9, 10):
        export(str(tmp_path / "run"), tmp_path / "more", average=10, **options)


@pytest.mark.parametrize("form", ["dict", "triple"])
def test_what_speech_toolkits_return(tmp_path, form):
    def loss(model, batch):
        output = toy.loss(model, batch)
        stats = {"loss": output.loss, "ctc": None, "logits": torch.ones(2), **output.metrics}
        return (
            {**stats, "weight": output.weight}
            if form == "dict"
            else (output.loss[None], stats, torch.tensor([output.weight]))
        )

    toy.train(tmp_path / "theirs", loss=loss)
    toy.train(tmp_path / "ours")
    assert toy.outcome(tmp_path / "theirs") == toy.outcome(tmp_path / "ours")


def test_bundles_of_a_model_that_changed_shape_are_not_averaged(tmp_path):
    def with_table(size):
        model = toy.Net()
        model.table = nn.Parameter(torch.zeros(size))
        return model

    for steps in 1, 2:
        job = {"max_steps": steps, "keep_last": 2, "run": {"may_change": ["shapes"]}}
        toy.train(tmp_path, model=functools.partial(with_table, steps), **job)
    with raises("averaging_mismatch", "table", "(2,)"):
        rs.read(tmp_path).weights([1, 2])
