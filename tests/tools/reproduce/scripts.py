"""One job in three styles, as files that a user would run. Variables of the environment inject faults."""

import os
import subprocess
import sys

import numpy as np

TOP = """
import os, sys, time, numpy as np, torch, resumable as rs
from torch.utils.data import DataLoader, TensorDataset
from layers import build

out = sys.argv[1]
device = "cuda" if os.environ.get("TEST_DEVICE") == "cuda" else "cpu"
data = TensorDataset(torch.from_numpy(np.load("samples.npy")))

def flip(tensor, what, step):
    # FLIP=weight,7,0 flips the lowest bit of a weight's mantissa in step 7, as faulty memory would.
    if os.environ.get("FLIP", "").startswith(f"{what},{step},"):
        tensor.detach().view(torch.int32).view(-1)[0] ^= 1 << int(os.environ["FLIP"].split(",")[2])
"""
STYLES = {
    "fit": """
with rs.Run(out, resume=True, device=device) as run:
    def loss(model, batch):
        value = model(batch[0]).square().mean()
        flip(value, "loss", run.progress.step + 1)
        return value
    run.fit(build(), loss, optimizer=lambda model: torch.optim.Adam(model.parameters(), lr=0.01), epochs=2,
            train=rs.Loader(data, batch_size=4), valid=rs.Loader(data, batch_size=8), save_every=4, keep_last=9)
open("uploaded", "a").write("x")
""",
    "own loop": """
with rs.Run(out, resume=True, device=device) as run:
    model, _ = run.prepare(build(), lambda model: torch.optim.Adam(model.parameters(), lr=0.01))
    for step in run.steps(rs.Loader(data, batch_size=4), epochs=2, save_every=4, keep_last=9):
        for batch in step:
            value = model(batch[0]).square().mean()
            flip(value, "loss", step.number)
            step.backward(value)
        step.update()
        flip(model[0].weight, "weight", step.number)
open("uploaded", "a").write("x")
""",
    "protected": """
run = rs.protect(out, save_every=4, keep_last=9)
model = build().to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
steps = 0
for epoch in run.loop(range(2)):
    for (x,) in run.loop(DataLoader(data, batch_size=4, shuffle=True)):
        steps += 1
        optimizer.zero_grad()
        value = model(x.to(device)).square().mean()
        flip(value, "loss", steps)
        value.backward()
        optimizer.step()
        flip(model[0].weight, "weight", steps)
        run.log(loss=value)
open("uploaded", "a").write("x")
""",
}
LAYERS = """
import torch
def build():
    return torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Dropout(0.1), torch.nn.Linear(8, 1))
"""
COMMAND = [sys.executable, "train.py", "{out}"]


def write(style, *edits):
    """Into the present folder. It trains for two epochs of 7 steps."""
    with open("train.py", "w") as script, open("layers.py", "w") as layers:
        script.write(TOP + STYLES[style])
        layers.write(LAYERS)
    for old, new in edits:
        edit("train.py", old, new)
    np.save("samples.npy", np.random.default_rng(0).normal(size=(28, 3)).astype(np.float32))


def edit(name, old, new):
    with open(name) as file:
        text = file.read()
    assert old in text
    with open(name, "w") as file:
        file.write(text.replace(old, new))


def train(out="runs/a", launcher=(sys.executable,), exits=0, **variables):
    job = subprocess.run([*launcher, "train.py", out], env=os.environ | variables, capture_output=True, text=True)
    assert job.returncode == exits, job.stderr


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}
