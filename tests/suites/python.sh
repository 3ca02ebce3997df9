# shellcheck shell=bash
# The suites of the Python package.
