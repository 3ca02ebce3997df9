use crate::{grpc::block_on, support::*};
use ranq_proto::{Connection, Token, v1};

#[test]
fn users_reach_only_their_own_jobs_and_nothing_of_an_admins() {
    let cluster = Cluster::new(1);
    cluster.add_user("ada");
    cluster.add_user("bob");
    cluster.ranq_as("ada", &["run", "--command", "echo mine | tee $RANQ_OUTPUT/f"]).ok();
    for verb in ["show", "logs", "wait", "cancel", "files", "get"] {
        cluster.ranq_as("bob", &[verb, "1"]).fails(125, "job 1 belongs to another user");
    }
    assert_eq!(cluster.ranq_as("bob", &["jobs", "--json"]).ok(), "[]\n");
    assert_eq!(cluster.show("1")["user"], "ada");

    cluster.write("pool.yaml", "name: default\nprep: echo key");
    let orders = "token create|token list|token revoke x|user add eve|user token admin|user list|user remove ada|\
                  node drain n0|node remove n0|node logs n0|pool apply pool.yaml|pool remove default|pool show default";
    for order in orders.split('|') {
        cluster
            .ranq_as("bob", &order.split(' ').collect::<Vec<_>>())
            .fails(125, "only an admin can");
    }
}

#[test]
fn tokens_stop_working_when_they_should() {
    let cluster = Builder::on_sqlite().start(0);
    let token = cluster.add_user("ada");
    assert!(
        !String::from_utf8_lossy(&std::fs::read(cluster.path("scheduler/ranq.db-wal")).unwrap())
            .contains(&token.parse::<Token>().unwrap().secret)
    );
    cluster.ranq(&["token", "revoke", &token]).ok();
    cluster.ranq_as("ada", &["jobs"]).fails(125, "the token is not known here, or was revoked");

    let expired = cluster.ranq(&["user", "token", "ada", "--ttl", "0"]).ok();
    cluster.ranq_as("ada", &["login", &expired]).fails(125, "the token has expired");
    cluster
        .ranq_as("ada", &["login", &cluster.read("join-token")])
        .fails(2, "this is a join token");
    assert_has(cluster.read("ada"), &token);

    cluster.ranq_as("ada", &["login", &cluster.ranq(&["user", "token", "ada"]).ok()]).ok();
    cluster.ranq_as("ada", &["submit", "--", "true"]).ok();
    cluster.ranq(&["user", "remove", "ada"]).ok();
    cluster.ranq_as("ada", &["jobs"]).fails(125, "revoked");
    assert_eq!(cluster.show("1")["state"], "cancelled");
}

#[test]
fn a_client_does_not_talk_to_another_cluster() {
    let cluster = Cluster::new(0);
    let token = Token { ca_fingerprint: "00".repeat(32), ..cluster.admin_token() };
    cluster
        .ranq_as("new", &["login", &token.to_string()])
        .fails(125, "it is not the cluster that made this token");
}

#[test]
fn a_second_machine_cannot_take_a_live_nodes_name_or_identity() {
    let cluster = Cluster::new(1);
    let joiner = Started::new(cluster.agent_command(0, "other").args([
        "--name",
        "n0",
        "--token-file",
        "join-token",
    ]));
    wait_until("the refusal", || joiner.stderr().contains("another machine is node n0"));
    for file in ["key.pem", "node.json"] {
        cluster
            .write(&format!("clone/identity/{file}"), cluster.read(&format!("n0/identity/{file}")));
    }
    let clone = Started::new(cluster.agent_command(0, "clone").arg("--name=n0"));
    wait_until("the refusal", || clone.stderr().contains("was its state folder copied?"));
    assert_has(cluster.run("", "pwd").ok(), &cluster.at("n0"));
}

#[test]
fn the_api_has_health_reflection_and_idempotent_submits() {
    use tonic_health::pb::{
        HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
    };
    use tonic_reflection::pb::v1::{
        ServerReflectionRequest, server_reflection_client::ServerReflectionClient,
        server_reflection_request::MessageRequest,
    };
    let cluster = Cluster::new(0);
    block_on(async {
        let connection = Connection::with_token(&cluster.admin_token()).unwrap();
        let health = HealthClient::new(connection.channel())
            .check(HealthCheckRequest { service: "ranq.v1.Jobs".into() })
            .await;
        assert_eq!(health.unwrap().into_inner().status(), ServingStatus::Serving);

        let request = ServerReflectionRequest {
            host: String::new(),
            message_request: Some(MessageRequest::ListServices(String::new())),
        };
        let replies = ServerReflectionClient::new(connection.channel())
            .server_reflection_info(tokio_stream::once(request))
            .await;
        assert_has(
            format!("{:?}", replies.unwrap().into_inner().message().await),
            "ranq.v1.Cluster",
        );

        let submit = async |job_file: &str, key: &str| {
            let request = v1::SubmitJobRequest {
                job_file: job_file.into(),
                idempotency_key: key.into(),
                inputs: None,
                ..Default::default()
            };
            connection.jobs().submit_job(request).await.map(|job| job.into_inner().id)
        };
        let (first, twin) = tokio::join!(submit("command: a", "k"), submit("command: a", "k"));
        let later = [
            submit("command: a", "k").await,
            submit("command: a", "").await,
            submit("command: a", "").await,
        ];
        assert_eq!((first.unwrap(), twin.unwrap(), later.map(Result::unwrap)), (1, 1, [1, 2, 3]));
        assert_has(submit("comand: a", "").await.unwrap_err().message(), "did you mean `command`?");
    });
}

#[test]
fn a_handshake_takes_one_round_trip() {
    let (cluster, listener) =
        (Cluster::new(0), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let address = listener.local_addr().unwrap();
    cluster
        .write("mock", format!("{{token: {}, addresses: ['{address}']}}", cluster.admin_token()));
    let _client = Started::new(&mut cluster.client("mock", &["pools"]));
    let mut tls = rustls::ServerConnection::new(web::tls_of_its_own().0).unwrap();
    // The client refuses this certificate, once the keys are agreed.
    tls.complete_io(&mut listener.accept().unwrap().0).unwrap_err();
    assert_eq!(tls.handshake_kind(), Some(rustls::HandshakeKind::Full));
}
