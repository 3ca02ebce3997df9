#!/usr/bin/env bash
set -euo pipefail
export AZURE_BATCHAI_STORAGE_ACCOUNT=${1:?name a storage}
here=$(dirname "$0")
scope=(-g demo -w demo -e candidates)
job=train-$(date +%s)

"$here/make-data.sh" samples
ranq storage upload samples "$1/data"
ranq storage upload "$here/install.sh" "$here/classify.py" "$1/scripts"

ranq batchai workspace create -g demo -n demo -o none
ranq batchai cluster create -g demo -w demo -n candidates -s Standard_NC6 -t 2 -o table
ranq batchai experiment create -g demo -w demo -n candidates -o none
ranq batchai job create "${scope[@]}" -n "$job" -c candidates -f "$here/job.json" -o table
ranq batchai job file stream "${scope[@]}" -j "$job" -f stdout-0.txt
ranq batchai job wait "${scope[@]}" -n "$job"

segment=$(ranq batchai job show "${scope[@]}" -n "$job" --query jobOutputDirectoryPathSegment -o tsv)
ranq storage download "$1/data/$segment/outputs/model" model
ranq batchai cluster delete -g demo -w demo -n candidates -y
