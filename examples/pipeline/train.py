"""Trains one model of the sweep, and reports its metrics on the validation rows."""

import argparse
import json
import os
from pathlib import Path

from model import load, measure, predict

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--degree", type=int, required=True)
parser.add_argument("--lr", type=float, required=True)
args = parser.parse_args()

examples = load("train", args.degree)
weights = [0.0] * len(examples[0][0])
for _ in range(150):
    errors = [(predict(weights, features) - inside, features) for features, inside in examples]
    for at in range(len(weights)):
        weights[at] -= args.lr * sum(error * it[at] for error, it in errors) / len(errors)

metrics = measure(weights, load("validation", args.degree))
output = Path(os.environ["RANQ_OUTPUT"])
(output / "model.json").write_text(json.dumps({**vars(args), "weights": weights}))
(output / "metrics.json").write_text(json.dumps(metrics))
print(metrics)
