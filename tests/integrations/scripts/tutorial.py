"""Beginner tutorial style: a flat, top-to-bottom CNN classifier with no functions."""

import argparse
import copy
import os
import time

import torch
import torch.nn as nn
import torch.nn.functional as F
import torch.optim as optim
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--out", default="output")
args = parser.parse_args()
os.makedirs(args.out, exist_ok=True)

torch.manual_seed(42)
device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
print("Using device:", device)

# Hyperparameters
num_epochs = 3
batch_size = 8
learning_rate = 0.05

# Fake images: the brighter the image, the higher the class
labels = torch.randint(0, 3, (40,))
images = torch.randn(40, 1, 8, 8) + labels.view(-1, 1, 1, 1)
train_loader = DataLoader(TensorDataset(images[:24], labels[:24]), batch_size=batch_size, shuffle=True)
val_loader = DataLoader(TensorDataset(images[24:], labels[24:]), batch_size=16)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(1, 4, 3, padding=1)
        self.bn1 = nn.BatchNorm2d(4)
        self.dropout = nn.Dropout(0.25)
        self.fc = nn.Linear(4 * 4 * 4, 3)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.bn1(self.conv1(x))), 2)
        return self.fc(self.dropout(torch.flatten(x, 1)))


net = Net().to(device)
criterion = nn.CrossEntropyLoss()
optimizer = optim.SGD(net.parameters(), lr=learning_rate, momentum=0.9)
scheduler = optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.5)

train_losses = []
val_accs = []
best_acc = 0.0
best_weights = copy.deepcopy(net.state_dict())
since = time.time()

for epoch in range(num_epochs):
    net.train()
    running_loss = 0.0
    for i, (x, y) in enumerate(train_loader):
        x, y = x.to(device), y.to(device)

        optimizer.zero_grad()
        outputs = net(x)
        loss = criterion(outputs, y)
        loss.backward()
        optimizer.step()

        running_loss += loss.item()
        if i % 2 == 1:
            print(f"[{epoch + 1}, {i + 1}] loss: {running_loss / (i + 1):.3f}")
    scheduler.step()
    train_losses.append(running_loss / len(train_loader))

    net.eval()
    correct = 0
    total = 0
    with torch.no_grad():
        for x, y in val_loader:
            _, predicted = torch.max(net(x.to(device)), 1)
            total += y.size(0)
            correct += (predicted == y.to(device)).sum().item()
    acc = 100 * correct / total
    val_accs.append(acc)
    print(f"Epoch {epoch + 1}/{num_epochs}, accuracy: {acc:.1f}%")

    if acc > best_acc:
        best_acc = acc
        best_weights = copy.deepcopy(net.state_dict())

print(f"Finished training in {time.time() - since:.1f}s, best accuracy {best_acc:.1f}%")
results = {
    "weights": dict(net.state_dict()),
    "best_weights": dict(best_weights),
    "best_acc": best_acc,
    "train_losses": train_losses,
    "val_accs": val_accs,
    "last_lr": scheduler.get_last_lr(),
}
torch.save(results, os.path.join(args.out, "result.pt"))
