"""Fits a linear classifier, with the files split between the processes of a Batch AI job."""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

STEPS = 200


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--candidates_tsv", nargs="+", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    arguments, _ = parser.parse_known_args()

    rank = int(os.environ["AZ_BATCHAI_TASK_INDEX"])
    ranks = len(os.environ["AZ_BATCH_HOST_LIST"].split(","))
    dist.init_process_group(
        os.environ["AZ_BATCHAI_PYTORCH_BACKEND"],
        init_method=os.environ["AZ_BATCHAI_PYTORCH_INIT_METHOD"],
        rank=rank,
        world_size=ranks,
    )
    files = arguments.candidates_tsv[rank::ranks]
    lines = [line for file in files for line in file.read_text().splitlines()]
    rows = torch.tensor([[float(cell) for cell in line.split("\t")] for line in lines])
    inputs, labels = rows[:, :-1], rows[:, -1:]

    network = nn.Linear(inputs.shape[1], 1)
    model = nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    for _ in range(STEPS):
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(model(inputs), labels).backward()
        optimizer.step()

    tally = torch.tensor([int(((network(inputs) > 0) == labels.bool()).sum()), len(rows)])
    dist.all_reduce(tally)
    print(f"{ranks} processes got {tally[0]} of {tally[1]} rows right")
    if rank == 0:
        torch.save(network.state_dict(), arguments.out / "model.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
