//! What each release stored still opens, and reads as it did. `tests/released/make` records one.

use crate::support::*;
use nix::sys::signal::SIGKILL;
use serde_json::Value;
use std::{fs, os::unix::fs::MetadataExt};

/// Fields may have been added, and lists may have grown at their ends.
fn first_loss(then: &Value, now: &Value) -> Option<String> {
    match (then, now) {
        (Value::Object(then), Value::Object(now)) => then.iter().find_map(|(name, then)| {
            let loss = now.get(name).map_or(Some(" is gone".into()), |now| first_loss(then, now));
            Some(format!(".{name}{}", loss?))
        }),
        (Value::Array(then), Value::Array(now)) if now.len() >= then.len() => {
            then.iter().zip(now).find_map(|(then, now)| first_loss(then, now))
        }
        _ => (then != now).then(|| format!(" was {then}, and is {now}")),
    }
}

#[test]
fn a_loss_is_noticed_and_an_addition_is_not() {
    let loss =
        |now: &str| first_loss(&serde_json::json!({"a": [{"b": null}]}), &now.parse().unwrap());
    assert_eq!(loss(r#"{"a": [{"b": null, "c": 1}, 2]}"#), None);
    assert_eq!(loss(r#"{"a": [{"c": null}]}"#).unwrap(), ".a.b is gone");
    assert_eq!(loss(r#"{"a": [{"b": 1}]}"#).unwrap(), ".a.b was null, and is 1");
    assert!(loss(r#"{"a": []}"#).is_some());
}

/// An agent takes a copied folder for another machine's, so both ends get the id that it has here.
fn pass_for_the_same_machine(cluster: &Cluster) {
    let ids = ["/sys/class/dmi/id/product_uuid", "/etc/machine-id"]
        .map(|file| fs::read_to_string(file).unwrap_or_default());
    let folder = fs::metadata(cluster.path("n0/identity")).unwrap().ino();
    let now = ranq_proto::sha256_hex(format!("{ids:?} {folder}").as_bytes());
    let identity: Value = cluster.read("n0/identity/node.json").parse().unwrap();
    let then = identity["machine"].as_str().unwrap();
    cluster.run_bash(&format!(
        "LC_ALL=C sed -i s/{then}/{now}/g n0/identity/node.json scheduler/ranq.db postgres.sql"
    ));
}

fn start_from(archive: &str) -> Cluster {
    let mut cluster = Cluster::new(0);
    cluster.stop_scheduler(SIGKILL);
    cluster.run_bash(&format!("rm -r scheduler; tar --no-same-owner -xf '{archive}'"));
    pass_for_the_same_machine(&cluster);
    if postgres::is_there() {
        let url = postgres::new_database();
        postgres::sql(&url, &format!("\\i {}", cluster.at("postgres.sql")));
        cluster.run_bash("rm scheduler/ranq.db*");
        *cluster.scheduler_flags() = vec!["--database".into(), url];
    }
    cluster.start_scheduler();
    cluster
}

fn assert_answers_as_before(cluster: &Cluster) {
    let answers: Vec<_> = fs::read_dir(cluster.path("answers")).unwrap().flatten().collect();
    assert!(answers.len() > 10);
    for answer in answers {
        let question = answer.file_name().into_string().unwrap();
        let then = fs::read_to_string(answer.path()).unwrap();
        let now = cluster.ranq(&Vec::from_iter(question.split(' ')));
        if question.ends_with("--json") {
            assert_eq!(first_loss(&then.parse().unwrap(), &now.json()), None, "{question}");
        } else {
            assert_eq!(now.ok(), then, "{question}");
        }
    }
}

#[test]
fn every_released_state_opens_and_its_jobs_go_on() {
    let files = fs::read_dir(in_project("tests/released")).unwrap().flatten();
    let files = files.map(|file| file.path().to_str().unwrap().to_owned());
    let archives: Vec<_> = files.filter(|path| path.ends_with(".tar.gz")).collect();
    assert!(!archives.is_empty());
    for archive in archives {
        let mut cluster = start_from(&archive);
        assert_answers_as_before(&cluster);
        assert_has(cluster.ranq(&["usage", "--since", "3650d"]).ok(), "ada");
        let first = cluster.show("1");
        let [name, node] = [&first["name"], &first["nodes"][0]].map(|it| it.as_str().unwrap());
        let found =
            cluster.ranq(&["jobs", "--json", "--name", name, "--node", node, "--state=succeeded"]);
        assert_eq!(found.json()[0]["id"], 1);

        let key = cluster.read("n0/identity/key.pem");
        // It tells the agent where the scheduler now is.
        cluster.write("join-token", cluster.ranq(&["token", "create"]).ok());
        cluster.start_agent(0);
        cluster.ranq(&["wait", "4", "5"]).ok();
        assert_eq!(cluster.read("n0/identity/key.pem"), key);
        assert_eq!(cluster.show("4")["attempts"][0]["reason"], "node n0 was rebooted");

        let address = &cluster.admin_token().addresses[0];
        cluster.write("ada", format!("{}addresses: ['{address}']", cluster.read("ada")));
        assert_eq!(cluster.ranq_as("ada", &["logs", "4"]).ok(), "attempt 2\n");
        assert_eq!(cluster.ranq_as("ada", &["logs", "5"]).ok(), "along\nsesame\n");
        cluster.ranq_as("ada", &["get", "1", "--to", "got"]).ok();
        assert_eq!(cluster.read("got/model"), "kept\n");
        assert_eq!(cluster.read("got/work/left").lines().count(), 1000);
    }
}
