"""What one scheduler bears: long queues, and a crowd of simulated agents."""

import json
import time
from collections.abc import Iterator
from statistics import median

from machine import NODES, Machine, cpu_seconds, mebibytes, run, seconds, wait_until
from report import Row
from systems import CROWD, RANQ, HyperQueue, Ranq, has_hyperqueue

AGENTS = 5000
QUIET_SECONDS = 300


def array(machine: Machine) -> Iterator[Row]:
    took, rss = {}, {}
    with Ranq(machine, []) as ranq:
        took["ranq"] = 1000 * seconds(RANQ, "submit", "--array=0-999999", "--", "true")
        rss["ranq"] = mebibytes(ranq.daemons[0].pid)
    if has_hyperqueue():
        with (hq := HyperQueue(machine, [])):
            took[hq.name] = 1000 * seconds(*hq.submit("--array=0-999999", "true"))
            rss[hq.name] = mebibytes(hq.daemons[0].pid)
    yield Row("Accepting 1,000,000 tasks", "ms", took).ratio("HyperQueue", "ranq", least=10)
    yield Row("The scheduler's RSS then", "MiB", rss).at_most("ranq", 50)


def queue(machine: Machine) -> Iterator[Row]:
    """The queued jobs, of 1,000 time limits, wait for a node that one job holds."""
    commands = {
        "A submit": ["submit", "--exclusive", "--", "true"],
        "A page of `jobs`": ["jobs"],
        "Placing and running a job": ["run", "--priority=1", "--", "true"],
    }
    costs: dict[str, dict[str, float]] = {work: {} for work in commands}
    with (ranq := Ranq(machine, NODES[:1])):
        holder = run(RANQ, "submit", "--", "sleep", "inf").strip()
        for label, more in [("at 10,000", 10_000), ("at 100,000", 90_000)]:
            run(CROWD, "jobs", more)
            for work, words in commands.items():
                costs[work][label] = 1000 * median(seconds(RANQ, *words) for _ in range(31))
        for work, figures in costs.items():
            row = Row(f"{work} with jobs queued", "ms", figures)
            yield row.ratio("at 100,000", "at 10,000", most=2)
        rss = {"ranq": mebibytes(ranq.daemons[0].pid)}
        ranq.kill_scheduler()
        began = time.perf_counter()
        ranq.start_scheduler()
        restart = {"ranq": time.perf_counter() - began}
        rss["restarted"] = mebibytes(ranq.daemons[0].pid)
        yield Row("The scheduler's RSS with 100,000 jobs", "MiB", rss).at_most("ranq", 200)
        yield Row("Its restart after SIGKILL", "s", restart).at_most("ranq", 5)
        run(RANQ, "node", "drain", NODES[0])
        run(RANQ, "cancel", holder)


def crowd(machine: Machine) -> Iterator[Row]:
    log = machine.make("logs") / "crowd"

    def tally() -> dict[str, int]:
        return dict(json.loads(log.read_text().splitlines()[-1]))

    def dispatch(nodes: int, launch: str) -> float:
        submitted_at = time.time()
        run(RANQ, "run", f"-N{nodes}", f"--launch={launch}", "--", "true")
        time.sleep(1)
        return tally()["last_start_unix_ms"] / 1000 - submitted_at

    def measure(ranq: Ranq, agents: int, quiet_seconds: int) -> list[float]:
        ranq.daemons.append(machine.start("crowd", CROWD, "agents", agents, ranq.token))
        wait_until("the crowd", lambda: ranq.ready_nodes() == agents, pause=0.5)
        time.sleep(2)
        scheduler = ranq.daemons[0].pid
        used, drops = cpu_seconds(scheduler), tally()["drops"]
        time.sleep(quiet_seconds)
        share = 100 * (cpu_seconds(scheduler) - used) / quiet_seconds
        lost, rss = tally()["drops"] - drops, mebibytes(scheduler)
        gangs = [dispatch(agents // 5, "ranks"), dispatch(agents // 5, "mpi")]
        gangs.append(dispatch(agents, "ranks"))
        ranq.kill_scheduler()
        began = time.perf_counter()
        ranq.start_scheduler()
        wait_until("their return", lambda: ranq.ready_nodes() == agents, pause=0.2)
        return [lost, share, rss, *gangs, time.perf_counter() - began]

    results = {}
    for agents, quiet_seconds in [(AGENTS // 10, 10), (AGENTS, QUIET_SECONDS)]:
        with (ranq := Ranq(machine, [])):
            results[f"at {agents:,}"] = measure(ranq, agents, quiet_seconds)
    rows = [
        ("Idle simulated agents that are falsely lost", "nodes", 0),
        ("The scheduler's CPU meanwhile", "% of a core", 50),
        ("Its RSS with them", "MiB", 500),
        ("From a submit until a fifth of them are told to run", "s", 1),
        ("The same with `launch: mpi`", "s", 1),
        ("Until all of them are told to run", "s", None),
        ("From its restart until all are ready", "s", 30),
    ]
    for at, (work, unit, bound) in enumerate(rows):
        figures = {label: result[at] for label, result in results.items()}
        row = Row(work, unit, figures)
        yield row if bound is None else row.at_most(f"at {AGENTS:,}", bound)
