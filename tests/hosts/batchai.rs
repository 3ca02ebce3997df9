//! Batch AI's toolkits that need an MPI, and its PyTorch example.

use crate::{
    containers::Rig,
    support::{batchai::*, *},
};
use serde_json::json;

/// A folder that every host sees, as storage `lab`.
pub fn add_account(cluster: &Cluster, shares: &str) {
    cluster
        .on_hub(&format!("chmod 755 .; mkdir -m 777 account; cd account; mkdir -m 777 {shares}"));
    cluster.ranq(&["storage", "add", "lab", &cluster.at("account")]).ok();
}

#[test]
#[ignore = "needs root and Podman; tests/run runs it"]
fn each_mpi_toolkit_spreads_its_processes_and_has_one_log() {
    let rig = Rig::new("podman", 2, &["mpi"]);
    let cluster = &rig.cluster;
    add_account(cluster, "share");
    let said = "$OMPI_COMM_WORLD_RANK $(hostname) $AZ_BATCH_IS_CURRENT_NODE_MASTER $FROM_BASHRC$AZ_BATCHAI_TASK_INDEX";
    for toolkit in ["customMpi", "horovod", "chainer", "cntk", "caffe", "pyTorch"] {
        let mut settings = match toolkit {
            "customMpi" => json!({"commandLine": format!("echo train.py {said}")}),
            _ => echoing(json!({"commandLineArgs": said})),
        };
        settings["processCount"] = 3.into();
        if toolkit == "pyTorch" {
            settings["communicationBackend"] = "MPI".into();
        }
        let (_, folder) = run_job(
            cluster,
            0,
            json!({
                "nodeCount": 2,
                format!("{toolkit}Settings"): settings,
                "jobPreparation": {"commandLine": "echo 'export FROM_BASHRC=set' >>~/.bashrc"},
                "containerSettings": {"imageSourceRegistry": {"image": "localhost/mpi"}},
            }),
        );
        let expected = [(0, "n0 true"), (1, "n0 true"), (2, "n1 false")].map(|(rank, place)| {
            format!(
                "train.py {rank} {place} set{}",
                if toolkit == "pyTorch" { rank.to_string() } else { String::new() }
            )
        });
        assert_eq!(
            sorted_lines(&cluster.read(&format!("{folder}/stdouterr/stdout.txt"))),
            expected,
            "{toolkit}"
        );
        assert_eq!(
            logs(cluster),
            ["stdout-job_prep-n0.txt", "stdout-job_prep-n1.txt", "stdout.txt"]
        );
        az(cluster, "job delete -n job -y").ok();
    }
}

/// The image is a bare Debian, with PyTorch bound in where the real one has it.
fn with_pytorch(pool: &'static str, image: &str) -> Cluster {
    let cluster = Builder { pool: Some(pool), ..Rig::hosts() }.start(2);
    for node in 0..2 {
        let tar = part("images/mpi.tar");
        cluster.on_host(node, &format!("podman import --change 'ENV PATH=/opt/conda/bin:/usr/bin:/bin' {tar} docker.io/{image}"));
    }
    let text = format!(
        "{{name: {pool}, containers: {{allow_root: true, options: ['--volume={}:/opt/conda:ro']}}}}",
        part("pytorch")
    );
    cluster.ranq(&["pool", "apply", &cluster.write("pool.yaml", text)]).ok();
    cluster.link_program(RANQ);
    cluster
}

/// The data's rule is a + b > c.
fn assert_trained(cluster: &Cluster, log: &str, model: &str) {
    let right =
        log.split_once("2 processes got ").and_then(|(_, rest)| rest.split_once(" of 1000 rows"));
    assert!(right.is_some_and(|(right, _)| right.parse::<u32>().unwrap() > 970), "{log}");
    let signs = format!("import torch; print(torch.load('{model}')['weight'].sign().tolist())");
    let loaded = Started::new(cluster.command(part("pytorch/bin/python")).args(["-c", &signs]));
    assert_eq!(loaded.finish().ok(), "[[1.0, 1.0, -1.0]]\n");
}

#[test]
#[ignore = "needs root, Podman and PyTorch; tests/run --full runs it"]
fn the_pytorch_example_goes_from_upload_to_a_deleted_cluster() {
    let cluster = with_pytorch("candidates", "pytorch/pytorch:2.5.1-cuda12.4-cudnn9-runtime");
    add_account(&cluster, "scripts data");
    let log = cluster.on_hub(&format!(
        "RANQ_CONFIG={ADMIN} {} lab",
        in_project("examples/batchai-pytorch/run.sh")
    ));
    assert_trained(&cluster, &log, "model/model.pt");
    assert_eq!(cluster.ranq(&["nodes", "--json"]).json(), json!([]));
}

#[test]
#[ignore = "needs root, Podman, PyTorch and the corpus; tests/run --full runs it"]
fn a_pytorch_job_of_the_corpus_runs_byte_for_byte() {
    let cluster = with_pytorch("default", "pytorch/pytorch:0.4_cuda9_cudnn7");
    add_account(&cluster, "logs scripts test data datain dataout");
    let example = in_project("examples/batchai-pytorch");
    cluster.on_hub(&format!(
        "{example}/make-data.sh account/test; cp {example}/classify.py account/scripts"
    ));
    let install = "install -D $AZ_BATCHAI_JOB_MOUNT_ROOT/scripts/classify.py $AZ_BATCHAI_JOB_TEMP_DIR/neusomatic/neusomatic/python/train.py";
    cluster.write("account/scripts/prep/install.sh", install);
    let job =
        in_project("../shared/corpus/batchai/lmiroslaw+neusomatic-batchai/jobs/1stgpujob.json");
    cluster.ranq(&["run", &job, "--storage-account-name", "lab"]).ok();
    let log = cluster.on_hub("cat $(find account/logs -name stdout-1.txt)");
    assert_trained(&cluster, &log, "account/dataout/model.pt");
}
