"""What a run asks of Slurm: its ranks, its time limit, and a place back in the queue."""

import os
import re
import subprocess

from resumable.samplers import derive_key


def adopt_ranks() -> None:
    """Under srun with no torchrun, set the variables that torchrun would."""
    env = os.environ
    # SLURM_NTASKS is also set in a batch script's own shell, where one process is all there is.
    tasks = env.get("SLURM_STEP_NUM_TASKS", "1")
    if int(tasks) < 2 or env.get("WORLD_SIZE", tasks) != tasks:
        return
    has_launcher = "LOCAL_WORLD_SIZE" in env or "LOCAL_SIZE" in env  # As torchrun and deepspeed set.
    # `export RANK=$SLURM_PROCID` in a batch script gives every task 0. Any other rank was set for this task.
    if "WORLD_SIZE" in env and (has_launcher or env.get("RANK", "0") != "0"):
        return
    env.update(RANK=env["SLURM_PROCID"], LOCAL_RANK=env["SLURM_LOCALID"], WORLD_SIZE=tasks)
    env.setdefault("MASTER_ADDR", first_host(env["SLURM_STEP_NODELIST"]))
    step = (env.get(f"SLURM_{name}", "") for name in ("JOB_ID", "STEP_ID", "RESTART_COUNT"))
    env.setdefault("MASTER_PORT", str(20_000 + derive_key(*step) % 12_000))  # Below the ports that Linux hands out.


def first_host(hosts: str) -> str:
    """Of a list such as "gpu[03-08,11],cpu1"."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).split(",")[0]


def end_time() -> float | None:
    """When the job's time is up, in seconds since 1970."""
    end = _describe_job().get("EndTime") or os.environ.get("SLURM_JOB_END_TIME", "")
    return float(end) if end.isdecimal() else None


def in_job() -> bool:
    """Whether this process is part of a Slurm job."""
    return "SLURM_JOB_ID" in os.environ


def requeue(asked: bool) -> str | None:
    """Put the job back in the queue, if it was preempted, is out of time or has `asked`. Returns what to tell the user.

    Slurm counts a preempted job that exits within its grace time as finished. And scancel sends the same SIGTERM as a
    preemption, so only the job's record tells them apart.
    """
    if not in_job():
        return None
    if not (job := _describe_job()):
        return "scontrol did not answer, so the job is not requeued. Submit it again to go on."
    preempted = job.get("PreemptTime", "None") != "None"
    if not (job.get("Reason") == "TimeLimit" or (job.get("JobState") == "RUNNING" and (asked or preempted))):
        return None
    if job.get("BatchFlag") == "0" or job.get("Requeue") == "0" or _scontrol("requeue") is None:
        return "Slurm does not requeue this job, as it would one from `sbatch --requeue`. Start it again to go on."
    return f"Job {_job_id()} is back in the queue."


def _job_id() -> str:
    # One task of an array has the array's own number, which would name them all.
    env = os.environ
    in_array = "SLURM_ARRAY_JOB_ID" in env
    return f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}" if in_array else env["SLURM_JOB_ID"]


def _describe_job() -> dict[str, str]:
    text = _scontrol("show", "job") if in_job() else None
    # The job's name comes first and may hold anything. Of the later fields, the first of a name is Slurm's own.
    return dict(reversed(re.findall(r"(\w+)=(\S*)", (text or "").partition("\n")[2])))


def _scontrol(*words: str) -> str | None:
    try:
        return subprocess.run(
            ["scontrol", *words, _job_id()],
            env={**os.environ, "SLURM_TIME_FORMAT": "%s"},
            capture_output=True,
            errors="replace",
            timeout=20,
            check=True,
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return None
