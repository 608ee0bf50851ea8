"""Batch-inference style: no training, Monte Carlo dropout under no_grad, one JSON line per sample."""

import argparse
import json
import os
import time
from collections import Counter

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from tqdm import tqdm

LABELS = ["negative", "neutral", "positive"]
MC_SAMPLES = 3


def load_examples(n=38):
    return [{"id": f"doc-{i:03d}", "tokens": torch.randint(1, 50, (3 + i % 5,)), "label": i % 3} for i in range(n)]


def load_model():
    model = nn.Sequential(nn.EmbeddingBag(50, 12, padding_idx=0), nn.Dropout(0.2), nn.Linear(12, len(LABELS)))
    model.eval()
    model[1].train()  # dropout stays on, for the uncertainty estimate
    return model


def collate(examples):
    return {
        "ids": [e["id"] for e in examples],
        "tokens": pad_sequence([e["tokens"] for e in examples], batch_first=True),
        "labels": [e["label"] for e in examples],
    }


def main(args):
    os.makedirs(args.out, exist_ok=True)
    torch.manual_seed(0)
    model = load_model()
    loader = DataLoader(load_examples(), batch_size=args.batch_size, collate_fn=collate)
    pred_file = os.path.join(args.out, "predictions.jsonl")

    n_seen = n_correct = 0
    counts = Counter()
    all_probs = []
    tic = time.perf_counter()
    with open(pred_file, "w", encoding="utf-8") as fout, torch.no_grad():
        for batch in tqdm(loader, desc="predicting"):
            draws = torch.stack([model(batch["tokens"]).softmax(-1) for _ in range(MC_SAMPLES)])
            probs, spread = draws.mean(0), draws.std(0)
            all_probs.append(probs)
            for j, doc_id in enumerate(batch["ids"]):
                pred = probs[j].argmax().item()
                record = {
                    "id": doc_id,
                    "prediction": LABELS[pred],
                    "confidence": round(probs[j, pred].item(), 5),
                    "std": round(spread[j, pred].item(), 5),
                }
                fout.write(json.dumps(record) + "\n")
                counts[LABELS[pred]] += 1
                n_correct += pred == batch["labels"][j]
                n_seen += 1
    print(f"{n_seen} samples in {time.perf_counter() - tic:.2f}s, accuracy {n_correct / n_seen:.3f}")

    with open(pred_file, encoding="utf-8") as fin:
        text = fin.read()
    results = {
        "weights": dict(model.state_dict()),
        "predictions": text,
        "probs": torch.cat(all_probs),
        "counts": dict(counts),
        "n_seen": n_seen,
        "n_correct": n_correct,
    }
    torch.save(results, os.path.join(args.out, "result.pt"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", default="predictions")
    parser.add_argument("--batch_size", type=int, default=4)
    main(parser.parse_args())
