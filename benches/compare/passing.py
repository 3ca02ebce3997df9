"""How many copies of a gang's files leave the scheduler, and how long they take on equal links."""

import json
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager
from pathlib import Path

from machine import Machine, run, wait_until
from report import Row
from systems import RANQ, Ranq

GANG = [f"n{at}" for at in range(8)]
MEBIBYTES = 1024
SMALL_FILE_KIB = 64
# Slow enough that the links are the limit, and not the cores which all the nodes share.
MEGABITS = 200


@contextmanager
def shaped(machine: Machine) -> Iterator[None]:
    """Limits what the scheduler sends, and what each node sends and receives."""
    ends = [(machine.on(node), "eth0") for node in GANG]
    ends += [([], device) for device in ["hub", *GANG]]
    limit = ["tbf", "rate", f"{MEGABITS}mbit", "burst", "256kb", "latency", "50ms"]
    for host, device in ends:
        run(*host, "tc", "qdisc", "add", "dev", device, "root", *limit)
    yield
    for host, device in ends:
        run(*host, "tc", "qdisc", "delete", "dev", device, "root")


def mebibytes_sent() -> float:
    return int(Path("/sys/class/net/hub/statistics/tx_bytes").read_text()) / (1 << 20)


def passing(machine: Machine) -> Iterator[Row]:
    machine.add_hosts(GANG)

    def send(nodes: int, file_kib: int) -> tuple[str, str]:
        make = f"head -c {MEBIBYTES}M /dev/urandom | split -a4 -b{file_kib}K"
        with chdir(folder := machine.make("sent")):
            run("sh", "-ec", make)
            job = run(RANQ, "submit", f"-N{nodes}", "--hold", "--send=.", "--", "true").strip()
        shutil.rmtree(folder)
        return "release", job

    def restore(nodes: int) -> tuple[str, str]:
        save = f"head -c {MEBIBYTES // nodes}M /dev/urandom >$RANQ_OUTPUT/$RANK"
        script = f"trap '' TERM; [ $RANQ_ATTEMPT = 2 ] || {{ {save}; exit 1; }}"
        job = run(RANQ, "submit", f"-N{nodes}", f"--command={script}").strip()
        show = [str(RANQ), "show", job, "--json"]
        wait_until("the failure", lambda: json.loads(run(*show))["state"] == "failed", pause=1)
        # As if the retry were on other nodes.
        for kept in machine.folder.glob("ranq/n*/jobs/*.prefetched"):
            shutil.rmtree(kept)
        return "retry", job

    def measure(nodes: int, prepare: Callable[[int], tuple[str, str]]) -> tuple[float, float]:
        with Ranq(machine, GANG[:nodes]):
            verb, job = prepare(nodes)
            with shaped(machine):
                sent, began = mebibytes_sent(), time.perf_counter()
                run(RANQ, verb, job)
                run(RANQ, "wait", job)
                return time.perf_counter() - began, (mebibytes_sent() - sent) / MEBIBYTES

    cases: dict[str, Callable[[int], tuple[str, str]]] = {
        "`send` of one file": lambda nodes: send(nodes, MEBIBYTES << 10),
        f"`send` of files of {SMALL_FILE_KIB} KiB": lambda nodes: send(nodes, SMALL_FILE_KIB),
        "A retry's restore": restore,
    }
    for case, prepare in cases.items():
        (alone, _), (together, copies) = measure(1, prepare), measure(len(GANG), prepare)
        work = f"{case}, {MEBIBYTES} MiB at {MEGABITS} Mbit/s"
        times = {"8 nodes": together, "1 node": alone}
        yield Row(work, "s", times).ratio("8 nodes", "1 node", most=2)
        yield Row("What left the scheduler", "copies", {"8 nodes": copies}).at_most("8 nodes", 2)
