"""One rank never comes to the second all-reduce."""

import sys
import time

import torch
import torch.distributed as dist


def load_batch():
    time.sleep(3600)


dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
print("up")
if dist.get_rank() == int(sys.argv[1]):
    load_batch()
dist.all_reduce(torch.ones(1))
