"""Transfer-learning style: pretrain a denoising autoencoder, then fine-tune with a frozen and later thawed encoder."""

import argparse
import logging
import os
from collections import OrderedDict, defaultdict

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

log = logging.getLogger("transfer")
device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def make_data(n, mixing):
    latent = torch.randn(n, 3)
    return (latent @ mixing + 0.1 * torch.randn(n, 10)).to(device), latent.argmax(1).to(device)


def pretrain(encoder, decoder, loader, epochs, history):
    optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], lr=1e-2)
    for epoch in range(epochs):
        total = 0.0
        for x, _ in loader:
            keep = torch.rand_like(x) > 0.25
            loss = F.mse_loss(decoder(encoder(x * keep)), x)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item() * len(x)
        history["pretrain_loss"].append(total / len(loader.dataset))
        log.info("pretrain epoch %d: %.4f", epoch, history["pretrain_loss"][-1])


def main():
    p = argparse.ArgumentParser()
    p.add_argument("--out", default="exp")
    p.add_argument("--pretrain-epochs", type=int, default=2)
    p.add_argument("--finetune-epochs", type=int, default=3)
    p.add_argument("--unfreeze-at", type=int, default=1)
    args = p.parse_args()
    os.makedirs(args.out, exist_ok=True)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    torch.manual_seed(3)

    mixing = torch.randn(3, 10)
    unlabeled = DataLoader(TensorDataset(*make_data(24, mixing)), batch_size=8, shuffle=True)
    labeled = DataLoader(TensorDataset(*make_data(12, mixing)), batch_size=6, shuffle=True)
    x_test, y_test = make_data(20, mixing)
    history = defaultdict(list)

    # Stage 1: self-supervised pretraining
    encoder = nn.Sequential(nn.Linear(10, 16), nn.GELU(), nn.Dropout(0.1), nn.Linear(16, 6)).to(device)
    decoder = nn.Linear(6, 10).to(device)
    pretrain(encoder, decoder, unlabeled, args.pretrain_epochs, history)

    encoder.eval()
    with torch.no_grad():
        recon_error = F.mse_loss(decoder(encoder(x_test)), x_test).item()
    log.info("held-out reconstruction error: %.4f", recon_error)
    encoder_path = os.path.join(args.out, "encoder.pt")
    torch.save(encoder.state_dict(), encoder_path)

    # Stage 2: linear probe first, everything later
    for param in encoder.parameters():
        param.requires_grad = False
    model = nn.Sequential(OrderedDict(encoder=encoder, drop=nn.Dropout(0.2), head=nn.Linear(6, 3))).to(device)
    optimizer = torch.optim.SGD(model.head.parameters(), lr=0.1, momentum=0.9)

    best = {"acc": -1.0, "epoch": -1}
    for epoch in range(args.finetune_epochs):
        if epoch == args.unfreeze_at:
            log.info("unfreezing the encoder")
            for param in encoder.parameters():
                param.requires_grad = True
            optimizer.add_param_group({"params": encoder.parameters(), "lr": 0.01})

        model.train()
        for x, y in labeled:
            loss = F.cross_entropy(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            history["finetune_loss"].append(loss.item())

        model.eval()
        with torch.no_grad():
            acc = (model(x_test).argmax(1) == y_test).float().mean().item()
        history["test_acc"].append(acc)
        if acc > best["acc"]:
            best.update(acc=acc, epoch=epoch)
        log.info("finetune epoch %d: accuracy %.3f", epoch, acc)

    results = {
        "weights": dict(model.state_dict()),
        "decoder": dict(decoder.state_dict()),
        "pretrained_encoder": dict(torch.load(encoder_path)),
        "recon_error": recon_error,
        "history": dict(history),
        "best": best,
        "lrs": [group["lr"] for group in optimizer.param_groups],
    }
    torch.save(results, os.path.join(args.out, "result.pt"))


if __name__ == "__main__":
    main()
