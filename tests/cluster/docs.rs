//! The docs' own text, against the program and the source.

use crate::support::*;
use std::path::Path;

/// `tests/run --full install` has the first of these.
fn getting_started() -> [String; 10] {
    pages::blocks("docs/getting-started.md", "sh").try_into().expect("run each block in a test")
}

#[track_caller]
fn adapt(block: &str, changes: &[(&str, &str)]) -> String {
    changes.iter().fold(block.into(), |block, (from, to)| {
        assert_has(&block, from);
        block.replace(from, to)
    })
}

#[test]
fn getting_started_works_on_one_machine() {
    let [_, local, up, first_job, long_job, .., shell] = getting_started();
    let sandbox = Sandbox::new();
    sandbox.write("empty/job.yaml", &pages::blocks("docs/getting-started.md", "yaml")[0]);
    let run = |block: &str| sandbox.run_bash(&format!("cd empty\n{block}"));

    assert_eq!(sorted_lines(&run(&local)), ["[0] rank 0 on node0", "[1] rank 1 on node1"]);
    assert_eq!(run(&up).matches(" ready ").count(), 2);
    assert_has(run(&first_job), "[1] rank 1 of 2\n");
    for node in ["node0", "node1"] {
        assert_ne!(sandbox.read(&format!("empty/ranq-out/1/from-{node}.txt")), "");
    }
    let printed = run(&long_job);
    assert!(printed.starts_with("2\n"), "{printed}");
    assert_has(printed, "cancelled");
    assert_eq!(sandbox.processes(), [0; 0]);

    run(&shell);
    assert_has(sandbox.read("home/.local/share/bash-completion/completions/ranq"), "complete -F");
    assert_has(sandbox.read("home/.local/share/man/man1/ranq-run.1"), ".SH EXAMPLES");
}

/// Only what one machine must do otherwise is changed: paths, addresses, names and accounts.
#[test]
fn getting_started_works_for_a_cluster_of_vms() {
    let [.., scheduler, admin, agent, laptop, _] = getting_started();
    let sandbox = Sandbox::new();
    let state = ("/var/lib/ranq-scheduler", &*sandbox.at("head"));
    let loopback = [state, ("0.0.0.0:7400", "127.0.0.1:0"), ("head.internal", "127.0.0.1")];
    let _scheduler = Started::new(&mut sandbox.bash(&adapt(&scheduler, &loopback)));
    wait_until("the admin's profile", || sandbox.path("head/admin.yaml").exists());
    let token = sandbox.run_bash(&adapt(&admin, &[state]));

    let _agents = ["vm0", "vm1"].map(|name| {
        let own = format!("{} --name {name} --run-as $UID", sandbox.at(name));
        Started::new(&mut sandbox.bash(&adapt(&agent, &[("/var/lib/ranq", &own)])))
    });
    let printed = sandbox.run_bash(&adapt(&laptop, &[("ranq-login-...", token.trim())]));
    let host = nix::unistd::gethostname().unwrap().into_string().unwrap();
    assert_eq!(sorted_lines(&printed), [format!("[0] {host}"), format!("[1] {host}")]);
}

#[test]
fn the_guide_for_contributors_points_at_what_is_there() {
    let page = pages::read("CONTRIBUTING.md");
    assert_has(&page, "](");
    for (at, _) in page.match_indices("](") {
        let label = page[..at].rsplit('[').next().unwrap();
        let target = page[at + 2..].split(')').next().unwrap();
        let (path, anchor) = target.split_once('#').unwrap_or((target, ""));
        assert!(Path::new(&in_project(path)).exists(), "there is no {path}");
        if let Some(name) = label.strip_prefix('`').and_then(|label| label.strip_suffix('`')) {
            let source = pages::read(path);
            let mut words = source.split(|c: char| !c.is_alphanumeric() && c != '_');
            assert!(words.any(|word| word == name), "{path} has no {name}");
        } else if !anchor.is_empty() {
            let slugs = pages::read(path).to_lowercase().replace(' ', "-").replace('\'', "");
            assert!(slugs.contains(&format!("#-{anchor}\n")), "{path} has no heading {anchor}");
        }
    }
}

#[test]
fn every_job_field_is_documented() {
    let page = pages::read("docs/job-file.md");
    for field in ranq_spec::job_schema()["properties"].as_object().unwrap().keys() {
        assert!(page.contains(&format!("`{field}`")), "docs/job-file.md lacks {field}");
    }
}
