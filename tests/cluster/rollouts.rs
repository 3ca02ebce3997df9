//! Changing a pool safely, and rebooting its nodes.

use crate::support::*;
use nix::sys::signal::{SIGKILL, SIGTERM};
use serde_json::{Value, json};

fn apply(cluster: &Cluster, fields: &str, flags: &[&str]) -> Ran {
    let file = cluster.write("pool.yaml", format!("name: default\nprep_retries: 0\n{fields}"));
    cluster.ranq(&[&["pool", "apply", &file], flags].concat())
}

fn pool(cluster: &Cluster) -> Value {
    cluster.ranq(&["pool", "show", "default", "--json"]).json()
}

#[test]
fn a_bad_prep_or_a_mistyped_check_costs_one_node() {
    let cluster = Cluster::new(3);
    let (runs, tool) = (cluster.at("runs"), cluster.write("tool", ""));
    let check = format!("checks: [{{name: tool, command: test -e {tool}, every: 1h}}]");
    let good = format!("prep: touch {tool}; echo $RANQ_NODE >>{runs}\n{check}");
    let with_check = |check: &str| good.replace("}]", &format!("}}, {{name: a, {check}}}]"));
    apply(&cluster, &good, &["--wait"]).ok();
    for (bad, why) in [
        (format!("prep: apt-gte install x\n{check}"), "the pool's prep exited with code 127"),
        (format!("prep: rm {tool}\n{check}"), "check tool exited with code 1"),
        (with_check("command: dcgmj diag, every: 1h"), "check a exited with code 127"),
        (with_check("command: dcgmj diag, before: job"), "check a exited with code 127"),
        (format!("{good}\nexpect: {{gpus: 80}}"), "it has 0 GPUs, and its pool expects 80"),
    ] {
        let said = apply(&cluster, &bad, &["--wait"]).exits(1).stdout;
        assert_has(&said, &format!("stopped with 0 of 3 nodes done: n0 is unhealthy: {why}"));
        assert_has(said, "`ranq pool resume default` goes on");
        cluster.wait_node(0, "unhealthy");
        assert_eq!(
            sorted_lines(&cluster.run("-N 2", "echo $RANQ_NODE").ok()),
            ["[0] n1", "[1] n2"]
        );
        assert_eq!(pool(&cluster)["rollout"]["failed_nodes"], json!(["n0"]));
        assert_has(cluster.ranq(&["pools"]).ok(), "rollout stopped at 0/3");
        assert_has(cluster.ranq(&["pool", "show", "default"]).ok(), "# the rollout in pool");

        apply(&cluster, &good, &["--wait"]).ok();
        cluster.wait_node(0, "ready");
    }
    assert_eq!(cluster.read("runs"), "n0\nn1\nn2\nn0\nn0\n");
    assert_has(cluster.ranq(&["events"]).ok(), "the rollout in pool default has stopped, since");
}

#[test]
fn a_rollout_goes_on_past_an_odd_node_when_it_is_told_to() {
    let cluster = Cluster::new(3);
    apply(&cluster, "prep: test $RANQ_NODE != n1", &["--wait"]).exits(1);
    assert_has(cluster.ranq(&["pool", "resume", "default", "--wait"]).ok(), "has ended");
    assert_eq!(pool(&cluster)["nodes_ready"], 2);
    cluster.ranq(&["pool", "resume", "default"]).fails(2, "no rollout or reboot has stopped");
    assert_has(cluster.ranq(&["events", "--audit"]).ok(), "admin resumed what had stopped in pool");

    apply(&cluster, "prep: 'false'", &["--all-at-once"]).ok();
    (0..3).for_each(|node| drop(cluster.wait_node(node, "unhealthy")));
}

#[test]
fn the_change_is_printed_and_a_dry_run_stores_nothing() {
    let cluster = Cluster::new(0);
    let old = "limits: {gpus: 16}\nmax_time_limit: 1d";
    apply(&cluster, old, &[]).ok();
    assert_eq!(apply(&cluster, old, &[]).ok(), "pool default: nothing changes\n");
    let (stored, new) = (pool(&cluster), "max_time_limit: 2d\nprep: hostname");
    let changes = "pool default changes:\n  - limits.gpus: 16\n  ~ max_time_limit: 1d -> 2d\n  + prep: hostname\n";
    let tried = apply(&cluster, new, &["--dry-run"]).ok();
    assert!(tried.starts_with(changes) && tried.contains("to one node first"), "{tried}");
    apply(&cluster, "mounts: {data: nowhere}", &["--dry-run"]).fails(2, "nowhere");
    assert_eq!(pool(&cluster), stored);
    assert_eq!(apply(&cluster, new, &[]).ok(), changes);
    assert_has(apply(&cluster, "", &["--name=defualt"]).ok(), "is new; did you mean `default`?");

    let check = |text: &str| cluster.ranq(&["check", &cluster.write("file.yaml", text)]);
    assert_has(check("name: a\nlimits: {gpus: 2}").ok(), "prep_time_limit: 30m");
    check("name: a\nlimts: {gpus: 2}").fails(2, "did you mean `limits`?");
    check("name: a\nprep_retries: 1\nchecks:\n\t- name: b").fails(2, "file.yaml:4:");
    check("name: a\nrollout_batch: 0")
        .fails(2, "file.yaml:2:16: `rollout_batch` must be at least 1");
    check("name: a\ncomand: x").fails(2, "did you mean `command`?");
}

#[test]
fn a_prep_runs_on_while_its_agent_restarts() {
    let mut cluster = Cluster::new(1);
    for (signal, code, state) in [(SIGTERM, 0, "ready"), (SIGKILL, 7, "unhealthy")] {
        let (steps, go) = (cluster.write("steps", ""), cluster.at(state));
        let wait = format!("until [ -e {go} ]; do sleep .02; done");
        let prep = format!("prep: echo begun >>{steps}; {wait}; echo done >>{steps}; exit {code}");
        apply(&cluster, &prep, &[]).ok();
        wait_until("the prep to begin", || !cluster.read("steps").is_empty());
        let agent = cluster.take_agent(0);
        agent.signal(signal);
        agent.finish();
        cluster.wait_node(0, "lost");
        // One script ends under the new agent, and the other while there is none.
        if signal == SIGKILL {
            cluster.write(state, "");
            wait_until("the prep to end", || cluster.read("steps").contains("done"));
        }
        cluster.start_agent(0);
        if signal == SIGTERM {
            wait_until("the new agent to wait for the script", || {
                cluster.wait_node(0, "preparing")["reason"] == "running the pool's prep, try 1 of 1"
            });
            cluster.write(state, "");
        }
        let reason = cluster.wait_node(0, state)["reason"].to_string();
        assert_eq!(reason.contains("exited with code 7"), code == 7, "{reason}");
        assert_eq!(cluster.read("steps"), "begun\ndone\n");
    }
}

#[test]
fn nodes_reboot_after_their_jobs_and_return() {
    let mut cluster = Builder { may_reboot: true, ..Builder::default() }.start(3);
    let (runs, go) = (cluster.at("runs"), cluster.at("go"));
    apply(&cluster, &format!("prep: echo $RANQ_NODE >>{runs}"), &["--wait"]).ok();
    let job = cluster.submit("", &format!("echo up; until [ -e {go} ]; do sleep .05; done"));
    cluster.wait_lines(&job, 1);
    cluster.ranq(&["node", "drain", "n2", "--reason", "bad fan"]).ok();
    cluster.write("n1.boot.off", "");
    assert_has(cluster.ranq(&["node", "reboot", "--pool", "default"]).ok(), "n1 is rebooting");
    assert_eq!(cluster.wait_node(1, "lost")["drained"], true);
    cluster.stop_scheduler(SIGKILL);
    cluster.start_scheduler();
    std::fs::remove_file(cluster.path("n1.boot.off")).unwrap();

    wait_until("the idle nodes", || pool(&cluster)["reboot"]["nodes_done"] == 2);
    assert_eq!((cluster.reboots_of("n0"), &cluster.show(&job)["state"]), (0, &json!("running")));
    cluster.write("go", "");
    wait_until("the reboot's end", || pool(&cluster)["reboot"].is_null());
    assert_eq!(cluster.show(&job)["attempts"].as_array().unwrap().len(), 1);
    assert_eq!(["n0", "n1", "n2"].map(|node| cluster.reboots_of(node)), [1; 3]);
    assert_eq!(sorted_lines(&cluster.read("runs")), ["n0", "n0", "n1", "n1", "n2", "n2"]);
    assert_eq!(cluster.wait_node(2, "drained")["reason"], "drained by admin: bad fan");
    assert_eq!(pool(&cluster)["nodes_ready"], 2);
}

#[test]
fn a_node_is_rebooted_only_by_the_command_that_its_agent_was_given() {
    let mut builder = Builder::default();
    for node in [0, 1] {
        builder.each_agent.insert(node, vec!["--reboot-command=echo not allowed; exit 4".into()]);
    }
    let cluster = builder.start(3);
    cluster.ranq(&["node", "reboot", "n[0-2]"]).fails(125, "n2 has no `--reboot-command`");
    let said = cluster.ranq(&["node", "reboot", "n[0-1]", "--wait"]).exits(1).stdout;
    assert_has(said, "n0 did not reboot: its `--reboot-command` exited with code 4: not allowed");
    cluster.ranq(&["node", "reboot", "--pool", "default", "--cancel"]).ok();
    let audit = cluster.ranq(&["events", "--audit"]).ok();
    assert_has(&audit, "admin ordered the reboot of nodes n[0-1]");
    assert_has(audit, "admin called off the reboot of nodes n[0-2]");
    assert_eq!(
        (&pool(&cluster)["reboot"], &pool(&cluster)["nodes_ready"]),
        (&json!(null), &json!(3))
    );
}

#[test]
fn a_mistyped_path_in_a_mount_costs_one_node() {
    let cluster = Builder::default().agents(&["--check-interval=100ms"]).start(2);
    cluster.write("nfs/imagenet/input", "3\n");
    cluster.ranq(&["storage", "add", "nfs", &cluster.at("nfs")]).ok();
    apply(&cluster, "mounts: {data: nfs/imagenet}", &["--wait"]).ok();
    for (path, why) in
        [("imagenet/input", "cannot be opened: Not a directory"), ("imagnet", "no folder imagnet")]
    {
        let tried = apply(&cluster, &format!("mounts: {{data: nfs/{path}}}"), &["--wait"]);
        assert_has(tried.exits(1).stdout, why);
        assert_eq!(cluster.run("", "echo $RANQ_NODE $(cat $RANQ_MOUNTS/data/*)").ok(), "n1 3\n");
    }
    cluster.write("nfs/imagnet/input", "");
    cluster.wait_node(0, "ready");
}

#[test]
fn a_reboot_command_runs_once_for_each_order() {
    // It only takes a note, like a command that returns long before the machine goes down.
    let notes = Sandbox::new();
    let flag = format!("--reboot-command=echo >>{}", notes.write("runs", ""));
    let mut cluster = Builder::default().agents(&[&flag]).start(1);
    apply(&cluster, "reboot_time_limit: 1h", &[]).ok();
    cluster.ranq(&["node", "reboot", "n0"]).ok();
    wait_until("the command", || notes.read("runs") == "\n");
    cluster.stop_scheduler(SIGKILL);
    cluster.start_scheduler();
    cluster.wait_node(0, "drained");
    apply(&cluster, "reboot_time_limit: 1s", &[]).ok();
    wait_until("the time limit", || pool(&cluster)["reboot"]["stopped"] == true);
    assert_has(cluster.wait_node(0, "drained")["reason"].to_string(), "reboot that is overdue");
    assert_eq!(notes.read("runs"), "\n");

    let again = cluster.ranq(&["node", "reboot", "n0", "--wait"]);
    assert_has(again.exits(1).stdout, "n0 did not reboot within 1s");
    wait_until("the second order's command", || notes.read("runs") == "\n\n");
    cluster.ranq(&["node", "resume", "n0"]).ok();
    cluster.wait_node(0, "ready");
}
