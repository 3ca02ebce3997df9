# shellcheck shell=bash
# The suites of Slurm scripts and commands.

usual+=(slurm)
slow+=(real_slurm slurm_libraries)

suite_slurm() {
    need_packages openmpi-bin mpich
    need_images
    on_hosts slurm:: --skip real_slurm_does
}

# The same scripts under Debian's Slurm, which is what keeps tests/slurm/expected true.
suite_real_slurm() {
    command -v apt-get >/dev/null || lacks "apt-get, which brings Slurm"
    need_packages openmpi-bin mpich
    need_part slurm unpack_packages slurm slurmctld slurmd slurm-client munge
    on_hosts slurm::real_slurm_does
}

suite_slurm_libraries() {
    need_packages python3-venv
    need_part slurm_libraries make_venv slurm_libraries submitit hydra-core hydra-submitit-launcher dask-jobqueue snakemake snakemake-executor-plugin-slurm
    on_hosts slurm_libraries:: --skip under_srun
}
