use crate::support::*;
use std::process::Stdio;

fn bytes_under(path: std::path::PathBuf) -> u64 {
    let entries = std::fs::read_dir(path).into_iter().flatten().flatten();
    entries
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
