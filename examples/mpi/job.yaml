# An MPI all-reduce on two nodes. Needs mpicc and mpirun, from any MPI, on the nodes.
name: allreduce
nodes: 2
ranks_per_node: 2
launch: mpi
send: [allreduce.c]
prep: mpicc -o allreduce allreduce.c
command: ./allreduce
time_limit: 5m
