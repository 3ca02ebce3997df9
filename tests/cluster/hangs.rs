//! Finding the rank that hangs: `stacks`, the verdict, and `top --ranks`. The hosts have the real collectives.

use crate::support::*;
use serde_json::json;

/// Rank 2 logs nothing more and opens a pipe that has no writer. The others sleep.
const ONE_IS_STUCK: &str = "echo up; [ $RANK = 2 ] || exec sleep 600; mkfifo pipe; cat pipe; true";

#[test]
fn stacks_puts_the_odd_rank_first_and_stops_nothing() {
    let cluster = Cluster::new(2);
    let job = cluster.submit("-N2 --ranks-per-node 2", ONE_IS_STUCK);
    cluster.wait_lines(&job, 4);
    let stacks = wait_for("the ranks to settle", || {
        let stacks = cluster.ranq(&["stacks", &job, "--json"]).json();
        let main = &stacks["groups"][0]["processes"][0];
        (stacks["groups"].as_array()?.len() == 2 && main["command"] == "cat pipe").then_some(stacks)
    });
    assert_eq!(stacks["groups"][1]["ranks"], json!([0, 1, 3]));
    let text = cluster.ranq(&["stacks", &job]).ok();
    assert_has(&text, "job 1, attempt 1: 4 ranks in 2 places\n\nrank 2 on n1 (odd)\n  process ");
    assert_has(&text, "\nranks 0-1,3 on n0 n1\n");
    assert_has(&text, "\n  worker ");
    assert_eq!(cluster.show(&job)["state"], "running");

    cluster.ranq(&["cancel", &job]).ok();
    cluster.ranq(&["wait", &job]).exits(130);
    assert_has(cluster.ranq(&["stacks", &job]).stderr, "job 1 has no ranks running");
}

#[test]
fn the_verdict_of_a_stall_names_the_odd_rank_and_its_stacks_are_kept() {
    let cluster = Cluster::new(2);
    let ran = cluster.run("-N2 --ranks-per-node 2 --stall-limit 3s", ONE_IS_STUCK);
    ran.fails(124, "; rank 2 on n1 was ");
    let cause = &cluster.show("1")["cause"];
    assert_eq!((&cause["rank"], &cause["node"]), (&json!(2), &json!("n1")));
    assert_has(
        cluster.ranq(&["stacks", "1", "--attempt=1"]).ok(),
        "before it was stopped\n\nrank 2 on n1 (odd)",
    );
}

#[test]
fn top_tells_a_busy_rank_from_a_silent_one() {
    let devices = [Devices::new(2)];
    devices[0].set("busy.2", 0);
    let cluster = Builder::default().devices(&devices).start(1);
    let script =
        "echo up; [ $RANK = 0 ] || exec sleep 600; while :; do head -c 9M /dev/zero | cksum; done";
    let job = cluster.submit("--gpus 2 --ranks-per-node 2", script);
    wait_until("the ranks to differ", || {
        let now = cluster.ranq(&["top", &job, "--ranks", "--json"]).json();
        let of = |field: &str| [0, 1].map(|rank| now["nodes"][0]["ranks"][rank][field].as_f64());
        of("cpus")[0] > Some(0.05)
            && of("cpus")[1] == Some(0.0)
            && of("quiet_ms")[1] > of("quiet_ms")[0].map(|ms| ms + 1000.0)
            && of("gpu_utilization_ratio") == [Some(0.5), Some(0.0)]
    });
    let table = cluster.ranq(&["top", &job, "--ranks"]).ok();
    assert_has(&table, "LAST-LOG\n0 ");
    assert_eq!(table.matches(" ago").count(), 2);
}
