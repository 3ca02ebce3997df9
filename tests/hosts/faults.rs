use crate::{mpi::open_mpi_4, support::*};
use nix::sys::signal::SIGKILL;

#[test]
#[ignore = "needs root and Open MPI; tests/run runs it"]
fn an_mpi_job_outlives_sigkill_of_the_scheduler_and_then_of_each_agent() {
    for (launch, launcher) in [("mpi", ""), ("leader", "mpirun -np 4")] {
        let mut cluster = Builder::on_hosts().start(2);
        let gates =
            (1..=4).map(|step| format!("wait:/srv/gate-{step}")).collect::<Vec<_>>().join(" ");
        let run = cluster.start(&strs(&open_mpi_4().job(
            "run",
            launch,
            &format!("{launcher} ./steps {gates}"),
        )));
        let open_gate = |cluster: &Cluster, step| {
            (0..2).for_each(|host| drop(cluster.on_host(host, &format!("touch /srv/gate-{step}"))))
        };
        let wait_step =
            |step: usize| wait_until("the next step", || run.stdout().lines().count() == 4 * step);

        wait_step(1);
        cluster.stop_scheduler(SIGKILL);
        open_gate(&cluster, 1);
        cluster.start_scheduler();
        for (agent, step) in [(1, 2), (0, 3)] {
            wait_step(step);
            cluster.kill_agent(agent);
            open_gate(&cluster, step);
            cluster.start_agent(agent);
        }
        open_gate(&cluster, 4);

        let followed = run.finish().ok();
        assert_eq!(sorted_lines(&followed), sorted_lines(&cluster.ranq(&["logs", "1"]).ok()));
        for rank in 0..4 {
            let lines: Vec<_> = followed
                .lines()
                .filter_map(|line| Some(line.split_once(&format!("rank {rank} "))?.1))
                .collect();
            let pid = lines[0].rsplit(' ').next().unwrap();
            assert_eq!(
                lines,
                (1..=4)
                    .map(|step| format!("step {step} sum {} pid {pid}", 4 * step))
                    .collect::<Vec<_>>()
            );
        }
        assert_eq!(cluster.show("1")["attempts"].as_array().unwrap().len(), 1);
    }
}

#[test]
#[ignore = "needs root; tests/run runs it"]
fn a_gang_moves_off_a_host_that_is_cut_off() {
    let cluster = Builder::on_hosts().scheduler(&["--lease", "4s"]).start(3);
    let job = cluster.submit("-N 2", "echo $$; [ $RANQ_ATTEMPT = 2 ] || exec sleep 600");
    let cut_off = sorted_lines(&cluster.wait_lines(&job, 2))[1][4..].to_owned();
    cluster.on_hub("ip link set n1 down");
    assert_eq!(cluster.wait_node(1, "lost")["reason"], "no heartbeat for 10s");
    cluster.ranq(&["wait", &job]).ok();
    assert_eq!(cluster.show(&job)["attempts"][1]["nodes"], serde_json::json!(["n0", "n2"]));
    assert_eq!(process_state(&cut_off), Some('T'));
    cluster.on_hub("ip link set n1 up");
    cluster.wait_node(1, "ready");
    wait_until("the old rank to be killed", || process_state(&cut_off).is_none());
}

/// All that a reboot changes for ranq: the processes and their cgroup are gone, and the boot id is new.
fn reboot(cluster: &mut Cluster, attempt: &str, pids: &str, damage: &str) {
    cluster.kill_agent(0);
    cluster.on_host(0, &format!("kill -9 {pids}"));
    wait_until("the processes to end", || {
        pids.split_whitespace().all(|pid| process_state(pid).is_none())
    });
    let remove_cgroup = format!(
        "note=/srv/ranq/records/{attempt}/cgroup; [ ! -e $note ] || rmdir $(cut -d' ' -f2 $note) || true"
    );
    cluster.on_host(0, &format!("{remove_cgroup}; {damage}; echo second >/srv/boot; mount --bind /srv/boot /proc/sys/kernel/random/boot_id"));
    cluster.start_agent(0);
}

#[test]
#[ignore = "needs root; tests/run runs it"]
fn a_restored_file_that_a_power_cut_has_emptied_does_not_replace_the_good_one() {
    let mut cluster = Builder::on_hosts().start(1);
    let script = "cd $RANQ_OUTPUT; case $RANQ_ATTEMPT in 1) echo good >ck; exit 1;; 2) echo $PPID $$; exec sleep 600;; 3) cat ck; esac";
    let job = cluster.submit("--retries 1", script);
    let pids = cluster.wait_lines(&job, 1);
    reboot(&mut cluster, "1.0.2", &pids, "truncate -s 0 /srv/ranq/jobs/1.0/output/ck");
    cluster.ranq(&["wait", &job]).ok();
    assert_eq!(cluster.ranq(&["logs", &job]).ok(), "good\n");
}

#[test]
#[ignore = "needs root; tests/run runs it"]
fn after_a_reboot_prep_runs_again_and_the_job_resumes_from_its_outputs() {
    let mut cluster = Builder::on_hosts().start(1);
    cluster
        .ranq(&[
            "pool",
            "apply",
            &cluster.write("pool.yaml", "name: default\nprep: echo >>/srv/preps"),
        ])
        .ok();
    let script = "echo $RANQ_ATTEMPT >>$RANQ_OUTPUT/ck; echo $PPID $$; [ $RANQ_ATTEMPT = 2 ] || exec sleep 600";
    let job = cluster.submit("", script);
    let pids = cluster.wait_lines(&job, 1);

    reboot(&mut cluster, "1.0.1", &pids, "true");
    cluster.ranq(&["wait", &job]).ok();
    assert_eq!(cluster.show(&job)["attempts"][0]["reason"], "node n0 was rebooted");
    cluster.ranq(&["get", &job]).ok();
    assert_eq!(cluster.read("ranq-out/1/ck"), "1\n2\n");
    assert_eq!(cluster.on_host(0, "cat /srv/preps"), "\n\n");
}

#[test]
#[ignore = "needs root; tests/run runs it"]
fn a_full_disk_on_a_node_costs_some_log_but_not_the_job() {
    let cluster = Builder::on_hosts().start(1);
    cluster.on_host(0, "mount -t tmpfs -o size=2M,mode=711 tmpfs /srv/ranq/jobs");
    let script = "cat /dev/zero >filler 2>/dev/null; head -c 1M /dev/zero; rm filler; seq 100000; echo 1 >$RANQ_OUTPUT/f";
    let ran = cluster.run("--to out", script).exits(0);
    assert_has(ran.stderr, "some log data was lost on n0: No space left on device");
    assert!(
        ran.stdout.contains(" bytes of log were cut here]\n") && ran.stdout.ends_with("\n100000\n")
    );
    assert_eq!(cluster.read("out/f"), "1\n");
}

#[test]
#[ignore = "needs root; tests/run runs it"]
fn a_full_disk_takes_the_node_out_until_there_is_room() {
    let cluster = Builder::on_hosts().agents(&["--check-interval=200ms"]).start(1);
    cluster.on_host(0, "mount -o remount,size=64M /srv; cat /dev/zero >/srv/filler || true");
    assert_has(
        cluster.wait_node(0, "unhealthy")["reason"].to_string(),
        "the disk for jobs is full",
    );
    cluster.on_host(0, "rm /srv/filler");
    assert_eq!(cluster.run("", "echo room").ok(), "room\n");
}

#[test]
#[ignore = "needs root; tests/run runs it"]
fn a_disk_that_fills_before_the_node_notices_costs_a_starting_job_no_retry() {
    let cluster = Builder::on_hosts().agents(&["--check-interval=1h"]).start(2);
    let fill = "mount -t tmpfs -o size=1M,mode=711 tmpfs /srv/ranq/jobs; cat /dev/zero >/srv/ranq/jobs/filler || true";
    cluster.on_host(0, fill);
    assert_eq!(cluster.run("", "echo $RANQ_NODE").ok(), "n1\n");
    assert_has(
        cluster.show("1")["attempts"][0]["reason"].to_string(),
        "node n0 could not set the job up",
    );
}

#[test]
#[ignore = "needs root and Open MPI; tests/run runs it"]
fn an_mpirun_that_gives_up_quietly_after_a_pause_costs_no_retry() {
    let mut cluster = Builder::on_hosts().scheduler(&["--lease=4s"]).start(1);
    let quitter = r#"[ "$RANQ_ATTEMPT" = 1 ] && [ $# -gt 1 ] || exec mpirun.openmpi "$@"
                     trap 'exit 0' CONT; echo $$ >/srv/drop/pid; while :; do sleep .05; done"#;
    cluster.add_program("mpirun", quitter);
    cluster.on_hub("chmod 711 .");
    let job = cluster.submit("--launch=mpi", "true");
    let pid = wait_for("mpirun", || {
        Some(cluster.on_host(0, "cat /srv/drop/pid || true")).filter(|pid| !pid.is_empty())
    });
    cluster.stop_scheduler(SIGKILL);
    wait_until("the pause", || process_state(&pid) == Some('T'));
    cluster.start_scheduler();
    cluster.ranq(&["wait", &job]).ok();
    assert_eq!(cluster.show(&job)["attempts"].as_array().unwrap().len(), 2);
}

#[test]
#[ignore = "needs root; tests/run runs it"]
fn on_a_full_disk_a_fatal_xid_is_not_forgotten_and_no_folder_is_leaked() {
    let devices = [Devices::new(1)];
    let mut cluster = Builder::on_hosts().devices(&devices).start(1);
    let job = cluster.submit(
        "",
        "echo result >$RANQ_OUTPUT/f; echo up; until [ -e /srv/drop/go ]; do sleep .05; done",
    );
    cluster.wait_lines(&job, 1);
    cluster.on_host(0, "mount -o remount,size=64M /srv; cat /dev/zero >/srv/filler || true");
    devices[0].set("xids.1", 79);
    let has_xid = |cluster: &Cluster| {
        cluster.wait_node(0, "unhealthy")["findings"].to_string().contains("Xid 79")
    };
    wait_until("the Xid", || has_xid(&cluster));
    let before = cluster.on_host(0, "cat /srv/ranq/health.json; touch /srv/drop/go");
    cluster.ranq(&["wait", &job]).ok();
    wait_until("the job's folder to go", || cluster.on_host(0, "ls /srv/ranq/jobs").is_empty());

    cluster.on_host(0, "rm /srv/filler");
    wait_until("the node to store it", || {
        cluster.on_host(0, "cat /srv/ranq/health.json") != before
    });
    cluster.kill_agent(0);
    cluster.wait_node(0, "lost");
    cluster.start_agent(0);
    assert!(has_xid(&cluster));
}
