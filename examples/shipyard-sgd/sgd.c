// Each thread of each rank makes a pass over its own shard, and then all their models are averaged.
//   sgd -f SHARDS -d MODELS [-l RATE] [-e PASSES] [-t THREADS]
#include <mpi.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { FEATURES = 3, MOST_THREADS = 64 };

// The weights come first, so that one sum over the ranks gives all of it.
typedef struct {
    double weights[FEATURES], squared_error, rows;
} Fit;

typedef struct {
    char path[4096];
    Fit fit;
} Shard;

static double rate = 0.01;

static FILE *must_open(const char *path, const char *mode) {
    FILE *file = fopen(path, mode);
    if (!file) {
        perror(path);
        exit(1);
    }
    return file;
}

static void *make_pass(void *argument) {
    Shard *shard = argument;
    Fit *fit = &shard->fit;
    FILE *file = must_open(shard->path, "r");
    double x[FEATURES], y;
    while (fscanf(file, "%lf %lf %lf %lf", &x[0], &x[1], &x[2], &y) == 4) {
        double error = -y;
        for (int i = 0; i < FEATURES; i++) error += fit->weights[i] * x[i];
        for (int i = 0; i < FEATURES; i++) fit->weights[i] -= rate * error * x[i];
        fit->squared_error += error * error;
        fit->rows++;
    }
    fclose(file);
    return NULL;
}

int main(int count, char **arguments) {
    int rank, ranks, provided, passes = 5, threads = 1;
    const char *shards = ".", *models = ".";
    MPI_Init_thread(&count, &arguments, MPI_THREAD_FUNNELED, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    // The last five are for command lines that were written for a richer trainer.
    for (int flag; (flag = getopt(count, arguments, "f:d:l:e:t:k:m:r:g:b:")) != -1;) {
        if (flag == 'f') shards = optarg;
        if (flag == 'd') models = optarg;
        if (flag == 'l') rate = atof(optarg);
        if (flag == 'e') passes = atoi(optarg);
        if (flag == 't') threads = atoi(optarg);
    }
    if (threads < 1 || threads > MOST_THREADS) MPI_Abort(MPI_COMM_WORLD, 2);
    char host[256] = "";
    gethostname(host, sizeof host - 1);
    printf("rank %d of %d on %s\n", rank, ranks, host);

    Fit model = {0};
    for (int pass = 1; pass <= passes; pass++) {
        static Shard own[MOST_THREADS];
        pthread_t running[MOST_THREADS];
        model.squared_error = model.rows = 0;
        for (int thread = 0; thread < threads; thread++) {
            snprintf(own[thread].path, sizeof own->path, "%s/%d-%d", shards, rank, thread);
            own[thread].fit = model;
            pthread_create(&running[thread], NULL, make_pass, &own[thread]);
        }
        Fit sum = {0};
        for (int thread = 0; thread < threads; thread++) {
            pthread_join(running[thread], NULL);
            Fit *fit = &own[thread].fit;
            for (int i = 0; i < FEATURES; i++) sum.weights[i] += fit->weights[i] / (threads * ranks);
            sum.squared_error += fit->squared_error;
            sum.rows += fit->rows;
        }
        MPI_Allreduce(&sum, &model, FEATURES + 2, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
        if (rank == 0) printf("pass %d over %.0f rows: loss %f\n", pass, model.rows, model.squared_error / model.rows);
    }
    if (rank == 0) {
        char path[4096];
        snprintf(path, sizeof path, "%s/weights", models);
        FILE *file = must_open(path, "w");
        for (int i = 0; i < FEATURES; i++) fprintf(file, "%f\n", model.weights[i]);
        if (fclose(file)) return 1;
    }
    MPI_Finalize();
}
