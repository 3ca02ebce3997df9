use crate::{grpc::*, support::*};
use ranq_proto::v1;
use tokio::task::JoinHandle;
use tonic::{Code, Status};

const MEBIBYTE: usize = 1 << 20;

fn piece(data: Vec<u8>, of: &[u8]) -> Vec<v1::Piece> {
    vec![v1::Piece { blob: Some(ranq_files::blob_of_bytes(of)), offset: 0, data: data.into() }]
}

/// Sends half of a file, and returns once the scheduler has that.
fn start_upload(cluster: &Cluster, caller: &Caller, job: u64, owner: &str) -> JoinHandle<Status> {
    let (caller, half) =
        (caller.clone(), message!(UploadRequest { job, pieces: piece(vec![0], &[0, 0]) }));
    let upload = tokio::spawn(async move { caller.hold("Blobs/Upload", vec![half]).await });
    let part = format!("scheduler/data/blobs/{owner}/{}.part", ranq_proto::sha256_hex(&[0, 0]));
    wait_until("the upload to start", || cluster.path(&part).exists());
    upload
}

/// On a slow machine the connection may be closed before the reason is out.
#[track_caller]
fn assert_cut_off(status: Status) {
    let is_broken = std::error::Error::source(&status).is_some();
    assert!(status.code() == Code::Unauthenticated || is_broken, "{status:?}");
}

#[test]
fn all_that_a_user_has_open_ends_even_if_unread() {
    let cluster = Cluster::new(1);
    cluster.write("share/big", vec![0; 32 * MEBIBYTE]);
    cluster.ranq(&["storage", "add", "share", &cluster.at("share")]).ok();
    let job = cluster.submit("", "echo started; exec sleep 600");
    let bystander = cluster.start(&["logs", "-f", &job]);
    for user in ["ada", "bob"] {
        // An admin, who can watch a job that her removal does not cancel.
        let token = cluster.ranq(&["user", "add", user, "--admin"]).ok();
        cluster.ranq_as(user, &["login", &token]).ok();
        let follower = Started::new(&mut cluster.client(user, &["logs", "-f", &job]));
        wait_until("the follower", || follower.stdout() == "started\n");
        block_on(async {
            let (caller, data) = (Caller::with_token(&token), vec![1; MEBIBYTE]);
            let whole = message!(UploadRequest { pieces: piece(data.clone(), &data) });
            caller.call("Blobs/Upload", whole).await.unwrap();
            let range = v1::BlobRange { blob: Some(ranq_files::blob_of_bytes(&data)), offset: 0 };
            let place = || Some(v1::Place { path: "share".into(), ..Default::default() });
            let listing = v1::ListFolderRequest { place: place(), recursive: false };
            let listing = caller.connection.storage().list_folder(listing).await;
            let file = listing.unwrap().into_inner().message().await.unwrap().unwrap().files.pop();
            let ranges = vec![v1::FileRange { file, ..Default::default() }];
            let unread = [
                caller
                    .call("Blobs/Download", message!(DownloadRequest { ranges: vec![range; 999] }))
                    .await,
                caller
                    .call(
                        "Storage/ReadFiles",
                        message!(ReadFilesRequest { place: place(), ranges }),
                    )
                    .await,
                caller.call("Jobs/WatchJob", message!(GetJobRequest { job: 1 })).await,
            ];
            let (connection, writer) = (caller.watch_health().await.unwrap(), caller.clone());
            let write = vec![message!(WriteFilesRequest { place: place() })];
            let write = tokio::spawn(async move { writer.hold("Storage/WriteFiles", write).await });
            let upload = start_upload(&cluster, &caller, 0, user);

            let order =
                if user == "ada" { ["token", "revoke", &token] } else { ["user", "remove", user] };
            cluster.ranq(&order).ok();
            failure(connection).await;
            for replies in unread {
                assert_cut_off(failure(replies.unwrap()).await);
            }
            assert_cut_off(upload.await.unwrap());
            assert_cut_off(write.await.unwrap());
        });
        follower.finish().fails(125, "was revoked");
    }
    cluster.ranq(&["cancel", &job]).ok();
    assert_eq!(bystander.finish().stdout, "started\n");
}

#[test]
fn a_token_that_expires_ends_its_calls() {
    let cluster = Cluster::new(0);
    cluster.submit("", "true");
    block_on(async {
        for seconds in (1..).map(|power| 1 << power) {
            let token = cluster.ranq(&["user", "token", "admin", "--ttl", &format!("{seconds}s")]);
            let caller = Caller::with_token(&token.ok());
            if let Ok(connection) = caller.watch_health().await
                && let Ok(watch) =
                    caller.call("Jobs/WatchJob", message!(GetJobRequest { job: 1 })).await
            {
                assert_cut_off(failure(watch).await);
                return drop(failure(connection).await);
            }
        }
    });
}

#[test]
fn a_removed_node_loses_its_transfers() {
    let cluster = Cluster::new(1);
    cluster.run("", "true").ok();
    block_on(async {
        let upload = start_upload(&cluster, &Caller::node(&cluster, "n0"), 1, "admin");
        cluster.ranq(&["node", "remove", "n0"]).ok();
        assert_cut_off(upload.await.unwrap());
    });
}

#[test]
fn old_jobs_go_only_to_a_user_who_is_said_to_be_returning() {
    let cluster = Cluster::new(0);
    let old_token = cluster.add_user("ada");
    cluster.ranq_as("ada", &["submit", "--", "true"]).ok();
    cluster.ranq(&["user", "add", "ada"]).fails(2, "user ada exists");
    cluster.ranq(&["user", "remove", "ada"]).ok();
    cluster.ranq(&["user", "add", "ada"]).fails(125, "left jobs, such as 1; if this is the same");
    let token = cluster.ranq(&["user", "add", "ada", "--returning"]).ok();
    cluster.ranq_as("ada", &["login", &old_token]).fails(125, "revoked");
    cluster.ranq_as("ada", &["login", &token]).ok();
    assert_has(cluster.ranq_as("ada", &["events"]).ok(), "job 1");
    cluster.ranq(&["user", "remove", "ada"]).ok();
    cluster.ranq(&["rm", "1"]).ok();
    cluster.add_user("ada");
    assert!(!cluster.ranq_as("ada", &["events"]).ok().contains("job 1"));
    assert_has(cluster.ranq(&["events"]).ok(), "removed job 1");
}
