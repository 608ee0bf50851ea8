"""The protected run that is stored in `format-1-protected`. Its results are the same on any processor."""

import contextlib
import json
import random
import shutil
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

import resumable as rs
from tests.support import protected


class Noisy:
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return index + 10 * random.randrange(100)


def train(path):
    run = rs.protect(path, seed=1, device="cpu", verbose=False)
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=1)
    loader = DataLoader(Noisy(), batch_size=2, shuffle=True)
    beside = iter(run.loop(DataLoader(range(9), shuffle=True)))
    seen = []
    for _ in run.loop(range(2)):
        seen.append(int(np.random.randint(1000)))
    seen.append(random.randrange(1000))
    for _ in run.loop(range(2)):
        for index, batch in enumerate(run.loop(loader)):
            (model.weight * batch.sum()).sum().backward()
            if index:
                optimizer.step()
                optimizer.zero_grad()
            seen.append([index, batch.tolist(), next(beside).item(), torch.randint(1000, ()).item()])
    return [seen, model.weight.item()]


def store(folder):
    with contextlib.ExitStack() as anonymous:
        anonymous.enter_context(mock.patch.multiple("platform", node=lambda: "host", platform=lambda: "Linux"))
        anonymous.enter_context(mock.patch("resumable.distributed.source_code.code", dict))
        anonymous.enter_context(mock.patch("resumable.distributed.environment._git_commit", lambda: None))
        protected.launch(train, folder / "run", act=protected.stop_at(6))
    (folder / "expected.json").write_text(json.dumps(protected.launch(train, folder / "unbroken")))
    shutil.rmtree(folder / "unbroken")
    shutil.rmtree(folder / "run" / "claims")


if __name__ == "__main__":
    from tests.stored import protected_job  # The keys of its variables have the module's name.

    protected_job.store(Path(sys.argv[1]))
