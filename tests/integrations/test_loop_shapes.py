"""However a script's loops are nested, left and wrapped, a resume gives what the unbroken run gives."""

import copy
import itertools
import random
import time
from types import SimpleNamespace

import numpy as np
import pandas
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset, WeightedRandomSampler
from tqdm import tqdm

import resumable as rs
from tests.support import protected
from tests.support.cases import sample

SHAPES = {}


def shape(script):
    SHAPES[script.__name__] = script
    return script


def protect(path, **options):
    return rs.protect(path, verbose=False, **options)


def rows(count=6):
    return torch.arange(count * 2.0).reshape(count, 2).sin()


def shuffled(count=6, **options):
    return DataLoader(rows(count), batch_size=2, shuffle=True, **options)


def learner():
    model = nn.Sequential(nn.Linear(2, 4), nn.Dropout(0.3), nn.Linear(4, 1))
    return model, torch.optim.Adam(model.parameters(), 0.05)


def learn(model, optimizer, batch):
    optimizer.zero_grad()
    loss = model(batch).square().mean()
    loss.backward()
    optimizer.step()
    return loss.item()


def passing_on(batches):
    number = 0
    for batch in batches:
        yield number, batch
        number += 1  # noqa: SIM113 (as in the loggers that people write)


def forever(loader):
    while True:
        yield from loader


@shape
def indices_and_lengths(path):
    run = protect(path)
    seen = []
    for epoch, name in enumerate(run.loop(["a", "b"]), 1):
        bar = tqdm(enumerate(run.loop(shuffled()), 10), disable=True)
        for index, batch in bar:
            seen.append((epoch, name, index, batch))
        batches = run.loop(shuffled())
        for outer, (inner, batch) in enumerate(tqdm(passing_on(batches), file=SimpleNamespace(write=len))):
            seen.append((outer, inner, len(batches), len(batches.dataset), batch))
    return seen


@shape
def wrappers_inside(path):
    run = protect(path)
    generator = torch.Generator().manual_seed(1)
    first = shuffled(generator=generator)
    second = shuffled(4)
    seen = []
    for _ in run.loop(range(2)):
        for item in run.loop(enumerate(first)):
            seen.append(item)
        for item in run.loop(zip(first, itertools.cycle(second))):
            seen.append(item)
        for item in run.loop(tqdm(first, disable=True)):
            seen.append(item)
    return seen


@shape
def breaks(path):
    run = protect(path)
    model, optimizer = learner()
    steps = 0
    losses = []
    for epoch in run.loop(range(10)):
        for index, batch in enumerate(run.loop(shuffled(10))):
            if index == 1:
                continue
            losses.append(learn(model, optimizer, batch))
            steps += 1
            if index == 2:
                break
        losses.append(epoch + random.random())
        if steps > 4:
            break
    return epoch, steps, losses, torch.rand(1), model.state_dict()


@shape
def break_with_a_held_iterator(path):
    run = protect(path)
    total = 0
    for _ in run.loop(range(3)):
        numbered = enumerate(run.loop(shuffled()))
        for index, batch in numbered:
            total += batch.sum() * random.random()
            if index == 1:
                break
        total *= 2
    return total


@shape
def caught_error(path):
    run = protect(path)
    total = 0.0
    for _ in run.loop(range(3)):
        try:
            for number in run.loop([2, 1, 0, 5]):
                total += random.random() / number
        except ZeroDivisionError:
            total *= 2
    return total


@shape
def outer_loop_not_wrapped(path):
    run = protect(path, keep_last=1)
    model, optimizer = learner()
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    scores = []
    step = 0
    while step < 6:
        for batch in run.loop(shuffled()):
            learn(model, optimizer, batch)
            step += 1
        scheduler.step()
        scores.append(model(rows()).sum().item())
    return scores, scheduler.get_last_lr()


@shape
def validations_wrapped_too(path):
    run = protect(path)
    model, optimizer = learner()
    scores = []
    stale = 0
    for _ in run.loop(range(2)):
        for batch in run.loop(shuffled(4)):
            learn(model, optimizer, batch)
            with torch.no_grad():
                scores.append(sum(model(each).sum().item() for each in run.loop(shuffled(4))))
        stale += 1
        if stale > 2:
            break
        total = 0.0
        for batch in run.loop(shuffled(4)):
            total += model(batch).sum().item()
        scores.append(total)
    return scores, stale


@shape
def code_above_depends_on_the_model(path):
    run = protect(path)
    model, optimizer = learner()
    data = rows(10)
    losses = []
    for _ in run.loop(range(3)):
        teacher = copy.deepcopy(model).eval()
        scale = teacher(data).abs().mean().item()
        loader = DataLoader(Subset(data, teacher(data).flatten().argsort()[:4].tolist()), batch_size=2, shuffle=True)
        for batch in run.loop(loader):
            losses.append(learn(model, optimizer, batch * scale + teacher(batch).detach()))
    return losses


@shape
def objects_replaced_on_the_way(path):
    run = protect(path)
    model, optimizer = learner()
    scheduler = None
    losses = []

    def train_one_epoch(optimizer, loader):
        for batch in run.loop(loader):
            losses.append(learn(model, optimizer, batch))

    loader = shuffled(4)
    for epoch in run.loop(range(4)):
        if epoch == 1:
            optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
            scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda count: 0.5**count)
            loader = DataLoader(TensorDataset(rows(6)).tensors[0], batch_size=3, shuffle=True)
        train_one_epoch(optimizer, loader)
        if scheduler:
            scheduler.step()
    return losses


@shape
def groups_added_above(path):
    run = protect(path)
    model, _ = learner()
    first, second, *rest = model.parameters()
    optimizer = torch.optim.Adam(rest, 0.1)
    for epoch in run.loop(range(3)):
        if epoch:
            optimizer.add_param_group({"params": [first, second][epoch - 1], "lr": 0.01})
            optimizer.param_groups[epoch]["lr"] *= 2
        for batch in run.loop(shuffled(4)):
            learn(model, optimizer, batch)
    return model.state_dict()


@shape
def gradients_across_epochs(path):
    run = protect(path)
    weight = torch.ones(2, requires_grad=True)
    optimizer = torch.optim.Adam([weight], 0.1)
    hidden = torch.zeros(2000)
    count = 0
    for _ in run.loop(range(3)):
        for batch in run.loop(shuffled()):
            hidden = hidden.detach() + (batch @ weight).sum()
            hidden.square().mean().backward()
            count += 1
            if count % 4 == 0:
                optimizer.step()
                optimizer.zero_grad()
    return weight.detach(), weight.grad, hidden.detach()


class Noisy(Dataset):
    def __init__(self):
        self.strength = 1.0
        self.generator = np.random.default_rng(0)

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return index + self.strength * (random.random() + self.generator.random())


def changing_data(path, **options):
    run = protect(path)
    data = Noisy()
    sampler = WeightedRandomSampler([1.0] * 6, 4, generator=torch.Generator().manual_seed(0))
    loader = DataLoader(data, batch_size=2, sampler=sampler, **options)
    seen = []
    for epoch in run.loop(range(3)):
        if epoch == 1:
            data.strength = 0.5
        for batch in run.loop(loader):
            seen.append(batch)
            sampler.weights[int(batch[0]) % 6] *= 0.1
    return seen


@shape
def data_that_the_loop_changes(path):
    return changing_data(path)


@shape
def the_same_in_persistent_workers(path):
    return changing_data(path, num_workers=1, persistent_workers=True)


@shape
def lists_shuffled_in_place(path):
    run = protect(path)
    data = [(number, str(number)) for number in range(3000)]
    seen = []
    for _ in run.loop(range(2)):
        random.shuffle(data)
        for start in run.loop(range(0, 3000, 1000)):
            seen.append(data[start])
    return seen


class Batches:
    def __init__(self):
        self.order = np.arange(6)
        self.generator = np.random.default_rng(0)

    def __iter__(self):
        self.generator.shuffle(self.order)
        self.position = 0
        while self.position < 6:
            self.position += 2
            yield self.order[self.position - 2 : self.position].tolist()


class Stream(IterableDataset):
    def __init__(self):
        self.epoch = 0

    def __iter__(self):
        self.epoch += 1
        return (self.epoch + random.random() for _ in range(5))


@shape
def own_iterables(path):
    run = protect(path)
    batches = Batches()
    stream = DataLoader(Stream(), batch_size=2)
    generator = np.random.default_rng(1)
    seen = []
    for _ in run.loop(range(2)):
        for item in run.loop(batches):
            seen.append(item)
        for item in run.loop(stream):
            seen.append(item)
        for item in run.loop(generator.random() for _ in range(3)):
            seen.append(item + generator.random())
    return seen


@shape
def batches_taken_with_next(path):
    run = protect(path)
    loader = shuffled()
    endless = forever(run.loop(shuffled(4)))
    seen = [next(endless)]
    batches = iter(run.loop(loader))
    for _ in run.loop(range(8)):
        try:
            batch = next(batches)
        except StopIteration:
            batches = iter(run.loop(loader))
            batch = next(batches)
        seen.append((batch, next(endless), torch.rand(1)))
    return seen


@shape
def a_second_loader_read_with_next(path):
    run = protect(path)
    seen = []
    for _ in run.loop(range(2)):
        targets = iter(run.loop(shuffled()))
        extras = forever(run.loop(shuffled(2)))
        for index, source in enumerate(run.loop(shuffled())):
            seen.append((source, next(targets), next(extras) if index else None))
        sample = iter(shuffled())
        seen.append(next(sample))
    return seen


class Folds:
    def __init__(self, run):
        self.run = run
        self.scores = []
        self.step = 0

    def fit(self):
        for fold in self.run.loop(range(2)):
            self.model, self.optimizer = learner()
            self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda count, fold=fold: count + fold)
            for _ in self.run.loop(range(2)):
                self.epoch()
            self.scores.append(self.model(rows()).sum().item())
        return self.scores, self.step, self.model.state_dict()

    def epoch(self):
        self.began = time.time()
        for batch in self.run.loop(shuffled(4)):
            learn(self.model, self.optimizer, batch)
            self.scheduler.step()
            self.step += 1


@shape
def folds_on_self(path):
    return Folds(protect(path)).fit()


@shape
def pruned_in_the_loop(path):
    from torch.nn.utils import prune

    run = protect(path)
    model, optimizer = learner()
    for epoch in run.loop(range(3)):
        if epoch:
            prune.l1_unstructured(model[0], "weight", 0.25)
        for batch in run.loop(shuffled(4)):
            learn(model, optimizer, batch)
    return model.state_dict()


@shape
def variables_that_name_the_data(path):
    run = protect(path)
    tensors = list(rows(3))
    records = [{"number": number} for number in range(3)]
    generators = [random.Random(number) for number in range(3)]
    drawn = []
    for _ in run.loop(range(3)):
        for tensor, record, generator in run.loop(list(zip(tensors, records, generators, strict=True))):
            drawn.append(tensor + record["number"] + generator.random())
    return tensors, records, drawn


@shape
def tables(path):
    run = protect(path)
    kinds = pandas.Categorical(["b", "a", None, "b"], categories=["b", "a"])
    data = pandas.DataFrame({"x": [0.5, 1, 2, np.nan], "name": list("abcd"), "kind": kinds})
    history = pandas.DataFrame(columns=["epoch", "first"])
    counts = pandas.Series({"all": 0}, name="counts")
    for epoch in run.loop(range(3)):
        data = data.sample(frac=1)
        for row in run.loop(range(2)):
            counts["all"] += ord(data.iloc[row]["name"])
        history.loc[len(history)] = [epoch, data.index[0]]
    return [(each.to_csv(), str(each.dtypes)) for each in (data, history, counts)]


@shape
def layers_put_in_on_the_way(path):
    run = protect(path)
    model, optimizer = learner()
    for epoch in run.loop(range(5)):
        if epoch == 1:
            model[1] = nn.Dropout(0.6)
        if epoch == 2:
            model.append(nn.Linear(1, 1))
            optimizer.add_param_group({"params": model[-1].parameters()})
        if epoch == 3:
            model[0] = nn.Linear(2, 4)
            optimizer = torch.optim.Adam(model.parameters(), 0.01)
        for batch in run.loop(shuffled(4)):
            learn(model, optimizer, batch)
    return model.state_dict(), repr(model)


@shape
def data_made_from_the_last_epochs(path):
    run = protect(path)
    data = rows(2000)
    seen = []
    for _ in run.loop(range(3)):
        data = data[torch.randperm(len(data))]
        for index in run.loop(range(2)):
            seen.append(data[index].clone())
    return seen


@shape
def counters(path):
    run = protect(path)
    shared = itertools.count(5, 2)
    names = iter(list("abcdefghi"))
    seen = []
    for epoch in run.loop(itertools.count()):
        for index in run.loop(itertools.count(1)):
            seen.append((epoch, index))
            if index == 2:
                break
        for index, (number, name) in enumerate(run.loop(zip(shared, names, strict=False))):
            seen.append((number, name))
            if index:
                break
        for number in run.loop(iter(range(4, 0, -2))):
            seen.append(number)
        if epoch == 2:
            break
    assert seen[-6:] == [(2, 1), (2, 2), (13, "e"), (15, "f"), 4, 2]
    return seen, next(shared), next(names)


@shape
def unusual_arrays(path):
    path.mkdir(exist_ok=True)
    run = protect(path)
    objects = np.zeros(5, dtype=object)
    lists = np.array([[], [0], [0, 0]], dtype=object)
    records = np.zeros(5, dtype=[("state", "f4", 2), ("reward", "i8")])
    mapped = np.lib.format.open_memmap(path / "embeddings.npy", "w+", np.float32, (5, 2))
    for step in run.loop(range(5)):
        objects[step] = (step, random.random())
        lists[step % 3].append(step)
        records[step] = ([step, 1], step)
        mapped[step] = random.random()
    return objects.tolist(), lists.tolist(), records.tobytes(), np.array(mapped)


def count():
    count.calls = getattr(count, "calls", 0) + 1
    return count.calls


@shape
def an_attribute_of_a_function(path):
    vars(count).clear()
    run = protect(path)
    for _ in run.loop(range(4)):
        calls = count()
    return calls


@pytest.mark.parametrize("name", sample(list(SHAPES), quick=["indices_and_lengths", "breaks", "folds_on_self"]))
def test_a_stop_at_every_step_changes_nothing(tmp_path, name):
    protected.assert_exact(SHAPES[name], tmp_path)


def reinforce(path):
    run = protect(path)
    model, optimizer = learner()
    for _ in run.loop(range(3)):
        terms = []
        for batch in run.loop(shuffled()):
            terms.append(model(batch).square().sum())
        optimizer.zero_grad()
        sum(terms).backward()
        optimizer.step()
    return model.state_dict()


def without_no_grad(path):
    run = protect(path)
    model, optimizer = learner()
    scores = []
    for batch in run.loop(shuffled(12)):
        learn(model, optimizer, batch)
        scores.append(model(batch).sum())
    return model.state_dict(), torch.stack(scores).detach()


@pytest.mark.parametrize(("script", "launches"), [(reinforce, 4), (without_no_grad, 4)])
def test_a_save_waits_for_a_backward_pass_that_may_still_come(tmp_path, capsys, script, launches):
    stopped, count = protected.with_stops(script, tmp_path / "stopped")
    assert protected.same(stopped, protected.launch(script, tmp_path / "unbroken"))
    assert count == launches
    assert "NOT EXACT" not in capsys.readouterr().err


def test_a_graph_that_is_open_at_every_step_is_called_inexact(tmp_path, capsys):
    run = protect(tmp_path, save_every=2)
    model, optimizer = learner()
    loss = model(rows()).square().sum()
    for _ in run.loop(range(5)):
        loss.backward()
        optimizer.step()
        loss = model(rows()).square().sum()
    run.close()
    assert "NOT EXACT" in capsys.readouterr().err


def test_the_index_is_that_of_the_plain_loop(tmp_path):
    seen, _ = protected.with_stops(indices_and_lengths, tmp_path)
    assert [item[:3] for item in seen[:3]] == [(1, "a", 10), (1, "a", 11), (1, "a", 12)]
    assert [item[:4] for item in seen[-3:]] == [(0, 0, 3, 6), (1, 1, 3, 6), (2, 2, 3, 6)]


def test_each_epoch_has_each_sample_once_in_a_new_order(tmp_path):
    def script(path):
        run = protect(path)
        loader = DataLoader(range(12), batch_size=4, shuffle=True)
        epochs = []
        for _ in run.loop(range(2)):
            epochs.append([])
            for batch in run.loop(loader):
                epochs[-1] += batch.tolist()
        return epochs

    (first, second), _ = protected.with_stops(script, tmp_path)
    assert sorted(first) == sorted(second) == list(range(12))
    assert first != second


def test_code_below_the_inner_loop_runs_once_for_each_epoch(tmp_path, capsys):
    def script(path):
        run = protect(path)
        for epoch in run.loop(range(3)):
            for _ in run.loop(range(2)):
                pass
            print(epoch)

    protected.with_stops(script, tmp_path)
    assert capsys.readouterr().out.split() == ["0", "1", "2"]


trees = st.recursive(
    st.just([]),
    lambda inner: st.lists(st.tuples(st.integers(0, 3), st.integers(0, 4), inner), max_size=2),
    max_leaves=4,
)


@pytest.mark.slow
@settings(max_examples=25)
@given(loops=trees.filter(bool), stops=st.lists(st.integers(1, 12), max_size=3), crashes=st.booleans())
def test_any_tree_of_loops(tmp_path_factory, loops, stops, crashes):
    def script(path):
        run = protect(path)
        seen = []

        def third(loops):
            for length, leaves_at, _ in loops:
                for index in run.loop(range(length)):
                    seen.append((3, index, random.random()))
                    if index == leaves_at:
                        break

        def second(loops):
            for length, leaves_at, inner in loops:
                seen.append(random.random())
                for index in run.loop(range(length)):
                    third(inner)
                    seen.append((2, index, random.random()))
                    if index == leaves_at:
                        break

        for length, leaves_at, inner in loops:
            for index in run.loop(range(length)):
                second(inner)
                seen.append((1, index, random.random()))
                if index == leaves_at:
                    break
            seen.append(random.random())
        return seen

    folder = tmp_path_factory.mktemp("tree")
    for step in sorted(stops):
        act = protected.crash_at(step + 1, saving_at=[step]) if crashes else protected.stop_at(step)
        protected.launch(script, folder / "stopped", act=act)
    assert protected.launch(script, folder / "stopped") == protected.launch(script, folder / "unbroken")
