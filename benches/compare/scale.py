"""What one scheduler bears: long queues, and a crowd of simulated agents."""

import json
import resource
import time
from collections.abc import Iterator
from statistics import median

from machine import NODES, Machine, cpu_seconds, mebibytes, run, seconds, wait_until
from report import Row
from systems import CROWD, RANQ, HyperQueue, Ranq, has_hyperqueue

AGENTS = 20_000
# The scheduler needs some files beside its agents' connections.
OTHER_FILES = 300
QUIET_SECONDS = 60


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


class Crowd:
    """Simulated agents, once all are ready."""

    def __init__(self, ranq: Ranq, agents: int) -> None:
        self.ranq, self.agents = ranq, agents
        self.log = ranq.machine.make("logs") / "crowd"
        self.log.unlink(missing_ok=True)
        ranq.daemons.append(ranq.machine.start("crowd", CROWD, "agents", agents, ranq.token))
        self.wait()
        time.sleep(2)

    def wait(self) -> None:
        wait_until("the crowd", lambda: self.ranq.ready_nodes() == self.agents, pause=0.5)

    def tally(self) -> dict[str, int]:
        return dict(json.loads(self.log.read_text().splitlines()[-1]))

    def dispatch(self, nodes: int) -> float:
        """The seconds from the submit of an MPI job until its last node is told to run."""
        submitted_at = time.time()
        run(RANQ, "run", f"-N{nodes}", "--launch=mpi", "--", "true")
        time.sleep(1)
        return self.tally()["last_start_unix_ms"] / 1000 - submitted_at


def crowd(machine: Machine) -> Iterator[Row]:
    with (ranq := Ranq(machine, [])):
        fleet = Crowd(ranq, 5000)
        took = {
            f"on {nodes:,}": median(fleet.dispatch(nodes) for _ in range(3))
            for nodes in [1000, 5000]
        }
        ranq.kill_scheduler()
        began = time.perf_counter()
        ranq.start_scheduler()
        fleet.wait()
        restart = {"at 5,000": time.perf_counter() - began}
    row = Row("From the submit of an MPI job until its simulated nodes are told to run", "s", took)
    yield row.at_most("on 1,000", 0.5).at_most("on 5,000", 2)
    yield Row("From a restart until all nodes are ready", "s", restart).at_most("at 5,000", 30)

    agents = min(AGENTS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] - OTHER_FILES)
    with (ranq := Ranq(machine, [])):
        scheduler = ranq.daemons[0].pid
        empty = mebibytes(scheduler)
        fleet = Crowd(ranq, agents)
        used = cpu_seconds(scheduler)
        time.sleep(QUIET_SECONDS)
        share = 100 * (cpu_seconds(scheduler) - used) / QUIET_SECONDS
        lost, rss = fleet.tally()["drops"], mebibytes(scheduler)
    label = f"at {agents:,}"
    yield Row("Simulated agents that are falsely lost", "nodes", {label: lost}).at_most(label, 0)
    yield Row("The scheduler's CPU meanwhile", "% of a core", {label: share})
    yield Row("Its RSS with them", "MiB", {label: rss})
    each = 1024 * (rss - empty) / agents
    yield Row("What each of them adds to that", "KiB", {label: each}).at_most(label, 30)
