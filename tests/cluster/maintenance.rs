//! `ranq maintenance`.

use crate::support::*;
use nix::sys::signal::Signal;

/// The words are split at spaces, and `_` is a space within one.
fn maintenance(cluster: &Cluster, words: &str) -> Ran {
    let words = Vec::from_iter(words.split(' ').map(|word| word.replace('_', " ")));
    cluster.ranq(&[&["maintenance"][..], &strs(&words)].concat())
}

#[test]
fn a_window_holds_long_jobs_says_so_and_outlasts_a_restart() {
    let mut cluster = Cluster::new(2);
    cluster.add_user("ada");
    let running = cluster.submit("--time-limit 3h", "echo up; sleep 600");
    cluster.wait_lines(&running, 1);
    let added = maintenance(&cluster, "add --pool default --at in_2h --for 1h --reason new_switch");
    assert_has(&added.stderr, "1 job may still run then: 1;");
    assert_eq!(added.ok(), "1\n");
    cluster
        .ranq(&["update", &running, "--time-limit", "4h"])
        .fails(125, "would run into maintenance");
    cluster.ranq(&["cancel", &running]).ok();

    cluster.stop_scheduler(Signal::SIGKILL);
    cluster.start_scheduler();
    let long = cluster.submit("", "true");
    cluster.run("-N 2 --time-limit 1h", "true").ok();
    assert_eq!(cluster.ranq(&["why", &long, "--json"]).json()["wait_cause"], "maintenance");
    assert_has(
        cluster.ranq(&["why", &long]).ok(),
        "before maintenance window 1 (new switch), from 20",
    );
    assert_has(cluster.ranq(&["slurm", "squeue"]).ok(), "Reserved for maintenance");
    assert_has(cluster.ranq_as("ada", &["node", "show", "n1"]).ok(), "window 1, from 20");
    assert_has(cluster.ranq_as("ada", &["maintenance", "list"]).ok(), "pool default");

    maintenance(&cluster, "remove 1").ok();
    cluster.ranq(&["wait", &long]).ok();
    assert_eq!(maintenance(&cluster, "list --json").ok(), "[]\n");
}

#[test]
fn a_windows_nodes_are_drained_while_it_lasts_and_return_by_themselves() {
    let cluster = Cluster::new(3);
    let window = maintenance(&cluster, "add n[0-1] --at now --for 1h --json").json();
    assert_eq!(window["nodes"], serde_json::json!(["n0", "n1"]));
    assert_has(cluster.wait_node(1, "drained").to_string(), "maintenance window 1");
    assert_eq!(cluster.run("", "echo $RANQ_NODE").ok(), "n2\n");
    assert_has(cluster.ranq(&["node", "resume", "n0"]).stderr, "maintenance window 1");
    assert!(!cluster.ranq(&["node", "show", "n2"]).ok().contains("window"));
    maintenance(&cluster, "add n[0-1] --at now --for 5s").ok();
    maintenance(&cluster, "remove 1").ok();
    cluster.run("-N 3", "true").ok();
}

#[test]
fn a_mistaken_window_is_refused_with_the_way_out() {
    let cluster = Cluster::new(1);
    for (words, saying) in [
        ("add --at now --for 1h", "--pool"),
        ("add n0 --at soon --for 1h", "'in 2h'"),
        ("add n0 --at 2020-01-01 --for 1h", "that time has passed"),
        ("add n0 --at 9999-01-01 --for 1h", "within ten years"),
        ("add n0 --at now --for 0", "longer than zero"),
        ("add n0 n7 --at now --for 1h", "n7"),
        ("add --pool defualt --at now --for 1h", "did you mean `default`?"),
        ("remove 9", "`ranq maintenance list`"),
    ] {
        let ran = maintenance(&cluster, words);
        assert_ne!(ran.code, 0, "{words}");
        assert_has(ran.stderr, saying);
    }
    assert_eq!(maintenance(&cluster, "list --json").ok(), "[]\n");
}
