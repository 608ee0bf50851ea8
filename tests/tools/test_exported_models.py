"""An export harms no file, says what it is, and gives the trained model's outputs."""

import dataclasses
import math
import os
import shutil
import stat

import pytest
import safetensors.torch
import torch

import resumable as rs
from resumable.storage.bundle import tensor_file
from resumable.storage.bundle.manifest import Manifest
from resumable.tools.cli.export import export
from tests.support import toy
from tests.support.errors import raises
from tests.support.ranks import on_ranks

TOKENS = torch.arange(48).view(8, 6) % 11
SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"vocab_size": 11, "initializer_range": 0.5}


def files_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_runs_own_files_are_never_written(tmp_path):
    run = tmp_path / "run"
    for each in run, tmp_path / "other":
        toy.train(each, max_steps=1)
    (tmp_path / "link").symlink_to(run / "bundles")
    before = files_in(tmp_path)
    stored = next(run.glob("bundles/*/model*.safetensors"))
    for target in stored, run / "run.json", run / "ledger/x", tmp_path / "link/x", tmp_path / "other/bundles/new/x":
        with raises("target_inside_run", target):
            export(str(run), target, force=True)
    assert files_in(tmp_path) == before

    export(str(run), run / "model.safetensors")
    assert (run / "model.safetensors").exists()


def test_a_link_is_not_written_through(tmp_path):
    toy.train(tmp_path / "run", max_steps=1)
    (tmp_path / "link").symlink_to(tmp_path / "elsewhere")
    with raises("file_exists", "--force"):
        export(str(tmp_path / "run"), tmp_path / "link")
    export(str(tmp_path / "run"), tmp_path / "link", force=True)
    assert not (tmp_path / "elsewhere").exists()


def test_it_names_its_step_and_a_run_that_has_not_finished(tmp_path, capsys):
    toy.train_until(tmp_path / "run", 2)
    export(str(tmp_path / "run"), tmp_path / "early")
    printed = capsys.readouterr().out
    assert "from step 2." in printed
    assert "has not finished. Its status is preempted" in printed

    toy.train(tmp_path / "run", max_steps=3)
    export(str(tmp_path / "run"), tmp_path / "late")
    assert capsys.readouterr().out.endswith("They are from step 3.\n")


def test_it_names_weights_that_are_not_finite_or_left_out(tmp_path, capsys):
    def model():
        net = toy.Net()
        net.unused.bias.data[0] = math.nan
        return rs.Model(net, freeze="first", leave_out="first")

    toy.train(tmp_path / "run", model=model, max_steps=1)
    export(str(tmp_path / "run"), tmp_path / "file")
    printed = capsys.readouterr().out
    assert "not finite, the first unused.bias" in printed
    assert "lacks the 2 parameters of leave_out=" in printed


def language_model(name="LlamaForCausalLM", **options):
    import transformers

    kind = getattr(transformers, name)
    return kind(kind.config_class(**SIZES, num_key_value_heads=2, **options))


def word_tokenizer():
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "grüß": 1, "dich": 2}, unk_token="?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="?")
    tokenizer.chat_template = {"default": "{{ messages }}", "other": "{{ tools }}"}
    return tokenizer


def tune(path, build, setup=None, wrap=lambda model: model, **options):
    """Returns the trained model."""
    built = []

    def model():
        built.append(build())
        return rs.Model(wrap(built[0]), **setup or {})

    job = {"train": rs.Loader(TOKENS, batch_size=2), "valid": None, "epochs": 1, "scheduler": None}
    toy.train(path, model=model, loss=lambda model, tokens: model(tokens, labels=tokens).loss, **job | options)
    return built[0]


def exported(run, name="out", **options):
    export(str(run), run.parent / name, hugging_face=True, **options)
    return run.parent / name


def load_model(folder):
    import transformers

    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


def assert_same_outputs(loaded, trained):
    torch.testing.assert_close(loaded.eval()(TOKENS).logits, trained.eval()(TOKENS).logits)


@pytest.fixture
def run(tmp_path):
    tune(tmp_path / "run", language_model, {"tokenizer": word_tokenizer()})
    return tmp_path / "run"


@pytest.mark.slow
def test_no_file_is_replaced_without_force(run, tmp_path):
    whole = files_in(exported(run, "whole"))
    assert {"config.json", "generation_config.json", "tokenizer.json"} < set(map(str, whole))
    for number, name in enumerate(whole):
        folder = tmp_path / str(number)
        (folder / name).parent.mkdir(parents=True)
        (folder / name).write_text("mine")
        with raises("file_exists", name, "--force"):
            exported(run, folder.name)
        assert files_in(folder) == {name: b"mine"}
        assert files_in(exported(run, folder.name, force=True)) == whole


@pytest.mark.slow
def test_files_have_ordinary_permissions_and_a_full_disk_changes_none(run, monkeypatch):
    earlier = os.umask(0o027)
    try:
        folder = exported(run)
    finally:
        os.umask(earlier)
    assert {stat.S_IMODE((folder / name).stat().st_mode) for name in files_in(folder)} == {0o640}

    def fail(path, tensors):
        raise OSError("No space left on device")

    (folder / "config.json").write_text("mine")
    before = files_in(folder)
    monkeypatch.setattr(tensor_file, "write", fail)
    with pytest.raises(OSError, match="No space"):
        exported(run, force=True)
    assert files_in(folder) == before


@pytest.mark.slow
@pytest.mark.parametrize("rival", ["adapter_config.json", "model.safetensors.index.json", "added_tokens.json"])
def test_files_that_a_loader_would_mix_in_are_refused(run, tmp_path, rival):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / rival).write_text("{}")
    with raises("rival_files", rival):
        exported(run, force=True)
    assert os.listdir(tmp_path / "out") == [rival]


@pytest.mark.slow
def test_a_run_cannot_name_a_file_outside_the_folder(run, tmp_path):
    manifest = Manifest.read(max(run.glob("bundles/step-*")))
    manifest.info["hugging_face"]["model"]["texts"]["../outside"] = "text"
    dataclasses.replace(manifest).write()
    with raises("unsafe_file_name", "../outside"):
        exported(run)
    assert not (tmp_path / "outside").exists()


@pytest.mark.slow
@pytest.mark.parametrize("damage", ["missing", "garbled"])
def test_the_ledger_is_not_needed(run, damage):
    whole = files_in(exported(run, "whole"))
    if damage == "missing":
        shutil.rmtree(run / "ledger")
    for file in run.glob("ledger/*"):
        file.write_bytes(b"\xff" * 99)
    assert files_in(exported(run)) == whole


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LlamaForCausalLM", {"tie_word_embeddings": True}),
        ("MixtralForCausalLM", {"num_local_experts": 2}),  # Its experts are fused in memory, and apart on the disk.
        ("GPTNeoXForCausalLM", {}),
    ],
)
def test_a_whole_model_is_stored_as_save_pretrained_would_and_can_start_a_run(tmp_path, name, options):
    trained = tune(tmp_path / "run", lambda: language_model(name, **options))
    trained.save_pretrained(tmp_path / "theirs")
    folder = exported(tmp_path / "run")
    ours, theirs = (safetensors.torch.load_file(each / "model.safetensors") for each in (folder, tmp_path / "theirs"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert_same_outputs(load_model(folder), trained)

    with toy.open_run(tmp_path / "second") as run:
        started, _ = run.prepare(rs.Model(language_model(name, **options), init=tmp_path / "theirs"))
    assert toy.same_bits(started.state_dict(), trained.state_dict())


@pytest.mark.slow
def test_a_folder_can_start_a_model_with_another_head(tmp_path):
    source = language_model("LlamaForSequenceClassification", num_labels=3)
    source.save_pretrained(tmp_path / "labels")
    source.model.save_pretrained(tmp_path / "trunk")  # Its names lack the prefix "model.".

    def start(init):
        return rs.Model(language_model("LlamaForSequenceClassification"), init=init).build(is_first_start=True)

    with raises("init_shape", "score.weight", "(3, 8)"):
        start(tmp_path / "labels")
    for init in tmp_path / "trunk", rs.Weights(tmp_path / "labels", exclude="score"):
        built = start(init)
        assert "Left as built: score.weight." in built.notes[0]
        assert torch.equal(built.given["model.embed_tokens.weight"](), source.model.embed_tokens.weight)


@pytest.mark.slow
def test_configs_are_as_the_steps_found_them(tmp_path):
    language_model().bfloat16().save_pretrained(tmp_path / "base")
    with toy.open_run(tmp_path / "run") as run:
        model = load_model(tmp_path / "base").float()
        run.prepare(torch.compile(model, backend="eager"), toy.adamw)
        model.config.id2label = {0: "no", 1: "yes"}
        model.generation_config.max_new_tokens = 7
        for step in run.steps(rs.Loader(TOKENS, batch_size=4)):
            for tokens in step:
                step.backward(model(tokens, labels=tokens).loss)
            step.update()
    loaded = load_model(exported(tmp_path / "run"))
    assert loaded.config.architectures == ["LlamaForCausalLM"]
    assert loaded.config.id2label == {0: "no", 1: "yes"}
    assert loaded.generation_config.max_new_tokens == 7
    assert_same_outputs(loaded, model)


@pytest.mark.slow
def test_a_whole_model_with_a_part_left_out_is_refused(tmp_path):
    tune(tmp_path / "run", language_model, {"freeze": "lm_head", "leave_out": "lm_head"})
    with raises("left_out_tensor", "lm_head.weight", "leave_out"):
        exported(tmp_path / "run")


@pytest.fixture
def base(tmp_path):
    language_model().save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def with_lora(model, **options):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=2, **{"target_modules": ["q_proj"]} | options))


def load_adapter(model, folder):
    import peft

    return peft.PeftModel.from_pretrained(model, folder)


@pytest.mark.slow
@pytest.mark.parametrize("is_resized", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"target_modules": ["embed_tokens", "v_proj"], "use_dora": True},
        {"trainable_token_indices": [1, 2]},
        {"init_lora_weights": "pissa_niter_1"},
    ],
    ids=str,
)
def test_an_adapter_gives_the_trained_outputs(tmp_path, base, options, is_resized):
    def fresh():
        model = load_model(base)
        if is_resized:
            model.resize_token_embeddings(14, mean_resizing=False)  # Each time with other new rows.
        return model

    def build():
        model = with_lora(fresh(), **options)
        model.base_model.model.model.norm.requires_grad_(True)
        return model

    trained = tune(tmp_path / "run", build)
    folder = exported(tmp_path / "run")
    assert_same_outputs(load_adapter(fresh(), folder), trained)
    if not options:
        keys = safetensors.torch.load_file(folder / "adapter_model.safetensors")
        assert len(keys) == (5 if is_resized else 3)  # Nothing that the base has already.


@pytest.mark.slow
def test_an_adapter_keeps_the_initialisation_of_its_first_start(tmp_path, base):
    with toy.preempted():
        tune(tmp_path / "run", lambda: with_lora(load_model(base), init_lora_weights="pissa"), stop_at=1)
    trained = tune(tmp_path / "run", lambda: with_lora(load_model(base)))
    assert_same_outputs(load_adapter(load_model(base), exported(tmp_path / "run")), trained)


@pytest.mark.slow
def test_an_adapter_that_transformers_added_can_be_exported_and_start_a_run(tmp_path, base):
    import peft

    def build():
        model = load_model(base)
        model.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"]))
        return model

    trained = tune(tmp_path / "run", build)
    folder = exported(tmp_path / "run")
    assert_same_outputs(load_adapter(load_model(base), folder), trained)
    with toy.open_run(tmp_path / "second") as run:
        started, _ = run.prepare(rs.Model(with_lora(load_model(base)), init=folder))
    assert_same_outputs(started, trained)


@pytest.mark.slow
def test_prompts_are_exported_unless_peft_must_compute_them(tmp_path, base):
    import peft

    options = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 2}
    trained = tune(tmp_path / "run", lambda: peft.get_peft_model(load_model(base), peft.PromptTuningConfig(**options)))
    assert_same_outputs(load_adapter(load_model(base), exported(tmp_path / "run")), trained)

    encoder = peft.PromptEncoderConfig(encoder_hidden_size=4, **options)
    tune(tmp_path / "encoded", lambda: peft.get_peft_model(load_model(base), encoder))
    with raises("adapter_not_exportable", "prompt_embeddings"):
        exported(tmp_path / "encoded", "refused")


def tune_on_engine(folder, engine):
    setup = {"tokenizer": word_tokenizer()}
    for name, build in {"whole": language_model, "lora": lambda: with_lora(load_model(folder / "base"))}.items():
        toy.with_stops(tune, folder / name, build, setup, run={"engine": engine}, stop_at=1)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["fsdp", rs.DeepSpeed(stage=3)], ids=str)
def test_on_sharded_engines(tmp_path, base, engine):
    on_ranks(2, tune_on_engine, tmp_path, engine)
    whole = load_model(exported(tmp_path / "whole", "model"))
    adapted = load_adapter(load_model(base), exported(tmp_path / "lora", "adapter"))
    assert whole.config.architectures == ["LlamaForCausalLM"]
    assert toy.same_bits(whole.state_dict(), rs.read(tmp_path / "whole").weights())
    assert toy.same_bits(adapted.state_dict(), rs.read(tmp_path / "lora").weights())
    assert (tmp_path / "adapter/tokenizer.json").exists()


@pytest.mark.slow
def test_a_tokenizer_is_stored_once_checked_and_forked(tmp_path):
    import transformers

    used = word_tokenizer()
    used(["grüß dich", "dich"], padding=True, truncation=True, max_length=1)
    job = {"keep_last": 9, "save_every": 1}
    tune(tmp_path / "unbroken", language_model, {"tokenizer": word_tokenizer()}, **job)
    with toy.preempted():
        tune(tmp_path / "run", language_model, {"tokenizer": used}, stop_at=1, **job)
    tune(tmp_path / "run", language_model, **job)
    assert toy.outcome(tmp_path / "run") == toy.outcome(tmp_path / "unbroken")
    (stored,) = [name for name, data in files_in(tmp_path / "run").items() if b"dich" in data]

    rs.fork(tmp_path / "run", tmp_path / "fork")
    loaded = transformers.AutoTokenizer.from_pretrained(exported(tmp_path / "fork"))
    assert loaded("grüß dich").input_ids == [1, 2]
    assert loaded.chat_template == used.chat_template

    file = tmp_path / "run" / stored
    file.write_bytes(file.read_bytes().replace(b"dich", b"mich"))
    with pytest.raises(rs.DamagedBundle):
        exported(tmp_path / "run", "damaged")


@pytest.mark.slow
def test_the_weights_that_a_break_leaves_are_exported_with_the_tokenizer(tmp_path):
    with toy.open_run(tmp_path / "run") as run:
        model, _ = run.prepare(rs.Model(language_model, tokenizer=word_tokenizer()), toy.adamw)
        for step in run.steps(rs.Loader(TOKENS, batch_size=2), save_every=2):
            for tokens in step:
                step.backward(model(tokens, labels=tokens).loss)
            step.update()
            if step.number == 3:
                break
    folder = exported(tmp_path / "run")
    assert_same_outputs(load_model(folder), model)
    assert (folder / "tokenizer.json").exists()
