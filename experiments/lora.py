"""LoRA on a frozen language model, which the run stores only once. Needs transformers and peft.

python -m experiments.lora --out runs/lora --resume
resumable export runs/lora adapter --hugging-face --which best

It learns the style of docstrings. A second validation set, from the language reference, shows what carries over.
"""

import functools
from pydoc_data.topics import topics
from typing import Any

import peft
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

import resumable as rs
from experiments.language_model import docstrings
from samplers import DistributedDynamicBatchSampler


def collate(texts: list[list[int]]) -> dict[str, torch.Tensor]:
    labels = pad_sequence([torch.tensor(text) for text in texts], batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels >= 0, "labels": labels}


def main() -> None:
    parser = rs.argument_parser(__doc__)
    parser.add_argument("--base", type=str, default="distilbert/distilgpt2", help="a model's name or folder")
    parser.add_argument("--lora.rank", type=int, default=4)
    parser.add_argument("--lora.init", type=str, default="gaussian", help='or "pissa"')
    parser.add_argument("--lr", type=float, default=2e-3)
    parser.add_argument("--max-steps", type=int, default=100)
    parser.add_argument("--max-tokens", type=int, default=256, help="in a micro-batch, padding included")
    parser.add_argument("--valid-size", type=int, default=40, help="paragraphs in each validation set")
    parser.add_argument("--validate-every", type=int, default=25)
    args = parser.parse_args()
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(args.base)

    def encoded(paragraphs: list[str]) -> list[list[int]]:
        texts = list(dict.fromkeys(" ".join(text.split()) for text in paragraphs if len(text.split()) >= 8))
        return tokenizer(texts, truncation=True, max_length=64)["input_ids"]

    def loader(texts: list[list[int]]) -> rs.Loader:
        sampler = DistributedDynamicBatchSampler([len(text) for text in texts], args.max_tokens)
        return rs.Loader(texts, sampler, collate_fn=collate)

    own, reference = encoded(docstrings()), encoded([text for page in topics.values() for text in page.split("\n\n")])
    spread = [slice(None, None, len(texts) // args.valid_size) for texts in (own, reference)]
    valid = {"docstrings": loader(own[spread[0]]), "reference": loader(reference[spread[1]])}
    del own[spread[0]]

    with rs.Run(
        args.out, seed=args.seed, seeds=args.seeds, config=args, resume=args.resume, may_change=args.may_change
    ) as run:
        lora = peft.LoraConfig(
            task_type="CAUSAL_LM", r=args.lora.rank, lora_dropout=0.05, init_lora_weights=args.lora.init
        )
        run.fit(
            peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(args.base), lora),
            lambda model, batch: model(**batch),
            optimizer=lambda model: torch.optim.AdamW(rs.optim.groups(model, 0.01), args.lr),
            scheduler=functools.partial(rs.optim.CosineWarmup, warmup=0.05),
            train=loader(own),
            valid=valid,
            validate_every=args.validate_every,
            max_steps=args.max_steps,
            clip_norm=1.0,
        )


if __name__ == "__main__":
    main()
