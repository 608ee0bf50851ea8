"""A cell that starts at once. Files in its working folder steer it, and it notes each launch in `launches`."""

import json
import os
import signal
import sys
import time
from pathlib import Path

out, seed, *words = sys.argv[1:]
name = "-".join([*words[:1], seed])


def save(number, frame):
    Path(f"saved-{name}").touch()
    if not Path("deaf").exists():
        sys.exit(75)


signal.signal(signal.SIGTERM, save)
Path(out).mkdir(exist_ok=True)
launch = {"name": name, "words": words, "out": out, "pid": os.getpid()}
launch |= {"gpus": os.environ.get("CUDA_VISIBLE_DEVICES"), "threads": os.environ.get("OMP_NUM_THREADS")}
with open("launches", "a") as file:
    file.write(json.dumps(launch) + "\n")
deadline = time.monotonic() + 200  # So that a failed test leaves nothing behind for long.
while Path(f"hold-{name}").exists() and time.monotonic() < deadline:
    time.sleep(0.02)
if Path(f"fail-{name}").exists():
    sys.exit("it went wrong")
