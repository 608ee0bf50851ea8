"""What a run asks of Slurm: its ranks, its time limit, and a place back in the queue."""

import os
import re
import subprocess

from resumable.samplers import derive_key

# The ranks meet on a port in this range, which lies below the ports that Linux hands out.
_FIRST_PORT = 20_000
_PORT_COUNT = 12_000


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
    env.setdefault("MASTER_PORT", str(meeting_port()))


def meeting_port() -> int:
    """Return a port that all tasks of this job step work out alike, and other jobs on the node most likely not."""
    job_step = [os.environ.get(name, "") for name in ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")]
    return _FIRST_PORT + derive_key(*job_step) % _PORT_COUNT


def first_host(hosts: str) -> str:
    """Return the first host name of a Slurm host list.

    Args:
        hosts: A list such as "gpu[03-08,11],cpu1", whose first host is "gpu03".
    """
    without_ranges = re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts)
    return without_ranges.split(",")[0]


def end_time() -> float | None:
    """Return when the job's time is up, in seconds since 1970. None if there is no job, or no known limit."""
    end = _describe_job().get("EndTime") or os.environ.get("SLURM_JOB_END_TIME", "")
    return float(end) if end.isdecimal() else None


def in_job() -> bool:
    """Tell whether this process is part of a Slurm job."""
    return "SLURM_JOB_ID" in os.environ


def requeue(asked: bool) -> str | None:
    """Put the job back in the queue, if it was preempted, is out of time or has asked for it.

    Slurm counts a preempted job that exits within its grace time as finished. And scancel sends the same SIGTERM as a
    preemption, so only the job's record tells them apart.

    Args:
        asked: Whether the run itself wants to be started again.

    Returns:
        What to tell the user. None outside a job, and for a job that should stay ended.
    """
    if not in_job():
        return None
    job = _describe_job()
    if not job:
        return "scontrol did not answer, so the job is not requeued. Submit it again to go on."

    is_out_of_time = job.get("Reason") == "TimeLimit"
    is_running = job.get("JobState") == "RUNNING"  # A cancelled job is not.
    is_preempted = job.get("PreemptTime", "None") != "None"
    should_requeue = is_out_of_time or (is_running and (asked or is_preempted))
    if not should_requeue:
        return None

    may_requeue = job.get("BatchFlag") != "0" and job.get("Requeue") != "0"
    if may_requeue and _scontrol("requeue") is not None:
        return f"Job {_job_id()} is back in the queue."
    return "Slurm does not requeue this job, as it would one from `sbatch --requeue`. Start it again to go on."


def _job_id() -> str:
    env = os.environ
    if "SLURM_ARRAY_JOB_ID" in env:
        # One task of an array has the array's own number as its SLURM_JOB_ID, which would name them all.
        return f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
    return env["SLURM_JOB_ID"]


def _describe_job() -> dict[str, str]:
    """Return the fields of `scontrol show job`, or none if it does not answer."""
    if not in_job():
        return {}
    text = _scontrol("show", "job") or ""
    # The first line has the job's name, which may hold anything. Of the later fields, the first of a name is Slurm's.
    _, _, later_lines = text.partition("\n")
    fields: dict[str, str] = {}
    for name, value in re.findall(r"(\w+)=(\S*)", later_lines):
        fields.setdefault(name, value)
    return fields


def _scontrol(*words: str) -> str | None:
    """Run an scontrol command on this job. Returns its output, or None if it fails."""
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
