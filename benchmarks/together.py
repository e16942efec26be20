"""Run benchmarks side by side, so that all of them fit into a short stay on a GPU.

    python benchmarks/together.py SET [SET ...] [--logs FOLDER] [--seconds N] [--also COMMAND]

Most of a benchmark's time goes into compiling and checking, and that overlaps. While one is timed,
inside `alone`, the others are paused. Sets are small enough for 80 GB of GPU memory each. The peers
llama-bench and llama-batched-bench must be on the PATH. It needs Linux.
"""

import argparse
import contextlib
import math
import multiprocessing
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROSTER = "ANYGPU_BENCHMARK_ROSTER"  # a file with each job's process group, and the lock of `alone`
DRAIN_SECONDS = 0.1  # for the work that the paused jobs have queued

EIGHT_B, MIXTURE = "{models}/llama-3.1-8b.gguf", "{models}/qwen3-30b-a3b.gguf"
SETS = {
    "models": ["benchmarks/models.py gpu portable split --repeats 3 --folder {models}"],
    "shapes": ["benchmarks/models.py shapes families --repeats 3 --folder {models}"],
    # These take the files that "models" wrote.
    "serving": [
        f"benchmarks/batching.py {EIGHT_B} --peer llama-batched-bench --sequences 1 16",
        f"benchmarks/steps.py {EIGHT_B} --repeats 3",
        f"benchmarks/startup.py {EIGHT_B}",
        f"benchmarks/offloading.py {MIXTURE} --peer llama-bench",
    ],
    "arrays": [
        *(f"benchmarks/{name}.py" for name in ("arrays", "programs", "mathematics", "draws")),
        *(f"benchmarks/scientific.py --scale {scale}" for scale in (1, 10)),
        "benchmarks/linalg.py",
    ],
    "operators": ["benchmarks/operators.py --jobs 6"],
    "training": [f"benchmarks/{name}.py" for name in ("training", "pytorch_training", "pytorch")],
    "check": [
        f"-m anygpu check --full --jobs 4 --device {device}"
        for device in ("vulkan", "webgpu", "opencl")
    ],
}


def send(groups, number):
    for group in groups:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group, number)


@contextlib.contextmanager
def locked(path):
    import fcntl

    with Path(path).open(encoding="utf-8") as roster:
        fcntl.flock(roster, fcntl.LOCK_EX)
        yield set(map(int, roster))


@contextlib.contextmanager
def alone():
    """Pauses the other jobs, if there are any. Also a decorator."""
    path = os.environ.pop(ROSTER, None)  # so that what is nested, or started here, does not wait
    if path is None:
        yield
        return
    with locked(path) as groups:
        others = groups - {os.getpgrp()}
        try:
            send(others, signal.SIGSTOP)
            time.sleep(DRAIN_SECONDS if others else 0)
            yield
        finally:
            send(others, signal.SIGCONT)
            os.environ[ROSTER] = path


def time_gpus():
    """Each GPU's rate sizes its submissions and is cached, so it is taken while all is quiet."""
    import anygpu as ag

    for device in ag.devices():
        device._submission_for(math.inf)


def start(command, log, roster):
    with log.open("wb") as output:
        return subprocess.Popen(
            [sys.executable, "-u", *shlex.split(command)],
            cwd=Path(__file__).parents[1],
            env=os.environ | {ROSTER: str(roster)},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            process_group=0,
        )


def run(commands, logs, seconds):
    """Each command's exit status; None for one that ran out of time."""
    jobs, statuses, deadline = {}, dict.fromkeys(commands), time.monotonic() + seconds
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as roster:
        try:
            with locked(roster.name):
                for command, log in zip(commands, logs, strict=True):
                    jobs[command] = start(command, log, roster.name)
                    print(jobs[command].pid, file=roster, flush=True)
            while jobs and time.monotonic() < deadline:
                time.sleep(0.1)
                for command in [command for command in jobs if jobs[command].poll() is not None]:
                    job = jobs.pop(command)
                    statuses[command] = job.returncode
                    send([job.pid], signal.SIGKILL)  # its workers
                    if job.returncode:  # it may have died while the others were paused
                        resume(jobs.values(), roster.name)
        finally:
            send([job.pid for job in jobs.values()], signal.SIGKILL)
    return statuses


def resume(jobs, roster):
    with locked(roster):
        send([job.pid for job in jobs], signal.SIGCONT)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sets", nargs="*", help=", ".join(SETS))
    parser.add_argument("--also", action="append", default=[], help="more arguments for Python")
    parser.add_argument("--logs", type=Path, default=Path(tempfile.gettempdir(), "anygpu-logs"))
    parser.add_argument("--seconds", type=float, default=3600, help="end what still runs then")
    options = parser.parse_args()
    if not set(options.sets) <= set(SETS) or not options.sets + options.also:
        parser.error(f"name one or more of {', '.join(SETS)}")
    models = shlex.quote(str(Path(tempfile.gettempdir(), "anygpu-models")))
    commands = [each.format(models=models) for name in options.sets for each in SETS[name]]
    commands = list(dict.fromkeys(commands + options.also))
    options.logs.mkdir(parents=True, exist_ok=True)
    stem = "-".join(options.sets) or "also"
    logs = [options.logs / f"{stem}-{number}.txt" for number in range(len(commands))]
    with multiprocessing.get_context("spawn").Pool(1) as pool:  # so that no GPU stays open here
        pool.apply(time_gpus)
    statuses = run(commands, logs, options.seconds)
    for (command, status), log in zip(statuses.items(), logs, strict=True):
        verdict = {0: "done", None: "OUT OF TIME"}.get(status, f"FAILED with status {status}")
        print(f"{verdict}: {command} > {log}")
    return any(status != 0 for status in statuses.values())


if __name__ == "__main__":
    raise SystemExit(main())
