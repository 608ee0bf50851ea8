"""Object-oriented style: a Trainer that keeps its state on self, with early stopping and a CSV log."""

import argparse
import csv
import os
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchmetrics import MeanMetric
from torchmetrics.classification import BinaryAccuracy, BinaryAUROC


@dataclass
class Config:
    max_epochs: int = 20
    batch_size: int = 8
    lr: float = 1e-3
    patience: int = 2
    min_delta: float = 0.05
    seed: int = 7


class EarlyStopper:
    def __init__(self, patience: int, min_delta: float) -> None:
        self.patience = patience
        self.min_delta = min_delta
        self.best = float("inf")
        self.counter = 0

    def __call__(self, value: float) -> bool:
        if value < self.best - self.min_delta:
            self.best = value
            self.counter = 0
        else:
            self.counter += 1
        return self.counter >= self.patience


class Trainer:
    def __init__(self, model: nn.Module, dataset: TensorDataset, config: Config, log_path: Path) -> None:
        self.config = config
        self.device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
        self.model = model.to(self.device)
        train_set, val_set = random_split(dataset, [24, 16])
        self.train_loader = DataLoader(train_set, batch_size=config.batch_size, shuffle=True)
        self.val_loader = DataLoader(val_set, batch_size=len(val_set))

        self.criterion = nn.BCEWithLogitsLoss()
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=config.lr)
        self.scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(
            self.optimizer, factor=0.5, patience=0, threshold=0.05
        )
        self.stopper = EarlyStopper(config.patience, config.min_delta)
        self.train_loss = MeanMetric().to(self.device)
        self.train_acc = BinaryAccuracy().to(self.device)
        self.val_auroc = BinaryAUROC().to(self.device)

        self.epoch = 0
        self.iteration = 0
        self.stopped_early = False
        self.history = {"train_loss": [], "train_acc": [], "val_loss": [], "val_auroc": []}
        self.log_file = log_path.open("w", newline="")
        self.writer = csv.writer(self.log_file)
        self.writer.writerow(["epoch", "iteration", "loss", "lr"])

    def fit(self) -> None:
        try:
            for epoch in range(1, self.config.max_epochs + 1):
                self.epoch = epoch
                self._train_epoch()
                val_loss = self._validate()
                self.scheduler.step(val_loss)
                self.log_file.flush()
                if self.stopper(val_loss):
                    print(f"No progress for {self.stopper.counter} epochs, stopping after epoch {epoch}")
                    self.stopped_early = True
                    break
        finally:
            self.log_file.close()

    def _train_epoch(self) -> None:
        self.model.train()
        self.train_loss.reset()
        self.train_acc.reset()
        for batch in self.train_loader:
            loss = self._train_step(batch)
            self.iteration += 1
            self.writer.writerow([self.epoch, self.iteration, f"{loss:.6f}", self.optimizer.param_groups[0]["lr"]])
        self.history["train_loss"].append(self.train_loss.compute().item())
        self.history["train_acc"].append(self.train_acc.compute().item())

    def _train_step(self, batch: list[torch.Tensor]) -> float:
        features, target = (t.to(self.device) for t in batch)
        logits = self.model(features).squeeze(1)
        loss = self.criterion(logits, target.float())
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.train_loss.update(loss.detach())
        self.train_acc.update(logits.detach().sigmoid(), target)
        return loss.item()

    @torch.inference_mode()
    def _validate(self) -> float:
        self.model.eval()
        total = 0.0
        for features, target in self.val_loader:
            features, target = features.to(self.device), target.to(self.device)
            logits = self.model(features).squeeze(1)
            total += self.criterion(logits, target.float()).item()
            self.val_auroc.update(logits.sigmoid(), target)
        self.history["val_loss"].append(total / len(self.val_loader))
        self.history["val_auroc"].append(self.val_auroc.compute().item())
        self.val_auroc.reset()
        return self.history["val_loss"][-1]


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", type=Path, default=Path("runs"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)

    config = Config()
    torch.manual_seed(config.seed)
    features = torch.randn(40, 6)
    dataset = TensorDataset(features, (features[:, 0] + features[:, 1] > 0).long())
    model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Dropout(0.3), nn.Linear(16, 1))

    trainer = Trainer(model, dataset, config, args.out / "log.csv")
    trainer.fit()

    results = {
        "weights": dict(trainer.model.state_dict()),
        "epoch": trainer.epoch,
        "iteration": trainer.iteration,
        "stopped_early": int(trainer.stopped_early),
        "best_val_loss": trainer.stopper.best,
        "bad_epochs": trainer.stopper.counter,
        "lr": trainer.optimizer.param_groups[0]["lr"],
        "history": trainer.history,
        "csv": (args.out / "log.csv").read_text(),
    }
    torch.save(results, os.path.join(args.out, "result.pt"))


if __name__ == "__main__":
    main()
