#!/bin/bash
#: id=$(submit job.sbatch); ending "$id"
#: id=$(submit -o /dev/null --wrap 'kill -KILL $$'); ending "$id"
#: sbatch -W -o /dev/null job.sbatch
srun false 2>/dev/null
echo "a failed step fails nothing"
exit 7
