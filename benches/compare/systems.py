"""ranq and its peers, each with a daemon on the hub and one on each of the given nodes."""

import json
import os
import shutil
import subprocess
from pathlib import Path

from machine import HUB, NODES, PROJECT, Machine, run, wait_until

RANQ = PROJECT / "target/release/ranq"
CROWD = PROJECT / "target/release/examples/crowd"


class System:
    name: str

    def __init__(self) -> None:
        self.daemons: list[subprocess.Popen[bytes]] = []

    def __enter__(self) -> "System":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        while self.daemons:
            daemon = self.daemons.pop()
            daemon.kill()
            daemon.wait()

    def true(self) -> list[str | Path]:
        """Runs `true` on one node, and waits for it."""
        raise NotImplementedError


class Ranq(System):
    """As shipped: no flag but where to listen and to keep its state."""

    name = "ranq"

    def __init__(self, machine: Machine, nodes: list[str], *more_flags: str) -> None:
        super().__init__()
        self.machine, self.folder, self.more_flags = machine, machine.folder / "ranq", more_flags
        shutil.rmtree(self.folder, ignore_errors=True)
        os.environ["RANQ_CONFIG"] = str(self.folder / "scheduler/admin.yaml")
        self.start_scheduler()
        self.token = self.folder / "token"
        self.token.write_text(run(RANQ, "token", "create"))
        for node in nodes:
            self.start_agent(node, "--run-as=0")
        wait_until("ranq's nodes", lambda: self.ready_nodes() == len(nodes))

    def start_agent(self, node: str, *more_flags: str) -> None:
        flags = [f"--state={self.folder / node}", f"--token-file={self.token}", *more_flags]
        on_node = self.machine.on(node)
        self.daemons.append(self.machine.start(node, *on_node, RANQ, "agent", "run", *flags))

    def start_scheduler(self) -> None:
        flags = [f"--state={self.folder}/scheduler", f"--listen={HUB}:7400", *self.more_flags]
        self.daemons[:1] = [self.machine.start("scheduler", RANQ, "scheduler", "run", *flags)]
        wait_until("the scheduler", self.pools, pause=0.01)

    def kill_scheduler(self) -> None:
        self.daemons[0].kill()
        self.daemons[0].wait()

    def pools(self) -> str:
        return run(RANQ, "pools", "--json")

    def ready_nodes(self) -> int:
        return sum(pool["nodes_ready"] for pool in json.loads(self.pools()))

    def true(self) -> list[str | Path]:
        return [RANQ, "run", "--", "true"]


class HyperQueue(System):
    name = "HyperQueue"

    def __init__(self, machine: Machine, nodes: list[str]) -> None:
        super().__init__()
        shutil.rmtree(machine.folder / "hq", ignore_errors=True)
        self.folder = machine.make("hq")
        os.environ["HQ_SERVER_DIR"] = str(self.folder)
        journal = ["--host", HUB, "--journal", str(self.folder / "journal")]
        self.daemons.append(machine.start("hq", "hq", "server", "start", *journal))
        wait_until("HyperQueue", lambda: run("hq", "server", "info"))
        for node in nodes:
            self.daemons.append(machine.start("hq", *machine.on(node), "hq", "worker", "start"))
        listing = ["hq", "--output-mode=json", "worker", "list"]
        wait_until("its workers", lambda: len(json.loads(run(*listing))) == len(nodes))

    def submit(self, *flags: str) -> list[str | Path]:
        stdout = f"--stdout={self.folder}/out/%{{JOB_ID}}/%{{TASK_ID}}"
        return ["hq", "submit", stdout, "--stderr=none", *flags]

    def true(self) -> list[str | Path]:
        return self.submit("--wait", "true")


class Slurm(System):
    """Set up for short jobs, with no accounting and no cgroups."""

    name = "Slurm"

    def __init__(self, machine: Machine) -> None:
        super().__init__()
        shutil.rmtree(machine.folder / "slurm", ignore_errors=True)
        folder = machine.make("slurm")
        settings = {
            "ClusterName": "bench",
            "SlurmctldHost": f"hub({HUB})",
            "SlurmUser": "root",
            "AuthInfo": f"socket={folder}/munge.sock",
            "StateSaveLocation": machine.make("slurm/state"),
            "SlurmctldPidFile": folder / "hub.pid",
            "SlurmdPidFile": folder / "%n.pid",
            "SlurmdSpoolDir": folder / "%n",
            "TmpFS": folder / "%n",
            "MailProg": "/bin/true",
            "SlurmdParameters": "config_overrides",
            "SelectType": "select/cons_tres",
            "SelectTypeParameters": "CR_CPU",
            "ProctrackType": "proctrack/pgid",
            "SchedulerType": "sched/builtin",
            "SchedulerParameters": "batch_sched_delay=0,sched_interval=1",
            "SlurmctldDebug": "error",
            "SlurmdDebug": "error",
            "NodeName": f"{','.join(NODES)} CPUs={os.cpu_count()}",
            "PartitionName": "all Nodes=ALL Default=YES State=UP",
        }
        (folder / "slurm.conf").write_text("".join(f"{k}={v}\n" for k, v in settings.items()))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ["key", "pid", "seed"]]
        munged = ["munged", "--foreground", "--force", "--num-threads=10", *files]
        self.daemons.append(machine.start("slurm", *munged, f"--socket={folder}/munge.sock"))
        wait_until("munged", (folder / "munge.sock").exists)
        self.daemons.append(machine.start("slurm", "slurmctld", "-D"))
        for node in NODES:
            machine.make(f"slurm/{node}")
            hidden = f"mount -t tmpfs tmpfs /sys/fs/cgroup; exec slurmd -D -N {node}"
            slurmd = [*machine.on(node), "unshare", "--mount", "sh", "-ec", hidden]
            self.daemons.append(machine.start("slurm", *slurmd))
        idle = ["sinfo", "--noheader", "--states=idle", "--format=%D"]
        wait_until("Slurm's nodes", lambda: run(*idle).strip() == str(len(NODES)))

    def true(self) -> list[str | Path]:
        return ["srun", "true"]


def has_hyperqueue() -> bool:
    return shutil.which("hq") is not None


def has_slurm() -> bool:
    return all(shutil.which(program) for program in ["slurmctld", "slurmd", "srun", "munged"])
