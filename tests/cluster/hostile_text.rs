//! Text from users and nodes stays text.

use crate::{grpc::*, support::*};
use ranq_proto::v1::{self, from_agent::Body};

const HOSTILE: &str = "\x1b[2J\u{9b}\r\nforged '); DROP TABLE jobs; -- $(touch ran) `touch ran`";

#[track_caller]
fn assert_inert(text: &str) {
    assert_has(text, "DROP TABLE");
    assert!(!text.contains(['\x1b', '\u{9b}', '\r']) && !text.contains("\nforged"), "{text:?}");
}

#[test]
fn from_a_user() {
    let cluster = Cluster::new(1);
    let script = r#"printf %s "$V" "$S" "$0" | tee "$RANQ_OUTPUT/$V" >&2; exit 1"#;
    let job = serde_json::json!({
        "name": HOSTILE.replace(char::is_control, ""),
        "command": ["sh", "-c", script, HOSTILE],
        "env": {"V": HOSTILE},
        "sweep": {"S": [HOSTILE]},
    });
    cluster.ranq(&["submit", &cluster.write("job.json", job.to_string())]).ok();
    cluster.ranq(&["wait", "1"]).exits(1);
    assert_eq!(cluster.ranq(&["logs", "1", "--task", "0"]).stderr, HOSTILE.repeat(3));
    let files = cluster.ranq(&["files", "1", "--task", "0", "--json"]).json();
    assert_eq!(paths_in(files), [HOSTILE], "a shell would have left `ran`");
    for command in ["jobs", "show 1", "show 1 --json", "tasks 1", "files 1", "check job.json"] {
        assert_inert(&cluster.ranq(&Vec::from_iter(command.split(' '))).ok());
    }
    cluster.ranq(&["submit", "--", HOSTILE]).ok();
    assert_inert(&cluster.ranq(&["wait", "2"]).stderr);
    assert_inert(&cluster.ranq(&["show", "2"]).ok());
    for name in [HOSTILE, "../admin", "-o"] {
        cluster.ranq(&["user", "add", "--", name]).fails(2, "cannot name a user");
    }
    block_on(async {
        let admin = Caller::admin(&cluster);
        let submit = async |key: String| {
            let request = v1::SubmitJobRequest {
                job_file: "command: a".into(),
                idempotency_key: key,
                inputs: None,
                ..Default::default()
            };
            admin.connection.jobs().submit_job(request).await.map(|job| job.into_inner().id)
        };
        for _ in 0..2 {
            assert_eq!(submit("' OR ''='".into()).await.unwrap(), 3);
        }
        assert_has(submit("\0".into()).await.unwrap_err().message(), "must be one line");
    });
}

#[test]
fn from_a_node() {
    let mut cluster = Builder::default().scheduler(&["--lease=1s"]).start(1);
    cluster.kill_agent(0);
    block_on(async {
        let node = Caller::node(&cluster, "n0");
        let hello = |http_address: &str| {
            let (boot_id, address, version) = ("b".into(), "127.0.0.1".into(), HOSTILE.into());
            let hello = v1::Hello {
                boot_id,
                address,
                version,
                http_address: http_address.into(),
                ..Default::default()
            };
            message!(FromAgent { body: Some(Body::Hello(hello.into())) })
        };
        assert_has(node.hold("Agents/Attend", vec![hello(HOSTILE)]).await.message(), "IP:PORT");
        let status = v1::NodeStatus {
            findings: vec![v1::Finding { check: HOSTILE.into(), ..Default::default() }],
            warnings: vec![HOSTILE.into()],
            ..Default::default()
        };
        let messages = [hello(""), message!(FromAgent { body: Some(Body::Status(status.into())) })];
        // It is let in once the lease of the agent before it has run out.
        while node.stream("Agents/Attend", tokio_stream::iter(messages.clone())).await.is_err() {
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        }
        wait_until("the finding", || cluster.scheduler().stderr().contains("DROP TABLE"));
    });
    assert_inert(&cluster.scheduler().stderr());
    assert_inert(&cluster.ranq(&["node", "show", "n0"]).ok());
    assert_inert(&cluster.ranq(&["nodes", "--json"]).ok());
}
