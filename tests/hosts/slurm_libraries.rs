//! Libraries that drive Slurm, or that find it around them, unchanged and on two hosts.

use crate::{
    frameworks::{expected, results},
    slurm::with_shared_folder,
    support::*,
};

/// Runs a script in the shared folder, as a user on a login node would, with this part's Python.
fn as_submitter(python: &str, script: &str) -> (Cluster, String) {
    let cluster = with_shared_folder(Builder::on_hosts());
    let (ours, add_up) =
        (in_project("tests/parts/slurm-libraries"), in_project("tests/parts/frameworks/add_up.py"));
    cluster.link_program(env!("CARGO_BIN_EXE_ranq"));
    let token = cluster.ranq(&["user", "add", "ada", "--account=nobody"]).ok();
    let script = format!(
        "cd {}; cp {ours}/* {add_up} .; export HOME=$PWD TMPDIR=/tmp PATH={}:$PATH RANQ_CONFIG=$PWD/login; \
         ranq login {} >&2; {script}",
        cluster.at("shared"),
        part(&format!("{python}/bin")),
        token.trim()
    );
    let mut shell = cluster.hub_command("setpriv");
    let ran = shell.args([
        "--reuid=65534",
        "--regid=65534",
        "--clear-groups",
        "timeout",
        "300",
        "sh",
        "-ec",
        &script,
    ]);
    let ran = ran.output().unwrap();
    let said = String::from_utf8_lossy(&ran.stdout).into_owned();
    assert!(ran.status.success(), "{said}{}", String::from_utf8_lossy(&ran.stderr));
    (cluster, said)
}

#[test]
#[ignore = "needs root and these libraries; tests/run --full runs it"]
fn submitit_requeues_a_job_before_its_limit_and_maps_an_array() {
    let (_, said) = as_submitter("slurm_libraries", "python with_submitit.py");
    assert_eq!(said, "slurm [4, 9, 16] [(0, 2, 'n0', 2), (1, 2, 'n1', 2)]\nCOMPLETED\n");
}

#[test]
#[ignore = "needs root and these libraries; tests/run --full runs it"]
fn hydra_launches_a_sweep() {
    let sweep = "python with_hydra.py --multirun hydra/launcher=submitit_slurm \
                 hydra.launcher.partition=work +rate=5,6,7 >&2; cat ran-5 ran-6 ran-7";
    assert_eq!(as_submitter("slurm_libraries", sweep).1, "0\n1\n2\n");
}

#[test]
#[ignore = "needs root and these libraries; tests/run --full runs it"]
fn dask_starts_its_workers_as_jobs_and_ends_them() {
    let script = format!("python with_dask.py {SCHEDULER_ADDRESS}");
    let (cluster, said) = as_submitter("slurm_libraries", &script);
    assert_eq!(said, "45 ['n0', 'n1']\n");
    wait_until("the workers to go", || cluster.is_quiet());
}

#[test]
#[ignore = "needs root and these libraries; tests/run --full runs it"]
fn snakemake_runs_each_rule_as_a_job() {
    let script = "snakemake --executor slurm --jobs 2 --slurm-init-seconds-before-status-checks 1 \
                  --default-resources slurm_partition=work runtime=5 >&2; cat total";
    assert_eq!(as_submitter("slurm_libraries", script).1, "1 step 0 with 2\n2 step 0 with 2\n");
}

#[test]
#[ignore = "needs root and the frameworks; tests/run --full runs it"]
fn lightning_jax_and_torchrun_span_the_nodes_under_srun() {
    let submit =
        |flags: &str| format!("sbatch --wait -p work -o train.out {flags} || :; cat train.out");
    for (flags, workers) in [
        ("-N2 --ntasks-per-node=2 --wrap 'srun python add_up.py lightning 2 2'", 4),
        ("-N2 --wrap 'srun python add_up.py jax'", 2),
        ("torchrun.sbatch", 4),
    ] {
        let (cluster, said) = as_submitter("frameworks", &submit(flags));
        assert_eq!(results(&said), expected(&vec![""; workers]), "{said}");
        assert_eq!(cluster.show("1")["state"], "succeeded", "{said}");
    }
}
