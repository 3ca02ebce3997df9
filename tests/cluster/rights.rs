//! Who made a token and when it was used, and a user's rights as they change.

use crate::support::*;
use nix::sys::signal::SIGKILL;
use serde_json::json;

#[test]
fn a_token_shows_its_maker_and_its_last_use_also_after_a_restart() {
    let mut cluster = Cluster::new(0);
    let token = cluster.ranq(&["user", "add", "ada"]).ok();
    let listed = |cluster: &Cluster| cluster.ranq(&["token", "list", "--json"]).json()[2].clone();
    let new = listed(&cluster);
    assert_eq!((&new["created_by"], &new["last_used_at"]), (&json!("admin"), &json!(null)));
    cluster.ranq_as("ada", &["login", &token]).ok();
    let used = listed(&cluster);
    assert!(used["last_used_at"].is_string(), "{used}");
    cluster.stop_scheduler(SIGKILL);
    cluster.start_scheduler();
    assert_eq!(listed(&cluster), used);
}

#[test]
fn rights_change_in_place_and_on_open_streams() {
    let cluster = Cluster::new(1);
    cluster.add_user("ada");
    let others = cluster.submit("", "echo started; exec sleep 600");
    let own = cluster.ranq_as("ada", &["submit", "--command", "echo mine; exec sleep 600"]).ok();
    cluster.ranq(&["user", "set", "admin", "--no-admin"]).fails(125, "admin is the last admin");
    cluster.ranq(&["user", "set", "ada"]).fails(2, "--admin");
    cluster.ranq_as("ada", &["user", "set", "ada", "--admin"]).fails(125, "only an admin");

    cluster.ranq(&["user", "set", "ada", "--admin"]).ok();
    let follow = |job: &str| Started::new(&mut cluster.client("ada", &["logs", "-f", job.trim()]));
    let (of_other, of_own) = (follow(&others), follow(&own));
    wait_until("both", || of_other.stdout() == "started\n" && of_own.stdout() == "mine\n");
    cluster.ranq(&["user", "set", "ada", "--no-admin", "--account", "ada@example.org"]).ok();
    of_other.finish().fails(125, "belongs to another user");
    let listed = cluster.ranq(&["user", "list", "--json"]).json();
    assert_eq!(listed[0], json!({"name": "ada", "admin": false, "account": "ada@example.org"}));
    assert_eq!(cluster.show(own.trim())["state"], "running");
    cluster.ranq_as("ada", &["cancel", own.trim()]).ok();
    assert_eq!(of_own.finish().stdout, "mine\n");

    let back = cluster.ranq(&["user", "set", "ada", "--default-account"]);
    assert_has(back.stderr, "their jobs start as ranq-ada");
    cluster.ranq(&["user", "set", "ada", "--admin"]).ok();
    cluster.ranq(&["user", "set", "admin", "--no-admin"]).ok();
    cluster.ranq_as("ada", &["user", "set", "admin", "--admin"]).ok();
}
