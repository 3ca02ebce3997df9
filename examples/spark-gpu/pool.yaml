# Give `nodes` and `-g` the VM and the resource group that you give to `deploy`.
name: gpu
expect: {gpus: 1}
power:
  nodes: [gpu0]
  idle: 10m
  start: [az, vm, start, -g, ml, -n, "{node}"]
  stop: [az, vm, deallocate, -g, ml, -n, "{node}"]
