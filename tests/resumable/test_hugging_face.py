"""A Hugging Face `.loss` is weighted by the labels behind it. The models are tiny, and built without a download."""

import pytest
import torch

import resumable as rs
from tests.support import toy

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
