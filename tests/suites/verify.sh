# shellcheck shell=bash
# The suites of `ranq pool verify`.
