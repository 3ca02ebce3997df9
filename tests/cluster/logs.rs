use crate::{
    grpc::{Caller, block_on},
    support::*,
};
use futures_util::TryStreamExt;
use ranq_proto::v1::ReadLogsRequest;
use std::process::Stdio;

/// Without the times of the lines.
fn bytes_under(path: std::path::PathBuf) -> u64 {
    let entries = std::fs::read_dir(path).into_iter().flatten().flatten();
    entries
        .filter(|entry| !entry.file_name().to_string_lossy().contains("-times."))
        .map(|entry| {
            if entry.path().is_dir() {
                bytes_under(entry.path())
            } else {
                entry.metadata().map_or(0, |file| file.len())
            }
        })
        .sum()
}

#[test]
fn one_ranks_log_is_exact_on_both_channels() {
    let cluster = Cluster::new(2);
    let data: Vec<u8> =
        (0..5_000_000u32).map(|at| (at.wrapping_mul(2_654_435_761) >> 24) as u8).collect();
    cluster.write("data", &data);
    let script = "cat data; printf 'a\\r' >/dev/stderr; printf b >/dev/stderr";
    assert!(cluster.run("--send data", script).exits(0).bytes == data);
    let job = cluster.submit("-N 2 --send data", script);
    let followed = cluster.ranq(&["logs", &job, "-f", "--rank", "1"]).exits(0);
    assert!(followed.bytes == data);
    assert_eq!(followed.stderr, "a\rb");
    cluster.ranq(&["logs", &job, "--rank", "2"]).fails(2, "has no rank 2; its last is 1");
    cluster.ranq(&["logs", &job, "--attempt", "2"]).fails(2, "the job has had 1 attempt");
}

#[test]
fn past_the_limit_the_start_and_the_end_are_kept_and_the_cut_is_marked() {
    let cluster = Builder::default().scheduler(&["--log-limit", "1M"]).start(1);
    let job = cluster.submit("", "seq 1000000");
    cluster.ranq(&["wait", &job]).ok();
    let whole: String = (1..=1_000_000).map(|number| format!("{number}\n")).collect();
    let log = cluster.ranq(&["logs", &job]).ok();
    let (start, rest) = log.split_once("\n[ranq: ").unwrap();
    let (cut, end) = rest.split_once(" bytes of log were cut here]\n").unwrap();
    assert!(whole.starts_with(start) && whole.ends_with(end));
    assert_eq!(
        (start.len(), start.len() + cut.parse::<usize>().unwrap() + end.len()),
        (128 << 10, whole.len())
    );
    assert!((896 << 10..=1 << 20).contains(&bytes_under(cluster.path("scheduler/data/logs"))));
}

#[test]
fn a_flood_with_a_follower_that_never_reads_holds_up_nothing() {
    let cluster = Builder::default().scheduler(&["--log-limit", "4M"]).start(1);
    let job = cluster.submit("", "yes | head -c 200M; echo done >&2; yes");
    let mut follower = cluster
        .client("scheduler/admin.yaml", &["logs", "-f", &job])
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    wait_until("200 MiB of log", || cluster.ranq(&["logs", &job]).stderr == "done\n");
    assert_eq!(cluster.run("", "echo alive").ok(), "alive\n");
    cluster.ranq(&["cancel", &job]).ok();
    cluster.ranq(&["wait", &job]).exits(130);
    assert!(bytes_under(cluster.path("scheduler/data/logs")) <= (4 << 20) + 100);
    assert!(!cluster.scheduler().stderr().contains("is lost"));

    drop(follower.stdout.take());
    assert_eq!(follower.wait().unwrap().code(), Some(141));
}

#[test]
fn ranks_come_in_order_of_time_and_from_where_they_are_asked_for() {
    let cluster = Cluster::new(2);
    // A rank prints each number that it is given, and the test waits to see that before the next.
    let script = format!(
        "seq 1000 1999 >&2; n=$RANK; while [ $n -lt 6 ]; do
            until [ -e {}/$n ]; do sleep 0.02; done; echo line $n; n=$((n + 2))
        done",
        cluster.at("turns")
    );
    cluster.write("turns/0", "");
    let job = cluster.submit("-N 2", &script);
    let mut follower = None;
    for turn in 1..=5 {
        cluster.wait_lines(&job, turn);
        if turn == 4 {
            let started = cluster.start(&["logs", "-f", "--tail", "1", &job]);
            wait_until("the follower", || started.stdout().lines().count() == 2);
            follower = Some(started);
        }
        cluster.write(&format!("turns/{turn}"), "");
    }
    cluster.ranq(&["wait", &job]).ok();
    let lines = |from: u32| String::from_iter((from..6).map(|n| format!("[{}] line {n}\n", n % 2)));
    assert_eq!(cluster.ranq(&["logs", &job]).ok(), lines(0));
    assert_eq!(follower.unwrap().finish().ok(), lines(2));
    let tail = cluster.ranq(&["logs", &job, "--tail", "2"]).exits(0);
    assert_eq!(tail.stdout, lines(2));
    assert_eq!(sorted_lines(&tail.stderr), ["[0] 1998", "[0] 1999", "[1] 1998", "[1] 1999"]);
    assert_eq!(cluster.ranq(&["logs", &job, "--since", "1h"]).ok(), lines(0));
    assert_eq!(cluster.ranq(&["logs", &job, "--since", "0"]).ok(), "");

    let stamped = cluster.ranq(&["logs", &job, "--timestamps"]).ok();
    let (times, texts): (Vec<_>, String) =
        stamped.split_inclusive('\n').map(|it| it.split_at(24)).unzip();
    assert_eq!(texts, lines(0));
    assert!(times.is_sorted() && times[0] < times[5] && times[0].starts_with("20"), "{stamped}");
    let since_the_fourth = block_on(async {
        let mut jobs = Caller::admin(&cluster).connection.jobs();
        let mut read = async |since| {
            let request = ReadLogsRequest { job: 1, timestamps: true, since, ..Default::default() };
            let chunks = jobs.read_logs(request).await.unwrap().into_inner();
            chunks.try_collect::<Vec<_>>().await.unwrap()
        };
        let fourth = read(None).await.into_iter().find(|chunk| chunk.data == b"line 3\n");
        Vec::from_iter(read(fourth.unwrap().written_at).await.into_iter().flat_map(|it| it.data))
    });
    assert_eq!(since_the_fourth, b"line 3\nline 4\nline 5\n");
}

#[test]
fn a_short_log_has_a_tail_and_a_time_too() {
    let cluster = Cluster::new(1);
    cluster.run("", "seq 3").ok();
    let last = cluster.ranq(&["logs", "1", "-n", "1", "-t"]).ok();
    assert!(last.starts_with("20") && last.ends_with(" 3\n") && last.len() == 26, "{last}");
    assert_eq!(cluster.ranq(&["logs", "1", "--tail", "0"]).ok(), "");
}
