//! Every method, with every kind of credential. One that has no row here fails the test.
//! It must also say in `audited` whether it writes an audit event.

mod audited;

use crate::{grpc::*, support::*};
use prost::Message;
use ranq_proto::{is_transient, v1};
use std::collections::BTreeSet;
use tonic::Code;

#[derive(Clone, Copy, Debug)]
enum For {
    AnyUser,
    Admin,
    Owner,
    OwnerOrItsNode,
    ItsNode,
    AnyNode,
    Joiner,
}

/// Each request that is about a job or a secret names one of Ada's.
fn rows(job: u64) -> Vec<(&'static str, For, Vec<u8>)> {
    use For::*;
    let id = Some(v1::AttemptId { job, task: 0, number: 1 });
    let place = || Some(v1::Place { job, ..Default::default() });
    let owner = || Some(v1::secret_name::Owner::User("ada".into()));
    let secret = Some(v1::SecretName { name: "KEY".into(), owner: owner() });
    let after = format!("{{command: x, after: {job}}}");
    let only = Some(v1::SubmitJobRequest { job_file: after.clone(), ..Default::default() });
    let target = v1::tunnel_input::Body::Target(v1::TunnelTarget { job, ..Default::default() });
    vec![
        ("Agents/Join", Joiner, vec![]),
        ("Agents/RenewCertificate", AnyNode, vec![]),
        ("Agents/Attend", AnyNode, vec![]),
        ("Agents/RunErrands", AnyNode, vec![]),
        ("Agents/ServeTunnel", AnyNode, vec![]),
        ("Agents/AppendLogs", ItsNode, message!(AppendLogsRequest { id })),
        ("Agents/GetEarlierOutputs", ItsNode, message!(AttemptId { job, number: 1 })),
        ("Agents/GetJobInputs", ItsNode, message!(AttemptId { job, number: 1 })),
        ("Agents/GetRoster", ItsNode, message!(GetRosterRequest { id })),
        ("Blobs/FindMissing", OwnerOrItsNode, message!(FindMissingRequest { job })),
        ("Blobs/Upload", OwnerOrItsNode, message!(UploadRequest { job })),
        ("Blobs/Download", OwnerOrItsNode, message!(DownloadRequest { job })),
        ("Cluster/GetCaller", AnyUser, vec![]),
        ("Cluster/ListNodes", AnyUser, vec![]),
        ("Cluster/ListEvents", AnyUser, vec![]),
        ("Cluster/ListPools", AnyUser, vec![]),
        ("Cluster/GetUsage", AnyUser, vec![]),
        ("Cluster/ListSecrets", AnyUser, vec![]),
        ("Cluster/SetSecret", Owner, message!(SetSecretRequest { secret, value: "v".into() })),
        (
            "Cluster/RemoveSecret",
            Owner,
            message!(SecretName { name: "KEY".into(), owner: owner() }),
        ),
        ("Cluster/ChangeNode", Admin, vec![]),
        ("Cluster/ReadNodeLog", Admin, vec![]),
        ("Cluster/RunOnNodes", Admin, vec![]),
        ("Cluster/ApplyPool", Admin, vec![]),
        ("Cluster/CheckPool", Admin, vec![]),
        ("Cluster/ResumeRollout", Admin, vec![]),
        ("Cluster/RebootNodes", Admin, vec![]),
        ("Cluster/ResizePool", Admin, vec![]),
        ("Cluster/RemovePool", Admin, vec![]),
        ("Cluster/ListWindows", AnyUser, vec![]),
        ("Cluster/AddWindow", Admin, vec![]),
        ("Cluster/RemoveWindow", Admin, vec![]),
        ("Cluster/MoveNode", Admin, vec![]),
        ("Cluster/RevokeNode", Admin, vec![]),
        ("Cluster/GetCa", Admin, vec![]),
        ("Cluster/RotateCa", Admin, vec![]),
        ("Cluster/RetireCa", Admin, vec![]),
        ("Cluster/ListUsers", Admin, vec![]),
        ("Cluster/AddUser", Admin, vec![]),
        ("Cluster/UpdateUser", Admin, vec![]),
        ("Cluster/RemoveUser", Admin, vec![]),
        ("Cluster/ListTokens", Admin, vec![]),
        ("Cluster/CreateToken", Admin, vec![]),
        ("Cluster/RevokeToken", Admin, vec![]),
        (
            "Dashboard/GetPage",
            Owner,
            message!(GetPageRequest { path: format!("api/job?job={job}") }),
        ),
        ("Storage/ListStorage", AnyUser, vec![]),
        ("Storage/AddStorage", Admin, vec![]),
        ("Storage/RemoveStorage", Admin, vec![]),
        ("Storage/ListFolder", Owner, message!(ListFolderRequest { place: place() })),
        ("Storage/ReadFiles", Owner, message!(ReadFilesRequest { place: place() })),
        ("Storage/PlanWrite", Owner, message!(PlanWriteRequest { place: place() })),
        ("Storage/WriteFiles", Owner, message!(WriteFilesRequest { place: place() })),
        ("Tunnels/OpenTunnel", Owner, message!(TunnelInput { body: Some(target) })),
        ("Jobs/ListJobs", AnyUser, vec![]),
        ("Jobs/SubmitJob", Owner, message!(SubmitJobRequest { job_file: after })),
        ("Jobs/SubmitJobs", Owner, message!(SubmitJobsRequest { job: only, is_last: true })),
        // It refuses each id by itself, which `lists` tests.
        ("Jobs/CancelJobs", AnyUser, vec![]),
        ("Jobs/GetJob", Owner, message!(GetJobRequest { job })),
        ("Jobs/WatchJob", Owner, message!(GetJobRequest { job })),
        ("Jobs/ExplainJob", Owner, message!(GetJobRequest { job })),
        ("Jobs/GetResourceUse", Owner, message!(GetResourceUseRequest { job })),
        ("Jobs/GetStacks", Owner, message!(GetStacksRequest { job })),
        ("Jobs/RetryJob", Owner, message!(RetryJobRequest { job })),
        ("Jobs/SetPriority", Owner, message!(SetPriorityRequest { job })),
        ("Jobs/ListTasks", Owner, message!(ListTasksRequest { job })),
        ("Jobs/RemoveJob", Owner, message!(RemoveJobRequest { job })),
        ("Jobs/ReadLogs", Owner, message!(ReadLogsRequest { job })),
        ("Jobs/ListFiles", Owner, message!(ListFilesRequest { job })),
        ("Jobs/RetrieveFiles", Owner, message!(ListFilesRequest { job })),
        ("Jobs/UpdateJob", Owner, message!(UpdateJobRequest { job })),
        ("Jobs/ReleaseJob", Owner, message!(ReleaseJobRequest { job })),
        ("Jobs/HoldJob", Owner, message!(HoldJobRequest { job })),
        ("Jobs/SignalJob", Owner, message!(SignalJobRequest { job })),
        ("Jobs/RequeueJob", Owner, message!(RequeueJobRequest { job, task: Some(9) })),
        ("Jobs/CancelJob", Owner, message!(CancelJobRequest { job })),
    ]
}

#[test]
fn every_method_has_a_row() {
    let files = prost_types::FileDescriptorSet::decode(ranq_proto::DESCRIPTORS).unwrap().file;
    let methods = files.iter().flat_map(|file| &file.service).flat_map(|service| {
        service.method.iter().map(|method| format!("{}/{}", service.name(), method.name()))
    });
    let tested = rows(0).into_iter().map(|(method, ..)| method.to_owned());
    assert_eq!(BTreeSet::from_iter(methods), BTreeSet::from_iter(tested));
}

/// `None` if the caller was let in, whatever came of that.
async fn refusal(caller: &Caller, method: &str, request: &[u8]) -> Option<Code> {
    loop {
        match caller.call(method, request.into()).await {
            // The connections of strangers and of the revoked are closed under them.
            Err(status) if is_transient(&status) => {}
            result => {
                let code = result.err()?.code();
                assert_ne!(code, Code::Unimplemented, "{method}");
                return [Code::Unauthenticated, Code::PermissionDenied]
                    .contains(&code)
                    .then_some(code);
            }
        }
    }
}

#[test]
fn a_jobs_token_reaches_only_its_users_jobs_and_a_few_lists() {
    let cluster = Cluster::new(1);
    cluster.add_user("ada");
    cluster.ranq_as("ada", &["submit", "--hold", "--", "true"]).ok();
    let (_, token) = crate::job_tokens::token_of_new_job(&cluster);
    let own = cluster.submit("--hold", "true");
    cluster.ranq(&["cancel", &own]).ok();
    let lists =
        ["Cluster/GetCaller", "Cluster/ListNodes", "Cluster/ListPools", "Storage/ListStorage"];
    block_on(async {
        let job = Caller::with_token(&token);
        for (method, _, request) in rows(own.parse().unwrap()) {
            let is_open = method.starts_with("Jobs/")
                || method.starts_with("Blobs/")
                || lists.contains(&method);
            let expected = (!is_open).then_some(Code::PermissionDenied);
            assert_eq!(refusal(&job, method, &request).await, expected, "{method}");
        }
        for (method, who, request) in rows(1) {
            if matches!(who, For::Owner | For::OwnerOrItsNode) {
                let refused = refusal(&job, method, &request).await;
                assert_eq!(refused, Some(Code::PermissionDenied), "{method} on Ada's job");
            }
        }
    });
}

#[test]
fn each_lets_in_only_those_whom_it_is_for() {
    let cluster = Cluster::new(3);
    let [ada, bob, revoked, removed] =
        ["ada", "bob", "cy", "di"].map(|name| cluster.add_user(name));
    let expired = cluster.ranq(&["user", "token", "ada", "--ttl", "0"]).ok();
    cluster.ranq_as("ada", &["submit", "--command", "echo $RANQ_NODE; exec sleep 600"]).ok();
    assert_eq!(cluster.wait_lines("1", 1), "n0\n");
    block_on(async {
        let [ada, bob, joiner] =
            [&ada, &bob, &cluster.read("join-token")].map(|token| Caller::with_token(token));
        let [its_node, other_node, removed_node] =
            ["n0", "n1", "n2"].map(|name| Caller::node(&cluster, name));
        let admin = Caller::admin(&cluster);
        let outsiders = [
            ("no credential", Caller::stranger(&cluster)),
            (
                "no token",
                Caller { token: Some("ranq-login-x".into()), ..Caller::stranger(&cluster) },
            ),
            ("a revoked token", Caller::with_token(&revoked)),
            ("an expired token", Caller::with_token(&expired)),
            ("a removed user", Caller::with_token(&removed)),
            ("a removed node", removed_node),
        ];
        let node_with_token = Caller { token: admin.token.clone(), ..other_node.clone() };
        cluster.ranq(&["token", "revoke", &revoked]).ok();
        cluster.ranq(&["user", "remove", "di"]).ok();
        cluster.ranq(&["node", "remove", "n2"]).ok();

        let (unknown, denied) = (Some(Code::Unauthenticated), Some(Code::PermissionDenied));
        for (method, who, request) in rows(1) {
            let (entitled, for_bob, for_node, for_joiner) = match who {
                For::AnyUser => (vec![], None, unknown, unknown),
                For::Admin => (vec![&admin], denied, unknown, unknown),
                For::Owner => (vec![&ada, &admin], denied, unknown, unknown),
                For::OwnerOrItsNode => (vec![&ada, &its_node], denied, denied, unknown),
                For::ItsNode => (vec![&its_node], unknown, denied, unknown),
                For::AnyNode => (vec![], unknown, None, unknown),
                For::Joiner => (vec![], unknown, unknown, None),
            };
            let mut cases = vec![
                ("another user", &bob, for_bob),
                ("a join token", &joiner, for_joiner),
                ("another node", &other_node, for_node),
                ("a node with an admin's token", &node_with_token, for_node),
            ];
            cases.extend(outsiders.iter().map(|(name, caller)| (*name, caller, unknown)));
            // The other rows need the nodes' keys as they are. `audited` has an admin call it.
            let entitled = entitled.into_iter().filter(|_| method != "Cluster/RotateCa");
            cases.extend(entitled.map(|caller| ("one whom it is for", caller, None)));
            for (name, caller, expected) in cases {
                assert_eq!(
                    refusal(caller, method, &request).await,
                    expected,
                    "{method}, by {name}"
                );
            }
        }
    });
}
