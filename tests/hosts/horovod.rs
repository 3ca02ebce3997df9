//! examples/batchai-horovod, on a local folder that stands for a storage account.

use crate::support::{batchai::*, *};
use serde_json::{Value, json};

fn example(file: &str) -> String {
    in_project(&format!("examples/batchai-horovod/{file}"))
}

fn cluster_with_share(builder: Builder) -> Cluster {
    let cluster = builder.start(2);
    cluster.write(
        "account/horovod/scripts/classifier.py",
        std::fs::read(example("classifier.py")).unwrap(),
    );
    cluster.on_hub("chmod a+rx . && chmod -R a+rwX account");
    cluster.ranq(&["storage", "add", "lab", &cluster.at("account")]).ok();
    cluster
}

/// Runs a job whose ranks belong on `nodes`, checks all that it saved, and returns its losses.
fn train(cluster: &Cluster, job: &Value, library: &str, nodes: &[&str]) -> Vec<f64> {
    cluster.write("job.json", job.to_string());
    let created = az(cluster, "job create -n job -f job.json --storage-account-name lab").json();
    let id = created["ranqJobId"].to_string();
    let waited = az(cluster, "job wait -n job");
    assert_eq!(waited.code, 0, "{}{}", waited.stderr, cluster.ranq(&["logs", &id]).stderr);
    let segment = az(cluster, "job show -n job --query jobOutputDirectoryPathSegment -o tsv").ok();
    let folder = format!("account/horovod/{}", segment.trim());
    let listed = |id| az(cluster, &format!("job file list -j job -d {id} --query [].name -o tsv"));
    assert_eq!(listed("MODEL").ok(), "checkpoint.pt\n");
    assert!(listed("LOGS").ok().starts_with("events.out.tfevents."));
    assert_eq!(logs(cluster), ["stdout.txt"]);

    let mut score = cluster.command(part("horovod/bin/python"));
    score.args(["-B", &example("score.py"), &format!("{folder}/outputs")]);
    let saved = Started::new(&mut score).finish().json();
    let losses: Vec<f64> = serde_json::from_value(saved["losses"].clone()).unwrap();
    assert!(losses.len() == 40 && losses[39] < losses[0] / 5.0, "{saved}");
    assert!(saved["accuracy"].as_f64().unwrap() > 0.95, "{saved}");

    let (ranks, sum) = (nodes.len(), saved["sum"].as_f64().unwrap());
    let said = nodes.iter().enumerate().map(|(rank, node)| {
        format!(
            "rank {rank} of {ranks} on {node}: {library}, {} samples, sum {sum:.6}",
            1200 / ranks
        )
    });
    let log = cluster.read(&format!("{folder}/stdouterr/stdout.txt"));
    assert_eq!(sorted_lines(&log), Vec::from_iter(said));

    cluster.ranq(&["get", &id]).ok();
    let history = cluster.read(&format!("ranq-out/{id}/work/history.csv"));
    let rows = history.lines().skip(1).map(|row| row.split_once(',').unwrap().1.parse().unwrap());
    assert_close(&Vec::from_iter(rows), &losses);
    az(cluster, "job delete -n job -y").ok();
    losses
}

#[track_caller]
fn assert_close(these: &[f64], those: &[f64]) {
    let are_close = these.iter().zip(those).all(|(this, that)| (this - that).abs() < 1e-4);
    assert!(are_close && these.len() == those.len(), "{these:?}\n{those:?}");
}

fn read_job(file: &str, variables: &[(&str, &str)]) -> Value {
    let mut job: Value = serde_json::from_slice(&std::fs::read(example(file)).unwrap()).unwrap();
    job["properties"]["environmentVariables"] =
        variables.iter().map(|(name, value)| json!({"name": name, "value": value})).collect();
    job
}

#[test]
#[ignore = "needs root and Horovod; tests/run --full runs it"]
fn two_hosts_learn_what_one_process_does_and_every_output_comes_back() {
    let cluster = cluster_with_share(Builder::on_hosts());
    let path = format!("{}:$PATH", part("horovod/bin"));
    // Hosts that have one kernel could otherwise talk through shared memory.
    let mut job = read_job(
        "job.json",
        &[("PATH", &path), ("MPIR_CVAR_CH4_NETMOD", "ofi"), ("FI_PROVIDER", "tcp")],
    );
    let together = train(&cluster, &job, "Horovod", &["n0", "n1"]);

    job["properties"]["horovodSettings"]["processCount"] = 3.into();
    assert_close(&train(&cluster, &job, "Horovod", &["n0", "n0", "n1"]), &together);

    job["properties"]["horovodSettings"]["processCount"] = 1.into();
    job["properties"]["nodeCount"] = 1.into();
    cluster.ranq(&["node", "drain", "n1"]).ok();
    assert_close(&train(&cluster, &job, "Horovod", &["n0"]), &together);
}

#[test]
#[ignore = "needs root, Open MPI and mpi4py; tests/run --full runs it"]
fn the_host_file_alone_gives_a_rank_to_each_node_or_each_gpu() {
    let (wheel, gpus) = (part("mpi4py"), [Devices::new(2), Devices::new(2)]);
    let job = read_job("hostfile.json", &[("PYTHONPATH", &wheel), ("MPI4PY_MPIABI", "openmpi")]);
    let [per_node, per_gpu] = [
        (Builder::on_hosts(), &["n0", "n1"][..]),
        (Builder::on_hosts().devices(&gpus), &["n0", "n0", "n1", "n1"]),
    ]
    .map(|(builder, nodes)| {
        let cluster = cluster_with_share(builder);
        cluster.add_program("mpirun", r#"exec mpirun.openmpi "$@""#);
        cluster.add_program("python", &format!(r#"exec {} "$@""#, part("horovod/bin/python")));
        train(&cluster, &job, "Mpi4py", nodes)
    });
    assert_close(&per_node, &per_gpu);
}
