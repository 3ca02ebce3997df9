//! Every method is in one of the two lists here: it writes an audit event, or it needs none.

use super::rows;
use crate::{grpc::*, support::*};
use ranq_proto::v1;
use std::collections::BTreeSet;

/// It is in every value that no event may hold.
const PRIVATE: &str = "hunter2";

/// These only read, but for the agents' reports and the uploads that a submission then names.
const NOT_AUDITED: &str = "
    Agents/Attend Agents/RunErrands Agents/ServeTunnel Agents/AppendLogs Agents/GetEarlierOutputs
    Agents/GetJobInputs Agents/GetRoster
    Blobs/FindMissing Blobs/Upload Blobs/Download Dashboard/GetPage
    Cluster/GetCaller Cluster/ListNodes Cluster/ListEvents Cluster/ListPools Cluster/GetUsage
    Cluster/ListSecrets Cluster/ReadNodeLog Cluster/ListUsers Cluster/ListTokens
    Cluster/ListWindows Cluster/GetCa Cluster/CheckPool
    Storage/ListStorage Storage/ListFolder Storage/ReadFiles
    Jobs/ListJobs Jobs/GetJob Jobs/WatchJob Jobs/ExplainJob Jobs/GetResourceUse Jobs/ListTasks
    Jobs/ReadLogs Jobs/ListFiles Jobs/RetrieveFiles
";

/// A node makes these, so `nodes_calls_are_audited` has them.
const BY_NODES: [&str; 2] = ["Agents/Join", "Agents/RenewCertificate"];

/// These need a rollout, so the tests in `rollouts` look at their events.
const OF_ROLLOUTS: [&str; 2] = ["Cluster/ResumeRollout", "Cluster/RebootNodes"];

/// The admin makes these calls in order, while Ada's job 1 runs on n0. Each has a part of the text
/// of every event that it writes.
#[rustfmt::skip]
fn audited(share: &str, token: &str) -> Vec<(&'static str, Vec<u8>, &'static [&'static str])> {
    use v1::{secret_name::Owner, tunnel_input::Body, tunnel_target::To};
    let name = || "p".to_owned();
    let job_file = || format!("{{name: j, command: x, hold: true, env: {{A: {PRIVATE}}}}}");
    let listed = Some(v1::SubmitJobRequest { job_file: job_file(), ..Default::default() });
    let changes = format!(r#"{{"env": {{"B": "{PRIVATE}"}}}}"#);
    let signal = Some(v1::Signal { name: "CONT".into(), ..Default::default() });
    let command = v1::Command { argv: vec!["echo".into(), PRIVATE.into()], ..Default::default() };
    let target = v1::TunnelTarget { job: 1, to: Some(To::Command(command)), ..Default::default() };
    let owner = || Some(Owner::User("ada".into()));
    let secret = Some(v1::SecretName { name: "KEY".into(), owner: owner() });
    let place = |path: &str| Some(v1::Place { path: path.into(), ..Default::default() });
    let power = "power: {nodes: [v0], start: ['true', '{node}'], stop: ['true', '{node}']}";
    let pool_file = format!("{{name: p, prep: echo {PRIVATE}, {power}}}");
    let drain = v1::NodeChange::Drain.into();
    vec![
        ("Jobs/SubmitJob", message!(SubmitJobRequest { job_file: job_file() }), &["job 2 (j) was submitted by admin"]),
        ("Jobs/SubmitJobs", message!(SubmitJobsRequest { job: listed, is_last: true }), &["job 3 (j) was submitted"]),
        ("Jobs/UpdateJob", message!(UpdateJobRequest { job: 2, changes }), &["admin changed `env` of job 2 (j)"]),
        ("Jobs/SetPriority", message!(SetPriorityRequest { job: 2, priority: 5 }), &["gave priority 5 to job 2"]),
        ("Jobs/HoldJob", message!(HoldJobRequest { job: 1 }), &["admin held job 1"]),
        ("Jobs/ReleaseJob", message!(ReleaseJobRequest { job: 1 }), &["admin released job 1"]),
        ("Jobs/CancelJobs", message!(CancelJobsRequest { jobs: vec![2, 3, 2] }), &["job 2 (j) was cancelled by admin", "job 3"]),
        ("Jobs/RetryJob", message!(RetryJobRequest { job: 2 }), &["job 2 (j) was queued again by admin"]),
        ("Jobs/RemoveJob", message!(RemoveJobRequest { job: 3 }), &["admin removed job 3 (j)"]),
        ("Jobs/SignalJob", message!(SignalJobRequest { job: 1, signal }), &["admin sent SIGCONT to job 1"]),
        ("Jobs/GetStacks", message!(GetStacksRequest { job: 1 }), &["admin read the stacks of job 1"]),
        ("Tunnels/OpenTunnel", message!(TunnelInput { body: Some(Body::Target(target)) }), &["admin ran `echo` on n0 in job 1"]),
        ("Storage/AddStorage", message!(AddStorageRequest { storage_file: format!("{{name: p, source: {share}}}") }), &["admin added storage p"]),
        ("Storage/PlanWrite", message!(PlanWriteRequest { place: place("p/a") }), &["admin wrote to p/a"]),
        ("Storage/WriteFiles", message!(WriteFilesRequest { place: place("p/b") }), &["admin wrote to p/b"]),
        ("Storage/RemoveStorage", message!(RemoveStorageRequest { name: name() }), &["admin removed storage p"]),
        ("Cluster/SetSecret", message!(SetSecretRequest { secret, value: PRIVATE.into() }), &["admin set secret KEY of ada"]),
        ("Cluster/RemoveSecret", message!(SecretName { name: "KEY".into(), owner: owner() }), &["removed secret KEY of ada"]),
        ("Cluster/AddUser", message!(AddUserRequest { name: name(), admin: true }), &["added user p, an admin with account ranq-p", "for user p"]),
        ("Cluster/UpdateUser", message!(UpdateUserRequest { name: name(), admin: Some(false) }), &["admin made p a user with"]),
        ("Cluster/RemoveUser", message!(RemoveUserRequest { name: name() }), &["admin removed user p"]),
        ("Cluster/CreateToken", vec![], &["for pool default"]),
        ("Cluster/RevokeToken", message!(RevokeTokenRequest { id: token.into() }), &["of user ada"]),
        ("Cluster/ApplyPool", message!(ApplyPoolRequest { pool_file }), &["admin applied pool p"]),
        ("Cluster/ResizePool", message!(ResizePoolRequest { name: name(), size: Some(0) }), &["admin resized pool p to 0"]),
        ("Cluster/AddWindow", message!(AddWindowRequest { pool: Some(name()), length_ms: 3_600_000 }), &["admin planned maintenance window 1, from"]),
        ("Cluster/RemoveWindow", message!(RemoveWindowRequest { id: 1 }), &["admin removed maintenance window 1"]),
        ("Cluster/RemovePool", message!(RemovePoolRequest { name: name() }), &["admin removed pool p"]),
        ("Cluster/ChangeNode", message!(ChangeNodeRequest { name: "n0".into(), change: drain }), &["admin drained node n0"]),
        ("Cluster/RunOnNodes", message!(RunOnNodesRequest { nodes: vec!["n0".into()], command: Some(v1::Command { script: "id -u".into(), argv: vec![] }), time_limit_ms: 9000 }), &["admin ran a command on 1 node (n0): id -u"]),
        ("Jobs/RequeueJob", message!(RequeueJobRequest { job: 1 }), &["admin requeued job 1"]),
        ("Jobs/CancelJob", message!(CancelJobRequest { job: 1 }), &["cancelled"]),
        ("Cluster/MoveNode", message!(MoveNodeRequest { name: "n0".into(), pool: "default".into() }), &["admin moved node n0 to pool default"]),
        ("Cluster/RevokeNode", message!(RevokeNodeRequest { name: "n0".into() }), &["admin revoked the certificate of node n0"]),
        ("Cluster/RotateCa", vec![], &["admin made a new CA"]),
        ("Cluster/RetireCa", vec![], &["admin retired the old CA"]),
    ]
}

#[test]
fn every_method_says_whether_it_is_audited() {
    let audited = audited("", "").into_iter().map(|(method, ..)| method);
    let mut said = Vec::from_iter(audited.chain(BY_NODES).chain(NOT_AUDITED.split_whitespace()));
    said.extend(OF_ROLLOUTS);
    said.sort_unstable();
    let methods = BTreeSet::from_iter(rows(0).into_iter().map(|(method, ..)| method));
    assert_eq!(said, Vec::from_iter(methods));
}

async fn calls_after(admin: &Caller, after: &mut u64) -> Vec<v1::Event> {
    let request = v1::ListEventsRequest { after: *after, audit: true, ..Default::default() };
    let page = admin.connection.cluster().list_events(request).await.unwrap().into_inner();
    *after = page.next_after;
    page.events
}

#[test]
fn each_call_that_changes_something_names_its_caller_and_no_secret() {
    let cluster = Cluster::new(1);
    let token = cluster.add_user("ada");
    cluster.write("share/file", "");
    cluster.ranq_as("ada", &["submit", "--command", "echo up; exec sleep 600"]).ok();
    cluster.wait_lines("1", 1);
    let own_token = ranq_proto::Token::hash_secret(&cluster.admin_token().secret);
    block_on(async {
        let (admin, mut after) = (Caller::admin(&cluster), 0);
        calls_after(&admin, &mut after).await;
        for (method, _, request) in rows(1) {
            if NOT_AUDITED.split_whitespace().any(|it| it == method) {
                let _ = admin.call(method, request).await;
                assert_eq!(calls_after(&admin, &mut after).await, [], "{method}");
            }
        }
        for (method, request, texts) in audited(&cluster.at("share"), &token) {
            admin.call(method, request).await.expect(method);
            let events = calls_after(&admin, &mut after).await;
            assert_eq!(events.len(), texts.len(), "{method}: {events:?}");
            for (event, text) in events.iter().zip(texts) {
                assert_has(&event.text, text);
                assert_eq!((event.by(), event.by_token()), ("admin", &own_token[..12]), "{method}");
            }
        }
    });
    let all = cluster.ranq(&["events", "--json"]).ok();
    assert!(!all.contains(PRIVATE) && !all.contains("ranq-login"), "{all}");
    assert_eq!(all.matches("job_submitted").count(), 3);
}

#[test]
fn nodes_calls_are_audited() {
    let cluster = Cluster::new(1);
    let tokens = cluster.ranq(&["token", "list", "--json"]).json();
    let joined = format!("was given a certificate  [token {}]", tokens[1]["id"].as_str().unwrap());
    assert_has(cluster.ranq(&["events", "--audit", "--node", "n0"]).ok(), &joined);
    cluster.ranq(&["ca", "rotate"]).ok();
    assert_has(cluster.ranq(&["events", "--audit"]).ok(), "n0 renewed its certificate");
}
