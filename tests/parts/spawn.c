/* An MPI program that spawns the program that its argument names, which must be itself.
 * Built with -DLEAVE, it spawns nothing, and its last rank returns without MPI_Finalize. */
#include <mpi.h>
#include <stdio.h>

int main(int argc, char **argv) {
    int rank, ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
#ifdef LEAVE
    if (rank == ranks - 1)
        return 0;
    MPI_Barrier(MPI_COMM_WORLD);
#else
    MPI_Comm other;
    MPI_Comm_get_parent(&other);
    if (other == MPI_COMM_NULL) {
        MPI_Comm_spawn(argv[1], MPI_ARGV_NULL, 1, MPI_INFO_NULL, 0, MPI_COMM_WORLD, &other, MPI_ERRCODES_IGNORE);
        printf("rank %d spawned\n", rank);
    }
    MPI_Barrier(other);
#endif
    MPI_Finalize();
    return 0;
}
