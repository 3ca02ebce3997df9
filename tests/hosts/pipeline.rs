//! The pipeline example, on two hosts with no storage.

use crate::support::*;
use serde_json::Value;
use std::collections::BTreeSet;

const README: &str = "examples/pipeline/README.md";

/// Runs one of the README's blocks in a copy of the example, and checks the jobs that it made.
fn run_documented(block: usize, path: &str) -> (Cluster, String) {
    let cluster = Builder::on_hosts().start(2);
    cluster.link_program(RANQ);
    let (example, blocks) = (in_project("examples/pipeline"), pages::blocks(README, "sh"));
    let script = format!("cp {example}/*.* .; PATH={path}$PATH; {}", blocks[block]);
    let mut shell = cluster.hub_command("sh");
    shell.env("RANQ_CONFIG", cluster.path(ADMIN)).args(["-ec", &script]);
    let printed = Started::new(&mut shell).finish().ok();
    assert_has(&printed, "degree 2, lr 3.0: test accuracy 0.9");

    let tasks = cluster.ranq(&["tasks", "2", "--sort=loss", "--json"]).json();
    let tasks = tasks.as_array().unwrap();
    assert_eq!((tasks.len(), &tasks[0]["index"]), (6, &5.into()));
    let hosts = BTreeSet::from_iter(tasks.iter().map(|task| task["nodes"][0].as_str().unwrap()));
    assert_eq!(hosts, ["n0", "n1"].into());
    (cluster, printed)
}

/// The fetched model must tell the inside of the circle from the outside, on points of our own.
fn check_model(text: &str) {
    let model: Value = text.parse().unwrap();
    let weights = Vec::from_iter(model["weights"].as_array().unwrap().iter().map(Value::as_f64));
    for step in 0..24 {
        let (sin, cos) = (f64::from(step) * std::f64::consts::TAU / 24.0).sin_cos();
        for radius in [0.0, 0.7, 0.9] {
            let (x, y) = (radius * cos, radius * sin);
            let terms = weights.iter().zip([1.0, x, y, x * x, y * y]);
            let score: f64 = terms.map(|(weight, feature)| weight.unwrap() * feature).sum();
            assert_eq!(score > 0.0, radius < 0.8, "at {x}, {y}: {text}");
        }
    }
}

#[test]
#[ignore = "needs root; tests/run runs it"]
fn a_job_file_prepares_sweeps_and_evaluates_the_best() {
    let (cluster, _) = run_documented(0, "");
    check_model(&cluster.read("results/3/model.json"));
}

#[test]
#[ignore = "needs root and the package; tests/run runs it"]
fn python_does_the_same() {
    let (cluster, printed) = run_documented(1, &format!("{}:", part("package/bin")));
    assert_has(printed, "task 5 is the best");
    check_model(&cluster.read("best/model.json"));
}
