"""Runs the stages of job.yaml from Python, which picks the best model itself."""

from pathlib import Path

import ranq

HERE = Path(__file__).parent
PREPARE = {"name": "prepare", "send": "prepare.py", "command": "python3 prepare.py"}
TRAIN = {
    "name": "train",
    "sweep": {"DEGREE": [1, 2], "LR": [0.01, 0.3, 3]},
    "exclusive": True,
    "send": ["train.py", "model.py"],
    "command": "python3 train.py --degree $DEGREE --lr $LR",
}
EVALUATE = {
    "name": "evaluate",
    "send": ["evaluate.py", "model.py"],
    "command": "python3 evaluate.py",
}

with ranq.Cluster() as cluster:
    data = cluster.submit(PREPARE, folder=HERE)
    sweep = cluster.submit({**TRAIN, "inputs": {"data": data}}, folder=HERE)
    cluster.wait(sweep, check=True)

    best = next(cluster.tasks(sweep, sort="loss"))
    print(f"task {best.index} is the best, with a loss of {best.metrics['loss']:.3f}")
    inputs = {"data": data, "runs": f"{sweep.id}/task-{best.index}"}
    evaluation = cluster.submit({**EVALUATE, "inputs": inputs}, folder=HERE)
    for line in cluster.logs(evaluation, follow=True):
        print(line)
    cluster.wait(evaluation, check=True)
    print(f"the model is in {cluster.fetch(evaluation, 'best')}")
