//! Files pass between a gang's nodes, and stay on a node for the next job.

use crate::support::*;
use nix::sys::signal::Signal;

const MIB: u64 = 1 << 20;
const CHECK: &str = "sha256sum --quiet -c data/sums";

/// Makes the folder `data`, with one large file and many small ones, and returns its size.
fn make_data(cluster: &Cluster, large_mib: u64, small_files: u64) -> u64 {
    cluster.on_hub(&format!(
        "mkdir data; head -c {large_mib}M /dev/urandom >data/large
         head -c {}K /dev/urandom | split -a4 -b8K - data/small-
         sha256sum data/* >sums; mv sums data",
        small_files * 8
    ));
    large_mib * MIB + small_files * 8192
}

/// All that has left the scheduler's machine for the nodes.
fn bytes_sent(cluster: &Cluster) -> u64 {
    cluster.on_hub("awk '$1 == \"hub:\" { print $10 }' /proc/net/dev").trim().parse().unwrap()
}

fn copies_during(cluster: &Cluster, bytes: u64, work: impl FnOnce()) -> f64 {
    let before = bytes_sent(cluster);
    work();
    (bytes_sent(cluster) - before) as f64 / bytes as f64
}

#[track_caller]
fn assert_within(copies: f64, expected: std::ops::Range<f64>) {
    assert!(expected.contains(&copies), "{copies} copies left the scheduler");
}

#[track_caller]
fn assert_passes_at_once(cluster: &Cluster, job: &str) {
    cluster.ranq(&["wait", job]).ok();
    assert_eq!(cluster.show(job)["attempts"].as_array().unwrap().len(), 1);
}

#[test]
#[ignore = "needs root; tests/run runs it"]
fn a_send_leaves_the_scheduler_once_and_the_next_job_fetches_nothing() {
    let cluster = Builder::on_hosts().start(4);
    let bytes = make_data(&cluster, 8, 500);
    let spoil = format!("{CHECK} && echo spoilt | dd of=data/large conv=notrunc status=none");
    let run = || drop(cluster.run("-N4 --send=data", &spoil).ok());
    assert_within(copies_during(&cluster, bytes, run), 1.0..2.0);
    assert_within(copies_during(&cluster, bytes, run), 0.0..0.05);
    // The ports are open only while a gang fetches.
    wait_until("the ports to close", || cluster.on_host(3, "ss -Hltn 'sport >= 61000'").is_empty());
}

#[test]
#[ignore = "needs root; tests/run runs it"]
fn a_restored_checkpoint_leaves_the_scheduler_once() {
    let cluster = Builder::on_hosts().start(4);
    let script =
        "cd $RANQ_OUTPUT; [ $RANQ_ATTEMPT = 1 ] || exec sha256sum -c sum-0 sum-1 sum-2 sum-3
        trap '' TERM; head -c 6M /dev/urandom >shard-$RANK; sha256sum shard-$RANK >sum-$RANK
        touch ../work/saved-$RANK; until [ -e /srv/drop/fail ]; do sleep .05; done; exit 1";
    let job = cluster.submit("-N4 --retries=1", script);
    let has_saved =
        |host| cluster.on_host(host, "ls /srv/ranq/jobs/*/work || true").contains("saved");
    wait_until("the checkpoint", || (0..4).all(has_saved));
    let retry = || {
        (0..4).for_each(|host| drop(cluster.on_host(host, "touch /srv/drop/fail")));
        cluster.ranq(&["wait", &job]).ok();
    };
    // Alone, each node would fetch the three shards of the others.
    assert_within(copies_during(&cluster, 24 * MIB, retry), 0.5..2.0);
}

#[test]
#[ignore = "needs root; tests/run runs it"]
fn a_spare_and_the_survivors_share_what_they_fetch_ahead() {
    let mut cluster = Builder::on_hosts().scheduler(&["--lease=12s"]).start(5);
    let script =
        "cd $RANQ_OUTPUT; [ $RANQ_ATTEMPT = 1 ] || exec sha256sum -c sum-0 sum-1 sum-2 sum-3
        head -c 6M /dev/urandom >shard-$RANK; sha256sum shard-$RANK >sum-$RANK; sleep 600";
    let job = cluster.submit("-N4", script);
    wait_until("a save point", || cluster.show(&job)["save_point"]["files"] == 8);
    cluster.destroy_host(1);
    cluster.take_agent(1).finish();
    let retry = || drop(cluster.ranq(&["wait", &job]).ok());
    assert_within(copies_during(&cluster, 24 * MIB, retry), 0.25..2.0);
}

#[test]
#[ignore = "needs root and nftables; tests/run runs it"]
fn nodes_that_cannot_reach_each_other_fetch_from_the_scheduler() {
    let host_setup =
        "nft 'add table ip wall; add chain ip wall in { type filter hook input priority 0; }
        add rule ip wall in iifname eth0 ip saddr != 198.51.100.1 drop'";
    let cluster = Builder { host_setup, ..Builder::on_hosts() }.start(3);
    let bytes = make_data(&cluster, 12, 1);
    let run = || assert_passes_at_once(&cluster, &cluster.submit("-N3 --send=data", CHECK));
    assert_within(copies_during(&cluster, bytes, run), 3.0..3.5);
}

#[test]
#[ignore = "needs root; tests/run runs it"]
fn a_node_or_the_scheduler_may_die_midway() {
    let mut cluster = Builder::on_hosts().start(4);
    let bytes = make_data(&cluster, 40, 1);
    let shape = "tc qdisc replace dev hub root tbf rate 16mbit burst 64kb latency 20ms";
    cluster.on_hub(shape);
    let (before, job) = (bytes_sent(&cluster), cluster.submit("-N4 --send=data", CHECK));
    let wait_for_part = |cluster: &Cluster, host, mib| {
        let find = format!("find /srv/ranq/jobs -name '*.part' -size +{mib}M || true");
        wait_until("a part of the file", || !cluster.on_host(host, &find).is_empty());
    };
    // The last node has a part while the first still lacks the whole.
    wait_for_part(&cluster, 3, 1);
    cluster.kill_agent(1);
    wait_for_part(&cluster, 3, 4);
    cluster.stop_scheduler(Signal::SIGKILL);
    cluster.on_hub("tc qdisc delete dev hub root");
    cluster.start_scheduler();
    cluster.start_agent(1);
    assert_passes_at_once(&cluster, &job);
    assert_within((bytes_sent(&cluster) - before) as f64 / bytes as f64, 1.0..2.0);
}

#[test]
#[ignore = "needs root; tests/run runs it"]
fn a_sweeps_files_arrive_once_for_each_user_and_are_checked_at_each_use() {
    let cluster = Builder::on_hosts().start(1);
    let bytes = make_data(&cluster, 8, 10);
    let sweep = || drop(cluster.run("--array=1-12 --cpus=1 --send=data", CHECK).ok());
    assert_within(copies_during(&cluster, bytes, sweep), 1.0..1.5);

    cluster.add_user("ada");
    let hers = |script| cluster.ranq_as("ada", &["run", "--send=data", "--command", script]);
    assert_within(copies_during(&cluster, bytes, || drop(hers(CHECK).ok())), 1.0..1.5);
    hers("ls /srv/ranq/user-caches/fetched").fails(2, "Permission denied");

    let damage = "for it in /srv/ranq/user-caches/fetched/*/*; do
        echo damaged | dd of=$it conv=notrunc status=none; done";
    cluster.on_host(0, damage);
    assert_within(copies_during(&cluster, bytes, || drop(hers(CHECK).ok())), 1.0..1.5);
    assert_within(copies_during(&cluster, bytes, || drop(hers(CHECK).ok())), 0.0..0.05);
}

#[test]
#[ignore = "needs root; tests/run runs it"]
fn kept_files_are_bounded_give_way_first_and_are_not_in_an_image() {
    let host_setup = "mkdir /srv/ranq; mount -t tmpfs -o size=100M,mode=755 tmpfs /srv/ranq";
    let mut cluster =
        Builder { host_setup, ..Builder::on_hosts() }.agents(&["--check-interval=200ms"]).start(1);
    let kept = |cluster: &Cluster| {
        cluster.on_host(0, "cd /srv/ranq/user-caches; find . -size +1M -exec head -qc1 {} +")
    };
    let send = |cluster: &Cluster, letter: &str| {
        cluster.write("file", letter.repeat(3 << 20));
        cluster.run("--send=file", "true").ok();
    };
    ["a", "b", "c", "a", "d"].into_iter().for_each(|letter| send(&cluster, letter));
    let left = kept(&cluster);
    assert!(left.len() <= 3 && left.contains('a') && left.contains('d'), "{left}");

    cluster.run("", "yes | head -c 2M >$RANQ_CACHE/own").ok();
    let fill =
        "head -c $(($(df --output=avail /srv/ranq | tail -1) - 5000))K /dev/zero >/srv/ranq/other";
    wait_until("the jobs' folders to go", || cluster.on_host(0, "ls /srv/ranq/jobs").is_empty());
    cluster.on_host(0, fill);
    wait_until("the eviction", || kept(&cluster).len() < left.len());
    assert_has(kept(&cluster), "y");

    cluster.on_host(0, "rm /srv/ranq/other");
    send(&cluster, "e");
    assert_has(kept(&cluster), "e");
    cluster.kill_agent(0);
    let generalize = "agent generalize --state /srv/ranq --token-file /srv/none --discard-jobs";
    cluster.on_host(0, &format!("{RANQ} {generalize}"));
    assert_eq!(cluster.on_host(0, "find /srv/ranq -size +1M"), "");
}
