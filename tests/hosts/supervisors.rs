//! Faults of a supervisor that come together with another.

use crate::support::*;
use nix::sys::signal::{SIGKILL, SIGSTOP, Signal};

/// Returns the pid of the rank, whose agent started after the signal and can reach no scheduler.
fn strike_while_the_agent_is_away(cluster: &mut Cluster, signal: Signal) -> String {
    let job = cluster.submit("", "echo $PPID $$; exec sleep 600");
    let pids = cluster.wait_lines(&job, 1);
    let (supervisor, rank) = pids.split_once(' ').unwrap();
    cluster.kill_agent(0);
    cluster.signal_on(0, supervisor.parse().unwrap(), signal);
    cluster.on_hub("ip link set n0 down");
    cluster.start_agent(0);
    rank.into()
}

#[test]
#[ignore = "needs root; tests/run runs it"]
fn an_agent_that_starts_cut_off_kills_the_ranks_of_a_dead_supervisor() {
    let mut cluster = Builder::on_hosts().start(1);
    let rank = strike_while_the_agent_is_away(&mut cluster, SIGKILL);
    wait_until("the rank to be killed", || process_state(&rank).is_none());
    cluster.on_hub("ip link set n0 up");
}

#[test]
#[ignore = "needs root; tests/run runs it"]
fn an_agent_that_starts_cut_off_wakes_a_frozen_supervisor_to_pause_its_ranks() {
    let mut cluster = Builder::on_hosts().scheduler(&["--lease=4s"]).start(1);
    let rank = strike_while_the_agent_is_away(&mut cluster, SIGSTOP);
    wait_until("the rank to be paused", || process_state(&rank) == Some('T'));
    cluster.on_hub("ip link set n0 up");
}

#[test]
#[ignore = "needs root; tests/run runs it"]
fn a_killed_supervisor_is_blamed_though_another_node_reports_first() {
    let mut cluster = Builder::on_hosts().start(2);
    let script = "[ $RANQ_ATTEMPT = 1 ] || exit 0; echo $PPID; until [ -e /srv/go ]; do sleep .05; done; exit 1";
    let job = cluster.submit("-N2", script);
    let supervisor = sorted_lines(&cluster.wait_lines(&job, 2))[1][4..].parse().unwrap();
    cluster.kill_agent(1);
    cluster.signal_on(1, supervisor, SIGKILL);
    cluster.on_host(0, "touch /srv/go");
    wait_until("rank 0 to fail", || {
        cluster.show(&job)["attempts"][0]["ranks"][0]["state"] == "failed"
    });
    cluster.start_agent(1);
    cluster.ranq(&["wait", &job]).ok();
    assert_has(cluster.show(&job)["attempts"][0]["reason"].to_string(), "node n1 lost the job's");
}

#[test]
#[ignore = "needs root; tests/run runs it"]
fn without_a_cgroup_a_dead_supervisors_rank_takes_children_with_no_environment_along() {
    let mut cluster = Builder::on_hosts().start(1);
    cluster.kill_agent(0);
    cluster.on_host(0, "mount -t tmpfs tmpfs /sys/fs/cgroup");
    cluster.start_agent(0);
    // PATH stays, by which the test's own clean-up knows it.
    let script = r#"[ $RANQ_ATTEMPT = 1 ] || exit 0
                    env -i "PATH=$PATH" setsid sh -c "echo $PPID \$\$; exec sleep 600" & wait"#;
    let job = cluster.submit("", script);
    let pids = cluster.wait_lines(&job, 1);
    let (supervisor, child) = pids.split_once(' ').unwrap();
    cluster.signal_on(0, supervisor.parse().unwrap(), SIGKILL);
    cluster.ranq(&["wait", &job]).ok();
    assert_has(cluster.show(&job)["attempts"][0]["reason"].to_string(), "lost the job's");
    wait_until("the child to be killed", || process_state(child).is_none());
}
