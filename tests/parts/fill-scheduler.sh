#!/bin/sh
# fill-scheduler.sh RANQ SECONDS: a user of the fault run prints more than the scheduler's disk holds,
# lets that job wait for SECONDS, and removes it. Any command may fail of another fault.
ranq=$1

until
    active=$("$ranq" jobs --active --json) || active=unknown
    echo "$active" | grep -q 'too little room'
do
    [ "$active" != '[]' ] || "$ranq" submit --command 'yes | head -c 100M'
    sleep 0.3
done
sleep "$2"

until listed=$("$ranq" jobs --json) && [ "$listed" = '[]' ]; do
    for job in $("$ranq" jobs | awk '$1 ~ /^[0-9]+$/ { print $1 }'); do
        "$ranq" cancel "$job"
        "$ranq" rm --force "$job"
    done
    sleep 0.3
done
