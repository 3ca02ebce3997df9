/* Data-parallel SGD on a network with one hidden layer: MPI between ranks, OpenMP within one.
 * usage: train BATCH STEPS, where BATCH is for each rank. Reports go to $RANQ_OUTPUT. */
#define _GNU_SOURCE
#include <math.h>
#include <mpi.h>
#include <omp.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { INPUTS = 32, HIDDEN = 64, WEIGHTS = HIDDEN * (INPUTS + 1), HELD_OUT = 1000 };
static const double RATE = 0.05;

/* Each hidden unit's input weights, and then its output weight. */
static double weights[HIDDEN][INPUTS + 1];

static void fail(const char *why) {
    fprintf(stderr, "train: %s\n", why);
    MPI_Abort(MPI_COMM_WORLD, 2);
}

static int positive(const char *text) {
    char *end;
    long number = strtol(text, &end, 10);
    if (*end || number < 1 || number > 1000000) fail("BATCH and STEPS must be from 1 to 1000000");
    return (int)number;
}

/* In [-1, 1). It has no state, so a sample is the same whichever rank makes it. */
static double noise(uint64_t key) {
    for (int round = 0; round < 3; round++) key = (key ^ key >> 29) * 6364136223846793005u + 1;
    return (double)(key >> 11) / (double)(1ull << 52) - 1;
}

/* Returns one sample's squared error, and adds to the gradient if there is one. */
static double learn(uint64_t sample, double *gradient) {
    double input[INPUTS], hidden[HIDDEN], target = 0, error = 0;
    for (int i = 0; i < INPUTS; i++) {
        input[i] = noise(WEIGHTS + sample * INPUTS + i);
        target += input[i] * (i % 3 - 1) / 4;
    }
    for (int h = 0; h < HIDDEN; h++) {
        double sum = 0;
        for (int i = 0; i < INPUTS; i++) sum += weights[h][i] * input[i];
        hidden[h] = tanh(sum);
        error += weights[h][INPUTS] * hidden[h];
    }
    error -= tanh(target);
    for (int h = 0; gradient && h < HIDDEN; h++) {
        double *row = gradient + h * (INPUTS + 1);
        double back = error * weights[h][INPUTS] * (1 - hidden[h] * hidden[h]);
        for (int i = 0; i < INPUTS; i++) row[i] += back * input[i];
        row[INPUTS] += error * hidden[h];
    }
    return error * error;
}

static double held_out_loss(void) {
    double sum = 0;
    for (int sample = 0; sample < HELD_OUT; sample++) sum += learn(sample, NULL);
    return sum / HELD_OUT;
}

static void step(uint64_t first, int batch, int ranks) {
    double gradient[WEIGHTS] = {0};
#pragma omp parallel for reduction(+ : gradient)
    for (int at = 0; at < batch; at++) learn(first + at, gradient);
    MPI_Allreduce(MPI_IN_PLACE, gradient, WEIGHTS, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    for (int w = 0; w < WEIGHTS; w++)
        weights[w / (INPUTS + 1)][w % (INPUTS + 1)] -= RATE * gradient[w] / batch / ranks;
}

static FILE *open_report(const char *name) {
    char path[4096];
    const char *folder = getenv("RANQ_OUTPUT");
    snprintf(path, sizeof path, "%s/%s", folder ? folder : ".", name);
    FILE *file = fopen(path, "w");
    if (!file) fail("cannot write a report");
    return file;
}

/* As the process itself sees it, not as it was asked for. */
static void report_rank(int rank, double loss) {
    char name[32], host[256] = "", library[MPI_MAX_LIBRARY_VERSION_STRING];
    int length;
    cpu_set_t cpus;
    if (sched_getaffinity(0, sizeof cpus, &cpus)) fail("cannot read this rank's CPUs");
    gethostname(host, sizeof host - 1);
    MPI_Get_library_version(library, &length);
    library[strcspn(library, ",\n")] = 0;

    snprintf(name, sizeof name, "rank-%d.txt", rank);
    FILE *file = open_report(name);
    fprintf(file, "host: %s\nmpi: %s\ncontainer: %s\nthreads: %d\nloss: %.12f\ncpus:", host, library,
            access("/.singularity.d", F_OK) ? "no" : "yes", omp_get_max_threads(), loss);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &cpus)) fprintf(file, " %d", cpu);
    fputc('\n', file);
    if (fclose(file)) fail("cannot write a report");
}

int main(int argc, char **argv) {
    int rank, ranks, threading;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &threading);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    if (argc != 3) fail("usage: train BATCH STEPS");
    int batch = positive(argv[1]), steps = positive(argv[2]);

    for (int w = 0; w < WEIGHTS; w++) weights[w / (INPUTS + 1)][w % (INPUTS + 1)] = noise(w) / 5;
    double first_loss = held_out_loss();

    MPI_Barrier(MPI_COMM_WORLD);
    double started = MPI_Wtime();
    for (uint64_t at = 0; at < (uint64_t)steps; at++)
        step(HELD_OUT + (at * ranks + rank) * batch, batch, ranks);
    double seconds = MPI_Wtime() - started, last_loss = held_out_loss();

    report_rank(rank, last_loss);
    if (rank == 0) {
        FILE *file = open_report("result.tsv");
        fprintf(file, "ranks\tsamples\tseconds\tfirst_loss\tlast_loss\n%d\t%lld\t%.9f\t%.12f\t%.12f\n",
                ranks, (long long)steps * ranks * batch, seconds, first_loss, last_loss);
        if (fclose(file)) fail("cannot write a report");
    }
    MPI_Finalize();
    return 0;
}
