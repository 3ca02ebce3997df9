//! Pools whose new nodes must pass `ranq pool verify`, which the scheduler runs by itself.

use crate::{
    monitoring::{get, monitored_with},
    support::*,
};
use nix::sys::signal::Signal;
use serde_json::Value;

/// No rate is measured, since these nodes share their CPUs with other tests.
const VERSIONS_ONLY: &str = "--skip=cpu,memory,disk,tcp";

fn require(cluster: &Cluster, flags: &[&str]) {
    let pool = format!("{{name: default, verify_new_nodes: true, verify_flags: {flags:?}}}");
    cluster.ranq(&["pool", "apply", &cluster.write("pool.yaml", pool)]).ok();
}

fn wait_reason(cluster: &Cluster, name: &str, part: &str) -> Value {
    wait_for(&format!("{name} to say {part:?}"), || {
        let nodes = cluster.ranq(&["nodes", "--json"]).json();
        let says =
            |node: &&Value| node["name"] == name && node["reason"].to_string().contains(part);
        nodes.as_array()?.iter().find(says).cloned()
    })
}

#[test]
fn a_sound_node_comes_in_by_itself_and_an_odd_one_stays_out_with_the_reason() {
    let devices = [2, 2, 1].map(Devices::new);
    let mut cluster = Builder::default().devices(&devices).start(1);
    require(&cluster, &[VERSIONS_ONLY]);
    let tokens = cluster.ranq(&["token", "list", "--json"]).json().as_array().unwrap().len();
    (1..3).for_each(|index| cluster.start_agent(index));
    let odd = wait_reason(&cluster, "n2", "it failed `pool verify`: GPUs: 1 x ");
    assert_eq!(odd["state"], "unverified");
    cluster.wait_node(1, "ready");
    assert_has(cluster.ranq(&["events", "--node", "n2"]).ok(), "stays out of service");
    wait_until("the run's token to be revoked", || {
        cluster.ranq(&["token", "list", "--json"]).json().as_array().unwrap().len() == tokens
    });

    let job = cluster.submit("--on-nodes n2", "true");
    assert_has(cluster.ranq(&["why", &job]).ok(), "1 unverified");
    let weak =
        cluster.ranq(&["pool", "verify", "default", "n2", &format!("{VERSIONS_ONLY},versions")]);
    assert_has(weak.ok(), "not admitted: n2 (your `--skip` may ask less");
    // Peers that are busy cannot be tested, but what they have still counts.
    let busy = cluster.submit("-N2", "echo up; exec sleep 600");
    cluster.wait_lines(&busy, 2);
    let again = cluster.ranq(&["pool", "verify", "default", "n2"]);
    assert_has(again.exits(1).stdout, "GPUs: 1 x ");
    cluster.ranq(&["node", "drain", "n[0-1]"]).ok();
    let alone = cluster.ranq(&["pool", "verify", "default", "n2"]).ok();
    assert_has(alone, "not admitted: n2 (it failed before, and too few");
    assert_eq!(cluster.show(&job)["state"], "queued");
    cluster.ranq(&["node", "admit", "n2"]).ok();
    cluster.ranq(&["wait", &job]).ok();
}

#[test]
fn a_run_ends_with_its_scheduler_and_the_next_one_starts_afresh() {
    let mut cluster = Cluster::new(0);
    let (started, go) = (cluster.at("started"), cluster.at("go"));
    let hold = format!("--prep=touch {started}; until [ -e {go} ]; do sleep 0.05; done");
    require(&cluster, &[VERSIONS_ONLY, &hold]);
    let tokens = |cluster: &Cluster| cluster.ranq(&["token", "list"]).ok();
    cluster.start_agent(0);
    wait_until("the first test", || cluster.path("started").exists());
    assert_has(tokens(&cluster), "the scheduler");
    cluster.stop_scheduler(Signal::SIGKILL);
    cluster.start_scheduler();
    wait_until("the first test to be cancelled", || cluster.show("1")["state"] == "cancelled");
    cluster.write("go", "");
    cluster.wait_node(0, "ready");
    wait_until("both runs' tokens to be revoked", || !tokens(&cluster).contains("the scheduler"));
    wait_until("both runs to be gone", || cluster.is_quiet());
}

#[test]
fn a_run_that_cannot_work_says_why_and_an_admins_own_run_lets_the_node_in() {
    let mut cluster = Cluster::new(0);
    for (flag, why) in [("--skip=cpus", "invalid value 'cpus'"), ("n0", "must start with `--`")] {
        let pool = cluster.write("pool.yaml", format!("{{name: default, verify_flags: [{flag}]}}"));
        cluster.ranq(&["pool", "apply", &pool]).fails(2, why);
        cluster.ranq(&["check", &pool]).fails(2, why);
    }
    require(&cluster, &[VERSIONS_ONLY, "--prep=echo no such module; exit 9"]);
    cluster.start_agent(0);
    wait_reason(&cluster, "n0", "came to no result, and will be run again: inventory: ");
    cluster.ranq(&["node", "drain", "n0"]).ok();
    require(&cluster, &[VERSIONS_ONLY]);
    assert_has(cluster.ranq(&["pool", "verify", "default"]).ok(), "\nadmitted: n0\n");
    cluster.wait_node(0, "drained");
    cluster.ranq(&["node", "resume", "n0"]).ok();
    cluster.wait_node(0, "ready");
}

#[test]
fn a_node_that_has_failed_shows_in_the_metrics_until_it_is_admitted() {
    let devices = [2, 1].map(Devices::new);
    let (cluster, scheduler, _) = monitored_with(&devices, &[], &[]);
    require(&cluster, &[VERSIONS_ONLY]);
    cluster.ranq(&["pool", "apply", &cluster.write("other.yaml", "name: other")]).ok();
    for pool in ["other", "default"] {
        cluster.ranq(&["node", "move", "n1", "--to", pool]).ok();
    }
    wait_reason(&cluster, "n1", "it failed `pool verify`");
    let metrics = || get(&scheduler, "/metrics").1;
    assert_has(metrics(), "ranq_node_verify_failed{node=\"n1\",pool=\"default\"} 1");
    cluster.ranq(&["node", "admit", "n1"]).ok();
    wait_until("the metric to go", || !metrics().contains("ranq_node_verify_failed"));
}
