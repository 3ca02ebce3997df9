//! Lists of jobs and of ids take one commit.

use crate::{grpc::*, support::*};
use futures_util::{StreamExt, stream};
use nix::sys::signal::{SIGCONT, SIGINT, SIGSTOP};
use ranq_proto::{MAX_MESSAGE_BYTES, v1};
use std::fs;

fn list_of(cluster: &Cluster, jobs: impl IntoIterator<Item = String>) -> String {
    cluster.write("list.yaml", format!("[{}]", Vec::from_iter(jobs).join(", ")))
}

#[test]
fn no_queued_job_starts_in_the_room_that_a_cancelled_one_leaves() {
    let cluster = Cluster::new(1);
    cluster.add_user("ada");
    let list = list_of(&cluster, (0..208).map(|_| "{command: 'echo up; exec sleep 600'}".into()));
    let ids = cluster.ranq(&["submit", &list]).ok();
    (1..=8).for_each(|job| drop(cluster.wait_lines(&job.to_string(), 1)));
    cluster.ranq_as("ada", &["cancel", "1", "9"]).fails(125, "job 9 belongs to another user");

    let ids = Vec::from_iter(ids.lines());
    cluster.ranq(&[&["cancel", "999"], &ids[..]].concat()).fails(2, "there is no job 999");
    cluster.ranq(&[&["wait"], &ids[..8]].concat()).exits(130);
    let jobs = cluster.ranq(&["jobs", "--json"]).json();
    let jobs = jobs.as_array().unwrap();
    assert_eq!(jobs.iter().filter(|job| job["state"] == "cancelled").count(), 208);
    assert_eq!(jobs.iter().filter(|job| !job["started_at"].is_null()).count(), 8);
}

#[test]
fn a_list_is_queued_whole_or_not_at_all() {
    let cluster = Cluster::new(0);
    let job = |pool: &str| format!("{{command: x, pool: {pool}}}");
    let list = list_of(&cluster, ["default", "default", "nowhere"].map(job));
    cluster.ranq(&["submit", &list]).fails(2, "there is no pool \"nowhere\"");
    assert_eq!(cluster.ranq(&["jobs", "--json"]).json(), serde_json::json!([]));

    let list = list_of(&cluster, ["default"; 300].map(job));
    cluster.scheduler().signal(SIGSTOP);
    let submit = cluster.start(&["submit", &list]);
    wait_until("the submission to begin", || {
        let status = fs::read_to_string(format!("/proc/{}/status", submit.pid())).unwrap();
        let caught = status.lines().find_map(|line| line.strip_prefix("SigCgt:")).unwrap();
        u64::from_str_radix(caught.trim(), 16).unwrap() >> (SIGINT as u8 - 1) & 1 == 1
    });
    submit.signal(SIGINT);
    cluster.scheduler().signal(SIGCONT);
    assert_eq!(submit.finish().ok().lines().count(), 300);
    assert_eq!(cluster.ranq(&["jobs", "--json"]).json().as_array().unwrap().len(), 300);
}

#[test]
fn a_list_that_breaks_off_is_not_queued() {
    let cluster = Cluster::new(0);
    let job = Some(v1::SubmitJobRequest { job_file: "command: x".into(), ..Default::default() });
    let first = message!(SubmitJobsRequest { job });
    let refusal = block_on(async { Caller::admin(&cluster).call("Jobs/SubmitJobs", first).await });
    assert_has(refusal.unwrap_err().message(), "none of it is queued");
    assert_eq!(cluster.ranq(&["jobs", "--json"]).json(), serde_json::json!([]));
}

#[test]
fn a_list_may_be_larger_than_a_message() {
    let cluster = Cluster::new(0);
    let job_file = format!("{{command: x, env: {{LONG: {}}}}}", "x".repeat(100_000));
    let count = MAX_MESSAGE_BYTES / job_file.len() + 1;
    let part = |at: usize| v1::SubmitJobsRequest {
        job: Some(v1::SubmitJobRequest {
            job_file: job_file.clone(),
            idempotency_key: at.to_string(),
            inputs: None,
            ..Default::default()
        }),
        is_last: at == count,
    };
    // The second time, the keys find the same jobs.
    for _ in 0..2 {
        let ids: Vec<_> = block_on(async {
            let list = stream::iter(Vec::from_iter((1..=count).map(part)));
            let answer = Caller::admin(&cluster).connection.jobs().submit_jobs(list).await.unwrap();
            answer.into_inner().map(|job| job.unwrap().id).collect().await
        });
        assert_eq!(ids, Vec::from_iter(1..=count as u64));
    }
}
