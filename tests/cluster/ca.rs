//! Replacing the CA.

use crate::{backup, grpc::*, job_tokens, support::*};
use nix::sys::signal::SIGKILL;
use ranq_proto::{Connection, NodeCredential, describe, is_transient};
use serde_json::{Value, json};

fn stragglers(cluster: &Cluster, field: &str) -> Vec<Value> {
    let status = cluster.ranq(&["ca", "status", "--json"]).json();
    let all = status["stragglers"].as_array().unwrap().iter().map(|it| it[field].clone());
    all.filter(|value| !value.is_null()).collect()
}

fn credential_of(cluster: &Cluster, name: &str) -> NodeCredential {
    let identity: Value = cluster.read(&format!("{name}/identity/node.json")).parse().unwrap();
    let certificate_pem = identity["certificate_pem"].as_str().unwrap().into();
    NodeCredential { certificate_pem, key_pem: cluster.read(&format!("{name}/identity/key.pem")) }
}

#[test]
fn a_job_runs_on_through_a_new_ca_and_the_old_ones_certificates_are_then_refused() {
    let mut cluster = Cluster::new(3);
    let [ada, bob] = ["ada", "bob"].map(|name| cluster.add_user(name));
    let (parent, _) = job_tokens::token_of_new_job(&cluster);
    let go = cluster.at("go");
    let script =
        format!("echo $$; until [ -e {go} ]; do sleep .05; done; echo $$ | tee $RANQ_OUTPUT/$RANK");
    let job = cluster.submit("-N2 --not-on-nodes n2", &script);
    cluster.wait_lines(&job, 2);
    let (old_ca, old) = (cluster.read("scheduler/ca.pem"), credential_of(&cluster, "n0"));
    cluster.ranq(&["ca", "retire"]).fails(125, "there is no old CA");
    cluster.kill_agent(2);
    cluster.wait_node(2, "lost");

    let rotated = cluster.ranq(&["ca", "rotate"]).exits(0);
    assert_has(&rotated.stdout, "is lost; it moves when it connects");
    assert_has(&rotated.stderr, "make a backup now");
    assert_eq!(stragglers(&cluster, "node"), ["n2"]);
    assert_ne!(credential_of(&cluster, "n0").key_pem, old.key_pem);
    let lost = cluster.ranq(&["events", "--json"]).ok().matches("node_lost").count();
    assert_eq!(lost, 1, "only n2");
    let both = cluster.read("scheduler/ca.pem");
    assert!(both.contains(&old_ca) && both.matches("BEGIN").count() == 2);
    cluster.ranq(&["ca", "rotate"]).fails(125, "is being replaced already");
    cluster.ranq(&["ca", "retire"]).fails(125, "that would strand node n2");

    cluster.stop_scheduler(SIGKILL);
    cluster.start_scheduler();
    assert_eq!(stragglers(&cluster, "token").len(), 3, "the join token, Ada's and Bob's");
    cluster.ranq_as("ada", &["jobs"]).ok();
    assert_eq!(stragglers(&cluster, "token").len(), 2);
    // One node joins with the old token, and one that was away comes back with a new token.
    cluster.start_agent(3);
    cluster.wait_node(3, "ready");
    let old_token = cluster.read("join-token");
    cluster.write("join-token", cluster.ranq(&["token", "create"]).ok());
    cluster.start_agent(2);
    wait_until("all nodes to move", || stragglers(&cluster, "node").is_empty());
    cluster.ranq(&["ca", "retire"]).ok();
    assert_eq!(cluster.read("scheduler/ca.pem"), both.replace(&old_ca, ""));

    block_on(async {
        let now = cluster.admin_token();
        let connection = Connection::as_node(&now.addresses, &now.ca_fingerprint, &old).unwrap();
        // Health needs no credential, so only TLS can refuse this.
        let refused = Caller { connection, token: None }.watch_health().await.unwrap_err();
        assert!(is_transient(&refused), "{refused:?}");
        let stale = Caller::with_token(&ada).watch_health().await.unwrap_err();
        assert_has(describe(&stale), "its CA has been replaced");
        let of_job = Caller::with_token(&job_tokens::token_of(&cluster, &parent));
        job_tokens::submit(&of_job, json!({"command": "true"}), &[]).await.unwrap();
    });
    cluster.ranq_as("bob", &["login", &bob]).fails(125, "its CA has been replaced");

    cluster.write("join-token", old_token);
    cluster.kill_agent(1);
    cluster.stop_scheduler(SIGKILL);
    cluster.start_scheduler();
    cluster.start_agent(1);
    cluster.ranq_as("ada", &["run", "-N4", "--", "true"]).ok();
    cluster.write("go", "");
    cluster.ranq(&["wait", &job]).ok();
    assert_eq!(cluster.show(&job)["attempt_count"], 1);
    assert_eq!(cluster.files(&job), ["0", "1"]);
    assert_eq!(cluster.show(&parent)["state"], "running");
}

#[test]
fn a_forced_retirement_shuts_stragglers_out_and_a_later_backup_restores() {
    let mut cluster = Cluster::new(2);
    cluster.kill_agent(1);
    for _ in 0..2 {
        cluster.ranq(&["ca", "rotate"]).ok();
        cluster.ranq(&["ca", "retire", "--force"]).ok();
    }
    assert_eq!(cluster.wait_node(1, "lost")["reason"], "shut out: its CA was retired");
    cluster.ranq(&["node", "remove", "n1"]).ok();
    backup::on_state(&mut cluster, &["backup", "backup"]).ok();
    backup::lose_everything_and_restore(&mut cluster);
    assert_eq!(cluster.run("", "echo $RANQ_NODE").ok(), "n0\n");
}
