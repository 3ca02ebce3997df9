/* An MPI program for tests. It does an all-reduce for each argument, and then
 *   wait:FILE   waits for FILE to exist
 *   stick:R     has rank R wait for ever
 *   exit:R      has rank R exit with 7, once /srv/fail exists
 *   abort:R     has rank R call MPI_Abort with 9, once /srv/fail exists */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void wait_for(const char *file) {
    while (access(file, F_OK))
        usleep(20000);
}

int main(int argc, char **argv) {
    int rank, sum;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int step = 1; step < argc; step++) {
        MPI_Allreduce(&step, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
        printf("rank %d step %d sum %d pid %d\n", rank, step, sum, getpid());
        fflush(stdout);
        const char *order = argv[step], *value = strchr(order, ':') + 1;
        if (!strncmp(order, "wait:", 5))
            wait_for(value);
        if (!strncmp(order, "stick:", 6) && rank == atoi(value))
            wait_for("/never");
        if (!strncmp(order, "exit:", 5) && rank == atoi(value)) {
            wait_for("/srv/fail");
            fprintf(stderr, "the marker\n");
            exit(7);
        }
        if (!strncmp(order, "abort:", 6) && rank == atoi(value)) {
            wait_for("/srv/fail");
            MPI_Abort(MPI_COMM_WORLD, 9);
        }
    }
    MPI_Finalize();
    return 0;
}
