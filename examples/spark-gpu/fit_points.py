"""Runs on the VM: fits a small classifier to the rows that Spark has staged."""

import json
import os
from pathlib import Path

import torch
from torch import nn

STEPS = 300
HIDDEN = 12


def main() -> None:
    parts = sorted(Path(os.environ["RANQ_MOUNT_ROWS"]).glob("part-*.json"))
    rows = [json.loads(line) for part in parts for line in part.read_text().splitlines()]
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    print(f"training on {len(rows)} rows from {len(parts)} files, on {device}")
    points = torch.tensor([[row["x"], row["y"]] for row in rows], device=device)
    labels = torch.tensor([[float(row["inside"])] for row in rows], device=device)

    torch.manual_seed(0)
    hidden, output = nn.Linear(2, HIDDEN), nn.Linear(HIDDEN, 1)
    network = nn.Sequential(hidden, nn.ReLU(), output).to(device)
    optimizer = torch.optim.Adam(network.parameters(), lr=0.05)
    for step in range(STEPS + 1):
        loss = nn.functional.binary_cross_entropy_with_logits(network(points), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 100 == 0:
            print(f"step {step} loss {loss.item():.4f}")

    # Plain numbers, so that the Spark cluster needs no PyTorch to use them.
    units = [
        {"x": x, "y": y, "bias": bias, "weight": weight}
        for (x, y), bias, weight in zip(
            hidden.weight.tolist(), hidden.bias.tolist(), output.weight[0].tolist(), strict=True
        )
    ]
    model = {"units": units, "bias": output.bias.item()}
    (Path(os.environ["RANQ_OUTPUT"]) / "model.json").write_text(json.dumps(model))


if __name__ == "__main__":
    main()
