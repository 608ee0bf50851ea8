"""transformers' Trainer and its subclasses, with the one added line."""

import json
import random

import datasets
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.utils.data import IterableDataset

import resumable as rs
from tests.support import protected
from tests.support.cases import exhaustive
from tests.support.errors import in_order, raises
from tests.support.faults import Fault, Once
from tests.support.protected import crash_at, launch, same, stop_at

pytestmark = pytest.mark.slow

WORDS = ["<end>", *"abcdefghi"]


def language_model():
    transformers.set_seed(0)
    config = transformers.GPT2Config(vocab_size=10, n_embd=8, n_layer=1, n_head=1, n_positions=16, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config)


def samples(count=10, shift=0):
    rows = (torch.arange(count * 4).reshape(count, 4) * 7 + shift) % 9
    return [{"input_ids": row, "labels": row} for row in rows]


def options(path, **more):
    quiet = {"report_to": [], "use_cpu": True, "disable_tqdm": True}
    return {"output_dir": path, "per_device_train_batch_size": 2, "logging_steps": 2, "save_steps": 3, **quiet, **more}


def results_of(trainer, output):
    timings = ("runtime", "second", "_time")
    logs = [
        {key: value for key, value in row.items() if not key.endswith(timings)} for row in trainer.state.log_history
    ]
    return logs, output.training_loss, dict(trainer.model.state_dict())


def train(path, protects=True, data=samples, resume=None, callbacks=None, **more):
    arguments = transformers.TrainingArguments(**options(path, **{"num_train_epochs": 2} | more))
    trainer = transformers.Trainer(language_model(), arguments, None, data(), samples(2), callbacks=callbacks)
    if protects:
        rs.protect(trainer, verbose=False)
    return results_of(trainer, trainer.train(resume))


class Stream(IterableDataset):
    def __iter__(self):
        rows = samples(7)
        random.shuffle(rows)
        return iter(rows)


def on_a_stream(path):
    return train(path, data=Stream, max_steps=6, gradient_accumulation_steps=2)


def stopping_early(path):
    every_epoch = {"eval_strategy": "epoch", "save_strategy": "epoch", "logging_strategy": "epoch"}
    callbacks = [transformers.EarlyStoppingCallback(1, early_stopping_threshold=9)]
    plateau = {"lr_scheduler_type": "reduce_lr_on_plateau", "metric_for_best_model": "loss", "eval_on_start": False}
    more = {"num_train_epochs": 9, "load_best_model_at_end": True, "save_total_limit": 1}
    return train(path, data=lambda: samples(6), callbacks=callbacks, **every_epoch | plateau | more)


def sequence_to_sequence(path):
    transformers.set_seed(0)
    config = transformers.T5Config(vocab_size=10, d_model=8, d_kv=4, d_ff=8, num_layers=1, decoder_start_token_id=0)
    more = {"max_steps": 5, "eval_strategy": "steps", "predict_with_generate": True, "generation_max_length": 3}
    trainer = transformers.Seq2SeqTrainer(
        transformers.T5ForConditionalGeneration(config),
        transformers.Seq2SeqTrainingArguments(**options(path, eval_on_start=True, **more)),
        train_dataset=samples(6),
        eval_dataset=samples(2),
    )
    rs.protect(trainer, verbose=False)
    return results_of(trainer, trainer.train())


def supervised_fine_tuning(path):
    import peft
    import trl

    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, unk_token="a"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", pad_token="<end>")
    texts = datasets.Dataset.from_dict({"text": [" ".join(WORDS[1 : 3 + number]) for number in range(6)]})
    config = trl.SFTConfig(**options(path, num_train_epochs=2, bf16=False, neftune_noise_alpha=5))
    lora = peft.LoraConfig(r=2, lora_dropout=0.1, fan_in_fan_out=True, task_type="CAUSAL_LM")
    trainer = trl.SFTTrainer(language_model(), config, None, texts, processing_class=tokenizer, peft_config=lora)
    rs.protect(trainer, verbose=False)
    return results_of(trainer, trainer.train())


@pytest.mark.parametrize(
    "script", [on_a_stream, stopping_early, supervised_fine_tuning, exhaustive(sequence_to_sequence)]
)
def test_a_stop_at_every_step_changes_nothing(tmp_path, script):
    protected.assert_exact(script, tmp_path)


def test_a_run_that_crashes_after_the_trainers_own_save_repeats_nothing_wrongly(tmp_path):
    script = lambda path: train(path, save_total_limit=1, resume=(path / "checkpoint-3").exists() or None)  # noqa: E731
    launch(script, tmp_path / "crashed", act=crash_at(3))
    launch(script, tmp_path / "crashed", act=crash_at(6))
    assert same(launch(script, tmp_path / "crashed"), launch(script, tmp_path / "unbroken"))


def test_the_trainers_own_checkpoints_are_whole_and_its_tools_load_them(tmp_path):
    _, _, weights = launch(lambda path: train(path, save_total_limit=2), tmp_path)
    assert sorted(path.name for path in tmp_path.glob("*checkpoint-*")) == ["checkpoint-10", "checkpoint-9"]
    loaded = transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "checkpoint-10")
    assert same(dict(loaded.state_dict()), weights)
    assert json.loads((tmp_path / "checkpoint-10" / "trainer_state.json").read_text())["global_step"] == 10
    view = rs.read(tmp_path)
    assert [step for step, _ in view.history("train/loss")] == [2, 4, 6, 8, 10]
    assert (view.status, view.progress.epoch, view.progress.samples) == ("completed", 2, 20)


def test_a_save_that_fails_halfway_leaves_no_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.Trainer, "_save_rng_state", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        launch(train, tmp_path)
    assert not list(tmp_path.glob("checkpoint-*"))
    assert rs.read(tmp_path).status == "failed"


class StopAtFour(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == 4:
            raise KeyboardInterrupt


def test_a_checkpoint_from_before_the_added_line_is_continued(tmp_path):
    for name in "unbroken", "stopped":
        with pytest.raises(KeyboardInterrupt):
            train(tmp_path / name, protects=False, callbacks=[StopAtFour()])
    (logs, *_) = protected.assert_exact(train, tmp_path)
    assert [row["step"] for row in logs] == [2, 4, 6, 8, 10, 10]
    assert rs.read(tmp_path / "stopped").progress.step == 7


def test_more_epochs_extend_a_finished_run(tmp_path):
    constant = {"lr_scheduler_type": "constant"}
    launch(lambda path: train(path, num_train_epochs=1, **constant), tmp_path / "extended")
    extended, unbroken = (launch(lambda path: train(path, **constant), tmp_path / n) for n in ("extended", "unbroken"))
    assert same(extended[2], unbroken[2])


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ({"learning_rate": 0.1}, ("lr", 0.1)),
        ({"max_grad_norm": 2.0}, ("max_grad_norm", 1.0, 2.0)),
        ({"data": lambda: samples(shift=1)}, ("next batch",)),
    ],
)
def test_a_resume_under_other_settings_is_refused(tmp_path, change, shown):
    launch(train, tmp_path, act=stop_at(2))
    with raises(rs.SettingsChanged, in_order(*shown)):
        launch(lambda path: train(path, **change), tmp_path)


def test_an_error_between_two_backward_passes_saves_the_last_finished_step(tmp_path, monkeypatch):
    script = lambda path: train(path, gradient_accumulation_steps=2, save_steps=100)  # noqa: E731
    with monkeypatch.context() as patch, pytest.raises(Fault):
        fault, training_step = Once(7), transformers.Trainer.training_step
        patch.setattr(transformers.Trainer, "training_step", lambda *args: fault() or training_step(*args))
        launch(script, tmp_path / "failed")
    assert rs.read(tmp_path / "failed").bundles == ["step-00000003-start-1"]
    assert same(launch(script, tmp_path / "failed"), launch(script, tmp_path / "unbroken"))
