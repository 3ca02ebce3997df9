"""Reads a job's checkpoint and TensorBoard logs back, and prints what they hold as JSON."""

import argparse
import json

import torch
from classifier import make_data, make_model
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("outputs", help="the folder that holds models/ and logs/")
outputs = parser.parse_args().outputs

model = make_model()
model.load_state_dict(torch.load(f"{outputs}/models/checkpoint.pt", weights_only=True))
points, labels = make_data()
events = EventAccumulator(f"{outputs}/logs").Reload()
report = {
    "accuracy": (model(points).argmax(dim=1) == labels).float().mean().item(),
    "sum": sum(weights.sum().item() for weights in model.parameters()),
    "losses": [event.value for event in events.Scalars("loss")],
}
print(json.dumps(report))
