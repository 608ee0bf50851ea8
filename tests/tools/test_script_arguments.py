"""The experiments' command line."""

import json

import pytest

import resumable as rs
from tests.support import toy


def parse(*words):
    parser = rs.argument_parser()
    parser.add_argument("--optim.lr", type=float, default=0.1)
    parser.add_argument("--optim.warmup-steps", type=int, default=1)
    return parser.parse_args(list(map(str, words)))


@pytest.mark.parametrize("start", ["", "\ufeff"], ids=["plain", "BOM"])
def test_a_yaml_file_with_dotted_overrides_is_stored_with_the_run(tmp_path, start):
    (tmp_path / "a.yaml").write_bytes(f"{start}seed: 3\r\n\r\noptim:\r\n  lr: 1e-3\r\n  warmup_steps: 5\r\n".encode())
    args = parse("--config", tmp_path / "a.yaml", "--optim.warmup-steps=7", "--out", tmp_path / "run")
    toy.train(args.out, run={"config": args}, max_steps=1)
    stored = json.loads((tmp_path / "run" / "run.json").read_text())["settings"]
    assert [stored[f"config.{key}"] for key in ("seed", "optim.lr", "optim.warmup_steps")] == [3, 0.001, 7]
    same = parse(
        "--seed=3", "--optim.lr=0.001", "--optim.warmup-steps=7", "--out", args.out, "--resume", "--local_rank=1"
    )
    toy.train(args.out, run={"config": same}, max_steps=2)


@pytest.mark.parametrize("words", [["--optim.l=1"], ["--config", "a.yaml"]])
def test_a_misspelt_key_is_an_error(tmp_path, monkeypatch, capsys, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.yaml").write_text("optim:\n  l: 1\n")
    with pytest.raises(SystemExit):
        parse("--out=x", *words)
    assert "optim.l" in capsys.readouterr().err.partition("error")[2]
