"""What the launchers have in common: their flags are checked against the grant, and completed.

This happens once the launcher's own parser has read them, so every spelling of a flag counts.
"""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from typing import Any, NoReturn

from . import command_line, stop
from .grant import Grant, count, refuse, say, visible_gpus


def adapt(complete: Callable[[Namespace], None]) -> None:
    parse_args = ArgumentParser.parse_args

    def parse_and_complete(*args: Any, **kwargs: Any) -> Any:
        flags = parse_args(*args, **kwargs)
        # `accelerate config` has no script, and launches nothing.
        if hasattr(flags, "training_script") or hasattr(flags, "user_script"):
            ArgumentParser.parse_args = parse_args  # type: ignore[method-assign]
            complete(flags)
            stop.relay_stop_signal()
        return flags

    ArgumentParser.parse_args = parse_and_complete  # type: ignore[method-assign]


class Launch:
    """One copy of a launcher, and those of its flags that contradict the grant."""

    def __init__(self, grant: Grant, script: str, arguments: list[str]) -> None:
        self.grant = grant
        self.nodes, self.node_rank = grant.copies, grant.copy
        self.gpus = visible_gpus()
        if len(self.gpus) == grant.node_gpus:
            self.gpus = [self.gpus[position] for position in grant.own_share()]
        words = command_line()
        at = len(words) - len(arguments) - 1
        # argparse drops a `--` that follows the script.
        if words[at] != script:
            at -= 1
        self.words, self.script = words[:at], words[at:]
        self.contradictions: dict[str, str] = {}
        # Run as it stands, such a command could take other jobs' GPUs, so that is not offered.
        self.is_about_gpus = False

    def workers(self) -> int:
        """How many to start here if no flag says."""
        has_share = self.gpus and self.grant.node_gpus >= self.grant.local_copies
        return len(self.gpus) if has_share else self.grant.cpu_workers

    def has_flag(self, flag: str) -> bool:
        return any(is_flag(word, flag) for word in self.words)

    def reject(self, flag: str, why: str, *, is_about_gpus: bool = False) -> None:
        self.contradictions[flag] = why
        self.is_about_gpus |= is_about_gpus

    def check_nodes(self, flag: str, least: int, most: int) -> None:
        if self.grant.is_leader and most < self.nodes:
            # A leader's script may well run one step on fewer nodes.
            self.nodes, self.node_rank = most, self.node_rank if most > 1 else 0
        elif not least <= self.nodes <= most:
            noun = "node" if self.nodes == self.grant.nodes else "rank"
            self.reject(flag, f"the job has {count(self.nodes, noun)}")

    def check_node_rank(self, flag: str, given: int) -> None:
        if given != self.node_rank and not self.grant.is_leader:
            self.reject(flag, f"this is node {self.node_rank}")

    def check_address(self, flag: str, given: str) -> None:
        is_loopback = given.startswith(("localhost", "127.", "::1"))
        if is_loopback and self.nodes > 1 < self.grant.nodes and not self.is_on_loopback():
            self.reject(flag, f"the first node is {self.grant.address}")

    def is_on_loopback(self) -> bool:
        return self.grant.address.startswith(("127.", "::1"))

    def check_workers(self, flag: str, here: int) -> None:
        gpus = count(len(self.gpus), "GPU")
        if self.gpus and here > len(self.gpus):
            why = f"it starts {here} workers where the job has {gpus}"
            self.reject(flag, why, is_about_gpus=True)
        elif here < self.workers() and self.gpus and self.node_rank == 0:
            say(f"{flag} starts {count(here, 'worker')} where the job has {gpus}")

    def choose_gpus(self, flag: str, names: list[str]) -> None:
        """Takes the job's GPUs counted from 0, or else by their numbers on the node."""
        positions = {str(position): gpu for position, gpu in enumerate(self.gpus)}
        if all(name in positions for name in names):
            self.gpus = [positions[name] for name in names]
        elif all(name in self.gpus for name in names):
            self.gpus = names
        else:
            why = f"the job has {count(len(self.gpus), 'GPU')} here"
            self.reject(flag, why, is_about_gpus=True)

    def proceed(self) -> None:
        if self.contradictions:
            self.refuse()
        if self.gpus:
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(self.gpus)
        os.environ["NODE_RANK"] = os.environ["GROUP_RANK"] = str(self.node_rank)
        if self.grant.is_leader:
            # Accelerate passes these on to a single worker, and they count all of the job's ranks.
            os.environ.update(WORLD_SIZE=str(self.nodes), RANK=str(self.node_rank))
            os.environ["LOCAL_WORLD_SIZE"] = "1"
        # Its workers have their places from it.
        os.environ.update(RANQ_GRANT="", RANQ_IS_WORKER="1")

    def choose_c10d_host(self, flags: Namespace, host: str) -> None:
        """c10d would choose it by resolving each host's own name, which often gives loopback."""
        is_ours = host.strip("[]") == self.grant.address and self.nodes > 1
        if flags.rdzv_backend == "c10d" and is_ours and "is_host" not in flags.rdzv_conf:
            is_host = f"is_host={int(self.node_rank == 0)}"
            flags.rdzv_conf = ",".join(filter(None, [flags.rdzv_conf, is_host]))

    def refuse(self) -> NoReturn:
        kept, is_dropping = [], False
        for word in self.words[1:]:
            if word.startswith("-"):
                is_dropping = any(is_flag(word, flag) for flag in self.contradictions)
            if not is_dropping:
                kept.append(word)
        start = ["python", kept[0]] if kept[0].startswith("-") else [os.path.basename(kept[0])]
        reasons = (f"{flag} does not fit: {why}" for flag, why in self.contradictions.items())
        # The script's arguments may hold secrets.
        line = shlex.join(start + kept[1:] + self.script[:1]) + (" ..." if self.script[1:] else "")
        as_it_stands = "\nTo run it as it stands, put `RANQ_GRANT=` before it."
        refuse(
            f"{'; '.join(reasons)}. Ask ranq for other -N or --gpus, or let it fill the flags in:\n"
            f"    {line}{'' if self.is_about_gpus else as_it_stands}"
        )

    def start_on_every_node(self) -> None:
        """A leader's command runs once, so it is started again on each node. Returns there."""
        if self.contradictions:
            self.refuse()
        if not self.grant.is_leader or self.nodes == 1 or "RANQ_IS_REMOTE" in os.environ:
            return
        ssh = os.path.join(os.environ["RANQ_JOB_DIR"], "run", "ranq-ssh")
        command = shlex.join([sys.executable, *self.words[1:], *self.script])
        copies = [
            subprocess.Popen([ssh, "-n", host, f"cd {shlex.quote(os.getcwd())} && exec {command}"])
            for host in os.environ["RANQ_HOSTS"].split(",")[: self.nodes]
        ]
        for _ in copies:
            status = os.wait()[1]
            if status != 0:
                for copy in copies:
                    copy.terminate()
                raise SystemExit(os.WEXITSTATUS(status) or 1)
        raise SystemExit(0)


def is_flag(word: str, flag: str) -> bool:
    """argparse also takes the start of a long flag, and the launchers take `-` for `_`."""
    name = word.split("=")[0].replace("_", "-")
    names = flag.replace("_", "-").split("/")
    return any(it == name or (len(name) > 4 and it.startswith(name)) for it in names)
