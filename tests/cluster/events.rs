use crate::{backup::on_state, grpc::*, support::*};
use nix::sys::signal::{SIGKILL, SIGTERM};
use ranq_proto::v1::ListEventsRequest;
use serde_json::{Value, json};

fn events(cluster: &Cluster, user: &str, flags: &str) -> Vec<Value> {
    let args: Vec<_> = ["events", "--json"].into_iter().chain(flags.split_whitespace()).collect();
    cluster.ranq_as(user, &args).json().as_array().unwrap().clone()
}

fn kinds(events: Vec<Value>) -> String {
    events.iter().map(|event| event["kind"].as_str().unwrap()).collect::<Vec<_>>().join(" ")
}

#[test]
fn users_see_the_nodes_and_their_own_jobs() {
    let cluster = Cluster::new(1);
    ["ada", "bob"].into_iter().for_each(|user| drop(cluster.add_user(user)));
    cluster.ranq_as("ada", &["run", "--name=fit", "--retries=1", "--command=exit 3"]).exits(3);
    cluster.ranq(&["node", "drain", "n0", "--reason", "new\x1b[2Jdisk"]).ok();
    cluster.ranq_as("ada", &["retry", "1"]).ok();
    cluster.ranq_as("ada", &["cancel", "1"]).ok();

    let of_job =
        "job_submitted job_started attempt_failed job_started job_failed job_retried job_cancelled";
    assert_eq!(kinds(events(&cluster, "ada", "--job 1")), of_job);
    let of_node = "node_joined node_ready node_drained node_empty";
    let mut of_admin = events(&cluster, ADMIN, "--since 1h");
    of_admin.retain(|event| !event["job"].is_null() || event["by_token"].is_null());
    assert_eq!(events(&cluster, "ada", ""), of_admin);
    assert_eq!(kinds(events(&cluster, "bob", "")), of_node);
    assert_eq!(kinds(events(&cluster, "bob", "--node n0")), of_node);
    let on_node = events(&cluster, "ada", "--node n0 --job 1");
    assert_eq!((&on_node[1]["exit_code"], &on_node[1]["attempt"]), (&json!(3), &json!(2)));
    wait_until("the events to age", || events(&cluster, "ada", "--since 1s").is_empty());
    let text = cluster.ranq(&["events"]).ok();
    assert_has(&text, "  job 1 (fit) failed: rank 0 on n0 exited with code 3\n");
    assert_has(&text, "  node n0 is drained by admin: new\\u{1b}[2Jdisk\n");
    cluster.ranq_as("bob", &["events", "--job", "1"]).fails(125, "job 1");
    cluster.ranq(&["events", "--node", "n9"]).fails(2, "there is no node \"n9\"");

    cluster.ranq(&["rm", "1"]).ok();
    assert_eq!(kinds(events(&cluster, "ada", "--job 1")), format!("{of_job} job_removed"));
    cluster.ranq(&["user", "remove", "ada"]).ok();
    cluster.add_user("ada");
    assert_eq!(kinds(events(&cluster, "ada", "")), of_node);
}

#[test]
fn a_follower_misses_and_repeats_nothing_across_restarts() {
    let mut cluster = Cluster::new(1);
    let follower = cluster.start(&["events", "-f", "--json"]);
    wait_until("the first events", || follower.stdout().contains("node_ready"));
    for signal in [SIGKILL, SIGTERM] {
        cluster.submit("", "true");
        follower.signal(nix::sys::signal::SIGSTOP);
        cluster.stop_scheduler(signal);
        cluster.start_scheduler();
        cluster.run("", "true").ok();
        follower.signal(nix::sys::signal::SIGCONT);
    }
    cluster.ranq(&["wait", "1", "3"]).ok();
    wait_until("the last event", || follower.stdout().matches("job_succeeded").count() >= 4);
    let followed = follower.stdout();
    let followed = followed.lines().map(|line| serde_json::from_str(line).unwrap());
    assert_eq!(followed.collect::<Vec<Value>>(), events(&cluster, ADMIN, ""));
}

#[test]
fn pages_join_up_and_a_restored_cluster_reuses_no_id() {
    let mut cluster = Cluster::new(0);
    for _ in 0..26 {
        cluster.ranq(&["cancel", &cluster.submit("", "true")]).ok();
    }
    let newest = cluster.ranq(&["events"]);
    assert_has(&newest.stderr, "these are the newest 50");
    assert!(newest.stdout.lines().next().unwrap().ends_with("job 2 (true) was submitted by admin"));
    let ids = block_on(async {
        let (mut api, mut ids) = (Caller::admin(&cluster).connection.cluster(), Vec::new());
        let mut request = ListEventsRequest { limit: 7, ..Default::default() };
        loop {
            let page = api.list_events(request.clone()).await.unwrap().into_inner();
            ids.extend(page.events.iter().map(|event| event.id));
            request.after = page.next_after;
            if !page.has_more {
                return ids;
            }
        }
    });
    assert_eq!(ids, Vec::from_iter(1..=53), "the join token, and two for each job");

    on_state(&mut cluster, &["backup", "backup"]).ok();
    cluster.submit("", "true");
    crate::backup::lose_everything_and_restore(&mut cluster);
    cluster.submit("", "true");
    let all = events(&cluster, ADMIN, "");
    assert!(all.len() == 55 && all[53]["id"].as_u64() > Some(54), "{:?}", all.last());
}

#[test]
fn users_see_only_the_calls_on_what_is_theirs() {
    let cluster = Cluster::new(1);
    ["ada", "bob"].into_iter().for_each(|user| drop(cluster.add_user(user)));
    cluster.ranq_as("ada", &["submit", "--hold", "--", "true"]).ok();
    cluster.set_secret("bob", "KEY", "value").ok();
    cluster.ranq(&["cancel", "1"]).ok();
    assert_eq!(kinds(events(&cluster, "ada", "--audit")), "job_submitted job_cancelled");
    assert_eq!(kinds(events(&cluster, "ada", "--by admin")), "job_cancelled");
    assert_eq!(kinds(events(&cluster, "ada", "--by bob")), "");
    assert_eq!(kinds(events(&cluster, "bob", "--audit")), "secret_set");
    cluster.ranq(&["events", "--by", "eve"]).fails(2, "there is no user");

    let (parent, token) = crate::job_tokens::token_of_new_job(&cluster);
    let child = json!({"command": "true", "hold": true});
    block_on(async { crate::job_tokens::submit(&Caller::with_token(&token), child, &[]).await })
        .unwrap();
    let line = format!("was submitted by admin  [from job {parent}]\n");
    assert_has(cluster.ranq(&["events", "--audit"]).ok(), &line);

    cluster.ranq(&["user", "remove", "bob"]).ok();
    cluster.add_user("bob");
    assert_eq!(kinds(events(&cluster, "bob", "--audit")), "");
    assert_eq!(kinds(events(&cluster, ADMIN, "--by bob")), "secret_set");
}
