# shellcheck shell=bash
# The suites of `ranq pool verify`.
usual+=(verify)
slow+=(verify_8_hosts)

suite_verify() { threads=4 on_hosts verify::quick::; }

suite_verify_8_hosts() {
    command -v apt-get >/dev/null || lacks "apt-get, which brings perftest"
    need_part perftest unpack_packages perftest perftest
    # One at a time, so that this machine has the hosts of only one test.
    threads=1 on_hosts verify::slow::
}
