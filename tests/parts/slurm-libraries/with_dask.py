"""Adds numbers on two workers, each of which is a job that takes a whole node."""

import socket
import sys

from dask.distributed import Client
from dask_jobqueue import SLURMCluster

if __name__ == "__main__":
    options = {"host": sys.argv[1], "dashboard_address": None}
    with SLURMCluster(
        queue="work", cores=8, processes=1, memory="1GB", scheduler_options=options
    ) as cluster:
        cluster.scale(jobs=2)
        with Client(cluster) as client:
            client.wait_for_workers(2)
            total = client.submit(sum, client.map(abs, range(-9, 0))).result()
            print(total, sorted(client.run(socket.gethostname).values()))
