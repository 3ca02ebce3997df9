#!/bin/sh
# One rank of the fault run. It records what it does in $LEDGER, a file that ranq has no part in.
# With `long`, the first attempt saves checkpoints until the faults are over. With `mpi`, it reduces too.
# With `burst`, it logs one line and leaves no file.
# Only ranq may stop it, so it outlives its log's pipe and waits out a full disk.
trap '' PIPE
ledger=${RANQ_MOUNT_LEDGER:-$LEDGER}
who="$RANQ_JOB_ID ${RANQ_TASK_INDEX:-0} $RANQ_ATTEMPT $RANK"

record() {
    read -r now _ </proc/uptime
    echo "$now $who $RANQ_HOSTS $1" >>"$ledger/lines"
}

save() {
    { echo "$who" && seq 3000; } >"$RANQ_OUTPUT/rank-$RANK" &&
        { [ ! -e data ] || cat data data >"$RANQ_OUTPUT/twice"; }
}

checkpoint() {
    echo "$1" >"$TMPDIR/new" && mv "$TMPDIR/new" "$RANQ_OUTPUT/checkpoint-$RANK"
}

found() { cat "$RANQ_OUTPUT/checkpoint-$1" 2>/dev/null || echo 0; }

record start
if [ "$1" = burst ]; then
    echo "$who done"
    record end
    exit
fi
if [ "$1" = long ] && [ "$RANQ_ATTEMPT" != 1 ]; then
    record "found:$(found 0),$(found 1)"
fi
if [ "$1" = mpi ]; then
    ./steps first: second: | grep -q "step 2 sum $((2 * WORLD_SIZE)) " || exit
fi
step=0
while [ $step -lt "$STEPS" ] || { [ "$1$RANQ_ATTEMPT" = long1 ] && [ ! -e "$ledger/calm" ]; }; do
    step=$((step + 1))
    echo "$who step $step"
    sleep 0.2
    record step
    if [ "$1$RANQ_ATTEMPT" = long1 ] && [ $((step % 30)) = 1 ]; then
        record saving
        until checkpoint $((step / 30 + 1)) 2>/dev/null; do sleep 0.2; done
        record saved
    fi
done
until save 2>/dev/null; do sleep 0.2; done
seq 300 | sed "s/^/$who line /"
echo "$who last words" >&2
record end
