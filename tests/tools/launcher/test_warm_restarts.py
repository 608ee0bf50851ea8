"""A script cannot tell a warm restart from plain Python, except by the time that it takes."""

import gzip
import json
import os
import subprocess
import sys
import textwrap

import pytest

from resumable.tools.launcher.import_log import Import, ImportLog
from tests.support.cases import exhaustive
from tests.support.launchers import ENVIRONMENT
from tests.tools.launcher.launching import launch, script

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="restarts are warm only on Linux")

SELF_PORTRAIT = """
import sys
names = sorted(globals())
was_warm = "decimal" in sys.modules
import atexit, decimal, gzip, json, multiprocessing, os, signal, threading, time
from resumable.distributed.launcher_link import report_step

def double(number):
    return 2 * number

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        doubled = pool.apply(double, [21])
    portrait = {
        "names": names,
        "doubled": doubled,
        "argv": sys.argv,
        "orig_argv": sys.orig_argv,
        "path": sys.path,
        "file": __file__,
        "spec": __spec__ and __spec__.name,
        "flags": list(sys.flags),
        "is_unbuffered": sys.stdout.write_through,
        "blocked": sorted(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
        "handlers": [str(signal.getsignal(number)) for number in range(1, 32)],
        "descriptors": len(os.listdir("/proc/self/fd")),
    }
    threading.Thread(target=lambda: time.sleep(0.3) or portrait.update(thread="was awaited")).start()
    atexit.register(lambda: print("PORTRAIT", was_warm, json.dumps(portrait)))
    unclosed = open("log.txt", "a"), gzip.open("log.gz", "at")
    for file in unclosed:
        file.write("line ")
    report_step(1)
    raise OSError("the script's own")
"""


def portraits(output):
    lines = [line.split(" ", 2) for line in output.splitlines() if line.startswith("PORTRAIT")]
    return [(was_warm == "True", json.loads(portrait)) for _, was_warm, portrait in lines]


@pytest.mark.slow
@pytest.mark.parametrize("how", [["-u", "inner/portrait.py"], exhaustive(["-O", "-m", "inner.portrait"])])
def test_a_script_sees_what_it_sees_under_python(tmp_path, monkeypatch, how):
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/portrait.py").write_text(SELF_PORTRAIT)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    command = [sys.executable, *how, "--lr", "a b"]
    plain = subprocess.run(command, env=os.environ | ENVIRONMENT, capture_output=True, text=True)
    ((_, expected),) = portraits(plain.stdout)

    code, output = launch(tmp_path, "--max-restarts=1", "--", *command)
    assert portraits(output) == [(False, expected), (True, expected)]
    assert code == plain.returncode
    assert output.count(plain.stderr) == 2  # The traceback.
    assert (tmp_path / "log.txt").read_bytes() == gzip.decompress((tmp_path / "log.gz").read_bytes()) == b"line " * 3


def install(folder, **modules):
    """Put modules where Python counts them as installed. Returns the variables that make it look there."""
    packages = folder / f"base/lib/python{sys.version_info.major}.{sys.version_info.minor}/site-packages"
    packages.mkdir(parents=True)
    for name, text in modules.items():
        (packages / f"{name}.py").write_text("import os, threading\n" + textwrap.dedent(text))
    return {"PYTHONUSERBASE": str(folder / "base"), "PYTHONPATH": f"{ENVIRONMENT['PYTHONPATH']}:{packages}"}


@pytest.mark.slow
def test_only_what_forks_can_share_is_imported_ahead(tmp_path):
    modules = {
        "reads_rank": "rank = os.environ.get('LOCAL_RANK')",
        "threaded": "thread = threading.Thread(target=threading.Event().wait, daemon=True); thread.start()",
        "holds_file": "file = open(__file__)",
        "imports_users": "import own",
        "configured": "home = os.environ.get('ITS_HOME'); os.environ['ITS_CACHE'] = 'set by the import'",
    }
    (tmp_path / "own.py").touch()
    command = script(
        tmp_path,
        f"""
        warm = [name for name in {[*modules, "own", "numpy"]} if name in sys.modules]
        os.environ["ITS_HOME"] = os.environ.get("ITS_HOME", "") + "set once"
        import {", ".join(modules)}, numpy.random
        report_step(1)
        seen = [warm, reads_rank.rank, configured.home, os.environ["ITS_HOME"], os.environ["ITS_CACHE"]]
        (HERE / f"seen-{{START}}-{{RANK}}").write_text(json.dumps([seen, numpy.random.rand()]))
        time.sleep(0.5)
        sys.exit(START == 0)
        """,
    )
    env = install(tmp_path, **modules) | {"OMP_NUM_THREADS": "2"}  # So that NumPy's BLAS starts a thread.
    code, output = launch(tmp_path, "--nproc-per-node=2", "--", *command, env=env)
    assert code == 0
    seen, draws = zip(*(json.loads((tmp_path / f"seen-1-{rank}").read_text()) for rank in (0, 1)), strict=True)
    assert list(seen) == [[["configured", "numpy"], rank, "set once", "set once", "set by the import"] for rank in "01"]
    assert draws[0] != draws[1]
    assert all(name in output for name in modules if name != "configured")


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("flags", "event", "expected"),
    [
        ([], "pass", [False, True, True]),
        (["--cold"], "pass", [False, False, False]),
        ([], "os.utime(__file__)", [False, False, True]),
        ([], "kill_warm_process()", [False, False, True]),
    ],
)
def test_when_a_restart_is_cold(tmp_path, flags, event, expected):
    command = script(
        tmp_path,
        f"""
        def kill_warm_process():
            own = Path("/proc/self/cmdline").read_bytes()
            for pid in os.popen(f"ps -o pid= --ppid {{os.getppid()}}").read().split():
                if int(pid) != os.getpid() and Path(f"/proc/{{pid}}/cmdline").read_bytes() == own:
                    os.kill(int(pid), signal.SIGKILL)

        (HERE / f"warm-{{START}}").write_text(json.dumps("decimal" in sys.modules))
        import decimal
        report_step(START + 1)
        time.sleep(1)
        if START == 0:
            {event}
        sys.exit(START < 2)
        """,
    )
    assert launch(tmp_path, *flags, "--", *command)[0] == 0
    assert [json.loads((tmp_path / f"warm-{start}").read_text()) for start in range(3)] == expected


def test_nothing_is_imported_ahead_once_the_ranks_have_set_different_variables():
    def log(device):
        own = {"CUDA_VISIBLE_DEVICES": device}
        return ImportLog([Import("json", {}), Import("torch", own), Import(f"only_on_{device}", own)])

    first = log("0")
    first.keep_what_ranks_share([log("0")])
    assert len(first.imports) == 3
    first.keep_what_ranks_share([log("0"), log("1")])
    assert [each.module for each in first.imports] == ["json"]
