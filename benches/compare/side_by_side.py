"""What is measured on the four hosts. The systems take turns, so that noise meets all alike."""

import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import median

from machine import HUB, NODES, Machine, cpu_seconds, family, mebibytes, run, seconds, wait_until
from report import Row
from systems import RANQ, HyperQueue, Ranq, Slurm, System, has_hyperqueue, has_slurm

Commands = Mapping[str, Sequence[str | Path]]
MPIRUN = ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe"]
RANQ_MPI = ["--launch=mpi", "--mpirun=mpirun.openmpi"]


@contextmanager
def all_systems(machine: Machine) -> Iterator[dict[str, System]]:
    with ExitStack() as stack:
        systems = [stack.enter_context(Ranq(machine, NODES))]
        systems += [stack.enter_context(HyperQueue(machine, NODES))] if has_hyperqueue() else []
        systems += [stack.enter_context(Slurm(machine))] if has_slurm() else []
        yield {system.name: system for system in systems}


def in_turns(rounds: int, tries: Mapping[str, Callable[[], float]]) -> dict[str, float]:
    results = [{name: measure() for name, measure in tries.items()} for _ in range(rounds)]
    return {name: median(result[name] for result in results) for name in tries}


def milliseconds(commands: Commands, rounds: int, in_a_row: int = 1) -> dict[str, float]:
    def measure(words: Sequence[str | Path]) -> float:
        time.sleep(0.3)
        return 1000 * median(seconds(*words, patience=5) for _ in range(in_a_row))

    return in_turns(rounds, {name: partial(measure, words) for name, words in commands.items()})


def latency(machine: Machine) -> Iterator[Row]:
    with all_systems(machine) as systems:
        true = {name: system.true() for name, system in systems.items()}
        true["floor"] = ["/bin/true"]
        idle = Row("`true` on an idle cluster", "ms", milliseconds(true, 21))
        yield idle.ratio("HyperQueue", "ranq", least=1).ratio("Slurm", "ranq", least=5)
        busy = Row("`true` back to back", "ms", milliseconds(true, 3, in_a_row=21))
        yield busy.ratio("Slurm", "ranq", least=5)
        gang: Commands = {
            "ranq": [RANQ, "run", "-N4", "--", "true"],
            "Slurm": ["srun", "-N4", "true"],
        }
        gang = {name: words for name, words in gang.items() if name in systems}
        yield Row("`true` on 4 nodes", "ms", milliseconds(gang, 15)).ratio("Slurm", "ranq", least=4)


def isolation(machine: Machine) -> Iterator[Row]:
    """An agent gives its jobs a view of their own unless they run as itself."""
    with (ranq := Ranq(machine, [])):
        for path in [machine.folder, ranq.folder]:
            path.chmod(0o711)
        accounts = {"its own view": "nobody", "the node's": "0"}
        for node, account in zip(NODES, accounts.values(), strict=False):
            ranq.start_agent(node, f"--run-as={account}", f"--label=account={account}")
        wait_until("ranq's nodes", lambda: ranq.ready_nodes() == 2)
        commands: Commands = {
            view: [RANQ, "run", f"--label=account={account}", "--", "true"]
            for view, account in accounts.items()
        }
        times = milliseconds(commands, 61)
    times["difference"] = times["its own view"] - times["the node's"]
    yield Row("`true` in each view of the node", "ms", times).at_most("difference", 2)


def mpi(machine: Machine) -> Iterator[Row]:
    steps = machine.compile("mpicc.openmpi", "steps")
    with all_systems(machine) as systems:
        hello: dict[str, Sequence[str | Path]] = {
            "ranq": [RANQ, "run", "-N4", "--launch=mpi", "--", steps],
            "ranq with mpirun": [RANQ, "run", "-N4", *RANQ_MPI, "--", steps],
            "Slurm": ["srun", "-N4", "--mpi=pmix", steps],
            "local mpirun": [*MPIRUN, "-np", "4", steps],
        }
        hello = {name: words for name, words in hello.items() if name != "Slurm" or name in systems}
        for name, words in hello.items():
            if run(*words).split()[-2] != "4":
                raise RuntimeError(f"under {name}, the ranks did not find each other")
        row = Row("Open MPI hello on 4 nodes", "ms", milliseconds(hello, 9))
        yield row.ratio("Slurm", "ranq", least=1)

    def own_time(*words: str | Path) -> float:
        return float(run(*words, steps, "300").split()[-1])

    with Ranq(machine, NODES[:1]):
        bare = partial(own_time, *machine.on(NODES[0]), *MPIRUN, "--bind-to", "none", "-np", "2")
        ranq = partial(own_time, RANQ, "run", "--ranks-per-node=2", *RANQ_MPI, "--")
        figures = in_turns(7, {"ranq": ranq, "mpirun": bare, "mpirun again": bare})
        yield Row("A CPU-bound MPI program", "s", figures).ratio("ranq", "mpirun", most=1.01)


def tasks(machine: Machine) -> Iterator[Row]:
    def under_ranq(count: int) -> float:
        began = time.perf_counter()
        job = run(RANQ, "submit", f"--array=0-{count - 1}", "--", "/bin/echo", "x").strip()
        run(RANQ, "wait", job)
        rate = count / (time.perf_counter() - began)
        if not run(RANQ, "logs", job, f"--task={count - 1}").endswith("x\n"):
            raise RuntimeError("a task's stdout was not kept")
        return rate

    def rate_of(*words: str | Path | int) -> float:
        shutil.rmtree(machine.make("floor"))
        machine.make("floor")
        return 10_000 / seconds(*words)

    with all_systems(machine) as systems:
        tries: dict[str, Callable[[], float]] = {"ranq": partial(under_ranq, 10_000)}
        if isinstance(hq := systems.get("HyperQueue"), HyperQueue):
            array = hq.submit("--wait", "--array=0-9999", "/bin/echo", "x")
            tries[hq.name] = partial(rate_of, *array)
        tries["xargs"] = partial(rate_of, "sh", "-c", "seq 10000 | xargs -P2 -n1 /bin/echo")
        spawn = machine.compile("cc", "spawn")
        floor: list[str | Path | int] = [spawn, 10_000, machine.folder / "floor"]
        tries["floor"] = partial(rate_of, "env", "-i", *floor)
        # With LANG set, as it is for the other systems' tasks, `echo` first loads a locale.
        tries["floor, same variables"] = partial(rate_of, *floor)
        row = Row("10,000 tasks of `echo`", "tasks/s", in_turns(3, tries))
        yield row.ratio("ranq", "HyperQueue", least=1.5)
        floors = {name: rate for name, rate in row.figures.items() if name.startswith("floor")}
        shares = {name: 100 * row.figures["ranq"] / rate for name, rate in floors.items()}
        yield Row("ranq's rate against `posix_spawn`", "%", shares).at_least("floor", 70)
        yield Row("100,000 such tasks", "tasks/s", {"ranq": under_ranq(100_000)})


def idle(machine: Machine) -> Iterator[Row]:
    with all_systems(machine) as systems:
        for system in systems.values():
            for _ in NODES:
                run(*system.true())
        run(RANQ, "run", "-N4", "--", "true")
        time.sleep(2)
        pids = {name: system.daemons[-1].pid for name, system in systems.items()}
        before = {name: cpu_seconds(pid) for name, pid in pids.items()}
        time.sleep(60)
        used = {name: (cpu_seconds(pid) - before[name]) / 0.6 for name, pid in pids.items()}
        rss = {name: mebibytes(pid) for name, pid in pids.items()}
        pss = {name: sum(mebibytes(it, "Pss") for it in family(pid)) for name, pid in pids.items()}
        yield Row("An idle node daemon's RSS", "MiB", rss).at_most("ranq", 12)
        own = {name: mebibytes(pid, "RssAnon") for name, pid in pids.items()}
        yield Row("Of that, what is not mapped from files", "MiB", own)
        yield Row("The PSS of all its processes", "MiB", pss)
        yield Row("Its CPU over a minute", "% of a core", used).at_most("ranq", 0.1)


def download(machine: Machine) -> Iterator[Row]:
    web, fetched = machine.make("web"), machine.folder / "fetched"
    key = [
        "-newkey",
        "ec",
        "-pkeyopt",
        "ec_paramgen_curve:P-256",
        "-nodes",
        "-keyout",
        f"{web}/key",
    ]
    run("openssl", "req", "-x509", *key, "-subj", "/CN=hub", "-out", web / "cert")
    (web / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {web}/pid; error_log stderr; events {{}} http {{ "
        f"access_log off; server {{ listen {HUB}:8443 ssl; ssl_protocols TLSv1.3; root {web}; "
        f"ssl_certificate {web}/cert; ssl_certificate_key {web}/key; }} }}"
    )
    curl = [*machine.on(NODES[1]), "curl", "--fail", "--noproxy", "*", "--cacert", f"{web}/cert"]

    def speed(size: int, *words: str | Path) -> float:
        shutil.rmtree(fetched, ignore_errors=True)
        fetched.mkdir()
        run("sync")
        took = seconds(*words)
        if (fetched / "file").stat().st_size != size << 20:
            raise RuntimeError("the file did not arrive whole")
        return size / took

    with Ranq(machine, NODES[:1]) as ranq:
        ranq.daemons.append(machine.start("nginx", "nginx", "-c", web / "nginx.conf"))
        wait_until("nginx", lambda: run(*curl, "https://hub:8443/cert"))
        peaks = {}
        for job, size in enumerate([205, 2048], start=1):
            fill = f"head -c {size}M /dev/zero | tee {web}/file >$RANQ_OUTPUT/file"
            run(RANQ, "run", "--command", fill)
            peak = ["time", "--format=%M", f"--output={web}/peak"]
            get = [*machine.on(NODES[1]), *peak, str(RANQ), "get", str(job), f"--to={fetched}"]
            plain = [*curl, f"-o{fetched}/file", "https://hub:8443/file"]
            tries = {"ranq": partial(speed, size, *get), "curl": partial(speed, size, *plain)}
            speeds = in_turns(3, tries)
            peaks[f"client at {size} MiB"] = int((web / "peak").read_text()) / 1024
            peaks[f"scheduler at {size} MiB"] = mebibytes(ranq.daemons[0].pid, "VmHWM")
        yield Row("`ranq get` of 2 GiB", "MiB/s", speeds).ratio("ranq", "curl", least=0.9)
        yield Row("Peak RSS meanwhile", "MiB", peaks)
