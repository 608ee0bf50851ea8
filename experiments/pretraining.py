"""Pretraining a small Llama on packed text from Parquet files, which may be in an object store.

python experiments/pretraining.py --out runs/pretraining --resume --data corpus
torchrun --nproc-per-node 2 experiments/pretraining.py --out runs/pretraining --resume --data s3://bucket/corpus

The folder needs train-*.parquet and valid-*.parquet, each with a column "text". If it has none, Python's own
documentation of its language is written there first.
"""

import argparse
import pydoc_data.topics
from typing import Any

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from numpy.typing import NDArray
from transformers import LlamaConfig, LlamaForCausalLM

import resumable as rs

END_OF_TEXT = 256  # After the 256 bytes.
TRAINING_FILES = 8
VALID_EVERY = 40  # One document in this many is held out.


def write_corpus(folder: str) -> None:
    """Write the paragraphs of Python's language reference, unless the folder has a corpus."""
    store, path = fsspec.url_to_fs(folder)
    if store.glob(f"{path}/valid-*.parquet"):
        return
    paragraphs = (text.strip() for topic in pydoc_data.topics.topics.values() for text in topic.split("\n\n"))
    documents = list(dict.fromkeys(filter(None, paragraphs)))  # Without repeats, so that none held out is trained on.
    held_out = documents[::VALID_EVERY]
    del documents[::VALID_EVERY]
    files = {f"train-{number}": documents[number::TRAINING_FILES] for number in range(TRAINING_FILES)}
    files["valid-0"] = held_out  # Last, as it marks the corpus as whole.
    store.makedirs(path, exist_ok=True)
    for name, texts in files.items():
        with store.open(f"{path}/{name}.parquet", "wb") as file:
            pq.write_table(pa.table({"text": texts}), file)


def tokenize(record: dict[str, Any]) -> NDArray[np.int64]:
    return np.array([*record["text"].encode(), END_OF_TEXT])


def parse_arguments() -> argparse.Namespace:
    parser = rs.argument_parser(__doc__)
    parser.add_argument("--data", type=str, default="corpus", help="a folder or a URL")
    parser.add_argument("--max-steps", type=int, default=600)
    parser.add_argument("--context", type=int, default=128, help="the tokens in a packed row")
    parser.add_argument("--packing", choices=["best_fit", "concatenate"], default="best_fit")
    parser.add_argument("--batch-size", type=int, default=2, help="the rows in a micro-batch")
    parser.add_argument("--micro-batches", type=int, default=6, help="in a step, after the ramp")
    parser.add_argument("--ramp-steps", type=int, default=50, help="so many steps have half the micro-batches")
    parser.add_argument("--width", type=int, default=64, help="a multiple of 8")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--save-every", default="auto", help="steps, or a time")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()

    def loader(split: str) -> rs.Loader:
        documents = rs.Shards(f"{args.data}/{split}-*.parquet", tokenize, columns=["text"])
        rows = rs.pack(documents, args.context, method=args.packing)
        return rs.Loader(rows, batch_size=args.batch_size, num_workers=args.workers)

    # Under the elastic engine, the bits do not depend on the number of ranks.
    with rs.Run(
        args.out,
        seed=args.seed,
        seeds=args.seeds,
        config=args,
        resume=args.resume,
        may_change=args.may_change,
        engine="elastic",
    ) as run:
        if run.rank == 0:
            write_corpus(args.data)
        if run.ranks > 1:
            torch.distributed.barrier()
        sizes: dict[str, Any] = {"hidden_size": args.width, "intermediate_size": 3 * args.width}
        config = LlamaConfig(vocab_size=END_OF_TEXT + 1, num_hidden_layers=args.layers, num_attention_heads=4, **sizes)
        run.fit(
            LlamaForCausalLM(config),
            lambda model, batch: model(**batch),
            optimizer=lambda model: torch.optim.AdamW(model.parameters(), 5e-3),
            scheduler=lambda optimizer: rs.optim.WarmupLR(optimizer, 50),
            train=loader("train"),
            valid=loader("valid"),
            max_steps=args.max_steps,
            validate_every=100,
            micro_batches={0: max(1, args.micro_batches // 2), args.ramp_steps: args.micro_batches},
            clip_norm=1.0,
            save_every=args.save_every,
        )


if __name__ == "__main__":
    main()
