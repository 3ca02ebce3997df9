use crate::support::*;
use serde_json::Value;

/// The status and the body; 0 if nothing listens yet.
pub fn get(address: &str, path: &str) -> (u16, String) {
    let reply = web::try_send(address, &format!("GET {path} HTTP/1.0"), "");
    reply.map(|reply| (reply.status, reply.text())).unwrap_or_default()
}

/// The cluster, and where its scheduler and its node serve HTTP.
fn monitored(devices: &[Devices]) -> (Cluster, String, String) {
    let (cluster, scheduler, mut agents) = monitored_with(devices, &[], &[]);
    (cluster, scheduler, agents.remove(0))
}

/// The same with a node for each set of devices, and more flags for the scheduler and the agents.
pub fn monitored_with(
    devices: &[Devices],
    flags: &[&str],
    agent_flags: &[&str],
) -> (Cluster, String, Vec<String>) {
    let flags = [&["--http=127.0.0.1:0", "--log-format=json"], flags].concat();
    let builder = Builder::default().scheduler(&flags);
    let cluster = builder
        .agents(&[&["--http=127.0.0.1:0"], agent_flags].concat())
        .devices(devices)
        .start(devices.len());
    let log = cluster.scheduler().stderr();
    let mut messages = log.lines().map(|line| {
        serde_json::from_str::<Value>(line).unwrap()["message"].as_str().unwrap().to_owned()
    });
    let scheduler = messages
        .find_map(|text| Some(text.split_once("http://")?.1.replace("/metrics", "")))
        .unwrap();
    let targets: Vec<Value> = serde_json::from_str(&get(&scheduler, "/targets").1).unwrap();
    assert_eq!(targets[0]["labels"], serde_json::json!({"node": "n0", "pool": "default"}));
    let agents = targets.iter().map(|it| it["targets"][0].as_str().unwrap().to_owned());
    (cluster, scheduler, agents.collect())
}

#[test]
fn both_daemons_serve_metrics_and_probes_even_while_the_driver_hangs() {
    let devices = [Devices::new(2).with_fabric("4: ACTIVE", "0x800b")];
    devices[0].set("mig.2", 1);
    let (cluster, scheduler, agents) = monitored_with(&devices, &[], &["--probe-timeout=3s"]);
    let agent = agents[0].clone();
    cluster.wait_lines(
        &cluster.submit("--gpus 1 --name private-name", "echo private-command; exec sleep 600"),
        1,
    );
    let metrics = get(&agent, "/metrics").1 + &get(&scheduler, "/metrics").1;
    for line in [
        r#"ranq_gpu_power_watts{gpu="GPU-1"} 250.5"#,
        r#"ranq_gpu_utilization_ratio{gpu="GPU-1"} 0.5"#,
        r#"ranq_rdma_port_sent_bytes_total{port="mlx5_1:1"} 100"#,
        r#"ranq_rdma_port_rate_bytes_per_second{port="mlx5_1:1"} 25000000000"#,
        r#"ranq_node_gpus_allocated{node="n0",pool="default"} 1"#,
        r#"ranq_jobs{pool="default",state="active"} 1"#,
    ] {
        assert_has(&metrics, &format!("{line}\n"));
    }
    for absent in [r#"utilization_ratio{gpu="GPU-2"}"#, "symbol_error", "private"] {
        assert!(!metrics.contains(absent), "{absent}");
    }
    let probes = || {
        [
            get(&agent, "/healthz"),
            get(&agent, "/readyz"),
            get(&scheduler, "/readyz"),
            get(&scheduler, "/nodes/n0/readyz"),
        ]
    };
    assert_eq!(probes().map(|(status, _)| status), [200; 4]);

    devices[0].set("hang", 1);
    cluster.wait_node(0, "unhealthy");
    assert_eq!(
        probes().map(|(status, text)| format!("{status} {text}")),
        ["200 ok\n", "503 gpu_driver\n", "200 ok\n", "503 unhealthy gpu_driver\n"]
    );
    let metrics = get(&agent, "/metrics").1;
    assert!(metrics.contains("ranq_gpu_info") && !metrics.contains("ranq_gpu_power_watts"));
    assert_eq!(cluster.show("1")["state"], "running");
    devices[0].set("hang", 0);
}

/// The value of the series that is written so.
pub fn value(address: &str, series: &str) -> Option<f64> {
    let metrics = get(address, "/metrics").1;
    metrics.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
}

#[test]
fn the_queues_waits_and_the_holders_of_gpus_are_measured() {
    let devices = [Devices::new(2)];
    devices[0].set("mig.2", 1);
    let (cluster, scheduler, agent) = monitored(&devices);
    let of_pool = |name: &str| value(&scheduler, &format!("{name}{{pool=\"default\"}}")).unwrap();
    let holders = || {
        let metrics = get(&scheduler, "/metrics").1;
        let prefix = r#"ranq_gpu_job_info{node="n0",pool="default","#;
        Vec::from_iter(metrics.lines().filter_map(|it| Some(it.strip_prefix(prefix)?.to_owned())))
    };
    let commits = || value(&scheduler, "ranq_scheduler_commit_duration_seconds_count").unwrap();
    let (earlier, ahead) = (commits(), cluster.submit("--exclusive", "exec sleep 600"));
    assert!(commits() > earlier);
    let held = holders();
    assert_eq!((held.len(), &*held[0]), (3, r#"gpu="GPU-1",job_id="1"} 1"#));
    assert_has(&held[2], r#"gpu="GPU-2",job_id="1",mig="MIG-"#);

    cluster.submit("--hold", "true");
    let last = cluster.submit(&format!("--after {ahead}"), "true");
    assert_eq!(of_pool("ranq_queue_oldest_wait_seconds"), 0.0);
    cluster.ranq(&["cancel", &last]).ok();
    cluster.submit("--gpus 1", "exec sleep 600");
    wait_until("a second's wait", || of_pool("ranq_queue_oldest_wait_seconds") > 1.0);
    cluster.ranq(&["cancel", &ahead]).ok();
    wait_until("the second start", || of_pool("ranq_queue_wait_seconds_count") == 2.0);
    let at_once = r#"ranq_queue_wait_seconds_bucket{pool="default",le="1"}"#;
    assert_eq!(value(&scheduler, at_once), Some(1.0));
    assert_eq!(of_pool("ranq_queue_oldest_wait_seconds"), 0.0);
    assert!(matches!(&holders()[..], [one] if one.contains(r#"job_id="4""#)));

    let memory = ["available", "size"].map(|it| format!("ranq_agent_memory_{it}_bytes"));
    let [available, size] = memory.map(|name| value(&agent, &name).unwrap());
    assert!(0.0 < available && available < size);
    assert!(value(&agent, r#"ranq_agent_cpu_seconds_total{mode="user"}"#).is_some());
}

#[test]
fn a_job_has_a_save_points_age_for_as_long_as_its_files_are_unsaved() {
    let devices = [Devices::new(1)];
    let (cluster, scheduler, _) = monitored(&devices);
    let blocker = cluster.write("scheduler/data/blobs", "a file in the folder's place");
    cluster.submit("", "echo 1 >model; exec sleep 600");
    let age = || value(&scheduler, r#"ranq_job_save_point_age_seconds{pool="default",job_id="1"}"#);
    let unsaved = || value(&scheduler, r#"ranq_jobs_unsaved{pool="default"}"#);
    let first = wait_for("the unsaved file", age);
    wait_until("the age to grow", || age().unwrap() > first);
    assert_eq!(unsaved(), Some(1.0));
    std::fs::remove_file(blocker).unwrap();
    wait_until("the save point", || age().is_none());
    assert_eq!((unsaved(), cluster.files("1")), (Some(0.0), vec!["work/model".to_owned()]));
}

#[test]
fn a_rollout_is_listed_as_stopped_until_it_is_undone() {
    let devices = [(); 2].map(|()| Devices::new(1));
    let (cluster, scheduler, _) = monitored_with(&devices, &[], &[]);
    for (prep, code) in [("'false'", 1), ("'true'", 0)] {
        let file = format!("{{name: default, prep_retries: 0, prep: {prep}}}");
        cluster.ranq(&["pool", "apply", "--wait", &cluster.write("pool.yaml", file)]).exits(code);
        let of = |kind| format!("ranq_rollout_stopped{{pool=\"default\",kind=\"{kind}\"}}");
        let stopped = ["rollout", "reboot"].map(|kind| value(&scheduler, &of(kind)));
        assert_eq!(stopped, [Some(code.into()), Some(0.0)]);
    }
}

#[test]
fn an_exclusive_job_counts_for_all_of_its_nodes_gpus() {
    let devices = [Devices::new(4)];
    let (cluster, scheduler, _) = monitored(&devices);
    cluster.wait_lines(&cluster.submit("--exclusive", "echo; exec sleep 600"), 1);
    let line = r#"ranq_node_gpus_allocated{node="n0",pool="default"} 4"#;
    assert_has(get(&scheduler, "/metrics").1, line);
    let usage = cluster.ranq(&["usage", "--json"]).json();
    let own = usage.as_array().unwrap().iter().find(|row| row["user"] == "admin").unwrap();
    let gpus = own["gpu_hours"].as_f64().unwrap() / own["node_hours"].as_f64().unwrap();
    assert_eq!(gpus.round(), 4.0);

    cluster.write("pool.yaml", "{name: default, limits: {gpus: 2}}");
    cluster.ranq(&["pool", "apply", "pool.yaml"]).ok();
    let why = cluster.ranq(&["why", &cluster.submit("--exclusive", "true"), "--json"]).json();
    assert_eq!(why["wait_cause"], "over_user_limit");
}
