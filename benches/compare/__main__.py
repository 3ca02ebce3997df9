"""Started by benches/run, within namespaces of its own."""

import argparse
import json
import os
import platform
import resource
import shutil
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

import checkpoints
import history
import passing
import scale
import side_by_side
from machine import Machine, run
from report import HEAD
from systems import RANQ, has_hyperqueue, has_slurm

BENCHMARKS = {
    measure.__name__: measure
    for measure in [
        *[side_by_side.latency, side_by_side.mpi, side_by_side.tasks, side_by_side.idle],
        *[scale.array, scale.queue, scale.crowd, side_by_side.download],
        *[history.history, history.lists, history.each_file, history.users],
        *[history.stored, checkpoints.save_points, checkpoints.lost_nodes, side_by_side.isolation],
        passing.passing,
    ]
}
PACKAGES = {
    "ip": "iproute2",
    "mpicc.openmpi": "libopenmpi-dev",
    "nginx": "nginx-light",
    "curl": "curl",
    "openssl": "openssl",
    "time": "time",
}


def setting() -> dict[str, str]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((line.split(": ")[1] for line in lines if line.startswith("model name")), "")
    return {
        "hardware": f"{os.cpu_count()} cores of {model}",
        "kernel": platform.release(),
        "ranq": run(RANQ, "--version").strip(),
        "HyperQueue": run("hq", "--version").strip() if has_hyperqueue() else "no `hq` on PATH",
        "Slurm": run("slurmd", "-V").strip() if has_slurm() else "not installed",
        "MPI": run("mpirun.openmpi", "--version").splitlines()[0],
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="benches/run")
    parser.add_argument("--json", type=Path, default=Path("target/benchmarks.json"), metavar="FILE")
    parser.add_argument("names", nargs="*", metavar="NAME", help=" ".join(BENCHMARKS))
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(BENCHMARKS):
        parser.error(f"{unknown.pop()} is not one of: {' '.join(BENCHMARKS)}")
    if missing := [package for program, package in PACKAGES.items() if not shutil.which(program)]:
        sys.exit(f"first: apt-get install {' '.join(missing)}")
    if os.getppid() != 1:
        sys.exit("start this through benches/run, since it changes the network and the mounts")
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 1 << 16), most_files))

    facts, rows = setting(), []
    print(*(f"{name}: {fact}" for name, fact in facts.items()), "", HEAD, sep="\n")
    # On a disk, since /tmp may be in memory and make every fsync free.
    folder = Path(tempfile.mkdtemp(prefix="ranq-bench-", dir="/var/tmp"))
    machine = Machine(folder)
    try:
        for name in arguments.names or BENCHMARKS:
            for row in BENCHMARKS[name](machine):
                print(row, flush=True)
                rows.append(asdict(row))
    except BaseException:
        print(f"the daemons' logs are in {folder}/logs", file=sys.stderr)
        raise
    arguments.json.write_text(json.dumps({**facts, "rows": rows}, indent=1))
    shutil.rmtree(folder, ignore_errors=True)
    print(f"\nThe same as JSON: {arguments.json}")


main()
