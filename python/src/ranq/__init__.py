"""Submit, follow and fetch jobs on a ranq cluster.

>>> with ranq.Cluster() as cluster:
...     job = cluster.submit({"command": "python train.py", "send": "train.py", "gpus": 1})
...     cluster.wait(job, check=True)
...     cluster.fetch(job, "results")
"""

from ranq._cluster import Cluster
from ranq._errors import (
    Denied,
    Error,
    Invalid,
    JobFailed,
    NotFound,
    Timeout,
    TransferFailed,
    Unavailable,
)
from ranq._logs import LogLine
from ranq._model import Job, Task

__all__ = [
    "Cluster",
    "Denied",
    "Error",
    "Invalid",
    "Job",
    "JobFailed",
    "LogLine",
    "NotFound",
    "Task",
    "Timeout",
    "TransferFailed",
    "Unavailable",
]
