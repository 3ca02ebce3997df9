"""Runs a job that outlasts its time limit and so requeues itself, and then an array."""

import os
import socket
import time

import submitit


class Counter(submitit.helpers.Checkpointable):
    def __init__(self):
        self.starts = 0

    def __call__(self):
        self.starts += 1
        while "SLURM_RESTART_COUNT" not in os.environ:
            time.sleep(0.1)
        job = submitit.JobEnvironment()
        return job.global_rank, job.num_tasks, socket.gethostname(), self.starts


executor = submitit.AutoExecutor(folder="logs")
executor.update_parameters(timeout_min=1, slurm_partition="work", nodes=2, tasks_per_node=1)
job = executor.submit(Counter())
executor.update_parameters(timeout_min=10, nodes=1, slurm_array_parallelism=2)
powers = executor.map_array(pow, [2, 3, 4], [2, 2, 2])
print(executor.cluster, [task.result() for task in powers], job.results())
while not job.done(force_check=True) or job.watcher.get_state(job.job_id, "force") == "RUNNING":
    time.sleep(0.5)
print(job.state)
