"""Real servers on loopback. Tests that need one skip without its programs, unless CI has promised them."""

import contextlib
import getpass
import json
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.launchers import running
from tests.support.ranks import free_port, wait_until

ACCESS_KEY, SECRET_KEY = "dummy-access-key", "dummy-secret-key"


def require(what, programs, as_root=False):
    if not all(map(shutil.which, programs)) or (as_root and os.geteuid()):
        reason = f"{what} needs {', '.join(programs)} on the PATH" + ", and root" * as_root
        pytest.fail(reason) if os.environ.get("REQUIRE_SERVERS") else pytest.skip(reason)


@contextlib.contextmanager
def slurm():
    """Yields the environment for its clients. Jobs in the partition `high` preempt those in `low`."""
    require("Slurm", ["munged", "slurmctld", "slurmd", "sbatch"], as_root=True)
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as servers:
        home = Path(scratch)
        home.chmod(0o755)
        (home / "key").write_bytes(os.urandom(64))
        (home / "key").chmod(0o600)
        (home / "slurm.conf").write_text(f"""
            ClusterName=test
            SlurmctldHost={socket.gethostname().partition(".")[0]}(127.0.0.1)
            SlurmctldPort={free_port()}
            SlurmdPort={free_port()}
            CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
            SlurmUser={getpass.getuser()}
            AuthType=auth/munge
            AuthInfo=socket={home}/munge,cred_expire=5
            StateSaveLocation={home}/state
            SlurmdSpoolDir={home}/spool
            SlurmctldPidFile={home}/slurmctld.pid
            SlurmdPidFile={home}/slurmd.pid
            ProctrackType=proctrack/linuxproc
            TaskPlugin=task/none
            MpiDefault=none
            MailProg=/bin/true
            SelectType=select/cons_tres
            SelectTypeParameters=CR_CPU
            SlurmdParameters=config_overrides
            SchedulerParameters=sched_interval=1,batch_sched_delay=0
            PreemptType=preempt/partition_prio
            PreemptMode=REQUEUE
            ReturnToService=2
            NodeName=localhost NodeAddr=127.0.0.1 CPUs=2
            PartitionName=low Nodes=ALL Default=YES PriorityTier=1 GraceTime=60
            PartitionName=graceless Nodes=ALL PriorityTier=1
            PartitionName=high Nodes=ALL PriorityTier=2
        """)
        env = {"SLURM_CONF": str(home / "slurm.conf")}
        files = [f"--{name}-file={home}/{name}" for name in ("key", "pid", "seed", "log")]
        servers.enter_context(running("munged", "--foreground", "--force", f"--socket={home}/munge", *files))
        wait_until((home / "munge").exists)
        servers.enter_context(running("slurmctld", "-D", env=env))
        servers.enter_context(running("slurmd", "-D", "-N", "localhost", env=env))
        wait_until(lambda: b"idle" in subprocess.run(["sinfo"], env=os.environ | env, capture_output=True).stdout)
        yield env


@contextlib.contextmanager
def s3():
    """Yields the storage options for a SeaweedFS server with a bucket named `runs`."""
    require("S3", ["weed"])
    import s3fs
    from botocore.exceptions import EndpointConnectionError

    with tempfile.TemporaryDirectory() as home:
        user = {
            "name": "test",
            "credentials": [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}],
            "actions": ["Admin"],
        }
        Path(home, "s3.json").write_text(json.dumps({"identities": [user]}))
        ports = {
            f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
        }
        flags = {**ports, "dir": home, "ip": "127.0.0.1", "ip.bind": "127.0.0.1", "s3.ip.bind": "127.0.0.1"}
        flags |= {"s3.config": f"{home}/s3.json", "s3.port.iceberg": 0, "master.telemetry": "false"}
        flags |= {"filer.localSocket": f"{home}/filer", "s3.localSocket": f"{home}/s3", "volume.preStopSeconds": 0}
        flags |= {"master.volumeSizeLimitMB": 256, "volume.max": 20, "volume.minFreeSpace": "100MiB"}
        options = {"endpoint_url": f"http://127.0.0.1:{ports['s3.port']}", "key": ACCESS_KEY, "secret": SECRET_KEY}

        def is_ready():
            not_yet = contextlib.suppress(OSError, EndpointConnectionError)
            with not_yet, socket.create_connection(("127.0.0.1", ports["s3.port"])):
                store = s3fs.S3FileSystem(**options, skip_instance_cache=True)
                store.makedirs("runs", exist_ok=True)
                store.pipe_file("runs/ready", b"ready" * 1000)
                return True

        words = [f"-{name}={value}" for name, value in flags.items()]
        with running("weed", "server", "-s3", *words, cwd=home, stderr=subprocess.DEVNULL) as server:
            wait_until(is_ready)
            yield options
            server.kill()
