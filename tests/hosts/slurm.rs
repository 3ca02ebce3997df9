//! The scripts in tests/slurm, under real Slurm and under ranq. Both must do what `expected` says.

use crate::support::*;
use std::{collections::BTreeMap, fs, process::Command};

/// Runs the scripts that RANQ_TEST_SCRIPTS names, or else all.
fn assert_as_expected(mut command: Command, folder: &str) {
    let sections = |text: &str| {
        let sections = text.split("=== ").flat_map(|section| section.split_once('\n'));
        BTreeMap::from_iter(sections.map(|(name, rest)| (name.to_owned(), rest.to_owned())))
    };
    let names = std::env::var("RANQ_TEST_SCRIPTS").unwrap_or_default();
    let ran = command.args([&in_project("tests/slurm/run"), folder]).args(names.split_whitespace());
    let ran = ran.output().unwrap();
    assert!(ran.status.success(), "{}", String::from_utf8_lossy(&ran.stderr));
    let found = sections(&String::from_utf8_lossy(&ran.stdout));
    let mut expected = sections(&fs::read_to_string(in_project("tests/slurm/expected")).unwrap());
    assert!(expected.len() >= 30);
    expected.retain(|name, _| names.is_empty() || found.contains_key(name));
    assert_eq!(Vec::from_iter(found.keys()), Vec::from_iter(expected.keys()));
    let differing = Vec::from_iter(expected.keys().filter(|name| found[*name] != expected[*name]));
    for name in &differing {
        let stderr = fs::read_to_string(format!("{folder}/{name}.stderr")).unwrap();
        println!(
            "=== {name} should give\n{}=== but gave\n{}=== and said\n{stderr}",
            expected[*name], found[*name]
        );
    }
    assert!(differing.is_empty(), "these differ: {differing:?}");
}

#[test]
#[ignore = "needs root and Slurm; tests/run --full runs it"]
fn real_slurm_does_what_is_expected() {
    let sandbox = Sandbox::new();
    fs::create_dir(sandbox.path("shared")).unwrap();
    let mut command = sandbox.command(in_project("tests/parts/slurm-up"));
    command.args([part("slurm"), sandbox.at("state")]);
    assert_as_expected(command, &sandbox.at("shared"));
}

/// Two hosts in the pool `work`, which mounts the folder `shared`. Slurm's commands are on PATH.
fn with_shared_folder(builder: Builder) -> Cluster {
    let cluster = Builder { pool: Some("work"), ..builder }.start(2);
    cluster.on_hub("mkdir -m 777 shared; chmod 755 .");
    cluster.ranq(&["storage", "add", "shared", &cluster.at("shared")]).ok();
    cluster
        .ranq(&[
            "pool",
            "apply",
            &cluster.write("pool.yaml", "{name: work, mounts: {home: shared}}"),
        ])
        .ok();
    cluster.ranq(&["slurm", "link", &cluster.at("programs")]).ok();
    cluster
}

#[test]
#[ignore = "needs root; tests/run runs it"]
fn ranq_does_what_real_slurm_did() {
    let cluster = with_shared_folder(Builder::on_hosts());
    let mut command = cluster.hub_command("env");
    command.env("RANQ_CONFIG", cluster.path(ADMIN));
    assert_as_expected(command, &cluster.at("shared"));
}
