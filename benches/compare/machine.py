"""Four hosts on a bridge, and the means to start and measure processes on them."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

HUB = "198.51.100.1"
NODES = ["n0", "n1", "n2", "n3"]
PROJECT = Path(__file__).resolve().parents[2]

# /sys must show the host's own interfaces to MPI, and still the machine's cgroups to ranq.
OWN_SYS = """
mount --rbind /sys/fs/cgroup {0}; mount -t sysfs sysfs /sys; mount --move {0} /sys/fs/cgroup
mount -t tmpfs tmpfs /dev/shm; ip link set lo up
"""


def run(*words: str | Path | int) -> str:
    ran = subprocess.run([str(word) for word in words], capture_output=True, text=True, check=False)
    if ran.returncode != 0:
        raise RuntimeError(f"{words} exited with {ran.returncode}: {ran.stderr[-2000:]}")
    return ran.stdout


def seconds(*words: str | Path | int, patience: int = 60) -> float:
    """For the whole process. Now and then `hq submit --wait` misses the end of its job."""
    # Not subprocess's own timeout, which polls for the exit and so adds to the time.
    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(patience)
    began = time.perf_counter()
    try:
        run(*words)
    except TimeoutError:
        print(f"{words} did not return, and counts as {patience} s", file=sys.stderr)
    finally:
        signal.alarm(0)
    return time.perf_counter() - began


def give_up(*_: object) -> None:
    raise TimeoutError


def wait_until(what: str, is_so: Callable[[], object], pause: float = 0.05) -> None:
    deadline = time.monotonic() + 180
    while time.monotonic() < deadline:
        try:
            if is_so():
                return
        except (RuntimeError, OSError):
            pass
        time.sleep(pause)
    raise TimeoutError(f"gave up waiting for {what}")


def mebibytes(pid: int, field: str = "VmRSS") -> float:
    file = "smaps_rollup" if field == "Pss" else "status"
    lines = Path(f"/proc/{pid}/{file}").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:")) / 1024


def cpu_seconds(pid: int) -> float:
    """With that of the children which it has waited for."""
    own = time.clock_gettime(~pid << 3 | 2)
    fields = Path(f"/proc/{pid}/stat").read_text().rsplit(") ", 1)[1].split()
    return own + (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")


def family(pid: int) -> list[int]:
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for file in lists for child in file.read_text().split()]
    return [pid, *(member for child in children for member in family(child))]


class Machine:
    """It must be made within namespaces of its own, which become the hub's."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.addresses = {node: f"198.51.100.{10 + at}" for at, node in enumerate(NODES)}
        self.holders: dict[str, int] = {}
        names = {"localhost": "127.0.0.1", "hub": HUB, **self.addresses}
        (folder / "hosts").write_text("".join(f"{ip} {name}\n" for name, ip in names.items()))
        self.own_sys = own_sys = OWN_SYS.format(self.make("cgroup"))
        bridge = f"ip link add hub type bridge; ip address add {HUB}/24 dev hub; ip link set hub up"
        run("sh", "-ec", f"hostname hub; mount --bind {folder}/hosts /etc/hosts;{own_sys}{bridge}")
        self.add_hosts(NODES)

    def add_hosts(self, nodes: list[str]) -> None:
        """Those that it lacks."""
        for node in nodes:
            if node not in self.holders:
                self.addresses.setdefault(node, f"198.51.100.{10 + len(self.addresses)}")
                self.add_host(node, self.own_sys)

    def add_host(self, node: str, own_sys: str) -> None:
        holder = self.start(node, "unshare", "--net", "--uts", "--ipc", "--mount", "sleep", "inf")
        wait_until(node, lambda: Path(f"/proc/{holder.pid}/comm").read_text() == "sleep\n")
        self.holders[node] = holder.pid
        run("ip", "link", "add", node, "type", "veth", "peer", "eth0", "netns", holder.pid)
        run("ip", "link", "set", node, "master", "hub", "up")
        address = f"ip address add {self.addresses[node]}/24 dev eth0; ip link set eth0 up"
        run(*self.on(node), "sh", "-ec", f"hostname {node};{own_sys}{address}")

    def make(self, name: str) -> Path:
        (self.folder / name).mkdir(parents=True, exist_ok=True)
        return self.folder / name

    def on(self, node: str) -> list[str]:
        return ["nsenter", "--net", "--uts", "--ipc", "--mount", f"--target={self.holders[node]}"]

    def start(self, log: str, *words: str | Path | int) -> subprocess.Popen[bytes]:
        with (self.make("logs") / log).open("ab") as file:
            argv = [str(word) for word in words]
            return subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=file, stderr=file)

    def compile(self, compiler: str, name: str) -> Path:
        run(compiler, "-O2", "-o", self.folder / name, PROJECT / f"benches/programs/{name}.c")
        return self.folder / name
