# shellcheck shell=bash
# The suites of Slurm scripts and commands.
