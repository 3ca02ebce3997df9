/* steps COUNT computes and all-reduces COUNT times. Rank 0 prints the number of ranks, and the
   seconds that the steps took. With 0 steps it is a hello. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv) {
    int rank, size;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    double began = MPI_Wtime(), sum = 1;
    for (int step = 0; argc == 2 && step < atoi(argv[1]); step++) {
        double own = 0;
        for (int term = 1; term < 5000000; term++) own += 1 / (sum + term);
        MPI_Allreduce(&own, &sum, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    }
    if (rank == 0) printf("%d %f\n", size, MPI_Wtime() - began);
    return MPI_Finalize();
}
