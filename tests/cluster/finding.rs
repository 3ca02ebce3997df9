//! Filters, and what the listings say.

use crate::support::*;
use serde_json::json;

fn ids(cluster: &Cluster, user: &str, flags: &str) -> Vec<u64> {
    let args = Vec::from_iter(["jobs", "--json"].into_iter().chain(flags.split_whitespace()));
    let jobs = cluster.ranq_as(user, &args).json();
    jobs.as_array().unwrap().iter().map(|job| job["id"].as_u64().unwrap()).collect()
}

#[test]
fn jobs_are_found_cancelled_and_removed_by_the_same_filters() {
    let cluster = Cluster::new(2);
    cluster.add_user("ada");
    cluster.ranq(&["pool", "apply", &cluster.write("pool.yaml", "name: spare")]).ok();
    cluster.run("--name train --on-nodes n0", "true").ok();
    cluster.run("--name train --on-nodes n1", "false").exits(1);
    cluster.submit("--name train --on-nodes n1 --array 0-1", "echo up; exec sleep 600");
    cluster.submit("--name train --pool spare", "true");
    cluster.ranq_as("ada", &["submit", "--hold", "--", "hers"]).ok();
    cluster.wait_lines("3", 2);
    for (flags, expected) in [
        ("--name train", &[1, 2, 3, 4][..]),
        ("--name hers", &[5]),
        ("--user ada", &[5]),
        ("--state failed,queued", &[2, 4, 5]),
        ("--state running", &[3]),
        ("--pool spare", &[4]),
        ("--node n1", &[2, 3]),
        ("--node n1 --active", &[3]),
        ("--since 0", &[3, 4, 5]),
        ("--since 1d --name train --last 3", &[2, 3, 4]),
        ("--name other", &[]),
    ] {
        assert_eq!(ids(&cluster, ADMIN, flags), expected, "{flags}");
    }
    assert_eq!(ids(&cluster, "ada", "--state queued"), [5]);
    cluster.ranq_as("ada", &["jobs", "--user", "admin"]).fails(125, "only an admin can list");
    cluster.ranq(&["jobs", "--state", "runing"]).fails(2, "did you mean `running`");

    cluster.ranq(&["cancel"]).exits(2);
    cluster.ranq(&["cancel", "--yes", "--name", ""]).fails(2, "it is empty");
    cluster.ranq(&["cancel", "3", "--name", "train"]).exits(2);
    let unasked = cluster.ranq(&["cancel", "--name", "train"]).exits(2).stderr;
    assert_has(&unasked, "this would cancel 2 jobs");
    assert_has(&unasked, "add --yes");
    assert_eq!(ids(&cluster, ADMIN, "--active"), [3, 4, 5]);
    cluster.ranq(&["rm", "--yes", "--node", "n1"]).ok();
    cluster.ranq(&["cancel", "--yes", "--name", "train"]).ok();
    cluster.ranq(&["wait", "3"]).exits(130);
    assert_eq!(ids(&cluster, ADMIN, "--state cancelled,failed"), [3, 4]);
    assert_has(cluster.ranq(&["cancel", "--state", "failed"]).exits(0).stderr, "no unfinished job");
}

#[test]
fn any_user_sees_how_many_gpus_each_holds_and_waits_for() {
    let devices = Devices::new(4);
    let cluster = Builder::default().devices(std::slice::from_ref(&devices)).start(1);
    cluster.add_user("ada");
    let job = cluster.submit("--gpus 2 --sweep LR=1,2,3,4,5", "echo up; exec sleep 600");
    cluster.submit("--gpus 4 --hold", "true");
    cluster.wait_lines(&job, 2);
    let now = cluster.ranq_as("ada", &["usage", "--now", "--json"]).json();
    let expected = json!([{
        "pool": "default", "user": "admin", "gpus_held": 4, "gpus_queued": 6, "cpus_held": 8,
        "tasks_running": 2, "tasks_queued": 3,
    }]);
    assert_eq!(now, expected);
    let listed = cluster.ranq(&["jobs", "--json"]).json();
    assert_eq!((&listed[0]["gpus"], &listed[0]["unstarted_tasks"]), (&json!(4), &json!("2-4")));
    assert_has(cluster.ranq(&["jobs"]).ok(), "GPUS");
    let shown = cluster.ranq(&["show", &job, "--task", "1"]).ok();
    for fact in ["1 node with 2 GPUs", "2: GPU-", "LR=2"] {
        assert_has(&shown, fact);
    }
}

#[test]
fn the_last_lines_of_a_failure_have_no_colour_codes() {
    let cluster = Cluster::new(1);
    cluster.run("", r"printf '\033[1;31mError:\033[0m no luck\n' >&2; exit 1").exits(1);
    assert_has(cluster.ranq(&["show", "1"]).ok(), "\n  Error: no luck\n");
}
