"""Scores the best of the runs that it is given on the test rows, and keeps that model."""

import json
import os
from pathlib import Path

from model import load, measure

# The input is a whole sweep, with a folder for each task, or the folder of one task.
runs = Path(os.environ["RANQ_INPUT_RUNS"])
reports = [*runs.glob("metrics.json"), *runs.glob("task-*/metrics.json")]
best = min(reports, key=lambda report: json.loads(report.read_text())["loss"])
model = json.loads(best.with_name("model.json").read_text())

metrics = measure(model["weights"], load("test", model["degree"]))
output = Path(os.environ["RANQ_OUTPUT"])
(output / "model.json").write_text(json.dumps(model))
(output / "metrics.json").write_text(json.dumps(metrics))
print(f"degree {model['degree']}, lr {model['lr']}: test accuracy {metrics['accuracy']:.3f}")
