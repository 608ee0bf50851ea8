"""Train twice, once unbroken and once with SIGKILLs, and compare every bit.

python experiments/demo.py
python experiments/demo.py --ranks 2 --kill-at 130 290 470 -- experiments/speech.py --data recordings --save-every 50
"""

import argparse
import itertools
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import resumable as rs

LANGUAGE_MODEL = [str(Path(__file__).with_name("language_model.py")), "--epochs", "2", "--save-every", "50"]


def launch(script: list[str], out: Path, ranks: int) -> subprocess.Popen[bytes]:
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    return subprocess.Popen([sys.executable, *(torchrun if ranks > 1 else []), *script, "--out", str(out), "--resume"])


def finish(job: subprocess.Popen[bytes]) -> None:
    if job.wait():
        sys.exit("The training script failed.")


def kill_at(step: int, job: subprocess.Popen[bytes], out: Path, earlier_starts: int) -> None:
    def has_reached() -> bool:
        try:
            view = rs.read(out)
        except rs.ResumableError:  # The script has not got that far.
            return False
        # Saves are written in the background. Before the first is committed, a resume would only start over.
        return len(view.starts) > earlier_starts and view.progress.step >= step and bool(view.bundles)

    while not has_reached():
        if job.poll() is not None:
            sys.exit(f"The training script ended before step {step}.")
        time.sleep(0.05)
    # torchrun's ranks are its children, each in a process group of its own.
    children = subprocess.run(["pgrep", "-P", str(job.pid)], capture_output=True).stdout.split()
    for process in [job.pid, *map(int, children)]:
        os.kill(process, signal.SIGKILL)
    job.wait()
    progress = rs.read(out).progress
    announce(f"SIGKILL after step {progress.step}, {progress.cur_step} steps into epoch {progress.epoch + 1}. Again:")


def announce(text: str) -> None:
    print(f"\n== {text}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1], help="for each start in turn")
    parser.add_argument("--kill-at", type=int, nargs="+", default=[120], metavar="STEP")
    parser.add_argument("script", nargs="*", default=LANGUAGE_MODEL, help="one that takes --out and --resume")
    args = parser.parse_args()

    Path("runs").mkdir(exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="demo-", dir="runs"))
    unbroken, killed = folder / "unbroken", folder / "killed"
    announce("An unbroken run:")
    finish(launch(args.script, unbroken, args.ranks[0]))
    announce("The same command in another folder, to be killed:")
    ranks = itertools.cycle(args.ranks)
    for starts, step in enumerate(args.kill_at):
        kill_at(step, launch(args.script, killed, next(ranks)), killed, starts)
    finish(launch(args.script, killed, next(ranks)))

    announce("Hashes of weights, optimizer, schedule and counters, then of the history:")
    hashes = []
    for view in rs.read(unbroken), rs.read(killed):
        hashes.append(f"{view.digest()}  {rs.bundle.digest({tag: view.history(tag) for tag in view.tags})}")
        print(f"{hashes[-1]}  {view.path.name}")
    if hashes[0] != hashes[1]:
        sys.exit("DIFFERENT.")
    print(f"The same bits. Look further with `resumable status {os.path.relpath(killed)}`.")


if __name__ == "__main__":
    main()
