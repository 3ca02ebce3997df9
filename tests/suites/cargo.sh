# shellcheck shell=bash
# Runs Rust tests for a suite. Cargo itself passes when no test has run.
: "${scratch:?is set by tests/run}"

# run_tests COMMAND... [-- FLAG... FILTER...]: fails unless a test ran, and each filter matched one.
run_tests() {
    local log=$scratch/tests.log passed skipped filter
    "$@" 2>&1 | tee "$log"
    passed=$(awk '/^test result: / { sum += $4 } END { print sum + 0 }' "$log")
    # A test that has called `skip`, in tests/support, is among those that cargo says have passed.
    skipped=$(grep -ac 'test skipped: ' "$log" || true)
    [ "$passed" -gt "$skipped" ] || fail "no test ran, and $skipped skipped themselves, in: $*"
    for filter in $(filters_of "$@"); do
        grep -aq "test [^ ]*${filter}[^ ]* \.\.\. " "$log" || fail "no test matches $filter"
    done
    note_tested
}

filters_of() {
    while [ $# != 0 ] && [ "$1" != -- ]; do shift; done
    while [ $# != 0 ]; do
        case $1 in
        --skip) shift ;;
        -*) ;;
        *) echo "$1" ;;
        esac
        shift
    done
}

# Only the tests run as root, so that the build folder stays yours.
on_hosts() {
    need_root "making hosts"
    need_packages iproute2 util-linux passwd
    as_root unshare --net --mount true || lacks "the right to make namespaces"
    local runner=()
    [ $UID = 0 ] || runner=(--config "target.'cfg(unix)'.runner=['sudo', '--preserve-env=RANQ_TEST_PARTS,RANQ_TEST_SEED,RANQ_TEST_BROKEN,RANQ_TEST_NEWEST,RANQ_TEST_POSTGRES,RANQ_TEST_PSQL']")
    # MPI ranks spin while they wait, so more tests at once than this only slow each other.
    # shellcheck disable=SC2154 # A suite may set `under` to a command that wraps the tests.
    run_tests "${under[@]}" cargo test --locked "${runner[@]}" --test hosts -- --ignored --test-threads="${threads:-2}" "$@"
}
