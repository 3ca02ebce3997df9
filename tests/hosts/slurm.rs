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
pub fn with_shared_folder(builder: Builder) -> Cluster {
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

#[test]
#[ignore = "needs root and Podman; tests/run runs it"]
fn the_steps_of_a_script_share_the_container_that_they_name() {
    let rig = crate::containers::Rig::new("podman", 2, &["tiny"]);
    let cluster = &rig.cluster;
    cluster.on_hub("mkdir -m 777 shared; echo data >shared/file; chmod 755 .");
    let shared = cluster.at("shared");
    cluster.ranq(&["storage", "add", "shared", &shared]).ok();
    let apply = |allowed: &str| {
        let pool = format!(
            "{{name: default, mounts: {{home: shared}}, containers: {{runtime: podman, allowed_options: [{allowed}]}}}}"
        );
        cluster.ranq(&["pool", "apply", &cluster.write("pool.yaml", pool)]).ok();
    };
    let script = format!(
        "#!/bin/sh\n#SBATCH -N2 -o out\nIMAGE=localhost#tiny\n\
         srun --container-image=$IMAGE --container-mounts={shared},.:/data:ro --container-workdir=/data \\\n\
             sh -c 'echo $SLURMD_NODENAME $FROM_IMAGE $EXPORTED $(cat file); ! touch new 2>/dev/null' | sort\n\
         other=--container-image; srun $other=other true\n\
         other=--container-mounts; srun $other=/opt:/elsewhere true\n\
         squeue -h -o %T\n"
    );
    cluster.write("shared/job.sbatch", script);
    let sbatch = || {
        let mut command = cluster.hub_command("sh");
        command.args(["-c", "cd shared; exec $0 slurm sbatch --wait job.sbatch", RANQ]);
        command
            .env("RANQ_CONFIG", cluster.path(ADMIN))
            .env("EXPORTED", "too")
            .env("FROM_IMAGE", "no");
        Started::new(&mut command).finish()
    };
    let bind = format!("--mount=type=bind,source={shared},destination=/data,ro");
    apply("");
    sbatch().fails(1, &format!("does not allow the option {bind}"));
    apply(&format!("'{bind}'"));
    let ran = sbatch();
    let out = cluster.read("shared/out");
    assert!(
        out.starts_with("n0 yes too data\nn1 yes too data\n") && out.ends_with("RUNNING\n"),
        "{out}"
    );
    assert_has(&out, "all steps of a job share one image, which is localhost/tiny");
    assert_has(&out, "the job does not have /opt at /elsewhere");
    ran.ok();
}
