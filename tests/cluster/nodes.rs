use crate::support::*;

fn apply(cluster: &Cluster, prep: &str, more: &str) {
    let file = cluster.write("pool.yaml", format!("name: default\nprep: {prep:?}\n{more}"));
    cluster.ranq(&["pool", "apply", &file]).ok();
}

#[test]
fn a_failed_prep_is_explained_and_can_be_run_again() {
    let cluster = Cluster::new(1);
    apply(
        &cluster,
        &format!("echo the marker; test -e {} || exit 3", cluster.at("fixed")),
        "prep_retries: 0",
    );
    let node = cluster.wait_node(0, "unhealthy");
    assert_eq!(
        node["reason"],
        "the pool's prep exited with code 3 on try 1 of 1; see `ranq node logs n0`"
    );
    assert_has(cluster.ranq(&["node", "logs", "n0"]).ok(), "the marker\n");
    let job = cluster.submit("", "true");
    assert_eq!(cluster.show(&job)["reason"], "waiting for 1 node in pool default: 1 unhealthy");
    cluster.write("fixed", "");
    cluster.ranq(&["node", "reprep", "n0"]).ok();
    cluster.ranq(&["wait", &job]).ok();
}

#[test]
fn prep_is_retried_and_timed_out() {
    let cluster = Cluster::new(2);
    let tries = cluster.at("tries-");
    let prep = format!(
        "echo >>{tries}$RANQ_NODE; [ $RANQ_NODE = n1 ] && sleep 600; [ $(wc -l <{tries}n0) = 3 ]"
    );
    apply(&cluster, &prep, "prep_time_limit: 2s");
    cluster.wait_node(0, "ready");
    assert_has(
        cluster.wait_node(1, "unhealthy")["reason"].to_string(),
        "timed out at 2s on try 3 of 3",
    );
    assert_eq!([cluster.read("tries-n0"), cluster.read("tries-n1")], ["\n\n\n"; 2]);
    wait_until("the hung script to be gone", || cluster.is_quiet());
}

#[test]
fn prep_runs_once_for_each_script_and_never_under_a_job() {
    let mut cluster = Cluster::new(1);
    let runs = cluster.at("runs");
    apply(&cluster, &format!("echo first >>{runs}"), "");
    cluster.wait_node(0, "ready");
    apply(&cluster, &format!("echo first >>{runs}"), "prep_retries: 5");
    cluster.kill_agent(0);
    cluster.wait_node(0, "lost");
    cluster.start_agent(0);

    let job = cluster.submit("", "echo up; exec sleep 600");
    cluster.wait_lines(&job, 1);
    apply(&cluster, &format!("echo second >>{runs}"), "");
    wait_until("prep to wait", || {
        cluster.wait_node(0, "preparing")["reason"]
            == "the pool's new settings wait for this node's jobs to end"
    });
    assert_eq!(cluster.read("runs"), "first\n");
    cluster.ranq(&["cancel", &job]).ok();
    cluster.wait_node(0, "ready");
    assert_eq!(cluster.read("runs"), "first\nsecond\n");
}

#[test]
fn a_node_can_be_drained_resumed_and_removed() {
    let mut cluster = Cluster::new(2);
    let job = cluster.submit("", "echo up; exec sleep 600");
    cluster.wait_lines(&job, 1);
    cluster.ranq(&["node", "drain", "n0", "--reason", "bad fan"]).ok();
    assert_eq!(cluster.wait_node(0, "drained")["reason"], "drained by admin: bad fan");
    assert_eq!(cluster.run("-N all", "echo $RANQ_NODE").ok(), "n1\n");
    assert_eq!(cluster.show(&job)["state"], "running");
    cluster.ranq(&["node", "remove", "n0"]).fails(125, "may still be running job 1");
    cluster.ranq(&["node", "resume", "n0"]).ok();
    cluster.wait_node(0, "ready");

    cluster.ranq(&["node", "remove", "n1"]).ok();
    cluster
        .take_agent(1)
        .finish()
        .fails(125, "node n1 was removed from the cluster; to join afresh, delete");
    cluster.ranq(&["node", "show", "n1"]).fails(2, "did you mean `n0`?");
}

#[test]
fn a_lost_node_tells_when_it_was_last_heard_and_a_resume_does_not_hide_it() {
    let mut cluster = Cluster::new(1);
    assert!(cluster.wait_node(0, "ready")["last_heard_at"].is_null());
    cluster.kill_agent(0);
    let heard = cluster.wait_node(0, "lost")["last_heard_at"].clone();
    let heard: jiff::Timestamp = heard.as_str().unwrap().parse().unwrap();
    let shown = Started::new(cluster.client(ADMIN, &["node", "show", "n0"]).env("TZ", "UTC"));
    assert_has(shown.finish().ok(), &heard.strftime("%F %T").to_string());
    assert_has(cluster.ranq(&["node", "resume", "n0"]).stderr, "node n0 is still lost");

    cluster.stop_scheduler(nix::sys::signal::SIGKILL);
    cluster.start_scheduler();
    assert!(cluster.wait_node(0, "lost")["last_heard_at"].is_null());
}

#[test]
fn a_token_that_leads_to_loopback_says_so_at_a_terminal() {
    let cluster = Cluster::new(0);
    let mut terminal = terminal::Terminal::start(cluster.client(ADMIN, &["token", "create"]));
    terminal.shows("works on the scheduler's machine alone");
    assert_eq!(terminal.finish(), 0);
    assert_eq!(cluster.ranq(&["token", "create"]).stderr, "");
}

#[test]
fn jobs_stay_in_their_pool() {
    let mut cluster = Cluster::new(1);
    cluster.ranq(&["pool", "apply", &cluster.write("pool.yaml", "name: a100")]).ok();
    cluster.write("join-token", cluster.ranq(&["token", "create", "--pool", "a100"]).ok());
    cluster.start_agent(1);
    assert_eq!(cluster.run("--pool a100", "echo $RANQ_NODE").ok(), "n1\n");
    cluster.run("--pool a10", "true").fails(2, "did you mean `a100`?");
    assert_has(cluster.ranq(&["pool", "show", "a100"]).ok(), "prep_time_limit: 30m");
    cluster.ranq(&["pool", "remove", "a100"]).fails(2, "pool a100 has 1 node");
    cluster.ranq(&["node", "remove", "n1"]).ok();
    cluster.ranq(&["pool", "remove", "a100"]).ok();
    assert_eq!(cluster.ranq(&["pools"]).ok(), "NAME     NODES  READY  SIZE\ndefault  1      1\n");
}
