"""Kaggle style: k-fold cross-validation on numpy arrays, with a new model per fold and out-of-fold predictions."""

import argparse
import gc
import os

import numpy as np
import torch
from torch import nn


class CFG:
    seed = 2024
    n_folds = 3
    epochs = 2
    bs = 10
    lr = 2e-2


ap = argparse.ArgumentParser()
ap.add_argument("--out", default="working")
args = ap.parse_args()
os.makedirs(args.out, exist_ok=True)

device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
rng = np.random.default_rng(CFG.seed)
torch.manual_seed(CFG.seed)

X = rng.normal(size=(30, 5))
y = X @ rng.normal(size=5) + 0.1 * rng.normal(size=30)
fold_id = rng.permutation(len(X)) % CFG.n_folds


def to_tensor(a):
    return torch.tensor(a, dtype=torch.float32, device=device)


def build_model():
    return nn.Sequential(nn.Linear(X.shape[1], 12), nn.SiLU(), nn.Dropout(0.1), nn.Linear(12, 1)).to(device)


oof = np.zeros(len(X))
scores, curves, fold_weights = [], [], []

for fold in range(CFG.n_folds):
    print(f"========== fold {fold} ==========")
    trn_idx, val_idx = np.where(fold_id != fold)[0], np.where(fold_id == fold)[0]
    mu, sd = X[trn_idx].mean(0), X[trn_idx].std(0)
    X_trn, X_val = (X[trn_idx] - mu) / sd, (X[val_idx] - mu) / sd
    y_trn = y[trn_idx]

    model = build_model()
    opt = torch.optim.AdamW(model.parameters(), lr=CFG.lr)
    best_rmse = np.inf
    curve = []

    for ep in range(CFG.epochs):
        model.train()
        order = rng.permutation(len(X_trn))
        batch_losses = []
        for start in range(0, len(order), CFG.bs):
            idx = order[start : start + CFG.bs]
            xb = to_tensor(X_trn[idx] + rng.normal(scale=0.05, size=X_trn[idx].shape))
            loss = nn.functional.mse_loss(model(xb)[:, 0], to_tensor(y_trn[idx]))
            opt.zero_grad()
            loss.backward()
            opt.step()
            batch_losses.append(loss.item())

        model.eval()
        with torch.no_grad():
            preds = model(to_tensor(X_val))[:, 0].cpu().numpy()
        rmse = np.sqrt(np.mean((preds - y[val_idx]) ** 2))
        curve.append(float(np.mean(batch_losses)))
        print(f"ep {ep}  loss {curve[-1]:.4f}  rmse {rmse:.4f}")
        if rmse < best_rmse:
            best_rmse = rmse
            oof[val_idx] = preds

    scores.append(float(best_rmse))
    curves.append(curve)
    fold_weights.append({k: v.cpu() for k, v in model.state_dict().items()})
    del model, opt
    gc.collect()

print(f"CV: {np.mean(scores):.4f} +/- {np.std(scores):.4f}")
results = {
    "weights": fold_weights,
    "scores": scores,
    "cv": float(np.mean(scores)),
    "curves": curves,
    "oof": torch.from_numpy(oof),
}
torch.save(results, os.path.join(args.out, "result.pt"))
