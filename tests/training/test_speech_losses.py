"""Hugging Face speech losses, some of which are sums, give one result however a step is split."""

import dataclasses

import pytest
import torch
from torch import nn

import resumable as rs
from resumable.storage.bundle.manifest import Manifest
from tests.support import toy
from tests.support.errors import raises
from tests.support.reference import values

pytestmark = pytest.mark.slow

DROPOUTS = ("hidden", "activation", "attention", "feat_proj", "final")
FRAMES = 9  # That the models make of 40 samples of sound.


def speech_model(name="Wav2Vec2ForCTC", **options):
    import transformers

    kind = getattr(transformers, name)
    config = kind.config_class(
        vocab_size=7,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
        conv_dim=[4],
        conv_kernel=[8],
        conv_stride=[4],
        num_conv_pos_embeddings=2,
        num_conv_pos_embedding_groups=1,
        layerdrop=0.0,
        apply_spec_augment=False,
        **{f"{place}_dropout": 0.0 for place in DROPOUTS},
        **options,
    )
    return kind(config)


def utterances(width=4):
    sounds = torch.arange(160.0).square().sin().view(4, 40)
    labels = (torch.arange(width) % 6 + 1).repeat(4, 1)
    labels[torch.arange(width) >= torch.tensor([[1], [4], [2], [4]])] = -100
    return {"input_values": sounds, "labels": labels}


def train(path, model, whole, batch_size, loss=lambda model, batch: model(**batch), **options):
    samples = [{key: rows[index] for key, rows in whole.items()} for index in range(4)]
    data = rs.Loader(samples, batch_size=batch_size)
    job = {"train": data, "valid": data, "micro_batches": -(-4 // batch_size), "epochs": 1, "scheduler": None}
    job |= {"optimizer": lambda model: torch.optim.SGD(model.parameters(), 0.01), "clip_norm": None}
    return toy.train(path, model=model, loss=loss, **job | options)


@pytest.mark.parametrize("name", ["Wav2Vec2ForCTC", "HubertForCTC"])
@pytest.mark.parametrize("reduction", ["sum", "mean"])
# Labels that are padded to the number of frames have the shape of a language model's.
@pytest.mark.parametrize("width", [4, FRAMES])
def test_ctc_is_a_mean_over_samples_however_the_step_is_split(tmp_path, name, reduction, width):
    def model():
        return speech_model(name, ctc_loss_reduction=reduction)

    whole = utterances(width)
    together = train(tmp_path / "together", model, whole, 4)
    apart = train(tmp_path / "apart", model, whole, 1)
    torch.testing.assert_close(apart, together)

    trained = model().eval()
    trained.load_state_dict(together)
    output = trained(**whole)
    assert output.logits.shape[1] == FRAMES
    expected = output.loss.item() / 4 if reduction == "sum" else output.loss.item()
    for run in "together", "apart":
        assert values(tmp_path / run, "valid/loss") == [pytest.approx(expected, rel=1e-5)]


def test_the_pretraining_loss_is_a_mean_over_masked_frames(tmp_path):
    # The diversity term is left out, as it compares the samples of a batch with each other.
    model = speech_model("Wav2Vec2ForPreTraining", diversity_loss_weight=0.0, codevector_dim=4).eval()
    masks = torch.arange(FRAMES) < torch.tensor([[2], [7], [3], [5]])
    whole = {"input_values": utterances()["input_values"], "mask_time_indices": masks}
    samples = [{key: rows[index] for key, rows in whole.items()} for index in range(4)]

    def loss(model, batch):
        negatives = torch.arange(batch["mask_time_indices"].numel()).view(-1, FRAMES, 1).roll(1, 1)
        return model(**batch, sampled_negative_indices=negatives)

    expected = loss(model, whole).loss.item() / 17
    with toy.open_run(tmp_path) as run:
        for batch_size in 1, 3, 4:
            scores = run.validate(model, loss, rs.Loader(samples, batch_size=batch_size))
            assert scores["valid/loss"] == pytest.approx(expected, rel=1e-5)


def test_models_that_reduce_differently_need_the_loss_spelled_out(tmp_path):
    def pair():
        return nn.ModuleList([speech_model(ctc_loss_reduction=reduction) for reduction in ("sum", "mean")])

    with raises("ambiguous_reduction", "rs.Sum"):
        train(tmp_path, pair, utterances(), 4, loss=lambda models, batch: models[0](**batch))


def test_a_run_that_began_with_a_sum_taken_for_a_mean_keeps_that_weighting(tmp_path):
    def as_a_mean(model, batch):
        return model(**batch).loss

    job = {"model": speech_model, "whole": utterances(), "batch_size": 2, "epochs": 3}
    train(tmp_path / "unbroken", loss=as_a_mean, **job)
    with toy.preempted():
        train(tmp_path / "run", loss=as_a_mean, stop_at=1, **job)
    for folder in tmp_path.glob("run/bundles/step-*"):
        manifest = Manifest.read(folder)
        info = {key: value for key, value in manifest.info.items() if key != "loss_rules"}
        dataclasses.replace(manifest, info=info).write()

    with pytest.warns(UserWarning, match="keeps that weighting"):
        assert toy.with_stops(train, tmp_path / "run", stop_at="every step", **job) > 1
    assert toy.outcome(tmp_path / "run") == toy.outcome(tmp_path / "unbroken")
