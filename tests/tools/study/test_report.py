"""What a report says, and that names stay text in each of its formats."""

import csv
import html.parser
import io
import json
import math
import shutil
import subprocess
import sys

import pytest
from markdown_it import MarkdownIt

import resumable as rs
from resumable.tools.study import plots, results
from resumable.tools.study.folder import Cell, Study
from tests.support import toy
from tests.support.command import invoke
from tests.support.errors import raises
from tests.support.launchers import ROOT
from tests.support.ledgers import write_run


def make_study(path, variants, seeds, command=("train", "--x", "{x}")):
    variants = variants if isinstance(variants, dict) else {name: {"x": name} for name in variants}
    (study := Study(path=path, command=list(command), variants=variants, seeds=list(seeds), threads=1)).write()
    return study


def fill(path, scores, **options):
    """`scores` has each variant's last score for the seeds 1, 2 and so on."""
    study = make_study(path, list(scores), range(1, 1 + len(next(iter(scores.values())))))
    for cell in study.cells:
        write_run(cell.run, [9.0, scores[cell.variant][cell.seed - 1]], cell.seed, **options)
    return study


def report(*words):
    """The first metric's rows, and the notes."""
    content = json.loads(invoke("report", *words, "--format=json").stdout, parse_constant=pytest.fail)
    return next(iter(content["metrics"].values())), "\n".join(content["notes"])


def test_pairing_finds_a_difference_that_the_spread_over_seeds_would_hide(tmp_path):
    fill(tmp_path, {"base": [10, 20, 30, 40, 50], "good": [9, 18, 27, 36, 45], "noisy": [11, 18, 33, 36, 52]})
    (base, good, noisy), notes = report(tmp_path)
    assert (base["mean"], good["mean"], good["difference"], noisy["difference"], notes) == (30, 27, -3, 0, "")
    assert (good["p"], good["p_holm"]) == pytest.approx((0.01324, 0.02647), abs=1e-5)  # t(4) = 3 sqrt(2)
    assert [row["verdict"] for row in (base, good, noisy)] == ["baseline", "lower", "unclear"]
    assert report(tmp_path, "--confidence=0.98")[0][1]["verdict"] == "unclear"
    line = next(line for line in invoke("report", tmp_path).stdout.splitlines() if line.startswith("good"))
    assert " ".join(line.split()) == "good 5 27 14 9 to 45 5 -3.0 -5.0 to -1.0 0.026 lower"


def test_few_seeds_and_no_spread_are_said_plainly(tmp_path):
    fill(tmp_path / "one", {"a": [1], "b": [2]})
    rows, notes = report(tmp_path / "one")
    assert (rows[1]["verdict"], rows[1]["p"], rows[1]["low"]) == ("too few seeds", None, None)
    assert notes.startswith("Too few seeds: only 1.")
    fill(tmp_path / "flat", {"a": [1, 1], "b": [1, 1], "c": [2, 2]})
    rows, notes = report(tmp_path / "flat")
    assert [(row["verdict"], row["p_holm"]) for row in rows[1:]] == [("identical", None), ("no spread", None)]
    assert "a has the same valid/loss with every seed" in notes and "by the same amount" in notes


def test_no_cell_is_left_out_in_silence(tmp_path):
    study = make_study(tmp_path, ["a", "b"], range(1, 10))
    for seed in study.seeds:
        write_run(Cell(study, "a", seed).run, [5.0, seed], seed)
    runs = {seed: Cell(study, "b", seed).run for seed in study.seeds}
    write_run(runs[1], [5.0, 2.0], 1, closing={"valid/nonfinite": 3})
    write_run(runs[2], [5.0, math.nan], 2)
    write_run(runs[3], [5.0, 1.0], 3, "failed", "Diverged: The run has diverged")
    write_run(runs[4], [5.0, 1.0], 4, "preempted", "SIGTERM")
    write_run(runs[5], [5.0, 1.0], 5, None)
    write_run(runs[6], [5.0, 1.0], 6)
    Cell(study, "b", 6).note({"exit": -9})
    write_run(runs[8], [math.nan, 11.0], 8, "early_stopped")
    write_run(runs[9], [], 9)

    (a, b), notes = report(tmp_path)
    assert (a["n"], b["values"], b["pairs"], b["difference"]) == (9, {"1": 2, "8": 11}, 2, 2)
    why = ["not finite", "diverged", "preempted", "interrupted", "failed", "missing", "no value"]
    assert b["left_out"] == dict(zip("2345679", why, strict=True))
    assert "surviving runs" in notes and "leave out 3 samples" in notes and "killed by signal 9" in notes
    assert "b, seed 8 skipped 1 of its 2 steps" in notes
    for form in "text", "markdown", "html", "csv":
        shown = invoke("report", tmp_path, "--format", form)
        assert all(f"Left out: b (seed {seed})" in shown.output for seed in b["left_out"])
        assert ("seed 3: diverged" if form == "csv" else "2 of 9") in shown.stdout


def test_a_study_with_no_run_yet_has_a_report_in_every_format(tmp_path):
    make_study(tmp_path, ["a", "b"], [1, 2])
    for ending in "txt", "md", "json", "csv", "html":
        invoke("report", tmp_path, "--output", tmp_path / f"out/report.{ending}")
        assert "missing" in (tmp_path / f"out/report.{ending}").read_text()


def test_the_metric_and_its_step_can_be_chosen(tmp_path):
    write_run(tmp_path, [3.0, 1.0, 2.0], closing={"test/acc": 0.5})
    for words, mean in [("--at=last", 2), ("--at=best", 1), ("--metric=test/acc", 0.5)]:
        assert report(tmp_path, words)[0][0]["mean"] == mean
    assert report(tmp_path, "--metric=train/loss", "--at=best")[0][0]["mean"] == 2
    for words, expected in [
        (["--metric=test/ac"], ["unknown_metric", "test/ac", "test/acc", "train/loss", "valid/loss"]),
        (["--metric=test/acc", "--at=best"], ["unknown_metric", "test/acc", "best"]),
        (["--confidence=95"], ["bad_confidence", 95]),
        (["--output", tmp_path / "report.doc"], ["unknown_format", "--format"]),
        (["--plot", tmp_path / "plot.doc"], ["unknown_format", "--plot", ".svg"]),
        ([write_run(tmp_path / "other", [1.0], settings={"monitor": "valid/acc"})], ["several_monitors", "--metric"]),
        ([make_study(tmp_path / "study", ["a"], [1]).path], ["study_among_runs"]),
    ]:
        with raises(*expected):
            invoke("report", tmp_path, *words)


def test_loose_runs_are_grouped_by_their_settings_apart_from_seeds_and_paths(tmp_path):
    def run(name, score, seed, lr, **more):
        settings = {"config.lr": lr, "optimizer.lr": lr, "config.workers": seed, "config.run_name": name}
        return write_run(tmp_path / name, [score], seed, settings=settings | more)

    runs = [run("p", 1.0, 1, 0.1), run("q", 7.0, 2, 0.01), run("r", 2.0, 2, 0.1), run("s", 4.0, 1, 0.01)]
    runs += [run("t", 3.0, 1, 0.1, **{"seeds.init": 5, "config.seeds.init": 5}), run("u", 8.0, 1, 0.01)]
    (first, second), notes = report(*runs)
    assert (first["variant"], first["values"]) == ("lr=0.1", {"1": 1, "2": 2, "1 init=5": 3})
    assert (second["variant"], second["n"], second["difference"]) == ("lr=0.01", 2, 4)
    assert f"{runs[5]} has the settings and seeds of {runs[3]}" in notes


@pytest.mark.parametrize(
    ("command", "values", "theirs", "flag"),
    [
        ("--lr {x}", "1 2", {"settings": {"train.batch_size": 16}}, "train.batch_size is 16, not 8"),
        ("--lr {x}", "1 2", {"settings": {"data.samples": 5}}, "data.samples is 5"),
        ("--lr {x}", "1 2", {"settings": {"micro_batches": 4}}, "micro_batches is 4"),
        ("--lr {x}", "1 2", {"settings": {"seeds.order": 3}}, "seeds.order is 3, not 1"),
        ("--lr {x}", "1 2", {"settings": {"train.seed": 3}}, "seeds.order is 3, not 1"),
        ("--lr {x} --epochs 3", "1 2", {"total_steps": 7}, "the number of steps is 7, not 1"),
        ("--lr {x}", "1 2", {"code": {"the script": "b"}}, "differ in their code: the script"),
        ("--lr {x}", "1 2", {"environment": {"threads": 2}}, "differ in their threads"),
        ("--lr {x}", "1 2", {"notes": ["NOT EXACT: step 3"]}, "did not resume exactly"),
        ("--lr {x}", "1 2", {"settings": {"seeds.init": 3, "optimizer.lr": 2}}, None),
        ("-b {x}", "8 16", {"settings": {"train.batch_size": 16}, "total_steps": 7}, None),
        ("--batch-size={x}", "small big", {"settings": {"train.batch_size": 16}}, None),
        ("--epochs {x}", "1 2", {"total_steps": 7}, None),
        ("--seeds.{x} 3", "init order", {"settings": {"seeds.order": 3}}, None),
    ],
)
def test_only_differences_that_nobody_asked_for_are_flagged(tmp_path, command, values, theirs, flag):
    base, other = make_study(tmp_path, values.split(), [1], ["train", *command.split()]).cells
    write_run(base.run, [1.0], code={"the script": "a"})
    write_run(other.run, [2.0], **theirs)
    flags = report(tmp_path)[1].splitlines()[1:]
    assert [flag in note for note in flags] == [True] if flag else not flags


def test_a_default_that_changed_between_seeds_is_flagged(tmp_path):
    for cell in make_study(tmp_path, ["a"], [1, 2, 3]).cells:
        write_run(cell.run, [cell.seed], cell.seed, settings={"config.width": 64 if cell.seed < 3 else 32})
    assert "a (seed 3) is not like its seed 1: config.width is 32, not 64." in report(tmp_path)[1]


NAMES = [
    "[bold]a[/bold] [/x] :smile:",
    "a|b `c` *d* \\",
    "</svg><script>x</script>",
    "$\\frac{$ & $x$",
    "=1+1",
    "_日本",
]


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.texts = [], [], {}
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.texts.setdefault(self.tags[-1] if self.tags else None, []).append(data.lstrip("\N{ZERO WIDTH SPACE}"))


def test_names_stay_text_in_every_format(tmp_path):
    study = fill(tmp_path, {name: [1 + index, 3 + 2 * index] for index, name in enumerate(NAMES)}, breaks=[1])
    write_run(Cell(make_study(tmp_path, NAMES, [1, 2, 3]), NAMES[2], 3).run, [1.0], 3, "failed", "\x1b[2J<b>\nx")

    def shown(form):
        return invoke("report", study.path, "--format", form).stdout

    text = shown("text")
    assert all(f"\n{name} " in text for name in NAMES) and "\\x1b[2J<b>\\nx" in text
    assert [row["variant"] for row in report(tmp_path)[0]] == NAMES
    table = list(csv.DictReader(io.StringIO(shown("csv"))))
    assert [row["variant"] for row in table] == [*NAMES[:4], "'=1+1", NAMES[5]]
    assert [float(row["mean"]) for row in table] == [2 + 1.5 * index for index in range(6)]

    rendered = Page(MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(shown("markdown")))
    assert set(NAMES) <= set(rendered.texts["td"]) and not {"script", "b", "code", "em"} & set(rendered.tags)

    page = Page(shown("html"))
    assert not {"script", "b", "link", "img"} & set(page.tags) and all(link.startswith("#") for link in page.links)
    assert page.tags.count("svg") == 3 and set(NAMES) <= set(page.texts["td"])
    for name in NAMES:  # On the estimates' axis, in the curves' legend, and where it was preempted.
        assert page.texts["text"].count(name) == 2 and f"{name}, seed 2" in page.texts["text"]

    invoke("report", tmp_path, "--plot", tmp_path / "plot.svg")
    assert set(NAMES) <= set(Page((tmp_path / "plot.svg").read_text(encoding="utf-8")).texts["text"])


def test_curves_and_breaks(tmp_path):
    assert plots.thinned([(step, float(step)) for step in range(1, 8)], 3) == {3: 2, 6: 5, 7: 7}
    steps, mean, margin = plots.band([{1: 0.0, 2: 4.0, 3: 9.0}, {1: 2.0, 2: 4.0}], 0.5)
    assert (steps, list(mean), list(margin)) == ([1, 2], [1, 4], pytest.approx([1, 0]))
    (result,) = results.collect([str(write_run(tmp_path, [1.0] * 9, status=None, breaks=[2, 5]))])
    assert plots.breaks(result) == [plots.Break(2, True), plots.Break(5, True), plots.Break(9, False)]


@pytest.mark.slow
def test_a_report_for_the_terminal_imports_nothing_slow(tmp_path):
    fill(tmp_path, {"a": [1, 2], "b": [2, 4]})
    command = [sys.executable, "-X", "importtime", "-m", "resumable", "report", tmp_path]
    lines = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "resumable.tools.study.stats" in imported
    assert not imported & {"torch", "scipy.stats", "matplotlib", "jinja2"}


@pytest.mark.parametrize("key", ["activation", "engine", "config", "model_name", "model.config"])
def test_runs_that_differ_in_a_name_are_not_pooled(tmp_path, key):
    for seed, name in enumerate(["relu", "tanh"]):
        toy.train(tmp_path / name, run={"seed": seed, "config": {key: name}}, max_steps=1)
    assert len(report(tmp_path / "relu", tmp_path / "tanh")[0]) == 2


def test_forks_with_another_past_or_no_future_are_told_apart(tmp_path):
    def forked(name, at, max_steps=6):
        rs.fork(tmp_path / "warm", tmp_path / name, at)
        options = {"optimizer": lambda model: toy.adamw(model, 0.001), "run": {"may_change": ["lr"]}}
        toy.train(tmp_path / name, max_steps=max_steps, **options)
        return tmp_path / name

    toy.train(tmp_path / "warm", max_steps=4, save_every=2)
    early, late, idle = forked("early", 2), forked("late", 4), forked("idle", 4, max_steps=4)
    assert len(report(early, late)[0]) == 2
    assert "took no step after its fork" in str(report(idle)[1]) and "remade" not in str(report(early, late)[1])
    shutil.rmtree(tmp_path / "warm")
    toy.train(tmp_path / "warm", max_steps=4, save_every=2)
    assert "was remade between their forks" in str(report(early, forked("again", 4))[1])
