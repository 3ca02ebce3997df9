//! A scheduler on a disk of 200 MiB. Under `tests/parts/with-postgres` these run on PostgreSQL.

use crate::support::*;
use nix::sys::signal::{SIGKILL, SIGTERM};

const NO_ROOM: &str = "the scheduler's disk has too little room";
const LINE: &str = "0123456789012345678901234567890123456789012345678901234567890123456789";

fn on_small_disk() -> Cluster {
    let mut cluster = Builder::default().scheduler(&["--http=127.0.0.1:0"]).start(1);
    cluster.add_user("ada");
    cluster.move_scheduler_to_disk("size=200m,nr_inodes=20000");
    cluster.wait_node(0, "ready");
    wait_for_ballast(&cluster);
    cluster
}

fn wait_for_ballast(cluster: &Cluster) {
    let count = "find . -path './ballast/*' -size +0 | wc -l";
    wait_until("the ballast", || cluster.on_scheduler_disk(count) == "16\n");
}

fn leave_free(cluster: &Cluster, mebibytes: u32) {
    let free = "$(df -m --output=avail . | tail -1)";
    cluster.on_scheduler_disk(&format!("fallocate -l $(({free} - {mebibytes}))M filler"));
}

fn stored_files(cluster: &Cluster) -> String {
    cluster.on_scheduler_disk("find data/ -mindepth 2 -type f")
}

#[track_caller]
fn wait_until_held_up(cluster: &Cluster, job: &str) {
    for question in [&["show", job][..], &["why", job], &["jobs", "--json"]] {
        wait_until("the job to say why it waits", || cluster.ranq(question).ok().contains(NO_ROOM));
    }
}

/// It sends, prints and saves a little.
#[track_caller]
fn run_small_job(cluster: &Cluster, user: &str) -> String {
    let sent = format!("{user} {}\n", ranq_proto::random_hex(8).unwrap()).repeat(5000);
    cluster.write("sent", &sent);
    let script = "cat sent; cat sent sent >$RANQ_OUTPUT/twice";
    let job = cluster.ranq_as(user, &["submit", "--send=sent", "--command", script]).ok();
    let job = job.trim();
    cluster.ranq_as(user, &["wait", job]).ok();
    assert!(cluster.ranq_as(user, &["logs", job]).ok() == sent);
    cluster.ranq_as(user, &["get", job]).ok();
    assert!(cluster.read(&format!("ranq-out/{job}/twice")) == sent.repeat(2));
    job.into()
}

fn cancel_and_remove(cluster: &Cluster, job: &str) {
    cluster.ranq(&["cancel", job]).ok();
    wait_until("the job to end", || !cluster.show(job)["ended_at"].is_null());
    cluster.ranq(&["rm", "--force", job]).ok();
}

#[test]
#[ignore = "needs root; tests/run runs it"]
fn outputs_that_do_not_fit_wait_alone_and_arrive_once_there_is_room() {
    let cluster = on_small_disk();
    let job = cluster.submit("", &format!("yes {LINE} | head -c 300M >$RANQ_OUTPUT/large"));
    wait_until_held_up(&cluster, &job);
    run_small_job(&cluster, "ada");
    run_small_job(&cluster, ADMIN);
    assert_eq!(cluster.show(&job)["state"], "finishing");

    cluster.on_scheduler_disk("mount -o remount,size=500m .");
    cluster.ranq(&["wait", &job]).ok();
    cluster.ranq(&["get", &job]).ok();
    let compare = format!("yes {LINE} | head -c 300M | cmp - ranq-out/{job}/large");
    Started::new(cluster.command("sh").args(["-c", &compare])).finish().ok();
}

#[test]
#[ignore = "needs root; tests/run runs it"]
fn a_log_that_does_not_fit_waits_alone_and_loses_nothing() {
    let mut cluster = on_small_disk();
    let go = cluster.at("go");
    let script = format!("yes {LINE} | head -c 220M; until [ -e {go} ]; do sleep .1; done");
    let job = cluster.submit("", &script);
    wait_until_held_up(&cluster, &job);
    assert_eq!(cluster.show(&job)["state"], "running");
    let log = cluster.scheduler().stderr();
    let address = log.split_once("http://").unwrap().1.split_whitespace().next().unwrap();
    let metrics = Started::new(cluster.command("curl").args([
        "--noproxy",
        "*",
        &format!("http://{address}"),
    ]));
    let metrics = metrics.finish().ok();
    assert_has(&metrics, "ranq_jobs_waiting_for_disk 1\n");
    assert_has(&metrics, &format!("ranq_scheduler_disk_size_bytes {}\n", 200 << 20));
    run_small_job(&cluster, ADMIN);

    cluster.write("go", "");
    cluster.stop_scheduler(SIGKILL);
    cluster.start_scheduler();
    wait_until_held_up(&cluster, &job);
    run_small_job(&cluster, "ada");

    cluster.on_scheduler_disk("mount -o remount,size=500m .");
    cluster.ranq(&["wait", &job]).ok();
    let printed = format!("{LINE}\n").repeat((220 << 20) / LINE.len());
    let log = cluster.ranq(&["logs", &job]).ok();
    assert!(log.trim_end() == printed[..220 << 20].trim_end());
}

#[test]
#[ignore = "needs root; tests/run runs it"]
fn a_flood_by_an_array_leaves_room_for_another_user_and_rm_frees_all_of_it() {
    let cluster = on_small_disk();
    let script = "yes | head -c 20M; head -c 20M /dev/urandom >$RANQ_OUTPUT/large";
    let job = cluster.submit("--array=0-5", script);
    wait_until_held_up(&cluster, &job);
    let small = run_small_job(&cluster, "ada");
    cluster.write("large", vec![1; 100 << 20]);
    cluster.run("--send large", "true").fails(125, NO_ROOM);

    cancel_and_remove(&cluster, &job);
    cluster.ranq(&["rm", &small]).ok();
    assert_eq!(stored_files(&cluster), "");
}

#[test]
#[ignore = "needs root; tests/run runs it"]
fn rm_frees_a_partial_upload() {
    let cluster = on_small_disk();
    // What a transfer of the job's output leaves when it breaks off.
    let part = format!("data/blobs/admin/{}.part", ranq_proto::sha256_hex(&vec![0; 190 << 20]));
    cluster.on_scheduler_disk(&format!("mkdir -p data/blobs/admin; head -c 50M /dev/zero >{part}"));
    let job = cluster.submit("", "head -c 190M /dev/zero >$RANQ_OUTPUT/large");
    wait_until_held_up(&cluster, &job);
    assert_has(stored_files(&cluster), &part);
    cancel_and_remove(&cluster, &job);
    assert_eq!(stored_files(&cluster), "");
}

#[test]
#[ignore = "needs root; tests/run runs it"]
fn a_retry_waits_for_room_for_its_list_of_earlier_outputs() {
    let cluster = on_small_disk();
    let job =
        cluster.submit("", "[ -e $RANQ_OUTPUT/model ] || { echo >$RANQ_OUTPUT/model; exit 1; }");
    cluster.ranq(&["wait", &job]).exits(1);
    leave_free(&cluster, 10);
    cluster.ranq(&["retry", &job]).ok();
    wait_until_held_up(&cluster, &job);
    cluster.on_scheduler_disk("rm filler");
    cluster.ranq(&["wait", &job]).ok();
}

#[test]
#[ignore = "needs root; tests/run runs it"]
fn an_array_whose_rows_fill_the_disk_waits_alone_and_frees_them() {
    let mut cluster = Builder::on_sqlite().start(1);
    cluster.move_scheduler_to_disk("size=200m");
    wait_for_ballast(&cluster);
    leave_free(&cluster, 48);
    // So short a log is kept in its task's row.
    let job = cluster.submit("--array=0-999999", "printf %04000d 0");
    let started_when_waiting = || {
        let shown = cluster.show(&job);
        let is_waiting = shown["reason"].as_str()?.contains("no task can start");
        shown["tasks"]["started"].as_u64().filter(|_| is_waiting)
    };
    let before = wait_for("the array to wait", started_when_waiting);
    // SQLite moves its log into the database 4 MiB at a time, so it may be that far past the mark.
    cluster.on_scheduler_disk("truncate --size=-6M filler");
    wait_until("it to go on, and wait again", || started_when_waiting() > Some(before));
    cluster.add_user("ada");
    run_small_job(&cluster, "ada");
    let size =
        || cluster.on_scheduler_disk("find . -name ranq.db -printf %s").parse::<u64>().unwrap();
    let full = size();
    cancel_and_remove(&cluster, &job);
    wait_until("the database to shrink", || {
        cluster.run("", "true").ok();
        size() < full / 4
    });
}

#[test]
#[ignore = "needs root; tests/run runs it"]
fn a_scheduler_whose_disk_something_else_has_filled_starts_and_removes_jobs() {
    let mut cluster = on_small_disk();
    let fill = |cluster: &Cluster| {
        cluster.on_scheduler_disk("cat /dev/zero 2>&1 >>filler | grep -q 'No space'");
    };
    let jobs = [(); 3].map(|()| run_small_job(&cluster, "ada"));
    let running = cluster.submit("", "echo started; sleep 600");
    cluster.wait_lines(&running, 1);

    fill(&cluster);
    if !postgres::is_there() {
        cluster.run("", "true").fails(125, NO_ROOM);
    }
    // Far more commits than the ballast has files, while whatever is freed is taken at once.
    for _ in 0..20 {
        cluster.ranq(&["node", "drain", "n0"]).ok();
        cluster.ranq(&["node", "resume", "n0"]).ok();
        fill(&cluster);
    }
    cluster.ranq(&["rm", &jobs[0]]).ok();
    for (signal, job) in [SIGKILL, SIGTERM].into_iter().zip(&jobs[1..]) {
        cluster.stop_scheduler(signal);
        // The start must write this file, too.
        cluster.on_scheduler_disk("rm ca.pem");
        fill(&cluster);
        cluster.on_scheduler_disk("n=0; while true >inode-$$-$n; do n=$((n + 1)); done");
        cluster.start_scheduler();
        cluster.ranq(&["rm", job]).ok();
    }
    fill(&cluster);
    cancel_and_remove(&cluster, &running);
    assert_eq!(stored_files(&cluster), "");

    cluster.on_scheduler_disk("rm filler; find . -name 'inode-*' -delete");
    wait_for_ballast(&cluster);
    run_small_job(&cluster, "ada");
}
