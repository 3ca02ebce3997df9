use crate::{
    mpi::{open_mpi_4, strs},
    support::*,
};
use nix::sys::signal::SIGKILL;

#[test]
#[ignore = "needs root and Open MPI; tests/run runs it"]
fn an_mpi_job_outlives_sigkill_of_the_scheduler_and_then_of_each_agent() {
    for (launch, launcher) in [("mpi", ""), ("leader", "mpirun -np 4")] {
        let mut cluster = Builder::on_hosts().start(2);
        let gates =
            (1..=4).map(|step| format!("wait:/srv/gate-{step}")).collect::<Vec<_>>().join(" ");
        let run = cluster.start(&strs(&open_mpi_4().job(
            "run",
            launch,
            &format!("{launcher} ./steps {gates}"),
        )));
        let open_gate = |cluster: &Cluster, step| {
            (0..2).for_each(|host| drop(cluster.on_host(host, &format!("touch /srv/gate-{step}"))))
        };
        let wait_step =
            |step: usize| wait_until("the next step", || run.stdout().lines().count() == 4 * step);

        wait_step(1);
        cluster.stop_scheduler(SIGKILL);
        open_gate(&cluster, 1);
        cluster.start_scheduler();
        for (agent, step) in [(1, 2), (0, 3)] {
            wait_step(step);
            cluster.kill_agent(agent);
            open_gate(&cluster, step);
            cluster.start_agent(agent);
        }
        open_gate(&cluster, 4);

        let followed = run.finish().ok();
        assert_eq!(sorted_lines(&followed), sorted_lines(&cluster.ranq(&["logs", "1"]).ok()));
        for rank in 0..4 {
            let lines: Vec<_> = followed
                .lines()
                .filter_map(|line| Some(line.split_once(&format!("rank {rank} "))?.1))
                .collect();
            let pid = lines[0].rsplit(' ').next().unwrap();
            assert_eq!(
                lines,
                (1..=4)
                    .map(|step| format!("step {step} sum {} pid {pid}", 4 * step))
                    .collect::<Vec<_>>()
            );
        }
        assert_eq!(cluster.show("1")["attempts"].as_array().unwrap().len(), 1);
    }
}

#[test]
#[ignore = "needs root; tests/run runs it"]
fn a_gang_moves_off_a_host_that_is_cut_off() {
    let cluster = Builder::on_hosts().scheduler(&["--lease", "4s"]).start(3);
    let job = cluster.submit("-N 2", "echo $$; [ $RANQ_ATTEMPT = 2 ] || exec sleep 600");
    let cut_off = sorted_lines(&cluster.wait_lines(&job, 2))[1][4..].to_owned();
    cluster.on_hub("ip link set n1 down");
    assert_eq!(cluster.wait_node(1, "lost")["reason"], "no heartbeat for 10s");
    cluster.ranq(&["wait", &job]).ok();
    assert_eq!(cluster.show(&job)["attempts"][1]["nodes"], serde_json::json!(["n0", "n2"]));
    assert_eq!(process_state(&cut_off), Some('T'));
    cluster.on_hub("ip link set n1 up");
    cluster.wait_node(1, "ready");
    wait_until("the old rank to be killed", || process_state(&cut_off).is_none());
}
