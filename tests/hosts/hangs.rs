//! One of 16 ranks is stuck outside a real collective.

use crate::{mpi::open_mpi_4, support::*};

/// The job's stall limit would also cover the start of 16 ranks on few cores, so it gets help until then.
fn verdict(cluster: &Cluster, job: &str, lines: usize) -> String {
    wait_until("the ranks to meet", || {
        (0..2).for_each(|host| {
            drop(cluster.on_host(
                host,
                "for it in /srv/ranq/jobs/*/run; do touch $it/progress || true; done",
            ))
        });
        cluster.ranq(&["logs", job]).ok().lines().count() >= lines
    });
    wait_for("the verdict", || {
        let first = cluster.show(job)["attempts"][0]["reason"].as_str()?.to_owned();
        first.contains("; ").then_some(first)
    })
}

#[test]
#[ignore = "needs root, Open MPI and elfutils; tests/run runs it"]
fn the_verdict_names_the_rank_that_is_outside_an_mpi_collective() {
    let cluster = Builder::on_hosts().start(2);
    let mut flags = open_mpi_4().job("submit", "mpi", "./steps stick:11 next:");
    flags.retain(|flag| !flag.starts_with("--ranks-per-node"));
    flags.extend(
        ["--ranks-per-node=8", "--stall-limit=10s", "--env=OMPI_MCA_mpi_yield_when_idle=1"]
            .map(String::from),
    );
    let job = cluster.ranq(&strs(&flags)).ok();
    let verdict = verdict(&cluster, job.trim(), 16);
    for part in [
        "; rank 11 on n1 was in ",
        " < wait_for (steps) < main (steps)",
        ", and 15 other ranks in ",
        "MPI_Allreduce",
    ] {
        assert_has(&verdict, part);
    }
}

#[test]
#[ignore = "needs root and PyTorch; tests/run --full runs it"]
fn the_verdict_names_the_pytorch_rank_that_is_outside_a_gloo_collective() {
    for (flags, command) in [("--ranks-per-node 8", "python"), ("", "torchrun --nproc-per-node 8")]
    {
        let cluster = Builder::on_hosts().start(2);
        let (program, path) = (in_project("tests/parts/frameworks/stuck.py"), part("pytorch/bin"));
        let flags = format!(
            "-N2 {flags} --stall-limit 15s --send {program} --env PATH={path}:/usr/bin:/bin"
        );
        let job = cluster.submit(&flags, &format!("{command} stuck.py 11"));
        let verdict = verdict(&cluster, &job, 16);
        assert_has(
            &verdict,
            "; rank 11 on n1 was in load_batch (stuck.py:11) < <module> (stuck.py:18), and 15 other ranks in all_reduce (",
        );
    }
}
