//! A node's own troubles, which are not the fault of the job that meets them.

use crate::support::*;
use nix::sys::signal::SIGKILL;

#[test]
#[ignore = "needs root; tests/run runs it"]
fn the_job_that_fills_the_disk_is_named_and_its_victim_is_retried_for_free() {
    let host_setup = "mkdir /srv/ranq; mount -t tmpfs -o size=64M,mode=755 tmpfs /srv/ranq";
    let cluster = Builder { host_setup, ..Builder::on_hosts() }.start(1);
    cluster.add_user("ada");
    cluster.add_user("bob");
    let wait = |file| format!("echo up; until [ -e /srv/drop/{file} ]; do sleep .05; done");
    let hers = format!("{}; head -c 4M /dev/zero >$RANQ_OUTPUT/model", wait("save"));
    cluster.ranq_as("ada", &["submit", "--command", &hers]).ok();
    cluster.wait_lines("1", 1);
    let his = format!("cat /dev/zero >/tmp/junk; {}", wait("end"));
    cluster.ranq_as("bob", &["submit", "--command", &his]).ok();
    assert_has(
        cluster.wait_node(0, "unhealthy")["reason"].to_string(),
        "is free, and job 2 holds 6",
    );

    cluster.on_host(0, "touch /srv/drop/save");
    wait_until("her failure", || cluster.show("1")["state"] == "queued");
    let reason = cluster.show("1")["attempts"][0]["reason"].to_string();
    assert_has(reason, "node n0 had a full disk when the job failed: job 2 holds 6");
    cluster.on_host(0, "touch /srv/drop/end");
    cluster.ranq(&["wait", "1"]).exits(0);

    // A job that fills it has only itself to blame.
    for place in ["/tmp", "$RANQ_CACHE"] {
        let own = cluster.run("", &format!("cat /dev/zero >{place}/junk")).exits(1);
        assert!(!own.stderr.contains("retried"), "{}", own.stderr);
        cluster.wait_node(0, "ready");
    }
}

#[test]
#[ignore = "needs root; tests/run runs it"]
fn a_node_that_could_run_no_job_says_so_as_doctor_does() {
    let host_setup = "mkdir /srv/ranq; mount -t tmpfs -o mode=755 tmpfs /srv/ranq";
    let cluster =
        Builder { host_setup, ..Builder::on_hosts() }.agents(&["--check-interval=200ms"]).start(1);
    for (harm, mend, words) in [
        (
            "mount -o remount,noexec /srv/ranq",
            "mount -o remount,exec /srv/ranq",
            "is mounted noexec",
        ),
        (
            "mount --bind -o ro /srv/ranq/jobs /srv/ranq/jobs",
            "umount /srv/ranq/jobs",
            "is mounted read-only",
        ),
        ("chmod o-x /srv", "chmod o+x /srv", "cannot pass through /srv,"),
    ] {
        cluster.on_host(0, harm);
        assert_has(cluster.wait_node(0, "unhealthy")["reason"].to_string(), words);
        let doctor = Started::new(cluster.host_command(0, RANQ).args([
            "agent",
            "doctor",
            "--state=/srv/ranq",
        ]));
        assert_has(doctor.finish().exits(1).stdout, words);
        cluster.on_host(0, mend);
        cluster.wait_node(0, "ready");
    }
}

#[test]
#[ignore = "needs root; tests/run runs it"]
fn a_process_whose_environment_cannot_be_read_costs_no_heartbeat() {
    let cluster =
        Builder { host_setup: "mount -t tmpfs tmpfs /sys/fs/cgroup", ..Builder::on_hosts() }
            .start(1);
    let stuck = Started::new(cluster.host_command(0, "sh").args(["-c", "echo $$; exec sleep 600"]));
    wait_until("its pid", || stuck.stdout().ends_with('\n'));
    // To read a FIFO that nobody writes hangs, as the file does while its process is stuck in a driver.
    let environment = format!("/proc/{}/environ", stuck.stdout().trim());
    cluster.on_host(0, &format!("mkfifo /srv/fifo; mount --bind /srv/fifo {environment}"));
    let job = cluster.submit("", "[ $RANQ_ATTEMPT = 2 ] || { echo $PPID $$; exec sleep 600; }");
    let pids = cluster.wait_lines(&job, 1);
    let (supervisor, rank) = pids.split_once(' ').unwrap();
    cluster.signal_on(0, supervisor.parse().unwrap(), SIGKILL);
    wait_until("the attempt's end", || cluster.show(&job)["attempts"][0]["state"] == "failed");
    assert_eq!(process_state(rank), None);
    assert!(!cluster.scheduler().stderr().contains("is lost"));
    cluster.on_host(0, &format!("umount -l {environment}"));
    cluster.ranq(&["wait", &job]).exits(0);
}
