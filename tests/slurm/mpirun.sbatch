#!/bin/bash
#SBATCH -N2 --ntasks-per-node=2
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
mpirun.openmpi --bind-to none sh -c 'echo $OMPI_COMM_WORLD_RANK/$OMPI_COMM_WORLD_SIZE@$(hostname)' | sort | xargs
# MPICH's mpirun fails if the first rank has gone before it has passed on the end of the input.
mpirun.mpich sh -c 'test $PMI_RANK != 0 || cat; echo $PMI_RANK/$PMI_SIZE@$(hostname)' | sort | xargs
