use crate::support::*;
use std::fs;

fn stored(cluster: &Cluster) -> u64 {
    let blobs = fs::read_dir(cluster.path("scheduler/data/blobs/admin")).unwrap();
    blobs.map(|blob| blob.unwrap().metadata().unwrap().len()).sum()
}

#[test]
fn rm_frees_what_no_other_job_needs() {
    let cluster = Builder::default().scheduler(&["--quota=1M"]).start(1);
    cluster.write("sent", "sent");
    cluster.run("--send sent", "seq 1000 >$RANQ_OUTPUT/same").ok();
    cluster
        .run("--send sent", "seq 1000 >$RANQ_OUTPUT/same; seq 500000 >$RANQ_OUTPUT/own; echo log")
        .ok();
    cluster.run("", "true").fails(125, "the quota is 1MiB; `ranq rm` old jobs");

    cluster.add_user("ada");
    cluster.ranq_as("ada", &["rm", "2"]).fails(125, "belongs to another user");
    cluster.ranq(&["rm", "2"]).ok();
    cluster.ranq(&["show", "2"]).fails(2, "there is no job 2");
    assert!(!cluster.path("scheduler/data/logs/2").exists());
    cluster.ranq(&["get", "1"]).ok();
    assert_eq!(cluster.read("ranq-out/1/same").lines().count(), 1000);

    cluster.ranq(&["node", "drain", "n0"]).ok();
    assert_eq!(cluster.submit("--send sent", "cat sent"), "3");
    cluster.ranq(&["rm", "3", "1"]).fails(125, "job 3 has not ended");
    cluster.ranq(&["node", "resume", "n0"]).ok();
    assert_eq!(cluster.wait_lines("3", 1), "sent");
    cluster.ranq(&["wait", "3"]).ok();
    cluster.ranq(&["rm", "3"]).ok();
    assert_eq!(stored(&cluster), 0);
}

#[test]
fn jobs_expire_but_not_with_files_that_were_never_collected() {
    let cluster = Builder::default().scheduler(&["--work-limit=1K", "--keep-jobs=3s"]).start(1);
    cluster.run("", "seq 5000 >big").ok();
    cluster.submit("", "true");
    wait_until("job 2 to expire", || cluster.ranq(&["show", "2"]).code == 2);
    cluster.ranq(&["rm", "1"]).fails(125, "has files on n0 that were never collected");
    wait_until("the node to keep them", || cluster.path("n0/jobs/1.0.1/work/big").exists());
    cluster.ranq(&["rm", "1", "--force"]).ok();
    wait_until("the node to remove them", || !cluster.path("n0/jobs/1.0.1").exists());
}
