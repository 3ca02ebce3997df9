#!/bin/bash
#: id=$(submit job.sbatch); await test -e .up
#: scancel --signal=USR1 "$id"; await test -e step-USR1; scancel --batch -s USR2 "$id"; await test -e script-USR2
#: touch .go; ending "$id"
trap 'touch script-USR1' USR1
trap 'touch script-USR2' USR2
srun bash -c 'trap "touch step-USR1" USR1; trap "touch step-USR2" USR2; touch .up; until [ -e .go ]; do sleep 0.1; done' 2>/dev/null &
until [ -e .go ]; do sleep 0.1; done
wait
