"""ImageNet recipe style: main/train_one_epoch/validate, meters, augmentation in workers, AMP and EMA."""

import argparse
import copy
import os
import random
import time

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

best_acc1 = 0.0
global_step = 0


class AverageMeter:
    def __init__(self):
        self.val = self.sum = self.avg = 0.0
        self.count = 0

    def update(self, val, n=1):
        self.val = val
        self.sum += val * n
        self.count += n
        self.avg = self.sum / self.count


class StripeImages(Dataset):
    def __init__(self, size, augment):
        self.targets = np.random.randint(0, 4, size)
        self.images = np.random.randn(size, 3, 8, 8).astype(np.float32)
        for image, target in zip(self.images, self.targets, strict=True):
            image[:, 2 * target] += 2
        self.augment = augment

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        image = torch.from_numpy(self.images[index])
        if self.augment:
            if random.random() < 0.5:
                image = image.flip(-1)
            image = image * np.random.uniform(0.8, 1.2)
            image = image + 0.05 * torch.randn_like(image)
        return image, int(self.targets[index])


class ModelEma:
    def __init__(self, model, decay):
        self.module = copy.deepcopy(model).eval().requires_grad_(False)
        self.decay = decay
        self.updates = 0

    @torch.no_grad()
    def update(self, model):
        self.updates += 1
        decay = min(self.decay, self.updates / (self.updates + 3))
        for average, current in zip(self.module.parameters(), model.parameters(), strict=True):
            average.lerp_(current, 1 - decay)


def train_one_epoch(loader, model, ema, criterion, optimizer, scaler, epoch, device, args):
    global global_step
    batch_time, losses, grad_norms = AverageMeter(), AverageMeter(), AverageMeter()
    model.train()
    optimizer.zero_grad()

    end = time.time()
    pbar = tqdm(enumerate(loader), total=len(loader), desc=f"Epoch {epoch}")
    for i, (images, target) in pbar:
        images = images.to(device, non_blocking=True)
        target = target.to(device, non_blocking=True)

        with torch.autocast(device.type, dtype=torch.float16):
            loss = criterion(model(images), target)
        scaler.scale(loss / args.accum_steps).backward()

        if (i + 1) % args.accum_steps == 0:
            scaler.unscale_(optimizer)
            grad_norm = nn.utils.clip_grad_norm_(model.parameters(), args.clip_grad)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            ema.update(model)
            global_step += 1
            if torch.isfinite(grad_norm):
                grad_norms.update(grad_norm.item())

        losses.update(loss.item(), images.size(0))
        batch_time.update(time.time() - end)
        end = time.time()
        pbar.set_postfix(loss=f"{losses.avg:.3f}", time=f"{batch_time.avg:.3f}")

    return {"loss": losses.avg, "grad_norm": grad_norms.avg}


@torch.no_grad()
def validate(loader, model, device):
    top1 = AverageMeter()
    model.eval()
    for images, target in loader:
        hits = model(images.to(device)).argmax(1) == target.to(device)
        top1.update(100 * hits.float().mean().item(), images.size(0))
    return top1.avg


def main():
    global best_acc1
    parser = argparse.ArgumentParser(description="Image classification training")
    parser.add_argument("--out", default="output", metavar="DIR")
    parser.add_argument("--epochs", default=2, type=int, metavar="N")
    parser.add_argument("-j", "--workers", default=2, type=int, metavar="N")
    parser.add_argument("--accum-steps", default=2, type=int, metavar="N")
    parser.add_argument("--clip-grad", default=1.0, type=float)
    parser.add_argument("--seed", default=0, type=int)
    args = parser.parse_args()
    os.makedirs(args.out, exist_ok=True)

    random.seed(args.seed)
    np.random.seed(args.seed)
    torch.manual_seed(args.seed)
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")

    train_loader = DataLoader(StripeImages(24, augment=True), batch_size=4, shuffle=True, num_workers=args.workers)
    val_loader = DataLoader(StripeImages(16, augment=False), batch_size=16)

    model = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.ReLU(), nn.Flatten(), nn.Dropout(0.2), nn.Linear(64, 4))
    model.to(device)
    ema = ModelEma(model, decay=0.99)
    criterion = nn.CrossEntropyLoss(label_smoothing=0.1)
    optimizer = torch.optim.SGD(model.parameters(), 0.2, momentum=0.9, weight_decay=1e-4)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=args.epochs)
    scaler = torch.amp.GradScaler(device.type, init_scale=1024.0, growth_interval=2)

    history = []
    for epoch in range(args.epochs):
        stats = train_one_epoch(train_loader, model, ema, criterion, optimizer, scaler, epoch, device, args)
        scheduler.step()
        acc1 = validate(val_loader, ema.module, device)
        best_acc1 = max(acc1, best_acc1)
        history.append({"epoch": epoch, "acc1": acc1, **stats})
        print(f" * Acc@1 {acc1:.2f} (best {best_acc1:.2f})")

    results = {
        "weights": dict(model.state_dict()),
        "ema": dict(ema.module.state_dict()),
        "ema_updates": ema.updates,
        "loss_scale": scaler.get_scale(),
        "global_step": global_step,
        "best_acc1": best_acc1,
        "history": history,
    }
    torch.save(results, os.path.join(args.out, "result.pt"))


if __name__ == "__main__":
    main()
