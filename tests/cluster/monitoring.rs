use crate::support::*;
use serde_json::Value;

/// The status and the body; 0 if nothing listens yet.
pub fn get(address: &str, path: &str) -> (u16, String) {
    let reply = web::try_send(address, &format!("GET {path} HTTP/1.0"), "");
    reply.map(|reply| (reply.status, reply.text())).unwrap_or_default()
}

/// The cluster, and where its scheduler and its node serve HTTP.
fn monitored(devices: &[Devices]) -> (Cluster, String, String) {
    let (cluster, scheduler, mut agents) = monitored_with(devices, &[]);
    (cluster, scheduler, agents.remove(0))
}

/// The same with a node for each set of devices, and more flags for the scheduler.
pub fn monitored_with(devices: &[Devices], flags: &[&str]) -> (Cluster, String, Vec<String>) {
    let flags = [&["--http=127.0.0.1:0", "--log-format=json"], flags].concat();
    let builder = Builder::default().scheduler(&flags);
    let cluster = builder
        .agents(&["--http=127.0.0.1:0", "--probe-timeout=3s"])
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
    let (cluster, scheduler, agent) = monitored(&devices);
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

#[test]
#[ignore = "needs Prometheus; tests/run runs it"]
fn prometheus_finds_the_nodes_and_an_alert_fires() {
    let devices = [Devices::new(2).with_fabric("4: ACTIVE", "0x800b")];
    let (cluster, scheduler, agent) = monitored(&devices);
    let config = std::fs::read_to_string(in_project("monitor/prometheus/prometheus.yaml")).unwrap();
    let config = config.replace("127.0.0.1:7401", &scheduler).replace("15s", "1s");
    cluster.write(
        "prometheus.yaml",
        config.replace("alerts.yaml", &in_project("monitor/prometheus/alerts.yaml")),
    );
    let address =
        format!("{}:9090", cluster.admin_token().addresses[0].rsplit_once(':').unwrap().0);
    let flags = [
        "--config.file=prometheus.yaml",
        "--storage.tsdb.path=series",
        &format!("--web.listen-address={address}"),
    ];
    let _prometheus =
        Started::new(cluster.command(part("prometheus/usr/bin/prometheus")).args(flags));
    let has_series = |query: &str| {
        let query: String = query.bytes().map(|byte| format!("%{byte:02x}")).collect();
        get(&address, &format!("/api/v1/query?query={query}")).1.contains("\"value\"")
    };
    wait_until("a scrape of the node", || {
        has_series(r#"ranq_gpu_temperature_celsius{node="n0"} == 60"#)
    });
    let firing = r#"ALERTS{alertname="RanqNodeCheckFailing", alertstate="firing", node="n0", check="gpu_xid"}"#;
    assert!(!has_series(firing));
    devices[0].set("xids.1", 79);
    devices[0].set("xids.2", 48);
    wait_until("the alert", || has_series(firing));

    let dashboard: Value = serde_json::from_slice(
        &std::fs::read(in_project("monitor/prometheus/grafana-dashboard.json")).unwrap(),
    )
    .unwrap();
    for target in dashboard["panels"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|panel| panel["targets"].as_array().unwrap())
    {
        let query = target["expr"].as_str().unwrap();
        wait_until(query, || has_series(query));
    }
    let (promtool, manual) = (
        part("prometheus/usr/bin/promtool"),
        std::fs::read_to_string(in_project("docs/health.md")).unwrap(),
    );
    Started::new(cluster.command(&promtool).args(["check", "config", "prometheus.yaml"]))
        .finish()
        .ok();
    for metrics in [get(&scheduler, "/metrics").1, get(&agent, "/metrics").1] {
        cluster.write("metrics", &metrics);
        Started::new(
            cluster.command("sh").args(["-c", &format!("{promtool} check metrics <metrics")]),
        )
        .finish()
        .ok();
        for name in
            metrics.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next())
        {
            assert!(manual.contains(&format!("`{name}`")), "the manual lacks {name}");
        }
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
