"""torch.compile shares graphs between shapes, and a resumed run gets the same ones as an unbroken run."""

import json
import os
from unittest import mock

import pytest
import torch
from torch import nn

import resumable as rs
from resumable.distributed.compiling.examples import from_plain, to_plain
from resumable.distributed.compiling.internals import Frame
from resumable.distributed.compiling.selection import GraphSelection
from resumable.errors import Preempted
from resumable.lifecycle import launch
from tests.support import protected, resuming, toy
from tests.support.ranks import attempt, on_ranks

pytestmark = pytest.mark.slow


class Backend:
    """Like Inductor, it makes kernels that depend on the sizes they were compiled for. Here that shows plainly."""

    def __init__(self):
        self.graphs = []

    def __call__(self, graph, inputs):
        sizes = [size for each in inputs for size in (each.shape if isinstance(each, torch.Tensor) else [each])]
        tuned_to = [size.node.hint for size in sizes if isinstance(size, torch.SymInt)]
        self.graphs.append(tuned_to)
        factor = 1 + sum(tuned_to) / 64
        traced = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)  # It makes the inputs anew, as Inductor does.

        def run(*arguments):
            return [each * factor if isinstance(each, torch.Tensor) else each for each in traced(*arguments)]

        return run


def sines(x):
    return x.sin().sum()


def with_a_branch(x):
    return x.sin().sum() if x.shape[1] % 2 else x.cos().sum()


def with_a_break(x):
    length = x.shape[1]
    y = x.sin()
    torch._dynamo.graph_break()
    return y.sum() / length


def with_a_loop(x):
    return sum(x[:, column].sin().sum() for column in range(x.shape[1]))


def of_two(pair):
    first, second = pair
    return first.sin().sum() + second.cos().sum()


def whole(rows, length):
    return torch.arange(rows * length * 1.0).view(rows, length).clone()


def shifted(rows, length):
    return whole(rows, length + 1)[:, 1:]


def view_then_base(rows, length):
    base = whole(rows, length + 1)
    return base[:, 1:], base


def base_then_view(rows, length):
    return view_then_base(rows, length)[::-1]


def sometimes_a_view(rows, length):
    x = whole(rows, length).requires_grad_() * 1
    return x.view_as(x) if length % 2 else x


def column(rows, length):
    return whole(3, length)[:, :1]


def marked(rows, length):
    x = whole(rows, length)
    torch._dynamo.mark_dynamic(x, 1)
    return x


SHAPES = [(2, 5), (2, 7), (2, 5), (2, 8), (3, 4), (1, 6), (2, 9), (1, 3), (2, 5), (4, 7), (2, 10), (3, 3), (2, 7)]


def results(function, make, shapes, history=None, **options):
    """As one process. Returns each call's result, the stored history after it, and the graphs."""
    backend = Backend()
    selection = GraphSelection()
    values = []
    histories = []
    with selection.installed(shares_graphs=True), torch._dynamo.config.patch(recompile_limit=64):
        selection.go_to(from_plain(json.loads(history or "{}")))
        compiled = torch.compile(function, backend=backend, **options)
        for shape in shapes:
            values.append(compiled(make(*shape)).item())
            histories.append(json.dumps(to_plain(selection.history)))
    return values, histories, backend.graphs


@pytest.mark.parametrize(
    ("function", "make", "options"),
    [
        (sines, whole, {}),
        (sines, shifted, {}),
        (sines, column, {}),
        (sines, sometimes_a_view, {}),
        (of_two, view_then_base, {}),
        (of_two, base_then_view, {}),
        (sines, marked, {}),
        (sines, whole, {"dynamic": True}),
        (with_a_branch, whole, {}),
        (with_a_break, whole, {}),
        (with_a_loop, whole, {}),
    ],
)
def test_a_call_gets_the_same_graph_wherever_the_process_began(function, make, options):
    values, histories, graphs = results(function, make, SHAPES, **options)
    assert any(graphs), "no graph was dynamic"
    for done in 2, 4, 7, 10:
        resumed, later, _ = results(function, make, SHAPES[done:], histories[done - 1], **options)
        assert resumed == values[done:]
        assert later == histories[done:]


@pytest.mark.parametrize(
    ("function", "make", "expected"),
    [
        (sines, whole, 2),
        (sines, shifted, 2),
        (sines, column, 2),
        (of_two, view_then_base, 2),
        (of_two, base_then_view, 2),
        (sines, marked, 1),
        (with_a_branch, whole, 4),  # Of which one is only tried.
        (with_a_break, whole, 4),
    ],
)
def test_forty_lengths_share_graphs(function, make, expected):
    _, _, graphs = results(function, make, [(2, length) for length in range(2, 42)])
    assert len(graphs) == expected


def test_the_first_shape_keeps_its_static_graph():
    values, _, graphs = results(sines, whole, [(8, 4), (3, 4), (8, 4)])
    assert graphs[0] == []
    assert values[2] == values[0] == sines(whole(8, 4)).item()


def test_a_graph_that_cannot_be_compiled_again_is_reported(caplog):
    _, histories, _ = results(sines, whole, [(2, 3), (2, 4)])
    with mock.patch.object(Frame, "compile_dynamic", side_effect=RuntimeError):
        _, _, graphs = results(sines, whole, [(2, 5), (2, 6)], histories[-1])
    assert graphs == [[], []]
    assert caplog.text.count("rounding may differ") == 1


def test_dynamic_false_is_obeyed():
    _, _, graphs = results(sines, whole, [(2, 3), (2, 4), (2, 5)], dynamic=False)
    assert graphs == [[], [], []]


LENGTHS = [5, 7, 3, 5, 9, 4, 8, 6]


def sequences(lengths=LENGTHS, width=4):
    return [torch.arange(length * width * 1.0).view(length, width).sin() for length in lengths]


def fitting(path, stops, backend=None, **options):
    def model():
        return torch.compile(resuming.small_model(), backend=backend or Backend())

    loaders = {"train": rs.Loader(sequences(), batch_size=1), "valid": rs.Loader(sequences([2, 11]), batch_size=1)}
    return resuming.fitting(path, stops, model=model, **loaders | {"max_steps": 4} | options)


@pytest.mark.parametrize("ranks", [1, 2])
def test_fit_is_exact(tmp_path, ranks):
    resuming.assert_exact(fitting, tmp_path, ranks)


def test_fit_is_exact_under_fsdp(tmp_path):
    def in_blocks(path, stops):
        def model():
            blocks = [torch.compile(nn.Sequential(nn.Linear(4, 4), nn.Tanh()), backend=Backend()) for _ in range(2)]
            return nn.Sequential(*blocks)

        run = {"engine": rs.FSDP(units=torch._dynamo.OptimizedModule)}
        train = rs.Loader(sequences(), batch_size=1)
        resuming.fitting(path, stops, model, run=run, train=train, valid=None, validate_every=None, max_steps=4)

    resuming.assert_exact(in_blocks, tmp_path)


def test_validations_do_not_change_the_training(tmp_path):
    fitting(tmp_path / "often", False, validate_every=1, micro_batches=1)
    fitting(tmp_path / "seldom", False, validate_every=4, micro_batches=1)
    assert toy.same_bits(rs.read(tmp_path / "often").weights(), rs.read(tmp_path / "seldom").weights())


def test_a_protected_loop_is_exact(tmp_path):
    def script(path):
        torch.manual_seed(0)
        model = resuming.small_model()
        compiled = torch.compile(model, backend=Backend())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        run = rs.protect(path, verbose=False)
        for batch in run.loop(sequences()[:5]):
            optimizer.zero_grad()
            compiled(batch).square().mean().backward()
            optimizer.step()
        return model.state_dict()

    protected.assert_exact(script, tmp_path)


def test_a_rescue_saves_the_history_of_its_step(tmp_path):
    def failing_loss():
        def loss(model, batch):
            result = resuming.square(model, batch)
            if batch.shape[1] == 9:
                raise ZeroDivisionError
            return result

        return loss

    fitting(tmp_path / "unbroken", False)
    with pytest.raises(ZeroDivisionError):
        fitting(tmp_path / "failed", False, make_loss=failing_loss)
    assert rs.read(tmp_path / "failed").progress.step == 2
    fitting(tmp_path / "failed", False)
    assert toy.outcome(tmp_path / "failed") == toy.outcome(tmp_path / "unbroken")


def test_a_run_that_began_with_a_graph_for_each_shape_keeps_to_that(tmp_path):
    backend = Backend()
    as_released = mock.patch.object(launch, "may_share_graphs", return_value=False)
    without_its_key = mock.patch("resumable.lifecycle.state.compiled_graphs.CompiledGraphs.describe", return_value={})
    with as_released, without_its_key, pytest.raises(Preempted):
        fitting(tmp_path, 1)
    fitting(tmp_path, False, backend)
    assert len(backend.graphs) > 4
    assert not any(backend.graphs)


def test_the_elastic_engine_gives_each_shape_a_graph(tmp_path):
    backend = Backend()
    fitting(tmp_path, False, backend, run={"engine": "elastic"})
    assert len(backend.graphs) > 4
    assert not any(backend.graphs)


class Pooling(nn.Module):
    """Inductor splits its sums over the length in a way that depends on the length that it was shown."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.linspace(0.5, 1.5, 16))

    def forward(self, x):
        return (x * self.scale).tanh().square().mean()


def with_inductor(path, cache, lengths, stop_at=None):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache)
    torch.set_num_threads(2)
    train = rs.Loader(sequences(lengths, width=16), batch_size=1)
    options = {"train": train, "valid": None, "validate_every": None, "micro_batches": 1, "max_steps": len(lengths)}
    loss = nn.Module.__call__
    resuming.fitting(path, stop_at, lambda: torch.compile(Pooling()), lambda: loss, **options)
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_inductor_is_exact_with_a_cold_cache_and_with_that_of_another_run(tmp_path, where):
    lengths = [50, 9, 3000, 50, 240, 170, 201, 3500]
    graphs = on_ranks(1, with_inductor, tmp_path / "unbroken", tmp_path / "first", lengths, timeout=500)[0]
    assert graphs < len(set(lengths))
    on_ranks(1, with_inductor, tmp_path / "other", tmp_path / "foreign", [50, 250], timeout=500)
    for cache, stop_at in ("first", 2), ("cold", 4), ("foreign", 6):
        assert (
            attempt(1, with_inductor, tmp_path / "stopped", tmp_path / cache, lengths, stop_at, timeout=500)[0].code
            == 75
        )
    on_ranks(1, with_inductor, tmp_path / "stopped", tmp_path / "cold", lengths, timeout=500)
    assert toy.outcome(tmp_path / "stopped") == toy.outcome(tmp_path / "unbroken")
