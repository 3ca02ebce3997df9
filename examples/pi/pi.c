/* Each rank integrates its part of 4 / (1 + x^2) from 0 to 1. Rank 0 adds the parts
 * and sends the sum back, in rounds of growing precision. */
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

static void need(int ok, const char *what) {
    if (!ok) {
        perror(what);
        exit(1);
    }
}

static const char *variable(const char *name) {
    const char *value = getenv(name);
    if (!value) {
        fprintf(stderr, "%s is not set; start this with `ranq run`\n", name);
        exit(2);
    }
    return value;
}

/* Rank 0 gets a connection to every other rank, and they each get one to it. */
static void meet(int rank, int ranks, int *peers) {
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM}, *master;
    need(!getaddrinfo(variable("MASTER_ADDR"), variable("MASTER_PORT"), &hints, &master), "address");
    if (rank == 0) {
        int server = socket(master->ai_family, SOCK_STREAM, 0);
        need(!bind(server, master->ai_addr, master->ai_addrlen) && !listen(server, ranks), "listen");
        for (int peer = 1; peer < ranks; peer++)
            need((peers[peer] = accept(server, NULL, NULL)) >= 0, "accept");
        return;
    }
    for (int tries = 1;; tries++) {
        peers[0] = socket(master->ai_family, SOCK_STREAM, 0);
        if (!connect(peers[0], master->ai_addr, master->ai_addrlen))
            return;
        need(tries < 3000, "connect");
        close(peers[0]);
        usleep(10000);
    }
}

static void send_number(int peer, double number) {
    need(send(peer, &number, sizeof number, 0) == sizeof number, "send");
}

static double receive_number(int peer) {
    double number;
    need(recv(peer, &number, sizeof number, MSG_WAITALL) == sizeof number, "receive");
    return number;
}

static double sum_over_ranks(double part, int rank, int ranks, const int *peers) {
    if (rank > 0) {
        send_number(peers[0], part);
        return receive_number(peers[0]);
    }
    for (int peer = 1; peer < ranks; peer++)
        part += receive_number(peers[peer]);
    for (int peer = 1; peer < ranks; peer++)
        send_number(peers[peer], part);
    return part;
}

int main(int argc, char **argv) {
    int rank = atoi(variable("RANK")), ranks = atoi(variable("WORLD_SIZE")), peers[ranks];
    setvbuf(stdout, NULL, _IOLBF, 0);
    printf("rank %d of %d on %s\n", rank, ranks, variable("RANQ_NODE"));
    meet(rank, ranks, peers);

    double pi = 0;
    for (long steps = 10; steps <= 10000000; steps *= 100) {
        double part = 0;
        for (long step = rank; step < steps; step += ranks) {
            double x = (step + 0.5) / steps;
            part += 4 / (1 + x * x);
        }
        pi = sum_over_ranks(part / steps, rank, ranks, peers);
        if (rank == 0)
            printf("%8ld steps: %.10f\n", steps, pi);
    }

    if (rank == 0 && argc > 1) {
        FILE *result = fopen(argv[1], "w");
        need(result && fprintf(result, "%.10f\n", pi) > 0 && !fclose(result), argv[1]);
    }
    return 0;
}
