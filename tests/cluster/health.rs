use crate::support::*;
use serde_json::json;

const GPU_LOST: u8 = 15;
const VERSION_MISMATCH: u8 = 18;
const FIRST_TRY_WAITS: &str = "echo $RANQ_NODE; [ $RANQ_ATTEMPT != 1 ] || exec sleep 600";

fn wait_reason(cluster: &Cluster, node: usize, words: &str) {
    wait_until(words, || {
        cluster.wait_node(node, "unhealthy")["reason"].as_str().unwrap().contains(words)
    });
}

#[test]
fn each_fault_takes_the_node_out_and_its_end_brings_the_node_back() {
    let devices = [Devices::new(4).with_fabric("4: ACTIVE", "0x800b")];
    let cluster = Builder::default().devices(&devices).agents(&["--probe-timeout=3s"]).start(1);
    let port = |file| format!("sys/class/infiniband/mlx5_1/ports/1/{file}");
    for (file, broken, mended, words) in [
        ("count", "3", "4", "GPU-4 went missing"),
        ("error.2", &*GPU_LOST.to_string(), "0", "GPU-2: has fallen off the bus"),
        ("init", &*VERSION_MISMATCH.to_string(), "0", "version mismatch"),
        ("hang", "1", "0", "the GPU driver hangs"),
        ("ecc.1", "2", "0", "GPU-1: 2 new uncorrected ECC errors"),
        ("remap.3", "1", "0", "GPU-3: a memory row waits to be remapped"),
        (&port("state"), "1: DOWN", "4: ACTIVE", "port mlx5_1:1 is down"),
        (&port("rate"), "50 Gb/sec (1X HDR)", "200 Gb/sec (4X HDR)", "runs at 50 Gb/s, not 200"),
    ] {
        devices[0].set(file, broken);
        wait_reason(&cluster, 0, words);
        assert!(cluster.wait_node(0, "unhealthy")["gpus"].as_array().unwrap().len() >= 3);
        assert!(cluster.processes().len() <= 4, "probes pile up");
        devices[0].set(file, mended);
        cluster.wait_node(0, "ready");
    }
    devices[0].set(&port("counters/link_downed"), 9);
    wait_reason(&cluster, 0, "is flapping");
    assert!(!cluster.scheduler().stderr().contains("is lost"));
}

#[test]
fn a_fault_outlives_the_agent_and_recovery_undoes_no_drain() {
    let devices = [Devices::new(4)];
    let mut cluster = Builder::default().devices(&devices).start(1);
    wait_until("the GPUs to be remembered", || {
        std::fs::read_to_string(cluster.path("n0/health.json"))
            .is_ok_and(|json| json.contains("GPU-4"))
    });
    cluster.kill_agent(0);
    devices[0].set("count", 3);
    cluster.start_agent(0);
    wait_reason(&cluster, 0, "GPU-4 went missing");
    cluster.ranq(&["node", "reset", "n0"]).ok();
    cluster.wait_node(0, "ready");

    cluster
        .ranq(&["pool", "apply", &cluster.write("pool.yaml", "name: default\nexpect: {gpus: 4}")])
        .ok();
    wait_reason(&cluster, 0, "it has 3 GPUs, and its pool expects 4");
    cluster.ranq(&["node", "drain", "n0"]).ok();
    devices[0].set("count", 4);
    wait_until("the recovery", || cluster.wait_node(0, "drained")["findings"] == json!([]));
}

#[test]
fn a_programs_xids_are_noted_and_a_fatal_one_moves_only_the_job_that_it_hurt() {
    let devices = [Devices::new(2), Devices::new(2)];
    let cluster = Builder::default().devices(&devices).start(2);
    let [hurt, spared] = [(); 2].map(|()| cluster.submit("--gpus 1", FIRST_TRY_WAITS));
    assert_eq!([cluster.wait_lines(&hurt, 1), cluster.wait_lines(&spared, 1)], ["n0\n"; 2]);
    devices[0].set("xids.1", format!("13\n31\n43{}", "\n45".repeat(5000)));
    wait_until("the notes", || {
        cluster.show(&hurt)["warnings"]
            .to_string()
            .contains("GPU-1 reported Xid 45 (clean-up after a kill or an error) 5000 times")
    });
    assert_eq!(cluster.show(&spared)["warnings"], json!([]));
    cluster.wait_node(0, "ready");

    devices[0].set("xids.1", 79);
    cluster.ranq(&["wait", &hurt]).ok();
    assert_eq!(
        cluster.show(&hurt)["attempts"][0]["reason"],
        "node n0 broke: GPU-1: Xid 79 (fallen off the bus)"
    );
    assert_eq!(cluster.ranq(&["logs", &hurt]).ok(), "n1\n");
    cluster.wait_node(0, "unhealthy");
    assert_eq!(cluster.show(&spared)["state"], "running");
}

#[test]
fn a_job_that_dies_before_the_fault_is_seen_is_not_blamed() {
    let devices = [Devices::new(1), Devices::new(1)];
    let mut builder = Builder::default().devices(&devices);
    builder.each_agent.insert(0, [devices[0].flags(), vec!["--check-interval=1h".into()]].concat());
    let cluster = builder.start(2);
    cluster.run("--gpus 1", "exit 3").exits(3);

    let ecc = devices[0].path("ecc.1").display().to_string();
    let ran =
        cluster.run("--gpus 1", &format!("[ $RANQ_NODE = n1 ] || {{ echo 1 >{ecc}; exit 3; }}"));
    ran.fails(0, "retried: node n0 broke: GPU-1: 1 new uncorrected ECC error");
}

#[test]
fn a_port_that_stays_down_moves_the_gang() {
    let devices = [(); 3].map(|()| Devices::new(0).with_fabric("4: ACTIVE", "0x800b"));
    let cluster = Builder::default().devices(&devices).start(3);
    let job = cluster.submit("-N 2 --fabric ib", FIRST_TRY_WAITS);
    cluster.wait_lines(&job, 2);
    devices[1].set_port("mlx5_1", "state", "1: DOWN");
    cluster.ranq(&["wait", &job]).fails(0, "node n1 broke: port mlx5_1:1 is down");
    assert_eq!(cluster.show(&job)["attempts"][1]["nodes"], json!(["n0", "n2"]));
}

#[test]
fn a_pools_scripts_take_a_node_out_and_a_spare_is_used() {
    let cluster = Builder::default().agents(&["--check-interval=200ms"]).start(3);
    let check = |name: &str| {
        format!("name: {name}, command: 'echo too slow; test ! -e {}$RANQ_NODE'", cluster.at(name))
    };
    let pool = format!(
        "name: default\nchecks:\n- {{{}, every: 100ms}}\n- {{{}, before: job}}",
        check("often"),
        check("burn")
    );
    cluster.ranq(&["pool", "apply", &cluster.write("pool.yaml", pool), "--wait"]).ok();
    (0..3).for_each(|node| drop(cluster.wait_node(node, "ready")));
    cluster.write("oftenn0", "");
    cluster.write("burnn1", "");
    wait_reason(&cluster, 0, "check often exited with code 1: too slow");
    std::fs::remove_file(cluster.path("oftenn0")).unwrap();
    (0..3).for_each(|node| drop(cluster.wait_node(node, "ready")));

    let ran = cluster.run("-N 2", "echo $RANQ_NODE").exits(0);
    assert_eq!(sorted_lines(&ran.stdout), ["[0] n0", "[1] n2"]);
    assert_has(ran.stderr, "node n1 was set aside: check burn exited with code 1: too slow");
    cluster.wait_node(1, "unhealthy");
    std::fs::remove_file(cluster.path("burnn1")).unwrap();
    cluster.wait_node(1, "ready");

    let hanging =
        "name: default\nchecks: [{name: stuck, command: sleep 600, every: 1h, time_limit: 200ms}]";
    cluster.ranq(&["pool", "apply", &cluster.write("pool.yaml", hanging)]).ok();
    wait_reason(&cluster, 0, "check stuck timed out at 200ms");
    let vague = cluster.write("pool.yaml", "name: default\nchecks: [{name: a, command: b}]");
    cluster.ranq(&["pool", "apply", &vague]).fails(2, "say when it runs");
}

#[test]
fn a_driver_that_goes_away_stops_no_job_and_an_xid_before_a_hang_is_not_lost() {
    let devices = [Devices::new(1)];
    let cluster = Builder::default().devices(&devices).agents(&["--probe-timeout=3s"]).start(1);
    let job = cluster.submit("--gpus 1", FIRST_TRY_WAITS);
    cluster.wait_lines(&job, 1);
    std::fs::rename(devices[0].nvml_path(), cluster.path("away")).unwrap();
    wait_reason(&cluster, 0, "the GPU driver or its library has gone");
    std::fs::rename(cluster.path("away"), devices[0].nvml_path()).unwrap();
    cluster.wait_node(0, "ready");
    assert_eq!(cluster.show(&job)["attempts"][0]["state"], "running");

    devices[0].set("xids.1", "119\n-1");
    wait_reason(&cluster, 0, "the GPU driver hangs");
    devices[0].set("hang", 0);
    wait_until("the hang to pass", || {
        cluster.wait_node(0, "unhealthy")["reason"] == "GPU-1: Xid 119 (firmware error)"
    });
}

#[test]
fn a_sysfs_read_that_hangs_costs_no_heartbeat() {
    let devices = [Devices::new(0).with_fabric("4: ACTIVE", "0x800b")];
    let cluster = Builder::default().devices(&devices).agents(&["--probe-timeout=3s"]).start(1);
    let (fifo, link) = (
        cluster.path("fifo"),
        devices[0].path("sys/class/infiniband/mlx5_1/ports/1/counters/stuck"),
    );
    nix::unistd::mkfifo(&fifo, nix::sys::stat::Mode::S_IRWXU).unwrap();
    std::os::unix::fs::symlink(&fifo, &link).unwrap();
    wait_reason(&cluster, 0, "reading sysfs, the disk for jobs or");
    std::fs::remove_file(link).unwrap();
    std::fs::write(fifo, "0").unwrap();
    cluster.wait_node(0, "ready");
    assert!(!cluster.scheduler().stderr().contains("is lost"));
}
