# Data-parallel training on two nodes. Needs a `python` with PyTorch on the nodes.
# On GPUs, add `gpus: 8` and `ranks_per_node: gpus`.
# `command: torchrun train.py` works as well, with one rank a node.
name: train
nodes: 2
send: [train.py]
command: python train.py
time_limit: 10m
