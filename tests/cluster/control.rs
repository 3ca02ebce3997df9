//! Holding, signalling, requeueing and changing a job.

use crate::support::*;
use nix::sys::signal::Signal;

const TRAP: &str =
    "trap 'echo got USR1' USR1; echo ready $RANQ_ATTEMPT; while :; do sleep 0.05; done";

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
    let job = cluster.submit(
        "--array 0-3%1",
        "echo task $RANQ_TASK_INDEX; [ $RANQ_TASK_INDEX != 0 ] || exec sleep 600",
    );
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

#[test]
fn a_running_job_gets_more_time_or_less_within_its_pools_maximum() {
    let mut cluster = Cluster::new(1);
    cluster.add_user("ada");
    cluster
        .ranq(&[
            "pool",
            "apply",
            &cluster.write("pool.yaml", "{name: default, max_time_limit: 2h}"),
        ])
        .ok();
    cluster.ranq_as("ada", &["submit", "--time-limit", "3h", "--", "true"]).fails(2, "at most 2h");
    cluster.ranq_as("ada", &["submit", "--command", TRAP]).ok();
    cluster.wait_lines("1", 1);
    wait_until("the job to run", || cluster.show("1")["state"] == "running");
    let shown = cluster.ranq(&["show", "1"]).ok();
    assert_has(&shown, "1 node, for up to 2h");
    assert_has(&shown, "time left");

    cluster.ranq_as("ada", &["update", "1", "--time-limit", "3h"]).fails(2, "at most 2h");
    cluster.ranq_as("ada", &["update", "1", "--gpus", "1"]).fails(125, "`gpus` cannot be changed");
    cluster.ranq(&["update", "1", "--time-limit", "3h"]).ok();
    assert_eq!(cluster.show("1")["time_limit_ms"], 3 * 3_600_000);
    cluster.kill_agent(0);
    cluster.ranq_as("ada", &["update", "1", "--time-limit", "1s"]).ok();
    cluster.start_agent(0);
    cluster.ranq(&["wait", "1"]).fails(124, "reached its time limit of 1s");
    assert_eq!(cluster.show("1")["end_cause"], "time_limit");
}

#[test]
fn a_job_outlives_the_time_limit_that_it_started_with() {
    let cluster = Cluster::new(1);
    // The job itself asks, and is past its first limit when it ends.
    let script = format!(
        "RANQ_CONFIG={} {RANQ} update $RANQ_JOB_ID --time-limit 1h && sleep 11 && echo alive",
        cluster.at(ADMIN)
    );
    cluster
        .ranq(&[
            "pool",
            "apply",
            &cluster.write("pool.yaml", "{name: default, private_tmp: false}"),
        ])
        .ok();
    assert_eq!(cluster.run("--time-limit 10s", &script).ok(), "alive\n");
}

#[test]
fn a_waiting_job_takes_any_flag_but_those_of_its_files_and_tasks() {
    let cluster = Cluster::new(2);
    let job = cluster.submit("--gpus 64", "echo old");
    cluster.ranq(&["update", &job, "--array", "0-1"]).fails(2, "`ranq rerun 1` submits it again");
    cluster.ranq(&["update", &job, "--after", &job]).fails(2, "only for older ones");
    cluster.ranq(&["update", &job, "--secret", "NONE"]).fails(2, "has no secret NONE");
    cluster.ranq(&["update", &job, "--nodes", "0"]).fails(2, "must be at least 1");
    assert_has(cluster.ranq(&["update", &job]).exits(0).stderr, "nothing of job 1 has changed");
    let flags = ["--gpus=0", "--name=new", "--on-nodes=n1", "--command=echo $RANQ_NODE"];
    cluster.ranq(&[&["update", &job], &flags[..]].concat()).ok();
    assert_eq!(cluster.ranq(&["logs", "-f", &job]).ok(), "n1\n");
    assert_eq!(cluster.ranq(&["jobs", "--name", "new", "--json"]).json()[0]["id"], 1);
    cluster.ranq(&["wait", &job]).ok();
    cluster.ranq(&["update", &job, "--retries", "1"]).fails(125, "has ended");
}

#[test]
fn a_rerun_has_the_very_files_that_were_sent() {
    let cluster = Cluster::new(1);
    cluster.add_user("ada");
    cluster.write("code/main.sh", "echo last week $SEED");
    cluster.run("", "true").ok();
    cluster.run("--send code --env SEED=1 --after 1", "sh code/main.sh").ok();
    cluster.write("code/main.sh", "echo today");
    cluster.ranq(&["rm", "1"]).ok();
    assert_eq!(cluster.ranq(&["rerun", "2", "--env", "SEED=2", "--hold"]).ok(), "3\n");
    cluster.ranq(&["rm", "2"]).ok();
    cluster.ranq(&["release", "3"]).ok();
    assert_eq!(cluster.ranq(&["logs", "-f", "3"]).ok(), "last week 2\n");

    cluster.ranq(&["get", "3", "--sent"]).ok();
    assert_eq!(cluster.read("ranq-out/3-sent/code/main.sh"), "echo last week $SEED");
    cluster.ranq(&["get", "3", "--sent", "other"]).fails(2, "was sent no `other`");
    cluster.ranq(&["rerun", "3", "--send", "code"]).fails(2, "use `ranq submit`");
    cluster.ranq_as("ada", &["submit", "--", "true"]).ok();
    cluster.ranq(&["get", "4", "--sent"]).fails(2, "was sent no files");
    cluster.ranq(&["rerun", "4"]).fails(125, "only ada's own login");
}
