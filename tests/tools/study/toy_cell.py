"""The toy job as a cell. It waits in step 5 while the file `hold-{lr}-{seed}` exists, or until it is signalled."""

import signal
import sys
import time
from pathlib import Path

from tests.support import toy


def train(out, seed, lr, **options):
    run = {"seed": seed, "config": {"lr": lr}, "may_change": ["lr"]}
    toy.train(out, run=run, optimizer=lambda model: toy.adamw(model, lr), save_every=3, **options)


def hold(run):
    flag = Path(f"hold-{sys.argv[3]}-{sys.argv[2]}")
    if run.progress.step == 4 and flag.exists():
        handler = signal.signal(signal.SIGTERM, lambda *args: (handler(*args), flag.unlink(missing_ok=True)))
        Path("holding").touch()
        deadline = time.monotonic() + 200
        while flag.exists() and time.monotonic() < deadline:
            time.sleep(0.02)


if __name__ == "__main__":
    train(sys.argv[1], int(sys.argv[2]), float(sys.argv[3]), before=hold)
