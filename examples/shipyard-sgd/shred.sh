#!/usr/bin/env bash
# shred.sh NODES THREADS FOLDER: makes up rows of y = 2a - 3b + c/2, and deals them into files NODE-THREAD.
set -eu
mkdir -p "$3"
awk -v nodes="$1" -v threads="$2" -v folder="$3" 'BEGIN {
    srand(1)
    for (row = 0; row < 6000; row++) {
        a = 2 * rand() - 1; b = 2 * rand() - 1; c = 2 * rand() - 1
        print a, b, c, 2 * a - 3 * b + c / 2 > (folder "/" row % nodes "-" int(row / nodes) % threads)
    }
}'
