//! `ranq pool verify`, on hosts. Those in `quick` hold however busy this machine is.

mod quick;
mod slow;

use crate::support::*;
use serde_json::Value;

const TESTS: [&str; 8] = ["cpu", "memory", "disk", "mounts", "dcgm", "nccl", "tcp", "rdma"];

/// The flag that leaves out all other measurements.
fn only(tests: &[&str]) -> String {
    let others = TESTS.into_iter().filter(|test| !tests.contains(test));
    format!("--skip={}", Vec::from_iter(others).join(","))
}

/// `flags` are split at spaces.
fn arguments(flags: &str) -> Vec<&str> {
    ["pool", "verify", "default", "--duration=200ms"]
        .into_iter()
        .chain(flags.split_whitespace())
        .collect()
}

struct Report(Value);

impl Report {
    /// Also checks that the exit code agrees with it.
    #[track_caller]
    fn of(ran: Ran) -> Self {
        let report = Self(serde_json::from_str(&ran.stdout).expect(&ran.stderr));
        ran.exits(i32::from(report.nodes().any(|node| node["passed"] != true)));
        report
    }

    fn nodes(&self) -> impl Iterator<Item = &Value> {
        self.0["nodes"].as_array().unwrap().iter()
    }

    fn node(&self, name: &str) -> &Value {
        self.nodes().find(|node| node["name"] == name).unwrap()
    }

    /// One letter for each node: passed, failed or inconclusive.
    #[track_caller]
    fn assert_results(&self, expected: &str) {
        let results = self.nodes().map(|node| &node["result"].as_str().unwrap()[..1]);
        let line = |node: &Value| {
            format!("{} {} {}\n", node["name"], node["failures"], node["inconclusive"])
        };
        assert_eq!(
            String::from_iter(results),
            expected,
            "\n{}",
            String::from_iter(self.nodes().map(line))
        );
    }

    #[track_caller]
    fn assert_says(&self, name: &str, field: &str, part: &str) {
        assert_has(self.node(name)[field].to_string(), part);
    }
}

#[track_caller]
fn verify(cluster: &Cluster, flags: &str) -> Report {
    Report::of(cluster.ranq(&arguments(&format!("--json {flags}"))))
}

/// Limits what the host sends. What it receives is as fast as before.
fn throttle(cluster: &Cluster, host: usize, rate: &str) {
    let filter = format!("tbf rate {rate} burst 64kb latency 20ms");
    cluster.on_host(host, &format!("tc qdisc add dev eth0 root {filter}"));
}
