"""Lightning's Trainer and Fabric. They start their own workers only if LOCAL_RANK is unset.

ranq cannot simply leave it unset, since Accelerate would then run a separate copy on each node.
"""

from __future__ import annotations

import os
from subprocess import Popen
from types import ModuleType

from . import stop
from .grant import Grant, count, refuse


def adapt(module: ModuleType) -> None:
    module.LightningEnvironment.validate_settings = validate_settings


def validate_settings(self: object, num_devices: int, num_nodes: int) -> None:
    """Lightning calls this just before it would start its workers."""
    grant = Grant.read()
    # A subclass, such as Ray Train's, has a launcher of its own.
    if type(self).__name__ != "LightningEnvironment":
        return
    if grant is None:
        return
    ranks = grant.local_copies
    devices = num_devices if ranks == 1 else ranks
    if grant.is_leader and grant.nodes > 1:
        if local_mpi_ranks() > 1:
            # mpirun has started the workers.
            return
        check_under_leader(grant, num_nodes)
    elif (num_nodes, num_devices) != (grant.nodes, devices):
        refuse(
            f"Lightning has num_nodes={num_nodes} and devices={num_devices}, but the job has "
            f"{count(grant.nodes, 'node')} with {count(ranks, 'rank')} each. Give its Trainer or "
            f"Fabric:\n    num_nodes={grant.nodes}, devices={devices}"
        )
    if num_devices > ranks:
        # The workers would inherit these, and each take itself for this rank.
        for name in ("RANK", "LOCAL_RANK", "RANQ_GRANT"):
            os.environ.pop(name, None)
        os.environ["LOCAL_WORLD_SIZE"] = str(num_devices)


def local_mpi_ranks() -> int:
    """How many ranks mpirun has started on this node, or 0 if this process is not one of them."""
    names = ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
    return next((int(os.environ[name]) for name in names if os.environ.get(name, "").isdigit()), 0)


def check_under_leader(grant: Grant, num_nodes: int) -> None:
    """A leader's script may use only the first few nodes, but must start Lightning on each."""
    if not grant.copy < num_nodes <= grant.nodes:
        refuse(
            f"Lightning has num_nodes={num_nodes}, but this is node {grant.copy} of the job's "
            f"{grant.nodes}. Give its Trainer or Fabric:\n    num_nodes={grant.nodes}"
        )
    if num_nodes > 1 and "RANQ_IS_REMOTE" not in os.environ and local_mpi_ranks() == 0:
        refuse(
            f"Lightning has num_nodes={num_nodes}, but `launch: leader` starts it on the first "
            "node alone, where it would wait for the others. Remove `launch: leader`, or start it "
            "with `ssh` on each node, the first too."
        )


def stop_workers_too(module: ModuleType) -> None:
    """Fabric passes no signal on, and when one worker exits with an error both kill the rest."""
    observe = getattr(module, "_launch_process_observer", None)
    if observe is None:
        return

    def observe_until_stopped(workers: list[Popen[bytes]]) -> None:
        def pass_on(number: int) -> None:
            # The observer and the Trainer share this list, so they then leave the workers alone.
            while workers:
                workers.pop().send_signal(number)

        stop.before_handlers(pass_on)
        observe(workers)

    vars(module)["_launch_process_observer"] = observe_until_stopped
