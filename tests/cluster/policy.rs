//! A pool's defaults, users and topology, and the use of a month.

use crate::support::*;
use serde_json::json;

fn apply(cluster: &Cluster, fields: &str) -> Ran {
    cluster.ranq(&["pool", "apply", &cluster.write("pool.yaml", format!("{{{fields}}}"))])
}

/// Submits a held job.
fn sbatch(cluster: &Cluster, user: &str, flags: &str) -> Ran {
    let script = cluster.write("script/job.sbatch", "#!/bin/sh\ntrue\n");
    let words = ["slurm", "sbatch", "--parsable", "--hold"].into_iter().chain(flags.split(' '));
    let mut command = cluster.client(user, &Vec::from_iter(words.chain([&*script])));
    Started::new(command.current_dir(cluster.path("script"))).finish()
}

#[test]
fn jobs_and_scripts_get_their_pools_defaults() {
    let cluster = Cluster::new(1);
    apply(&cluster, "name: default, default_time_limit: 3h, max_time_limit: 2h")
        .fails(2, "must be at most `max_time_limit`");
    apply(
        &cluster,
        "name: default, default_time_limit: 1h, max_time_limit: 2d, default_memory: 64M",
    )
    .ok();
    let job = cluster.submit("--cpus 2", "echo up; sleep 600");
    cluster.wait_lines(&job, 1);
    assert_has(cluster.ranq(&["show", &job]).ok(), "64MiB of memory per CPU, for up to 1h");
    assert_eq!(cluster.ranq(&["nodes", "--json"]).json()[0]["memory_used_bytes"], 128 << 20);
    cluster.ranq(&["cancel", &job]).ok();

    for (flags, expected) in [
        ("--signal=USR1", json!(["1h", "64MiB", "USR1"])),
        ("--time=0 --mem=0", json!(["2d", null, null])),
    ] {
        let spec = &cluster.show(sbatch(&cluster, ADMIN, flags).ok().trim())["spec"];
        let given = ["time_limit", "memory_per_cpu", "early_signal"].map(|field| &spec[field]);
        assert_eq!(json!(given), expected, "{flags}");
    }
    assert_has(cluster.ranq(&["pools"]).ok(), "1h            2d        64MiB");
    assert_eq!(cluster.ranq(&["slurm", "sinfo", "-h", "-o", "%l %L"]).ok(), "2-00:00:00 1:00:00\n");
    assert_has(cluster.ranq(&["slurm", "scontrol", "show", "partition"]).ok(), "DefMemPerCPU=64");
}

#[test]
fn a_pool_takes_only_its_users_jobs_by_any_way_in() {
    const REFUSAL: &str = "ada may not use pool h100; an admin can add ada to `users`";
    let cluster = Cluster::new(1);
    ["ada", "bob"].into_iter().for_each(|name| drop(cluster.add_user(name)));
    assert_has(apply(&cluster, "name: h100, users: [bobb]").stderr, "did you mean `bob`?");
    apply(&cluster, "name: h100, users: [bob], default_time_limit: 1h").ok();
    let as_ada = |line: &str| cluster.ranq_as("ada", &Vec::from_iter(line.split(' ')));
    let held = as_ada("submit --hold -- true").ok().trim().to_owned();
    for refused in [
        as_ada("submit --pool h100 -- true"),
        as_ada(&format!("update {held} --pool h100")),
        cluster.ranq(&["update", &held, "--pool", "h100"]),
        sbatch(&cluster, "ada", "-p h100"),
    ] {
        assert_ne!(refused.code, 0);
        assert_has(refused.stderr, REFUSAL);
    }
    assert_eq!(
        cluster.show(sbatch(&cluster, "ada", "-p h100,default").ok().trim())["pool"],
        "default"
    );
    assert_has(as_ada("pools").ok(), "admins, bob");
    assert_eq!(as_ada("slurm sinfo -h -o %R").ok(), "default\n");
    assert_eq!(as_ada("slurm sinfo -a -h -o %R").ok(), "default\nh100\n");

    apply(&cluster, "name: h100, users: [ada], default_time_limit: 1h").ok();
    as_ada(&format!("update {held} --pool h100")).ok();
    assert_eq!(cluster.show(&held)["spec"]["time_limit"], "1h");
}

#[test]
fn a_gangs_ranks_follow_the_racks() {
    let racks = ["a", "b", "a", "b", "b"].into_iter().enumerate();
    let each_agent = racks.map(|(at, rack)| (at, vec![format!("--label=rack={rack}")])).collect();
    let cluster = Builder { each_agent, ..Builder::default() }.start(5);
    apply(&cluster, "name: default, topology: [rack, rack]").fails(2, "each once");
    apply(&cluster, "name: default, topology: [rack]").ok();
    let job = cluster.write(
        "job.yaml",
        "{nodes: 3, roles: [{name: head, ranks: 1, command: 'true'}, {name: rest, ranks: 3, command: 'true'}]}",
    );
    let with_roles = cluster.ranq(&["submit", &job]).ok().trim().to_owned();
    let nodes_of = |job: &str| {
        cluster.ranq(&["wait", job]).ok();
        cluster.show(job)["attempts"][0]["nodes"].clone()
    };
    assert_eq!(nodes_of(&with_roles), json!(["n1", "n3", "n4"]));
    assert_eq!(nodes_of(&cluster.submit("-N 2", "true")), json!(["n0", "n2"]));
    assert_eq!(nodes_of(&cluster.submit("-N 5", "true")), json!(["n0", "n2", "n1", "n3", "n4"]));
}

#[test]
fn usage_takes_a_month_or_dates() {
    let today = || jiff::Timestamp::now().to_zoned_datetime(jiff::tz::TimeZone::UTC).date();
    let cluster = Cluster::new(1);
    let first = today();
    cluster.run("", "sleep 0.1").ok();
    let (last, month) = (today(), first.strftime("%Y-%m"));
    let usage = |flags: &str| cluster.ranq(&Vec::from_iter(format!("usage {flags}").split(' ')));
    for (flags, has_use) in [
        ("--since 1d".into(), true),
        (format!("--month {month}"), true),
        (format!("--from {first} --until {last}"), true),
        (format!("--until {last}"), true),
        (format!("--until {}", first.yesterday().unwrap()), false),
        (format!("--from {}", last.tomorrow().unwrap()), false),
        (
            format!("--month {}", first.first_of_month().yesterday().unwrap().strftime("%Y-%m")),
            false,
        ),
    ] {
        assert_eq!(usage(&flags).ok().contains("admin"), has_use, "{flags}");
    }
    assert_has(usage("--month 2020-01").stderr, "is no longer kept");
    usage("--month 2026-13").fails(2, "write it like 2026-11");
    usage("--from 2026-02-02 --until 2026-02-01").fails(2, "swap them");
    usage("--month 2026-11 --since 1d").fails(2, "cannot be used with");
}
