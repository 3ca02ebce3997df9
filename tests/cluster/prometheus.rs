//! The files of monitor/prometheus, in real Prometheus.

use crate::{
    monitoring::{get, monitored_with},
    support::*,
};
use serde_json::Value;

const MANUAL: &str = "docs/monitoring.md";
const ALERTS: &str = "monitor/prometheus/alerts.yaml";

struct Prometheus {
    address: String,
    _process: Started,
}

impl Prometheus {
    fn start(cluster: &Cluster, scheduler: &str) -> Self {
        let config = pages::read("monitor/prometheus/prometheus.yaml");
        let config = config.replace("127.0.0.1:7401", scheduler).replace("15s", "1s");
        cluster.write("prometheus.yaml", config.replace("alerts.yaml", &in_project(ALERTS)));
        promtool(cluster, "check config prometheus.yaml");
        let address =
            format!("{}:9090", cluster.admin_token().addresses[0].rsplit_once(':').unwrap().0);
        let flags = [
            "--config.file=prometheus.yaml",
            "--storage.tsdb.path=series",
            &format!("--web.listen-address={address}"),
        ];
        let program = part("prometheus/usr/bin/prometheus");
        Self { _process: Started::new(cluster.command(program).args(flags)), address }
    }

    /// The series whose value is a number.
    fn ask(&self, query: &str) -> Vec<Value> {
        let encoded: String = query.bytes().map(|byte| format!("%{byte:02x}")).collect();
        let (status, text) = get(&self.address, &format!("/api/v1/query?query={encoded}"));
        assert!(![400, 422].contains(&status), "{query}: {text}");
        let answer: Value = serde_json::from_str(&text).unwrap_or_default();
        let series = answer["data"]["result"].as_array().into_iter().flatten();
        series.filter(|it| it["value"][1] != "NaN").cloned().collect()
    }

    fn wait(&self, query: &str) -> Vec<Value> {
        wait_for(query, || Some(self.ask(query)).filter(|series| !series.is_empty()))
    }
}

fn promtool(sandbox: &Sandbox, arguments: &str) {
    sandbox.run_bash(&format!("{} {arguments}", part("prometheus/usr/bin/promtool")));
}

#[test]
#[ignore = "needs Prometheus; tests/run runs it"]
fn every_alert_fires_when_it_should_and_is_in_the_manual() {
    let (tests, rules) = ("tests/parts/alerts.test.yaml", pages::read(ALERTS));
    promtool(&Sandbox::new(), &format!("test rules {}", in_project(tests)));
    let names = Vec::from_iter(rules.lines().filter_map(|it| it.trim().strip_prefix("- alert: ")));
    assert!(names.contains(&"RanqAgentDown"));
    for name in names {
        assert_has(pages::read(tests), &format!("alertname=\"{name}\""));
        assert_has(pages::read(MANUAL), &format!("`{name}`"));
    }
}

#[test]
#[ignore = "needs Prometheus; tests/run runs it"]
fn a_busy_cluster_fills_every_panel_and_only_its_unplanned_faults_alert() {
    let devices = [(); 3].map(|()| Devices::new(2).with_fabric("4: ACTIVE", "0x800b"));
    let (mut cluster, scheduler, agents) = monitored_with(&devices, &[], &[]);
    let prometheus = Prometheus::start(&cluster, &scheduler);
    prometheus.wait(r#"count(up == 1) == 4 and count(ranq_agent_drained == 0) == 3"#);
    assert!(prometheus.ask("ALERTS{alertstate='firing'}").is_empty());

    // The job's file stays unsaved, since the scheduler has nowhere to put it.
    cluster.write("scheduler/data/blobs", "a file in the folder's place");
    devices[0].set("busy.1", 80);
    cluster.submit("--gpus 1 --on-nodes n0", "echo 1 >model; exec sleep 600");
    cluster.submit("--gpus 2 --on-nodes n0", "true");
    let of_job = pages::blocks(MANUAL, "promql").remove(0);
    assert_eq!(prometheus.wait(&format!("{of_job} == 0.8"))[0]["metric"]["job_id"], "1");

    cluster.ranq(&["node", "drain", "n1"]).ok();
    devices[1].set("xids.1", 79);
    prometheus.wait("ranq_node_check_failing{node='n1'}");
    devices[2].set("xids.1", 79);
    prometheus.wait("ALERTS{alertname='RanqNodeCheckFailing', alertstate='firing', node='n2'}");
    for metrics in [get(&scheduler, "/metrics").1, get(&agents[0], "/metrics").1] {
        promtool(&cluster, &format!("check metrics <{}", cluster.write("metrics", &metrics)));
        for name in metrics.lines().filter_map(|it| it.strip_prefix("# TYPE ")?.split(' ').next()) {
            assert!(pages::read(MANUAL).contains(&format!("`{name}`")), "the manual lacks {name}");
        }
    }
    cluster.kill_agent(1);
    prometheus.wait("up{node='n1'} == 0 and on (node) ranq_node_state{state='lost'} == 1");
    cluster.kill_agent(2);
    prometheus.wait("ALERTS{alertname='RanqAgentDown', node='n2'}");
    // The test's own machine may be short of disk, memory or CPUs.
    let of_drained = prometheus
        .ask("count_over_time(ALERTS{node='n1', alertname!~'.*Filling|.*Low|.*Busy.*'}[1h])");
    assert!(of_drained.is_empty(), "{of_drained:?}");

    check_dashboard(&prometheus);
}

/// Grafana's part is played here: it fills in the variables, and names each line by its labels.
fn check_dashboard(prometheus: &Prometheus) {
    let text = pages::read("monitor/prometheus/grafana-dashboard.json");
    let text = text.replace("$pool", "default").replace("$node", ".*");
    let dashboard: Value = serde_json::from_str(&text.replace("$__rate_interval", "5m")).unwrap();
    for variable in &dashboard["templating"]["list"].as_array().unwrap()[1..] {
        let call = variable["query"].as_str().unwrap().strip_prefix("label_values(").unwrap();
        let (query, label) = call.trim_end_matches(')').rsplit_once(", ").unwrap();
        assert!(prometheus.wait(query)[0]["metric"][label].is_string(), "{call}");
    }
    for panel in dashboard["panels"].as_array().unwrap().iter().filter(|it| it["type"] != "row") {
        for target in panel["targets"].as_array().unwrap() {
            let series = prometheus.wait(target["expr"].as_str().unwrap());
            let legend = target["legendFormat"].as_str().unwrap_or_default();
            let labels = Vec::from_iter(legend.split("{{").filter_map(|it| it.split_once("}}")));
            let name = |one: &Value| {
                Vec::from_iter(
                    labels.iter().map(|(it, _)| one["metric"][it].as_str().expect(it).to_owned()),
                )
            };
            let names = std::collections::BTreeSet::from_iter(series.iter().map(name));
            assert_eq!(names.len(), series.len(), "lines of {} share a name", panel["title"]);
        }
    }
}
