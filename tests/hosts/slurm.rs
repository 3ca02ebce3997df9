//! Slurm scripts and commands, on hosts.
