"""A stand-in for training on two nodes: rank 0 computes, and both save half of each checkpoint.

usage: train.py FOLDER LEDGER STEPS
"""

import os
import socket
import sys
import time
from pathlib import Path

STEPS_PER_CHECKPOINT = 300
SHARD_MIB = 512
ADDITIONS_PER_STEP = 10_000_000


def meet(rank: int) -> socket.socket:
    address = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    if rank == 0:
        return socket.create_server(address).accept()[0]
    while True:
        try:
            return socket.create_connection(address)
        except ConnectionRefusedError:
            time.sleep(0.01)


def save(shard: Path) -> None:
    block = os.urandom(1 << 20)
    with (new := shard.with_suffix(shard.suffix.replace("rank", "new"))).open("wb") as file:
        for _ in range(SHARD_MIB):
            file.write(block)
    new.rename(shard)


def main() -> None:
    folder, steps, rank = Path(sys.argv[1]), int(sys.argv[3]), int(os.environ["RANK"])

    def record(what: str, step: int) -> None:
        if rank == 0:
            with Path(sys.argv[2]).open("a") as ledger:
                print(time.time(), what, step, file=ledger)

    def wait_for_peer() -> None:
        peer.sendall(b".")
        if not peer.recv(1):
            sys.exit("the other rank has gone")

    peer = meet(rank)
    last = max((int(shard.stem) for shard in folder.glob(f"*.rank{rank}")), default=0)
    record("start", last)
    for step in range(last + 1, steps + 1):
        if rank == 0:
            sum(range(ADDITIONS_PER_STEP))
        wait_for_peer()
        record("step", step)
        if step % STEPS_PER_CHECKPOINT == 0 and step < steps:
            save(folder / f"{step}.rank{rank}")
            wait_for_peer()
            for old in folder.glob(f"{step - STEPS_PER_CHECKPOINT}.rank*"):
                old.unlink()
            record("save", step)
    for shard in folder.glob("*.rank*"):
        shard.unlink()


main()
