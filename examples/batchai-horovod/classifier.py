"""Trains a small classifier with each rank on its own share of the data."""

import argparse
import os
import socket
from pathlib import Path

import torch
from torch.utils.tensorboard import SummaryWriter

SAMPLES, FEATURES, CLASSES = 1200, 16, 4


def make_data() -> tuple[torch.Tensor, torch.Tensor]:
    random = torch.Generator().manual_seed(0)
    points = torch.randn(SAMPLES, FEATURES, generator=random)
    return points, (points @ torch.randn(FEATURES, CLASSES, generator=random)).argmax(dim=1)


def make_model() -> torch.nn.Module:
    return torch.nn.Sequential(
        torch.nn.Linear(FEATURES, 32), torch.nn.Tanh(), torch.nn.Linear(32, CLASSES)
    )


class Horovod:
    def __init__(self) -> None:
        import horovod.torch as hvd

        hvd.init()
        self.hvd, self.rank, self.size = hvd, hvd.rank(), hvd.size()

    def join(self, model: torch.nn.Module, sgd: torch.optim.SGD) -> torch.optim.Optimizer:
        self.hvd.broadcast_parameters(model.state_dict(), root_rank=0)
        return self.hvd.DistributedOptimizer(sgd, named_parameters=model.named_parameters())

    def mean(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.hvd.allreduce(tensor)


class Mpi4py:
    """The same steps, for an MPI that the installed Horovod was not built for."""

    def __init__(self) -> None:
        from mpi4py import MPI

        self.world = MPI.COMM_WORLD
        self.rank, self.size = self.world.rank, self.world.size

    def join(self, model: torch.nn.Module, sgd: torch.optim.SGD) -> torch.optim.Optimizer:
        for weights in model.parameters():
            self.world.Bcast(weights.detach().numpy())
            weights.register_hook(self.mean)
        return sgd

    def mean(self, tensor: torch.Tensor) -> torch.Tensor:
        total = torch.empty(tensor.shape)
        self.world.Allreduce(tensor.contiguous().numpy(), total.numpy())
        return total / self.size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--mpi4py", action="store_true", help="do without Horovod")
    options = parser.parse_args()
    group = Mpi4py() if options.mpi4py else Horovod()
    # Read on every rank, so that a launcher which drops the job's variables fails at once.
    model_folder = Path(os.environ["AZ_BATCHAI_OUTPUT_MODEL"])
    log_folder = os.environ["AZ_BATCHAI_OUTPUT_LOGS"]

    torch.set_num_threads(1)
    # Ranks start apart, so only the broadcast makes them agree.
    torch.manual_seed(group.rank)
    model = make_model()
    optimizer = group.join(model, torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.8))
    points, labels = (whole[group.rank :: group.size] for whole in make_data())

    board = SummaryWriter(log_folder) if group.rank == 0 else None
    history = ["step,loss"]
    for step in range(options.steps):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(points), labels)
        loss.backward()
        optimizer.step()
        mean_loss = group.mean(loss.detach()).item()
        history.append(f"{step},{mean_loss:.6f}")
        if board:
            board.add_scalar("loss", mean_loss, step)

    if board:
        board.close()
        torch.save(model.state_dict(), model_folder / "checkpoint.pt")
        Path("history.csv").write_text("\n".join(history) + "\n")
    total = sum(weights.sum().item() for weights in model.parameters())
    place = f"rank {group.rank} of {group.size} on {socket.gethostname()}"
    # One write, since all ranks share a log.
    print(f"{place}: {type(group).__name__}, {len(points)} samples, sum {total:.6f}\n", end="")


if __name__ == "__main__":
    main()
