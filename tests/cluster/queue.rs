//! Labels, preemption, stalls and usage, as users meet them.

use crate::support::{Builder, Cluster, assert_has, wait_until};

#[test]
fn labels_choose_nodes_and_a_job_that_fits_none_holds_up_nothing() {
    let each_agent = [(1, vec!["--label=rack=b".into()])].into();
    let cluster = Builder { each_agent, ..Builder::default() }.start(2);
    cluster
        .ranq(&["pool", "apply", &cluster.write("pool.yaml", "{name: default, labels: {zone: 1}}")])
        .ok();
    let never = cluster.ranq(&["submit", "--label", "rack=c", "--", "true"]).exits(0);
    assert_has(never.stderr, "0 with those labels");
    assert_eq!(cluster.run("--label rack=b --label zone=1", "echo $RANQ_NODE").ok(), "n1\n");
}

#[test]
fn a_preempted_job_saves_and_goes_on_even_if_it_exits_with_0() {
    let cluster = Cluster::new(1);
    let patient = cluster.submit(
        "--preemptible --exclusive --stop-signal USR1 --grace 2m",
        "cd $RANQ_OUTPUT; [ ! -e saved ] || exec cat saved
        trap 'sleep 1; echo step 9 > saved; exit 0' USR1; echo up; sleep 600 & wait",
    );
    cluster.wait_lines(&patient, 1);
    assert_eq!(cluster.run("--priority 5", "echo urgent").ok(), "urgent\n");
    cluster.ranq(&["wait", &patient]).ok();
    assert_has(cluster.ranq(&["logs", &patient]).ok(), "step 9");
    assert_has(cluster.ranq(&["show", &patient]).ok(), "gave way to job 2");

    let usage = cluster.ranq(&["usage", "--json"]).json();
    let own = usage.as_array().unwrap().iter().find(|row| row["user"] == "admin").unwrap();
    assert!(own["cpu_hours"].as_f64().unwrap() >= 8.0 / 3600.0, "{own}");
}

#[test]
fn a_silent_job_is_retried_elsewhere_and_one_that_shows_progress_is_not() {
    let cluster = Cluster::new(2);
    let busy =
        format!("until [ -e {} ]; do touch $RANQ_PROGRESS; sleep 0.1; done", cluster.at("go"));
    let stuck =
        cluster.submit("--stall-limit 4s", "echo $RANQ_NODE; [ $RANQ_ATTEMPT = 2 ] || sleep 600");
    // Its first node is silent, which is no stall while the other works.
    let busy = cluster.submit("-N 2 --stall-limit 4s", &format!("[ $RANK = 0 ] && exit; {busy}"));
    cluster.ranq(&["wait", &stuck]).ok();
    assert_has(cluster.ranq(&["show", &stuck]).ok(), "stalled");
    assert_has(cluster.ranq(&["logs", &stuck]).ok(), "n1");
    cluster.run("--stall-limit 1s", "sleep 600").fails(124, "stalled");
    cluster.write("go", "");
    wait_until("the busy job", || cluster.show(&busy)["state"] == "succeeded");
    assert_eq!(cluster.show(&busy)["attempts"].as_array().unwrap().len(), 1);
}
