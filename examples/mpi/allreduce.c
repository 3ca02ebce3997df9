/* Adds up rank + 1 over all ranks, and has each say where it ran. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv) {
    int rank, ranks, part, sum, length;
    char host[MPI_MAX_PROCESSOR_NAME];
    const char *node = getenv("RANQ_NODE");

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    MPI_Get_processor_name(host, &length);

    part = rank + 1;
    MPI_Allreduce(&part, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    printf("rank %d of %d, node %s, host %s: sum %d\n", rank, ranks, node ? node : "?", host, sum);
    fflush(stdout);

    MPI_Finalize();
    return 0;
}
