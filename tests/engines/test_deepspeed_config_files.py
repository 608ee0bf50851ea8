"""A user's DeepSpeed config is obeyed, or refused where it contradicts the run."""

import json

import pytest

import resumable as rs
from tests.support import toy
from tests.support.errors import all_fail
from tests.support.ranks import on_ranks
from tests.support.reference import values

slow = pytest.mark.slow


CONFLICT = "deepspeed_config_conflict"
CONFIG = {
    "zero_optimization": {"stage": 3, "overlap_comm": True, "reduce_bucket_size": "auto"},
    "optimizer": {"type": "Adam", "params": {"lr": 0.02, "betas": [0.8, 0.9], "eps": "auto"}},
    "scheduler": {
        "type": "WarmupLR",
        "params": {"warmup_max_lr": 0.02, "warmup_num_steps": 4, "warmup_type": "linear"},
    },
    "bf16": {"enabled": "auto"},
    "gradient_clipping": 0.01,
    "gradient_accumulation_steps": 2,
    "train_micro_batch_size_per_gpu": 2,
    "train_batch_size": "auto",
    "tensorboard": {"enabled": False},
}


def configured(path, config, stop_at=None, stage=None, **options):
    with toy.open_run(path, engine=rs.DeepSpeed(stage=stage, config=config)) as run:

        def loss(model, batch):
            if stop_at:
                run.preempt()
            return toy.loss(model, batch)

        run.fit(toy.Net(), loss, train=toy.loader(), epochs=2, **options)


@slow
def test_a_users_ds_config(tmp_path):
    (file := tmp_path / "ds_config.json").write_text(json.dumps(CONFIG, indent=1), "utf-8-sig", newline="\r\n")
    on_ranks(2, configured, tmp_path / "unbroken", file)
    on_ranks(2, toy.with_stops, configured, tmp_path / "stopped", file, "every step")
    assert toy.outcome(tmp_path / "stopped") == toy.outcome(tmp_path / "unbroken")
    assert values(tmp_path / "stopped", "train/lr") == pytest.approx([0, 0, 0.005, 0.01, 0.015, 0.02])
    start = rs.read(tmp_path / "stopped").starts[0]
    expected = {"optimizer.betas": [0.8, 0.9], "optimizer.weight_decay": 0, "micro_batches": 4, "clip_norm": 0.01}
    assert {key: start["settings"][key] for key in expected} == expected
    assert start["notes"][0].startswith("ZeRO stage 3 needs about")


@slow
@pytest.mark.parametrize(
    ("change", "options", "expected"),
    [
        ({}, {"stage": 1}, [CONFLICT, "zero_optimization.stage", 3, 1]),
        ({}, {"clip_norm": 1.0}, [CONFLICT, "gradient_clipping", 0.01, "clip_norm", 1.0]),
        ({}, {"micro_batches": 3}, [CONFLICT, "gradient_accumulation_steps", 2]),
        ({}, {"optimizer": toy.adamw}, ["named_twice", "optimizer"]),
        ({"optimizer": {"type": "SGD", "params": {"lr": "auto"}}}, {}, ["left_to_script", "optimizer"]),
        ({"train_batch_size": 64}, {}, [CONFLICT, "train_batch_size", 64]),
        ({"fp16": {"enabled": True}}, {}, [CONFLICT, "fp16.enabled", "fp32"]),
        ({"optimizer": {"type": "Lamb", "params": {"lr": 1}}}, {}, ["deepspeed_optimizer", "Lamb"]),
        ({"zero_optimization": {"offload_param": {"device": "nvme"}}}, {}, ["deepspeed_unsupported", "offload_param"]),
        ({"zero_optimization": {"stage": 2, "misspelt": 1}}, {}, ["deepspeed_refuses_config", "misspelt"]),
        ({"zero_optimization": 2}, {}, ["deepspeed_config_unreadable", "zero_optimization"]),
        ({"pipeline": {"stages": 2}}, {}, ["deepspeed_unsupported", "pipeline"]),
    ],
)
def test_a_ds_config_that_contradicts_the_run(tmp_path, change, options, expected):
    all_fail(1, expected, configured, tmp_path, CONFIG | change, **options)
