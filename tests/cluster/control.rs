//! Holding, signalling, requeueing and changing a job.

use crate::support::*;
use nix::sys::signal::Signal;

const TRAP: &str = "trap 'echo got USR1' USR1; echo ready $RANQ_ATTEMPT; while :; do sleep 0.05; done";

#[test]
fn a_held_job_waits_until_it_is_released() {
    let cluster = Cluster::new(1);
    cluster.add_user("ada");
    let job = cluster.ranq_as("ada", &["submit", "--hold", "--", "true"]).ok();
    let job = job.trim();
    assert_eq!(cluster.show(job)["wait_cause"], "held");
    cluster.ranq(&["signal", job, "USR1"]).fails(125, "is not running");
    cluster.ranq(&["hold", job]).ok();
    cluster.ranq_as("ada", &["release", job]).fails(125, "only an admin can release it");
    cluster.ranq(&["release", "99", job]).fails(2, "there is no job 99");
    cluster.ranq(&["wait", job]).ok();
    cluster.ranq(&["hold", job]).fails(125, "has ended");
}

#[test]
fn each_signal_reaches_each_rank_once_whatever_restarts() {
    let mut cluster = Cluster::new(2);
    let job = cluster.submit("-N 2", TRAP);
    cluster.wait_lines(&job, 2);
    cluster.ranq(&["signal", &job, "USR3"]).fails(2, "is not one of");
    cluster.ranq(&["signal", &job, "USR1"]).ok();
    cluster.wait_lines(&job, 4);
    cluster.kill_agent(1);
    cluster.ranq(&["signal", &job, "10"]).ok();
    cluster.wait_lines(&job, 5);
    cluster.stop_scheduler(Signal::SIGKILL);
    cluster.start_scheduler();
    cluster.start_agent(1);
    cluster.wait_lines(&job, 6);
    cluster.ranq(&["signal", &job, "KILL"]).ok();
    cluster.ranq(&["wait", &job]).exits(137);
    for rank in ["0", "1"] {
        let log = cluster.ranq(&["logs", &job, "--rank", rank]).ok();
        assert_eq!(log, "ready 1\ngot USR1\ngot USR1\n");
    }
}

#[test]
fn an_early_signal_comes_before_the_time_limit() {
    let cluster = Cluster::new(1);
    let script = "trap 'echo saved; exit' USR2; while :; do sleep 0.05; done";
    let flags = "--time-limit 1h --early-signal USR2 --early-by 59m57s";
    assert_eq!(cluster.run(flags, script).ok(), "saved\n");
    cluster.run("--early-by 1m", "true").fails(2, "needs an `early_signal`");
}

#[test]
fn a_requeued_job_starts_again_with_its_id_and_its_files() {
    let cluster = Cluster::new(1);
    let script = "echo $RANQ_ATTEMPT >> $RANQ_OUTPUT/runs; cat $RANQ_OUTPUT/runs
        [ $RANQ_ATTEMPT != 1 ] || exec sleep 600";
    let job = cluster.submit("", script);
    cluster.wait_lines(&job, 1);
    cluster.ranq(&["requeue", &job]).ok();
    cluster.ranq(&["wait", &job]).ok();
    assert_eq!(cluster.ranq(&["logs", &job]).ok(), "1\n2\n");
    assert_eq!(cluster.show(&job)["attempts"][0]["end_cause"], "requeued");
    assert_has(cluster.ranq(&["events", "--job", &job]).ok(), "was requeued by admin");

    cluster.ranq(&["requeue", &job]).ok();
    cluster.ranq(&["wait", &job]).ok();
    assert_eq!(cluster.show(&job)["attempt_count"], 3);
    let once = cluster.submit("--requeue=false", "sleep 600");
    cluster.ranq(&["requeue", &once]).fails(125, "has `requeue: false`");
}

#[test]
fn one_task_of_an_array_is_cancelled_and_the_rest_run() {
    let cluster = Cluster::new(1);
    let job = cluster.submit("--array 0-3%1", "echo task $RANQ_TASK_INDEX; [ $RANQ_TASK_INDEX != 0 ] || exec sleep 600");
    cluster.wait_lines(&job, 1);
    cluster.ranq(&["cancel", &job, "--task", "9"]).fails(2, "has no task 9");
    for task in ["2", "0"] {
        cluster.ranq(&["cancel", &job, "--task", task]).ok();
    }
    cluster.ranq(&["wait", &job]).fails(130, "cancelled in 2 of 4 tasks");
    let printed = cluster.ranq(&["logs", &job]).ok();
    assert_eq!(printed, "[task 0] task 0\n[task 1] task 1\n[task 3] task 3\n");
    let tasks = cluster.ranq(&["tasks", &job, "--json"]).json();
    let causes = [0, 1, 2].map(|index| tasks[index]["end_cause"].clone());
    assert_eq!(causes, ["cancelled", "exited", "cancelled"]);
    assert_eq!(tasks[1]["nodes"], serde_json::json!(["n0"]));
}
