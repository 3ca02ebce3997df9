"""What save points cost a gang that checkpoints, and what the loss of a node costs it."""

import json
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise
from pathlib import Path
from statistics import mean

from machine import NODES, Machine, run, wait_until
from report import Row
from systems import RANQ, Ranq

TRAIN = Path(__file__).with_name("train.py")
STEPS = 900
SECONDS_BETWEEN_LOSSES = 120
LOSSES = 2
SHARES = ["useful steps", "own checkpoints", "repeated work", "lease and margin", "restart"]


@dataclass
class Line:
    at: float
    what: str
    step: int


class Training:
    def __init__(self, machine: Machine, folder: str, steps: int) -> None:
        self.ledger = machine.folder / "ledger"
        self.ledger.write_text("")
        command = f"--command=exec python3 {TRAIN} {folder} {self.ledger} {steps}"
        self.job = run(RANQ, "submit", "--nodes=2", command).strip()

    def lines(self) -> list[Line]:
        words = map(str.split, self.ledger.read_text().splitlines())
        return [Line(float(at), what, int(step)) for at, what, step in words]

    def lose_node(self, node_rank: int) -> float:
        """Cuts it off until the retry runs. Returns when the scheduler gave it up."""
        attempts = json.loads(run(RANQ, "show", self.job, "--json"))["attempts"]
        node = attempts[-1]["nodes"][node_rank]
        run("ip", "link", "set", node, "down")
        wait_until("the retry", lambda: self.starts() > len(attempts), pause=1)
        run("ip", "link", "set", node, "up")
        events = json.loads(run(RANQ, "events", f"--node={node}", "--json"))
        times = [event["happened_at"] for event in events if event["kind"] == "node_given_up"]
        return datetime.fromisoformat(times[-1]).timestamp()

    def starts(self) -> int:
        return sum(line.what == "start" for line in self.lines())


def shares(lines: list[Line], given_up: list[float]) -> dict[str, float]:
    """Each line ends the span of time that it names."""
    spent: dict[str, float] = defaultdict(float)
    for index, (before, line) in enumerate(pairwise(lines), start=1):
        is_lost = any(later.what == "start" and later.step < line.step for later in lines[index:])
        if line.what == "start":
            at = next(at for at in given_up if at > before.at)
            spent["lease and margin"] += at - before.at
            spent["restart"] += line.at - at
        else:
            kind = "useful steps" if line.what == "step" else "own checkpoints"
            spent["repeated work" if is_lost else kind] += line.at - before.at
    whole = lines[-1].at - lines[0].at
    return {share: 100 * spent[share] / whole for share in SHARES if spent[share]}


def save_points(machine: Machine) -> Iterator[Row]:
    """What the job writes under $TMPDIR is not copied, so that run is the baseline."""
    took: dict[str, list[float]] = {"copied": [], "not copied": []}
    with Ranq(machine, NODES[:2]):
        for kind in ["not copied", "copied", "copied", "not copied"]:
            training = Training(machine, "$RANQ_OUTPUT" if kind == "copied" else "$TMPDIR", STEPS)
            run(RANQ, "wait", training.job)
            lines = training.lines()
            took[kind].append(lines[-1].at - lines[0].at)
            if kind == "copied":
                undisturbed = shares(lines, [])
    times = {kind: mean(runs) for kind, runs in took.items()}
    row = Row("A gang that saves checkpoints of 1 GiB", "s", times)
    yield row.ratio("copied", "not copied", most=1.02)
    yield Row("The two runs of each differ by", "s", {k: max(v) - min(v) for k, v in took.items()})
    yield Row("Its time with no faults", "%", undisturbed)


def lost_nodes(machine: Machine) -> Iterator[Row]:
    with Ranq(machine, NODES[:3]):
        training, given_up = Training(machine, "$RANQ_OUTPUT", 1_000_000), []
        for loss in range(LOSSES):
            time.sleep(SECONDS_BETWEEN_LOSSES)
            given_up.append(training.lose_node(loss % 2))
        lines = training.lines()
        run(RANQ, "cancel", training.job)
    starts = [line for line in lines[1:] if line.what == "start"]
    if not all(start.step for start in starts):
        raise RuntimeError("a retry found no checkpoint")
    work = f"Its time with a node lost after every {SECONDS_BETWEEN_LOSSES} s of work"
    yield Row(work, "%", shares(lines, given_up))
    waits = [start.at - at for start, at in zip(starts, given_up, strict=True)]
    row = Row("From giving a node up to ranks running", "s", {"slowest": max(waits)})
    yield row.at_most("slowest", 3)
