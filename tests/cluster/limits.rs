//! The limits of the API. Those of files are tested in `spec`.

use crate::{grpc::*, support::*};
use ranq_proto::{MAX_MESSAGE_BYTES, v1};
use tokio::{io::AsyncReadExt, net::TcpStream, task::JoinSet};
use tonic::Code;

#[test]
fn a_user_has_only_so_many_calls_with_all_her_tokens() {
    let cluster = Cluster::new(0);
    cluster.submit("", "true");
    cluster.add_user("ada");
    let other_token = cluster.ranq(&["user", "token", "admin"]).ok();
    block_on(async {
        let (caller, mut opening) = (Caller::with_token(&other_token), JoinSet::new());
        for _ in 0..2048 {
            let (caller, request) = (caller.clone(), message!(GetJobRequest { job: 1 }));
            opening.spawn(async move { caller.call("Jobs/WatchJob", request).await.unwrap() });
        }
        let mut open = opening.join_all().await;
        cluster
            .ranq(&["jobs"])
            .fails(125, "user admin has 2048 calls open, which is the limit; end");
        cluster.ranq_as("ada", &["jobs"]).ok();
        open.pop();
        wait_until("room for a call", || cluster.ranq(&["jobs"]).code == 0);
    });
}

#[test]
fn silence_ends_strangers_and_unstarted_calls_but_no_quiet_stream() {
    let cluster = Cluster::new(0);
    cluster.submit("", "true");
    block_on(async {
        let (admin, stranger) = (Caller::admin(&cluster), Caller::stranger(&cluster));
        let mut quiet =
            admin.call("Jobs/WatchJob", message!(GetJobRequest { job: 1 })).await.unwrap();
        let mut mute = TcpStream::connect(&cluster.admin_token().addresses[0]).await.unwrap();
        let mut watches = Vec::new();
        for _ in 0..16 {
            watches.push(stranger.watch_health().await.unwrap());
        }
        assert_has(stranger.watch_health().await.unwrap_err().message(), "may have 16 health");
        assert_eq!(stranger.hold("Blobs/Upload", vec![]).await.code(), Code::Unauthenticated);

        assert_has(
            admin.hold("Blobs/Upload", vec![]).await.message(),
            "sent no message within 20s",
        );
        assert_eq!(mute.read(&mut [0]).await.unwrap(), 0);
        failure(watches.remove(0)).await;
        cluster.ranq(&["cancel", "1"]).ok();
        while quiet.message().await.unwrap().is_some() {}
    });
}

#[test]
fn an_upload_and_a_message_have_a_size() {
    let cluster = Cluster::new(0);
    block_on(async {
        let admin = Caller::admin(&cluster);
        let announce = async |size| {
            let blobs = vec![v1::Blob { sha256: "0".repeat(64), size }];
            admin.call("Blobs/FindMissing", message!(FindMissingRequest { blobs })).await
        };
        // This machine's disk may be too small for that much.
        if let Err(refusal) = announce(64 << 30).await {
            assert_has(refusal.message(), "the scheduler's disk has too little room");
        }
        let refusal = announce((64 << 30) + 1).await.unwrap_err();
        assert_has(refusal.message(), "more than 64GiB; put large data on storage");

        // The field's tag and length take five bytes.
        let submit = async |bytes: usize| {
            let request = message!(SubmitJobRequest { job_file: "x".repeat(bytes - 5) });
            Caller::admin(&cluster).call("Jobs/SubmitJob", request).await.unwrap_err()
        };
        assert_has(submit(MAX_MESSAGE_BYTES).await.message(), "larger than 1 MiB");
        assert_eq!(submit(MAX_MESSAGE_BYTES + 1).await.code(), Code::OutOfRange);
    });
}

#[test]
fn no_upload_goes_past_the_quota() {
    let cluster = Builder::default().scheduler(&["--quota=1M"]).start(0);
    cluster.write("big", vec![0; 1 << 20]);
    cluster.run("--send big", "true").fails(125, "would go past the quota of 1MiB; `ranq rm`");
    cluster.submit("", "true");
    block_on(async {
        let admin = Caller::admin(&cluster);
        let upload = async |job, bytes| {
            let data = vec![0; bytes];
            let blob = Some(ranq_files::blob_of_bytes(&data));
            let pieces = vec![v1::Piece { blob, offset: 0, data: data.into() }];
            admin.call("Blobs/Upload", message!(UploadRequest { job, pieces })).await
        };
        for job in [0, 1] {
            assert_eq!(
                upload(job, (1 << 20) + 1).await.unwrap_err().code(),
                Code::ResourceExhausted
            );
        }
        upload(0, 1 << 20).await.unwrap();
    });
}

#[test]
fn a_job_at_the_limits_of_its_file_runs() {
    let cluster = Cluster::new(1);
    let value = "x".repeat((127 << 10) - 1);
    let env = serde_json::json!({"A": value, "B": value, "C": value, "D": value});
    let job = serde_json::json!({"env": env, "command": ["sh", "-c", "echo ${#D} ${#3}", value, value, value, value]});
    assert_eq!(
        cluster.ranq(&["run", &cluster.write("job.json", job.to_string())]).ok(),
        "130047 130047\n"
    );
}

#[test]
fn secrets_have_a_size_and_a_number() {
    let cluster = Cluster::new(0);
    cluster.set_secret(ADMIN, "S0", &"x".repeat(64 << 10)).ok();
    cluster.set_secret(ADMIN, "S0", &"x".repeat((64 << 10) + 1)).fails(2, "64 KiB");
    block_on(async {
        let (admin, mut setting) = (Caller::admin(&cluster), JoinSet::new());
        for number in 1..1000 {
            let secret = Some(v1::SecretName { name: format!("S{number}"), owner: None });
            let request = message!(SetSecretRequest { secret, value: "x".into() });
            let admin = admin.clone();
            setting.spawn(async move { admin.call("Cluster/SetSecret", request).await.map(drop) });
        }
        setting.join_all().await.into_iter().for_each(Result::unwrap);
    });
    cluster.set_secret(ADMIN, "S1000", "x").fails(2, "1000 secrets already; `ranq secret remove`");
}
