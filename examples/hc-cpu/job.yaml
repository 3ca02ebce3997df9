# One measurement. `scale` runs it for each node count, and sets the image and the MPI.
name: hc-cpu
pool: hc
nodes: 2
ranks_per_socket: 2
exclusive: true
fabric: ib
launch: mpi
image: train.sif
host_mpirun: true
send: [prepare, train.c]
env: {MPI_ROOT: /usr, FABRIC: ib, BATCH: 64, STEPS: 200}
prep: . ./prepare
command: ./train "$BATCH" "$STEPS"
time_limit: 30m
