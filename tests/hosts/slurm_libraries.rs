//! Libraries that drive Slurm, or that find it around them.
