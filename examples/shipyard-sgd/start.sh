#!/usr/bin/env bash
# start.sh -w PROGRAM ARGUMENT...: runs once, on the first node, and names no hosts to mpirun.
set -eu
IFS=, read -ra hosts <<<"$AZ_BATCH_HOST_LIST"
mkdir -p "$AZ_BATCH_TASK_WORKING_DIR/models"
exec mpirun --allow-run-as-root --mca btl_tcp_if_exclude docker0,lo -np ${#hosts[@]} "${@:2}"
