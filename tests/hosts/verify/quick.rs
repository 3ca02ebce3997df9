//! Faults so plain that no noise can hide them, and a tolerance so wide that none can fake them.

use super::*;
use nix::sys::signal::Signal;

const WIDE: &str = "--tolerance=97";

fn has_no_active_job(cluster: &Cluster) -> bool {
    cluster.ranq(&["jobs", "--active", "--json"]).json() == serde_json::json!([])
}

#[test]
#[ignore = "needs root; tests/run runs it"]
fn a_slow_link_is_told_from_its_partners_and_peers_are_left_alone() {
    let cluster = Builder::on_hosts().start(4);
    throttle(&cluster, 2, "2mbit");
    let flags = format!("{WIDE} {} --drain", only(&["tcp"]));
    let beside_it = verify(&cluster, &format!("n3 {flags}"));
    beside_it.assert_results("p");
    assert_eq!(beside_it.0["peers"], serde_json::json!(["n0", "n1", "n2"]));
    cluster.wait_node(2, "ready");

    let table = cluster.ranq(&arguments(&flags)).exits(1).stdout;
    let failed = Vec::from_iter(table.lines().filter(|line| line.contains("failed")));
    assert!(matches!(failed[..], [line] if line.starts_with("n2 ")), "{table}");
    for part in ["failed, drained", "not tested: cpu, dcgm, disk, ", "3 of 4 nodes passed"] {
        assert_has(&table, part);
    }
    assert_has(cluster.ranq(&["node", "show", "n2"]).ok(), "it failed `pool verify`: tcp: ");
    cluster.on_host(2, "tc qdisc del dev eth0 root");
    verify(&cluster, &format!("n2 {flags}")).assert_results("p");
    cluster.wait_node(2, "drained");
}

#[test]
#[ignore = "needs root; tests/run runs it"]
fn one_node_is_tested_alone_and_its_small_mounts_stay_as_they_were() {
    let cluster = Builder::on_hosts().start(1);
    let share = |name, size| {
        let mount = format!("mount -t tmpfs -o size={size},mode=777 tmpfs /srv/{name}");
        cluster.on_host(0, &format!("mkdir /srv/{name}; {mount}; echo mine >/srv/{name}/file"));
        cluster.ranq(&["storage", "add", name, &format!("/srv/{name}")]).ok();
    };
    share("share", "100m");
    share("tiny", "4m");
    let pool = "{name: default, mounts: {data: 'share:ro', out: share, tiny: tiny}}";
    cluster.ranq(&["pool", "apply", &cluster.write("pool.yaml", pool), "--wait"]).ok();
    let contents = || cluster.on_host(0, "cd /srv; ls -A share tiny; df share tiny; cat */file");
    let before = contents();

    let report = verify(&cluster, "");
    report.assert_results("p");
    let rates = report.node("n0")["rates"].as_object().unwrap();
    assert_eq!(
        Vec::from_iter(rates.keys()),
        ["cpu", "disk read", "disk write", "memory", "mount out read", "mount out write"]
    );
    report.assert_says("n0", "versions", r#""mount data":"readable""#);
    for (test, why) in [
        ("tcp", "no other node could be its partner"),
        ("cpu speed", "too few nodes to compare"),
        ("writing to mount tiny", "it has too little free space"),
        ("dcgm", "no GPUs"),
    ] {
        assert_eq!(report.node("n0")["untested"][test], why);
    }
    assert_eq!(contents(), before);

    cluster.ranq(&arguments("n7")).fails(2, "pool default has no node \"n7\"");
    cluster.add_user("ada");
    cluster.ranq_as("ada", &arguments("")).fails(2, "only an admin");
}

#[test]
#[ignore = "needs root; tests/run runs it"]
fn a_node_that_was_not_tested_neither_passes_nor_is_drained() {
    let mut cluster = Builder::on_hosts().start(4);
    let busy = cluster.submit("--on-nodes n1", "echo started; sleep 600");
    cluster.wait_lines(&busy, 1);
    cluster.kill_agent(2);
    cluster.wait_node(2, "lost");
    // An older agent does not make this link.
    let as_if_old = "--prep=[ $RANQ_NODE != n3 ] || rm $RANQ_JOB_DIR/bin/ranq-probe";
    let flags = format!("--json --drain {}", only(&[]));
    let args = [arguments(&flags), vec![as_if_old]].concat();

    let stopped = cluster.start(&args);
    wait_until("a word of the wait", || stopped.stderr().contains("waiting up to 5m for n1"));
    stopped.signal(Signal::SIGINT);
    stopped.finish().fails(130, "stopped before all tests had run");

    let report = Report::of(cluster.ranq(&[args, vec!["--wait=4s"]].concat()));
    report.assert_results("piii");
    report.assert_says("n1", "inconclusive", "its inventory job did not run");
    report.assert_says("n2", "inconclusive", "it is lost");
    report.assert_says("n3", "inconclusive", "its agent is too old");
    assert!(report.nodes().all(|node| node["drained"] == false));
    // A job that was left in the queue would start now, and so have an attempt.
    cluster.ranq(&["cancel", &busy]).ok();
    wait_until("the queue to empty", || has_no_active_job(&cluster));
    let jobs = cluster.ranq(&["jobs", "--json"]).json();
    let on_n1 = jobs.as_array().unwrap().iter().filter(|job| job["nodes"][0] == "n1");
    assert_eq!(Vec::from_iter(on_n1.map(|job| job["id"].to_string())), [busy]);
}

#[test]
#[ignore = "needs root; tests/run runs it"]
fn the_listener_takes_only_its_partner_and_checks_what_that_sends() {
    let cluster = Builder::on_hosts().start(2);
    let script = r#"RANQ_PROBE_KEY=right ranq-step bash -c '
        if [ $RANK = 1 ]; then
            until exec 3<>/dev/tcp/$MASTER_ADDR/$MASTER_PORT; do sleep 0.05; done 2>/dev/null
            printf wrong >&3; echo "the stranger got $(head -c1 <&3 | wc -c)"
        fi
        ranq-probe tcp-task 50'"#;
    let log = cluster.run("-N2 --launch leader", script).ok();
    assert_has(&log, "the stranger got 0\n");
    assert_eq!(log.matches("rate\ttcp").count(), 2, "{log}");

    let script = r#"RANQ_PROBE_KEY=right ranq-step bash -c '
        [ $RANK = 1 ] || exec ranq-probe tcp-task 1000
        for stream in {1..8}; do
            until exec {it}<>/dev/tcp/$MASTER_ADDR/$MASTER_PORT; do sleep 0.05; done 2>/dev/null
            printf "right, and then wrong data" >&$it; head -c1 <&$it >/dev/null
        done'"#;
    assert_has(cluster.run("-N2 --launch leader", script).stdout, "failed\ttcp\tdata was changed");
}
