//! examples/hc-cpu, with files that stand for each host's InfiniBand port.

use crate::{containers::Rig, support::*};
use std::collections::{BTreeMap, BTreeSet};

const PORT: &str = "/sys/class/infiniband/mlx5_0/ports/1";

fn set_port(cluster: &Cluster, node: usize, state: &str, rate: &str) {
    let files = format!("echo '{state}' >state; echo '{rate} Gb/sec (4X)' >rate");
    cluster.on_host(node, &format!("cd {PORT}; {files}; echo InfiniBand >link_layer"));
}

/// Two hosts with a good port, and both MPIs in /opt.
fn hosts() -> Rig {
    let rig = Rig::new("apptainer", 2, &["mpi"]);
    let setup = format!(
        r#"cp -a /sys/class /srv/class 2>/dev/null || true; rm -rf /srv/class/infiniband
        mount --bind /srv/class /sys/class; mkdir -p {PORT}/pkeys; echo 0x8001 >{PORT}/pkeys/0
        mount -t tmpfs -o mode=755 tmpfs /opt; mkdir -p /opt/intel /opt/open/bin; mount --bind {} /opt/intel
        for tool in mpirun mpicc; do
            printf '#!/bin/sh\nexec %s.openmpi "$@"\n' $tool >/opt/open/bin/$tool; chmod 755 /opt/open/bin/$tool
        done"#,
        part("intelmpi")
    );
    for node in 0..2 {
        rig.cluster.on_host(node, &setup);
        set_port(&rig.cluster, node, "4: ACTIVE", "100");
    }
    rig.cluster.link_program(RANQ);
    rig
}

/// The rig's nodes are in `default`, and its Apptainer needs one more flag.
fn apply_pool(cluster: &Cluster) {
    let text = std::fs::read_to_string(in_project("examples/hc-cpu/pool.yaml")).unwrap();
    let text = text
        .replace("name: hc", "name: default")
        .replace("options: [", "options: [--no-privs, ")
        .replace("prep_retries: 2", "prep_retries: 0");
    cluster.ranq(&["pool", "apply", &cluster.write("pool.yaml", text), "--all-at-once"]).ok();
}

fn wait_for_prep(cluster: &Cluster, node: usize, saying: &str, state: &str) {
    let name = format!("n{node}");
    wait_until(saying, || {
        let log = cluster.ranq(&["node", "logs", &name]);
        (log.stdout + &log.stderr).contains(saying)
    });
    cluster.wait_node(node, state);
}

fn prepared_hosts() -> Rig {
    let rig = hosts();
    apply_pool(&rig.cluster);
    (0..2).for_each(|node| wait_for_prep(&rig.cluster, node, "ACTIVE at 100 Gb/s", "ready"));
    rig
}

/// `flags` are split at spaces.
fn scale(cluster: &Cluster, flags: &str) -> Ran {
    let mut command = cluster.hub_command(&in_project("examples/hc-cpu/scale"));
    command.env("RANQ_CONFIG", cluster.path(ADMIN));
    command.args(["--image", "/srv/mpi.sif", "--pool", "default", "--steps", "100"]);
    Started::new(command.args(flags.split(' '))).finish()
}

fn numbers(line: &str) -> Vec<f64> {
    line.split_whitespace().map(|word| word.trim_end_matches('%').parse().unwrap()).collect()
}

/// How many values this file of the CPUs' topology has.
fn count_distinct(file: &str) -> usize {
    let cpus = std::fs::read_dir("/sys/devices/system/cpu").unwrap().flatten();
    let values = cpus.filter_map(|cpu| std::fs::read(cpu.path().join("topology").join(file)).ok());
    BTreeSet::from_iter(values).len()
}

/// Checks one run's reports, and returns its ranks, samples each second and last loss.
fn check_run(cluster: &Cluster, to: &str, mpi: &str, [nodes, each, batch]: [usize; 3]) -> [f64; 3] {
    let (folder, per_node) =
        (format!("{to}/{nodes}"), each * count_distinct("physical_package_id"));
    let result = numbers(cluster.read(&format!("{folder}/result.tsv")).lines().last().unwrap());
    let [ranks, samples, seconds, first_loss, last_loss] = result[..] else { panic!("{result:?}") };
    assert_eq!([ranks, samples], [1, 100 * batch].map(|it| (it * nodes * per_node) as f64));
    assert!(last_loss < first_loss / 5.0, "{result:?}");

    let must_share = count_distinct("thread_siblings") < per_node;
    let mut taken = BTreeSet::new();
    for rank in 0..nodes * per_node {
        let text = cluster.read(&format!("{folder}/rank-{rank}.txt"));
        let report = BTreeMap::from_iter(text.lines().filter_map(|line| line.split_once(": ")));
        assert!(nodes == 1 || report["host"] == format!("n{}", rank / per_node), "{text}");
        assert!(report["mpi"].starts_with(mpi) && report["container"] == "yes", "{text}");
        assert!((numbers(report["loss"])[0] - last_loss).abs() < 1e-9, "{text}");
        let cpus = Vec::from_iter(report["cpus"].split(' '));
        assert!(report["threads"].parse::<usize>().unwrap() <= cpus.len(), "{text}");
        for cpu in cpus {
            let is_own = taken.insert((rank / per_node, cpu.to_owned()));
            assert!(is_own || must_share, "a shared CPU: {text}");
        }
    }
    [ranks, samples / seconds, last_loss]
}

fn scales_with_pinned_ranks(root: &str, mpi: &str) {
    let rig = prepared_hosts();
    let (cluster, flags) = (&rig.cluster, format!("--mpi {root} --fabric tcp"));
    let table = scale(cluster, &format!("{flags} --nodes 1,2 --batch 32 --to a")).ok();
    assert_eq!(cluster.read("a/table.txt"), table);
    let runs = [1, 2].map(|nodes| check_run(cluster, "a", mpi, [nodes, 2, 32]));
    let rows = Vec::from_iter(table.lines().skip(1).map(numbers));
    assert_eq!(rows.len(), 2, "{table}");
    for ((row, [ranks, rate, loss]), nodes) in rows.iter().zip(runs).zip([1.0, 2.0]) {
        let speedup = rate / runs[0][1];
        let columns = [nodes, ranks, rate, speedup, 100.0 * speedup / nodes, loss];
        for (at, last_digit) in [0.0, 0.0, 1.0, 0.01, 1.0, 1e-6].into_iter().enumerate() {
            assert!((row[at] - columns[at]).abs() <= last_digit, "{columns:?}\n{table}");
        }
    }

    // The same samples in each step, split another way, must give the same model.
    scale(cluster, &format!("{flags} --nodes 1 --ranks-per-socket 1 --batch 128 --to b")).ok();
    let [.., alone] = check_run(cluster, "b", mpi, [1, 1, 128]);
    assert!((alone - runs[1][2]).abs() < 1e-9 && (alone - runs[0][2]).abs() > 1e-9, "{alone}");
}

#[test]
#[ignore = "needs root, Apptainer and both MPIs; tests/run --full runs it"]
fn openmpi_scales_with_pinned_ranks() {
    scales_with_pinned_ranks("/opt/open", "Open MPI");
}

#[test]
#[ignore = "needs root, Apptainer and both MPIs; tests/run --full runs it"]
fn intelmpi_scales_with_pinned_ranks() {
    scales_with_pinned_ranks("/opt/intel", "Intel(R) MPI");
}

#[test]
#[ignore = "needs root, Apptainer and both MPIs; tests/run --full runs it"]
fn a_run_on_ib_fails_rather_than_measure_tcp() {
    let rig = prepared_hosts();
    // The rank prints this line itself. Open MPI 4.1 sometimes loses the help text that it relays.
    for (root, saying) in
        [("/opt/open", "PML ucx cannot be selected"), ("/opt/intel", "cannot use its mlx provider")]
    {
        let ran = scale(&rig.cluster, &format!("--mpi {root} --fabric ib --nodes 2 --to out"));
        assert!(ran.code != 0 && ran.stdout.is_empty(), "{}{}", ran.stdout, ran.stderr);
        assert_has(ran.stderr, saying);
        rig.cluster.on_hub("test ! -e out/2/result.tsv && rm -rf out");
    }
    scale(&rig.cluster, "--fabric roce").fails(2, "usage");
    scale(&rig.cluster, "--mpi /opt/none --fabric tcp").fails(1, "no /opt/none/bin/mpicc");
}

#[test]
#[ignore = "needs root, Apptainer and both MPIs; tests/run --full runs it"]
fn the_pools_prep_keeps_out_a_node_whose_port_is_down_or_slow() {
    let rig = hosts();
    let cluster = &rig.cluster;
    set_port(cluster, 0, "1: DOWN", "100");
    set_port(cluster, 1, "4: ACTIVE", "2.5");
    apply_pool(cluster);
    for node in 0..2 {
        wait_for_prep(cluster, node, "no InfiniBand port is active at 100 Gb/s", "unhealthy");
    }
    set_port(cluster, 0, "4: ACTIVE", "100");
    cluster.ranq(&["node", "reprep", "n0"]).ok();
    wait_for_prep(cluster, 0, "ACTIVE at 100 Gb/s", "ready");
}
