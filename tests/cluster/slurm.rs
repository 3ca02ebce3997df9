//! Slurm scripts and commands, on loopback.
