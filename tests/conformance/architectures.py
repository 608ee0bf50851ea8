"""Tiny random instances of transformers' architectures, with their dropout, masking and layer drop left on."""

import functools

import torch
import transformers

from tests.conformance.harness import Case, Job

SAMPLE = {"llama, dynamic RoPE", "mixtral", "wav2vec2", "resnet"}
SMALL = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
DECODER = SMALL | {"num_key_value_heads": 2, "head_dim": 8}
EXPERTS = DECODER | {"num_experts_per_tok": 2, "output_router_logits": True}
TWO_STACKS = {"vocab_size": 32, "d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 16}
TWO_STACKS |= {"decoder_ffn_dim": 16, "encoder_attention_heads": 2, "decoder_attention_heads": 2}
TWO_STACKS |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
T5 = {
    "vocab_size": 32,
    "d_model": 16,
    "d_ff": 16,
    "d_kv": 8,
    "num_layers": 2,
    "num_heads": 2,
    "decoder_start_token_id": 0,
}
SPEECH = SMALL | {"conv_dim": [8, 8], "conv_stride": [4, 2], "conv_kernel": [8, 4], "mask_time_length": 2}
SPEECH |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2, "mask_time_prob": 0.2, "layerdrop": 0.3}
PATCHES = SMALL | {"image_size": 16, "patch_size": 4, "hidden_dropout_prob": 0.1}
DYNAMIC_ROPE = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}

CAUSAL = {
    "gpt2": SMALL,
    "llama": DECODER,
    "llama, dynamic RoPE": DECODER | {"max_position_embeddings": 6, "rope_parameters": DYNAMIC_ROPE},
    "mistral": DECODER | {"sliding_window": 4},
    "qwen3": DECODER,
    "gemma2": DECODER,
    "phi3": DECODER,
    "gpt_neox": SMALL | {"hidden_size": 32},
    "opt": SMALL | {"ffn_dim": 16, "word_embed_proj_dim": 16, "layerdrop": 0.3},
    "bloom": SMALL,
    "falcon": SMALL,
    "mamba": SMALL | {"state_size": 4},
    "rwkv": SMALL | {"attention_hidden_size": 16, "rescale_every": 1},
    "xglm": SMALL | {"ffn_dim": 16},
}
CAUSAL_EXPERTS = {
    "mixtral": EXPERTS | {"num_local_experts": 4, "router_jitter_noise": 0.1},
    "qwen3_moe": EXPERTS | {"num_experts": 4, "moe_intermediate_size": 16},
    "olmoe": EXPERTS | {"num_experts": 4},
    "granitemoe": EXPERTS | {"num_local_experts": 4},
}
MASKED = {"bert": SMALL, "roberta": SMALL, "deberta-v2": SMALL, "albert": SMALL | {"embedding_size": 8}}
MASKED |= {"modernbert": SMALL | {"cls_token_id": 1, "sep_token_id": 2}}
SEQUENCE_TO_SEQUENCE = {"t5": T5, "bart": TWO_STACKS, "m2m_100": TWO_STACKS | {"max_position_embeddings": 4}}
SWITCH = {"switch_transformers": T5 | {"num_experts": 4, "num_decoder_layers": 2, "num_sparse_encoder_layers": 1}}
CTC = dict.fromkeys(["wav2vec2", "hubert", "wavlm"], SPEECH)
CTC["wav2vec2-conformer"] = SPEECH | {"position_embeddings_type": "rotary", "conv_depthwise_kernel_size": 3}
WHISPER = {
    "whisper": TWO_STACKS
    | {"num_mel_bins": 8, "max_source_positions": 10, "apply_spec_augment": True, "mask_time_length": 2}
}
VISION = {
    "vit": PATCHES,
    "beit": PATCHES | {"use_relative_position_bias": True},
    "dinov2": PATCHES | {"drop_path_rate": 0.2},
    "swin": {
        "image_size": 16,
        "patch_size": 2,
        "embed_dim": 8,
        "depths": [2, 1],
        "num_heads": [1, 2],
        "window_size": 2,
    },
    "resnet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
    "convnext": {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1], "drop_path_rate": 0.2},
    "mobilenet_v2": {"image_size": 16, "depth_multiplier": 0.1},
}


def _drawn(function, *arguments):
    return function(*arguments, generator=torch.Generator().manual_seed(0))


def texts():
    return [{"input_ids": row, "labels": row} for row in _drawn(torch.randint, 3, 32, (16, 12))]


def shortened(model, batch):
    """Training lengths vary, and validation's are the longest, so that tables and caches grow on the way."""
    length = int(torch.randint(4, 11, ())) if model.training else None
    return model(**{name: rows[:, :length].contiguous() for name, rows in batch.items()})


def whole(model, batch):
    return model(**batch)


def sounds(key="input_values", shape=(200,)):
    labels = _drawn(torch.randint, 3, 32, (16, 3))
    return [{key: sound, "labels": text} for sound, text in zip(_drawn(torch.randn, 16, *shape), labels, strict=True)]


def images():
    return [
        {"pixel_values": image, "labels": number % 2} for number, image in enumerate(_drawn(torch.randn, 16, 3, 16, 16))
    ]


FAMILIES = [
    ("language", CAUSAL, "AutoModelForCausalLM", texts, shortened),
    ("language", MASKED, "AutoModelForMaskedLM", texts, shortened),
    ("language", SEQUENCE_TO_SEQUENCE, "AutoModelForSeq2SeqLM", texts, shortened),
    ("mixtures of experts", CAUSAL_EXPERTS, "AutoModelForCausalLM", texts, shortened),
    ("mixtures of experts", SWITCH, "AutoModelForSeq2SeqLM", texts, shortened),
    ("speech", CTC, "AutoModelForCTC", sounds, whole),
    ("speech", WHISPER, "AutoModelForSpeechSeq2Seq", functools.partial(sounds, "input_features", (8, 20)), whole),
    ("vision", VISION, "AutoModelForImageClassification", images, whole),
]


def cases():
    return [
        Case(f"transformers: {field}", name, _job(name, options, head, data, loss), name in SAMPLE)
        for field, configs, head, data, loss in FAMILIES
        for name, options in configs.items()
    ]


def _job(name, options, head, data, loss):
    def build():
        config = transformers.AutoConfig.for_model(name.partition(",")[0], **options)
        return getattr(transformers, head).from_config(config)

    return Job(model=build, make_loss=lambda run: loss, data=data)
