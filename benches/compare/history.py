"""What one user's large requests cost everyone else, and costs that must not grow with size."""

import json
import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median

from machine import NODES, Machine, run, seconds, wait_until
from report import Row
from systems import CROWD, RANQ, Ranq

TASKS = 1_000_000
LISTED_JOBS = 10_000
FETCHED_TASKS = 500


def slowest_call_during(command: Sequence[str | Path]) -> tuple[float, float]:
    """The seconds that the command took, and the milliseconds of another client's slowest call."""
    began, slowest = time.perf_counter(), 0.0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as busy:
        while not slowest or busy.poll() is None:
            slowest = max(slowest, 1000 * seconds(RANQ, "pools"))
    if busy.returncode != 0:
        raise RuntimeError(f"{command[:2]} failed")
    return time.perf_counter() - began, slowest


def history(machine: Machine) -> Iterator[Row]:
    """Simulated agents run the arrays, so that their rows are real and come quickly."""
    commands = [["tasks"], ["tasks", "--failed"], ["files"], ["rm"]]
    took: dict[str, dict[str, float]] = {" ".join(words): {} for words in commands}
    extra: dict[str, dict[str, float]] = {work: {} for work in took}
    with (ranq := Ranq(machine, [])):
        ranq.daemons.append(machine.start("crowd", CROWD, "agents", 50, ranq.token))
        wait_until("the crowd", lambda: ranq.ready_nodes() == 50)
        for tasks in [TASKS // 10, TASKS]:
            job = run(RANQ, "submit", f"--array=1-{tasks}", "--cpus=8", "--", "true").strip()
            subprocess.run([RANQ, "wait", job], check=True, capture_output=True)
            _, usual = slowest_call_during(["sleep", "10"])
            for work, words in zip(took, commands, strict=True):
                label = f"at {tasks:,}"
                took[work][label], slowest = slowest_call_during([RANQ, *words, job])
                extra[work][label] = max(slowest - usual, 0)
    for work in took:
        yield Row(f"`{work}` on an ended array", "s", took[work])
        row = Row("Another client's slowest call meanwhile, beyond the usual", "ms", extra[work])
        yield row.at_most(f"at {TASKS:,}", 100)


def lists(machine: Machine) -> Iterator[Row]:
    """Each list is one commit, so here the wait does grow with the size."""
    waits: dict[str, dict[str, float]] = {"submitted": {}, "cancelled": {}}
    with Ranq(machine, []):
        for jobs in [LISTED_JOBS // 10, LISTED_JOBS]:
            (file := machine.folder / "list.yaml").write_text("- command: x\n" * jobs)
            waits["submitted"][f"of {jobs:,}"] = slowest_call_during([RANQ, "submit", file])[1]
            ids = [str(job["id"]) for job in json.loads(run(RANQ, "jobs", "--active", "--json"))]
            waits["cancelled"][f"of {jobs:,}"] = slowest_call_during([RANQ, "cancel", *ids])[1]
    for work, figures in waits.items():
        yield Row(f"Another client's slowest call while a list of jobs is {work}", "ms", figures)


def each_file(machine: Machine) -> Iterator[Row]:
    """A job is cancelled once enough of its tasks have an output."""
    costs = {}
    with Ranq(machine, NODES[:1]):
        run(RANQ, "storage", "add", "data", machine.make("data"))
        for files in [FETCHED_TASKS, 100_000]:
            folder = machine.make(f"data/{files}")
            for index in range(files):
                (folder / f"scan-{index:06}.nii").touch()
            flags = [f"--each-file=data/{files}/*", "--command=echo $RANQ_FILE >$RANQ_OUTPUT/f"]
            job = run(RANQ, "submit", *flags).strip()
            wait_for_tasks(job)
            run(RANQ, "cancel", job)
            subprocess.run([RANQ, "wait", job], check=False, capture_output=True)
            took = seconds(RANQ, "get", job, "--to", machine.folder / f"got-{files}")
            costs[f"at {files:,}"] = 1000 * took / succeeded(job)
    yield Row("`get` of an `each_file` job, for each task", "ms", costs).ratio(
        "at 100,000", f"at {FETCHED_TASKS}", most=2
    )


def wait_for_tasks(job: str) -> None:
    wait_until("its tasks", lambda: succeeded(job) >= FETCHED_TASKS, pause=0.5)


def succeeded(job: str) -> int:
    return int(json.loads(run(RANQ, "show", job, "--json"))["tasks"]["succeeded"])


def users(machine: Machine) -> Iterator[Row]:
    """Each user has a job that waits for the whole node, while an admin's tasks go ahead."""
    costs, known = {}, 0
    with Ranq(machine, NODES[:1]):
        holder = run(RANQ, "submit", "--", "sleep", "inf").strip()
        for waiting in [100, 1000]:
            for index in range(known, waiting):
                profile = machine.folder / "profile.yaml"
                profile.write_text("token: " + run(RANQ, "user", "add", f"user{index}"))
                run("env", f"RANQ_CONFIG={profile}", RANQ, "submit", "--exclusive", "--", "true")
            known, tasks = waiting, ["run", "--priority=1", "--array=1-1000", "--", "true"]
            costs[f"at {waiting:,}"] = median(seconds(RANQ, *tasks) for _ in range(3))
        run(RANQ, "node", "drain", NODES[0])
        run(RANQ, "cancel", holder)
    yield Row("A task with users waiting", "ms", costs).ratio("at 1,000", "at 100", most=2)


def stored(machine: Machine) -> Iterator[Row]:
    def save(files: int) -> str:
        script = f'for n in $(seq {files}); do echo "$RANQ_JOB_DIR $n" >"$RANQ_OUTPUT/$n"; done'
        return run(RANQ, "submit", "--command", script).strip()

    removals, runs = {}, {}
    for jobs in [200, 2000]:
        with Ranq(machine, NODES[:1], "--quota=100GiB"):
            ids = [save(10) for _ in range(jobs)]
            subprocess.run([RANQ, "wait", *ids], check=True, capture_output=True)
            times = [seconds(RANQ, "run", "--", "true") for _ in range(31)]
            runs[f"at {10 * jobs:,}"] = 1000 * median(times)
            removals[f"at {jobs:,}"] = 1000 * median(seconds(RANQ, "rm", job) for job in ids[:31])
    yield Row("`rm` among a user's jobs", "ms", removals).ratio("at 2,000", "at 200", most=2)
    row = Row("A job under `--quota` with files stored", "ms", runs)
    yield row.ratio("at 20,000", "at 2,000", most=2)
