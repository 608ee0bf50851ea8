"""Accelerate "no trainer" style: prepare(), accumulate(), gather_for_metrics() and a hand-updated progress bar."""

import argparse
import math
import os

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader
from tqdm.auto import tqdm


class SequenceClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embeddings = nn.Embedding(30, 8)
        self.encoder = nn.GRU(8, 8, batch_first=True)
        self.classifier = nn.Sequential(nn.Dropout(0.2), nn.Linear(8, 2))

    def forward(self, input_ids, labels):
        hidden, _ = self.encoder(self.embeddings(input_ids))
        logits = self.classifier(hidden.mean(1))
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


def make_examples(n):
    return [{"input_ids": ids, "labels": int(ids[0] >= 15)} for ids in torch.randint(30, (n, 5))]


def parse_args():
    parser = argparse.ArgumentParser(description="Train a small sequence classifier with Accelerate.")
    parser.add_argument("--out", type=str, default="output", help="Where to store the final model.")
    parser.add_argument("--num_train_epochs", type=int, default=2, help="Number of passes over the data.")
    parser.add_argument("--total_batch_size", type=int, default=6, help="Batch size over all processes.")
    parser.add_argument("--seed", type=int, default=42, help="Seed for reproducible training.")
    return parser.parse_args()


def main():
    args = parse_args()
    use_gpu = torch.cuda.is_available() and "WORLD_SIZE" not in os.environ
    accelerator = Accelerator(
        cpu=not use_gpu, mixed_precision="bf16" if use_gpu else None, gradient_accumulation_steps=2
    )
    os.makedirs(args.out, exist_ok=True)
    set_seed(args.seed)

    batch_size = args.total_batch_size // accelerator.num_processes
    train_dataloader = DataLoader(make_examples(30), shuffle=True, batch_size=batch_size)
    eval_dataloader = DataLoader(make_examples(11), batch_size=batch_size)

    model = SequenceClassifier()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    # The prepared scheduler takes one step for each process at every update.
    batches_per_epoch = len(train_dataloader) / accelerator.num_processes
    max_train_steps = args.num_train_epochs * math.ceil(batches_per_epoch / accelerator.gradient_accumulation_steps)
    lr_scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, max_train_steps * accelerator.num_processes)

    model, optimizer, train_dataloader, lr_scheduler = accelerator.prepare(
        model, optimizer, train_dataloader, lr_scheduler
    )
    eval_dataloader = accelerator.prepare(eval_dataloader)

    progress_bar = tqdm(range(max_train_steps), disable=not accelerator.is_local_main_process)
    completed_steps = 0
    best_metric = None
    learning_rates, epoch_logs = [], []

    for epoch in range(args.num_train_epochs):
        model.train()
        total_loss = 0
        for batch in train_dataloader:
            with accelerator.accumulate(model):
                loss = model(**batch)["loss"]
                total_loss += loss.detach().float()
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                lr_scheduler.step()
                optimizer.zero_grad()

            if accelerator.sync_gradients:
                progress_bar.update(1)
                completed_steps += 1
                learning_rates.append(lr_scheduler.get_last_lr()[0])

        model.eval()
        matches = []
        for batch in eval_dataloader:
            with torch.no_grad():
                predictions = model(**batch)["logits"].argmax(dim=-1)
            predictions, references = accelerator.gather_for_metrics((predictions, batch["labels"]))
            matches.append(predictions == references)
        accuracy = torch.cat(matches).float().mean().item()
        if best_metric is None or accuracy > best_metric:
            best_metric = accuracy
        epoch_logs.append(
            {"epoch": epoch, "train_loss": total_loss.item() / len(train_dataloader), "accuracy": accuracy}
        )
        accelerator.print(epoch_logs[-1])

    progress_bar.close()
    results = {
        "weights": dict(accelerator.unwrap_model(model).state_dict()),
        "completed_steps": completed_steps,
        "best_metric": best_metric,
        "learning_rates": learning_rates,
        "epoch_logs": epoch_logs,
    }
    name = f"result{accelerator.process_index}.pt" if accelerator.num_processes > 1 else "result.pt"
    torch.save(results, os.path.join(args.out, name))
    accelerator.wait_for_everyone()
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
