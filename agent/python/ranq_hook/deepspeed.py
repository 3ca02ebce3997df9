"""DeepSpeed. `deepspeed` reads a host file, and starts `deepspeed.launcher.launch` for each node.

It numbers each node's GPUs from 0 and overwrites CUDA_VISIBLE_DEVICES with those numbers.
"""

from __future__ import annotations

import base64
import json
import os
import tempfile
from argparse import Namespace

from .grant import Grant, refuse, visible_gpus
from .launcher import Launch

HOSTFILE = "--hostfile/-H"


def complete(flags: Namespace) -> None:
    grant = Grant.read()
    if hasattr(flags, "world_info"):
        give_own_gpus(flags)
    elif grant is not None and not flags.autotuning:
        complete_runner(Launch(grant, flags.user_script, flags.user_args), flags)
    elif visible_gpus() and not os.path.isfile(flags.hostfile):
        # With no host file it would forget which GPUs are the job's.
        flags.hostfile = write_slots({"localhost": len(visible_gpus())})
        flags.master_addr, flags.no_ssh_check = flags.master_addr or "127.0.0.1", True


def complete_runner(launch: Launch, flags: Namespace) -> None:
    grant = launch.grant
    is_per_node = getattr(flags, "no_ssh", False) or getattr(flags, "node_rank", -1) >= 0
    has_own_hosts = (
        launch.has_flag(HOSTFILE)
        and os.path.isfile(flags.hostfile)
        and flags.hostfile != os.environ.get("RANQ_HOSTFILE")
    )
    if grant.is_leader and (has_own_hosts or flags.launcher != "pdsh") and not is_per_node:
        if not has_own_hosts:
            flags.hostfile = write_hostfile(launch, os.environ["RANQ_ADDRESSES"].split(","))
        flags.master_addr = flags.master_addr or grant.address
        return choose_port(launch, flags)
    if has_own_hosts and not is_per_node:
        launch.reject(HOSTFILE, "ranq starts the command on each node")
    check(launch, flags)
    if not is_per_node:
        launch.start_on_every_node()
    launch.proceed()

    if launch.nodes > 1 and not hasattr(flags, "no_ssh"):
        refuse("this DeepSpeed cannot start on each node by itself; install 0.14.5 or later")
    if not has_own_hosts:
        # Nothing connects to these names.
        flags.hostfile = write_hostfile(launch, [f"node{index}" for index in range(launch.nodes)])
    if getattr(flags, "node_rank", -1) < 0:
        flags.node_rank = launch.node_rank
    flags.no_ssh = flags.no_ssh_check = True
    flags.master_addr = flags.master_addr or grant.address
    choose_port(launch, flags)


def check(launch: Launch, flags: Namespace) -> None:
    host, _, slots = flags.include.partition(":")
    if host == "localhost" and slots and "@" not in slots and launch.nodes == 1:
        launch.choose_gpus("--include/-i", slots.split(","))
        flags.include = ""
    for flag, value in [("--include/-i", flags.include), ("--exclude/-e", flags.exclude)]:
        if value:
            launch.reject(flag, "ranq has chosen the job's nodes and GPUs", is_about_gpus=True)
    if flags.num_nodes > 0:
        launch.check_nodes("--num_nodes", flags.num_nodes, flags.num_nodes)
    if flags.num_gpus > 0:
        launch.check_workers("--num_gpus/--num_accelerators", flags.num_gpus)
    if getattr(flags, "node_rank", -1) >= 0:
        launch.check_node_rank("--node_rank", flags.node_rank)
    launch.check_address("--master_addr", flags.master_addr)


def choose_port(launch: Launch, flags: Namespace) -> None:
    if not launch.has_flag("--master_port"):
        flags.master_port = launch.grant.port


def write_hostfile(launch: Launch, hosts: list[str]) -> str:
    slots = launch.grant.uneven_workers or [launch.workers()] * len(hosts)
    return write_slots(dict(zip(hosts, slots)))


def write_slots(slots: dict[str, int]) -> str:
    with tempfile.NamedTemporaryFile("w", prefix="hostfile-", delete=False) as file:
        file.writelines(f"{host} slots={count}\n" for host, count in slots.items())
    return file.name


def give_own_gpus(flags: Namespace) -> None:
    world = json.loads(base64.urlsafe_b64decode(flags.world_info))
    host, gpus = list(world)[flags.node_rank], visible_gpus()
    # CUDA reads -1 as no GPU.
    world[host] = [gpus[slot] if slot < len(gpus) else -1 for slot in world[host]]
    flags.world_info = base64.urlsafe_b64encode(json.dumps(world).encode()).decode()
    os.environ.update(LOCAL_WORLD_SIZE=str(len(world[host])), RANQ_GRANT="", RANQ_IS_WORKER="1")
