#!/usr/bin/env bash
# Writes four samples into the folder $1. A row is three numbers, and 1 if the first two outweigh the third.
set -eu
for sample in 1 2 3 4; do
    mkdir -p "$1/sample$sample"
    awk -v seed=$sample 'BEGIN {
        srand(seed)
        for (row = 0; row < 250; row++) {
            a = rand() - 0.5; b = rand() - 0.5; c = rand() - 0.5
            print a "\t" b "\t" c "\t" (a + b > c)
        }
    }' >"$1/sample$sample/candidates.tsv"
done
