"""Describing a model never stops training, and an export either gives the trained model or says that it cannot."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import resumable as rs
from resumable.tools.cli.export import export
from resumable.training.hugging_face import conversion
from resumable.training.hugging_face.layout import layout_of
from resumable.training.hugging_face.pruning import apply_masks

TOKENS = torch.arange(24).view(4, 6) % 11
SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}


def llama(**options):
    import transformers

    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**SIZES, vocab_size=11, initializer_range=0.5, **options)
    )


def load(folder):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def with_lora(model):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"]))


def train(folder, model, after_first_step=lambda: None):
    with rs.Run(folder / "run", seed=1, verbose=False) as run:
        run.prepare(model, lambda model: torch.optim.AdamW(model.parameters(), 0.05))
        for step in run.steps(rs.Loader(TOKENS, batch_size=2)):
            for tokens in step:
                step.backward(model(tokens, labels=tokens).loss)
            step.update()
            if step.number == 1:
                after_first_step()
    assert rs.read(folder / "run").status == "completed"


def exported(folder):
    export(str(folder / "run"), folder / "out", hugging_face=True)
    return folder / "out"


def assert_same_outputs(loaded, trained):
    torch.testing.assert_close(loaded.eval()(TOKENS).logits, trained.eval()(TOKENS).logits)


def assert_refused(folder, kind, naming):
    with pytest.raises(rs.ResumableError) as error:
        exported(folder)
    assert error.value.kind == kind
    assert naming in str(error.value)
    assert not (folder / "out").exists()


@pytest.mark.slow
def test_computed_values_in_configs_are_exported(tmp_path):
    model = llama()
    model.generation_config.max_length = np.array([3, 5]).max()
    model.generation_config.suppress_tokens = torch.tensor([1, 2])
    model.config.class_weights = np.array([0.5, 2.0], np.float32)
    model.config.extras = {np.int64(1): [np.bool_(True), Path("data"), {2}]}
    train(tmp_path, model)
    assert isinstance(model.generation_config.max_length, np.int64)

    loaded = load(exported(tmp_path))
    assert loaded.generation_config.max_length == 5
    assert loaded.generation_config.suppress_tokens == [1, 2]
    assert loaded.config.class_weights == [0.5, 2.0]
    assert loaded.config.extras == {"1": [True, "data", [2]]}


@pytest.mark.slow
@pytest.mark.parametrize("value", [2**80, "\udce9", float("nan")], ids=ascii)
def test_values_that_not_every_json_writer_takes_do_not_stop_training(tmp_path, value):
    model = llama()
    model.config.extra = value
    train(tmp_path, model)
    assert repr(load(exported(tmp_path)).config.extra) == repr(value)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "wrap"), [("config", None), ("generation_config", None), ("generation_config", with_lora)]
)
def test_a_config_that_cannot_be_stored_stops_only_the_export(tmp_path, config, wrap):
    model = wrap(llama()) if wrap else llama()
    getattr(model, config).extra = 1j
    train(tmp_path, model)
    assert_refused(tmp_path, "adapter_not_exportable", "complex")


def test_a_model_that_cannot_be_examined_gets_an_obstacle():
    class Odd(nn.Linear):
        @property
        def config(self):
            raise KeyError("not set yet")

    assert "not set yet" in layout_of(Odd(1, 1), set()).describe()["obstacle"]


def test_masks_are_applied_as_torch_does():
    model = nn.Sequential(nn.Linear(4, 4), nn.utils.spectral_norm(nn.Linear(4, 4)))  # It has a weight_orig too.
    model.register_buffer("causal", torch.ones(2))
    model.register_buffer("causal_mask", torch.zeros(2))
    prune.l1_unstructured(model[0], "weight", 0.5)
    weights, pruned = apply_masks(model.state_dict())
    prune.remove(model[0], "weight")
    assert pruned == ["0.weight"]
    torch.testing.assert_close(weights, dict(model.state_dict()), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("in_the_loop", [False, True])
def test_a_pruned_model_gives_the_trained_outputs(tmp_path, in_the_loop):
    model = llama(tie_word_embeddings=True)

    def prune_layers():
        for layer in model.model.layers[0].mlp.up_proj, model.lm_head:
            prune.l1_unstructured(layer, "weight", 0.5)

    if in_the_loop:
        train(tmp_path, model, prune_layers)
    else:
        prune_layers()
        train(tmp_path, model)
    assert_same_outputs(load(exported(tmp_path)), model)


@pytest.mark.slow
def test_a_pruned_adapter_on_a_pruned_base_gives_the_trained_outputs(tmp_path):
    import peft

    llama().save_pretrained(tmp_path / "base")
    model = with_lora(load(tmp_path / "base"))
    block = model.base_model.model.model.layers[0]
    for layer in block.mlp.up_proj, block.self_attn.q_proj.base_layer, block.self_attn.q_proj.lora_A["default"]:
        prune.l1_unstructured(layer, "weight", 0.5)
    train(tmp_path, model)
    assert_same_outputs(peft.PeftModel.from_pretrained(load(tmp_path / "base"), exported(tmp_path)), model)


CHANGES = {
    "lm_head.bias": lambda model: setattr(model, "lm_head", nn.Linear(8, 11)),
    "(12, 8)": lambda model: setattr(model.model, "embed_tokens", nn.Embedding(12, 8)),
    "model.layers.1.": lambda model: model.model.layers.pop(1),
    "parametrizations": lambda model: parametrizations.weight_norm(model.lm_head),
}


@pytest.mark.slow
@pytest.mark.parametrize("naming", CHANGES)
def test_layers_that_the_config_does_not_describe_are_refused(tmp_path, naming):
    model = llama()
    CHANGES[naming](model)
    train(tmp_path, model)
    assert_refused(tmp_path, "model_differs_from_config", naming)


@pytest.mark.slow
def test_a_model_with_infinity_in_its_config_can_be_checked():
    import transformers

    with torch.device("meta"):
        model = transformers.Mamba2ForCausalLM(transformers.Mamba2Config(num_hidden_layers=1))
    rebuilt = conversion.empty_model(layout_of(model, set()).describe()["config"])
    assert rebuilt.config.time_step_limit[1] == float("inf")
    assert conversion.differences(model.state_dict(), rebuilt) == []


@pytest.mark.slow
def test_a_model_with_its_own_code_is_exported_with_a_note(tmp_path, capsys):
    model = llama(auto_map={"AutoModelForCausalLM": "own.LlamaForCausalLM"})
    model.lm_head = nn.Linear(8, 11)
    train(tmp_path, model)
    assert (exported(tmp_path) / "model.safetensors").exists()
    assert "auto_map" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("has_new_head", [False, True])
def test_an_adapter_names_the_layers_that_its_base_must_have(tmp_path, capsys, has_new_head):
    llama().save_pretrained(tmp_path / "base")
    base = load(tmp_path / "base")
    if has_new_head:
        base.lm_head = nn.Linear(8, 11)
    train(tmp_path, with_lora(base))
    exported(tmp_path)
    assert ("of the base model, such as base_model.model.lm_head.bias" in capsys.readouterr().out) == has_new_head
