"""A Hugging Face `.loss` is weighted by the labels behind it. The models are tiny, and built without a download."""

import pytest
import torch

import resumable as rs
from resumable.tools.cli.export import export
from tests.support import toy
from tests.support.errors import raises

BERT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
MODELS = {
    "GPT2LMHeadModel": ("GPT2Config", {"n_embd": 8, "n_layer": 1, "n_head": 1}),
    "T5ForConditionalGeneration": ("T5Config", {"d_model": 8, "num_layers": 1, "d_ff": 8, "decoder_start_token_id": 0}),
    "BertForMaskedLM": ("BertConfig", BERT),
    "BertForSequenceClassification": ("BertConfig", BERT),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_the_loss_over_batches_is_the_loss_of_one_large_batch(tmp_path, name):
    import transformers

    config, sizes = MODELS[name]
    with toy.open_run(tmp_path) as run:
        model = getattr(transformers, name)(getattr(transformers, config)(vocab_size=11, **sizes))
        tokens = torch.randint(11, (7, 9))
        labels = tokens.masked_fill(torch.arange(9) > torch.arange(7)[:, None] + 1, -100)
        whole = {"input_ids": tokens, "labels": tokens[:, 0] % 2 if "Classification" in name else labels}
        data = rs.Loader([{key: rows[index] for key, rows in whole.items()} for index in range(7)], batch_size=2)
        run.fit(model, lambda model, batch: model(**batch), train=data, valid=data)
    assert run.scores["valid/loss"] == pytest.approx(model.eval()(**whole).loss.item(), rel=1e-6)
    model.load_state_dict(rs.read(tmp_path).weights())


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_model_built_on_meta_is_initialised_as_its_constructor_would(tmp_path, name):
    import transformers

    def build():
        config, sizes = MODELS[name]
        wider = {key: 96 if size == 8 else size for key, size in sizes.items()}
        return getattr(transformers, name)(getattr(transformers, config)(vocab_size=99, **wider))

    with torch.device("meta"):
        hollow = build()
    with toy.open_run(tmp_path) as run:
        spreads = [{n: p.std() for n, p in model.named_parameters()} for model in (run.prepare(hollow)[0], build())]
    torch.testing.assert_close(*spreads, rtol=0.25, atol=0)


def tiny_gpt(seed=0):
    import transformers

    torch.manual_seed(seed)
    config = transformers.GPT2Config(vocab_size=4000, n_embd=64, n_layer=2, n_head=1, n_positions=16)
    return transformers.GPT2LMHeadModel(config)


TOKENS = [{"input_ids": row, "labels": row} for row in torch.arange(96).view(12, 8)]


def fine_tune(path, init="gaussian", base=0, stop_at=None, run=None):
    def model():
        import peft

        lora = peft.LoraConfig(r=2, init_lora_weights=init, task_type="CAUSAL_LM", fan_in_fan_out=True)
        return peft.get_peft_model(tiny_gpt(base), lora) if init else tiny_gpt(base)

    job = {"train": rs.Loader(TOKENS, batch_size=2), "valid": None, "epochs": 1, "stop_at": stop_at, "run": run}
    job |= {"optimizer": lambda model: torch.optim.AdamW(rs.optim.groups(model, 0.1), 0.01), "keep_last": 3}
    return toy.train(path, model=model, loss=lambda model, batch: model(**batch), **job)


@pytest.mark.slow
@pytest.mark.parametrize("init", ["gaussian", "pissa"])
def test_lora_stores_its_base_once_and_exports_an_adapter(tmp_path, init):
    import peft

    fine_tune(tmp_path / "unbroken", init)
    toy.with_stops(fine_tune, tmp_path / "run", init, stop_at="every step")
    assert toy.outcome(tmp_path / "run") == toy.outcome(tmp_path / "unbroken")
    (base,) = tmp_path.glob("run/bundles/shared/*")
    for bundle in tmp_path.glob("run/bundles/step-*"):
        assert sum(file.stat().st_size for file in bundle.iterdir()) < base.stat().st_size / 20
    with raises(rs.SettingsChanged, "model", "base"):
        fine_tune(tmp_path / "run", init, base=1)

    export(str(tmp_path / "run"), tmp_path / "adapter", hugging_face=True)
    loaded = peft.PeftModel.from_pretrained(tiny_gpt(), tmp_path / "adapter")
    torch.testing.assert_close(dict(loaded.state_dict()), rs.read(tmp_path / "run").weights())


@pytest.mark.slow
def test_an_initialisation_that_alters_the_base_need_not_be_repeated(tmp_path):
    fine_tune(tmp_path / "unbroken", "pissa")
    with toy.preempted():
        fine_tune(tmp_path / "run", "pissa", stop_at=1)
    fine_tune(tmp_path / "run", "gaussian")
    assert toy.outcome(tmp_path / "run") == toy.outcome(tmp_path / "unbroken")


@pytest.mark.slow
def test_exported_weights_load_with_from_pretrained(tmp_path):
    import transformers

    trained = fine_tune(tmp_path / "run", init=None)
    export(str(tmp_path / "run"), tmp_path / "model", hugging_face=True)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert toy.same_bits(loaded.state_dict(), trained)
