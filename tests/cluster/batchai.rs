//! Batch AI's files and verbs, on a local folder that stands for a storage account.
//! The toolkits that need an MPI are in tests/hosts.

use crate::support::{Builder, Cluster, Devices, Sandbox, assert_has, batchai::*, sorted_lines};
use serde_json::{Value, json};

fn with_account(cluster: Cluster) -> Cluster {
    cluster.write("account/share/README", "hello");
    cluster.ranq(&["storage", "add", "lab", &cluster.at("account")]).ok();
    cluster
}

fn address(cluster: &Cluster, node: usize) -> String {
    cluster.wait_node(node, "ready")["address"].as_str().unwrap().into()
}

#[test]
fn a_custom_job_runs_once_with_its_variables_folders_and_secrets() {
    let devices = [Devices::new(2), Devices::new(2)];
    let cluster = with_account(Builder::default().devices(&devices).start(2));
    let prep = "echo $PLAIN $TOKEN; touch $AZ_BATCHAI_JOB_TEMP_DIR/built";
    let line = "cat $AZ_BATCHAI_MPI_HOST_FILE; echo $AZ_BATCHAI_NUM_GPUS $AZ_BATCH_NODE_LIST $TOKEN; echo oops >&2
        ssh ${AZ_BATCH_HOST_LIST#*,} 'echo $AZ_BATCH_IS_CURRENT_NODE_MASTER; ls $AZ_BATCHAI_JOB_TEMP_DIR/built >/dev/null'
        cp $AZ_BATCHAI_INPUT_DATA/READ* $MODEL; exit 3";
    let (job, folder) = run_job(
        &cluster,
        3,
        json!({
            "nodeCount": "2",
            "customToolkitSettings": {"commandLine": line},
            "jobPreparation": {"commandLine": prep},
            "inputDirectories": [{"id": "DATA", "path": "${BASE}"}],
            "outputDirectories": [{"id": "MODEL", "pathPrefix": "$AZ_BATCHAI_JOB_MOUNT_ROOT/afs", "pathSuffix": "Models"}],
            "environmentVariables": [{"name": "PLAIN", "value": "pa$$word${x"}, {"name": "BASE", "value": "$AZ_BATCHAI_JOB_MOUNT_ROOT/afs"}, {"name": "MODEL", "value": "$AZ_BATCHAI_OUTPUT_MODEL/it's"}],
            "secrets": [{"name": "TOKEN", "value": "hush hush"}],
        }),
    );
    let [first, second] = [0, 1].map(|node| address(&cluster, node));
    let expected = format!(
        "{first} slots=2 max-slots=2\n{second} slots=2 max-slots=2\n2 {first};{second} hush hush\nfalse\n"
    );
    assert_eq!(cluster.read(&format!("{folder}/stdouterr/stdout.txt")), expected);
    assert_eq!(cluster.read(&format!("{folder}/stdouterr/stderr.txt")), "oops\n");
    assert_eq!(
        cluster.read(&format!("{folder}/stdouterr/stdout-job_prep-n1.txt")),
        "pa$$word${x hush hush\n"
    );
    assert_eq!(cluster.read(&format!("{folder}/outputs/Models/it's")), "hello");
    assert_eq!(logs(&cluster), ["stdout-job_prep-n0.txt", "stdout-job_prep-n1.txt", "stdout.txt"]);
    assert_has(&folder, "share/ranq/rg/workspaces/ws/experiments/ex/jobs/job/");
    assert_eq!(
        [&job["executionState"], &job["toolType"], &job["executionInfo"]["errors"][0]["code"]],
        ["failed", "custom", "JobFailed"]
    );
    assert!(!cluster.show("1").to_string().contains("hush"));

    assert_eq!(az(&cluster, "job file list -j job -d MODEL --query [].name -o tsv").ok(), "it's\n");
    cluster.ranq(&["batchai", "workspace", "delete", "-g", "other", "-n", "ws", "-y"]).ok();
    az(&cluster, "job delete -n job").fails(2, "--yes");
    az(&cluster, "job delete -n job -y").ok();
    assert_eq!(cluster.ranq(&["secret", "list", "--json"]).json(), json!([]));
    assert_eq!(cluster.read(&format!("{folder}/outputs/Models/it's")), "hello");
}

#[test]
fn pytorch_spreads_its_processes_and_gives_each_a_log() {
    let cluster = with_account(Cluster::new(2));
    let arguments = "$RANQ_NODE $AZ_BATCHAI_TASK_INDEX/$WORLD_SIZE $AZ_BATCHAI_PYTORCH_BACKEND ${AZ_BATCHAI_PYTORCH_INIT_METHOD%:*}";
    let (_, folder) = run_job(
        &cluster,
        0,
        json!({"nodeCount": 2, "pyTorchSettings": echoing(json!({"commandLineArgs": arguments, "processCount": 3, "communicationBackend": "Gloo"}))}),
    );
    assert_eq!(logs(&cluster), ["stdout-0.txt", "stdout-1.txt", "stdout-2.txt"]);
    for (rank, node) in [(0, 0), (1, 0), (2, 1)] {
        let expected = format!("train.py n{node} {rank}/3 gloo tcp://{}\n", address(&cluster, 0));
        assert_eq!(cluster.read(&format!("{folder}/stdouterr/stdout-{rank}.txt")), expected);
    }
}

#[test]
fn tensorflow_has_its_roles_and_ends_with_its_workers() {
    let cluster = with_account(Cluster::new(2));
    let say = "$AZ_BATCHAI_TASK_INDEX $RANQ_NODE; echo $TF_CONFIG >&2";
    let (_, folder) = run_job(
        &cluster,
        0,
        json!({"nodeCount": 2, "tensorFlowSettings": echoing(json!({
            "masterCommandLineArgs": format!("master {say}; until [ -s $AZ_BATCHAI_STDOUTERR_DIR/stderr-ps-0.txt ]; do sleep 0.1; done"),
            "workerCommandLineArgs": format!("worker {say}; echo $AZ_BATCHAI_PS_HOSTS $AZ_BATCHAI_WORKER_HOSTS"),
            "parameterServerCommandLineArgs": format!("server {say}; sleep 600"),
        }))}),
    );
    let [first, second] = [0, 1].map(|node| address(&cluster, node));
    let hosts = format!("{first}:2222 {first}:2223,{second}:2222");
    assert_eq!(logs(&cluster), ["stdout-ps-0.txt", "stdout-wk-0.txt", "stdout-wk-1.txt"]);
    for (log, said, kind, index) in [
        ("ps-0", "server 0 n0", "ps", 0),
        ("wk-0", "master 0 n0", "master", 0),
        ("wk-1", &format!("worker 1 n1\n{hosts}"), "worker", 1),
    ] {
        assert_eq!(
            cluster.read(&format!("{folder}/stdouterr/stdout-{log}.txt")),
            format!("train.py {said}\n")
        );
        let config: Value =
            serde_json::from_str(&cluster.read(&format!("{folder}/stdouterr/stderr-{log}.txt")))
                .unwrap();
        let tasks = json!({"ps": [format!("{first}:2222")], "worker": [format!("{first}:2223"), format!("{second}:2222")]});
        assert_eq!(
            config,
            json!({"cluster": tasks, "task": {"type": kind, "index": index}, "environment": "cloud"})
        );
    }
}

#[test]
fn caffe2_meets_in_a_shared_folder_that_the_pool_must_name() {
    let cluster = with_account(Cluster::new(2));
    let meet = "$AZ_BATCHAI_TASK_INDEX; cd $AZ_BATCHAI_SHARED_JOB_TEMP; touch $RANK; until [ -e 0 -a -e 1 ]; do sleep 0.1; done";
    let job = json!({"nodeCount": 2, "caffe2Settings": echoing(json!({"commandLineArgs": meet}))});
    create_job(&cluster, job.clone())
        .fails(2, "$AZ_BATCHAI_SHARED_JOB_TEMP needs storage that all nodes share");
    cluster
        .ranq(&[
            "pool",
            "apply",
            &cluster.write("pool.yaml", "{name: default, mounts: {scratch: lab/share}}"),
        ])
        .ok();
    cluster.wait_node(0, "ready");
    let (_, folder) = run_job(&cluster, 0, job);
    assert_eq!(logs(&cluster), ["stdout-0.txt", "stdout-1.txt"]);
    assert_eq!(cluster.read(&format!("{folder}/stdouterr/stdout-1.txt")), "train.py 1\n");
}

#[test]
fn one_process_of_cntk_or_caffe_needs_no_mpi() {
    let cluster = with_account(Cluster::new(1));
    for (program, expected) in
        [("cntk", "configFile=net.cfg -x\n"), ("caffe", "train --solver=net.cfg -x\n")]
    {
        cluster.add_program(program, r#"echo "$@""#);
        let settings = json!({"configFilePath": "net.cfg", "commandLineArgs": "-x"});
        let (_, folder) = run_job(
            &cluster,
            0,
            json!({"nodeCount": 1, format!("{program}Settings"): settings, "jobPreparation": {"commandLine": "true"}}),
        );
        assert_eq!(cluster.read(&format!("{folder}/stdouterr/stdout.txt")), expected);
        assert_eq!(logs(&cluster), ["stdout-job_prep.txt", "stdout.txt"]);
        az(&cluster, "experiment delete -n ex -y").ok();
    }
}

#[test]
fn a_script_for_az_makes_a_cluster_streams_a_log_and_tidies_up() {
    let mut cluster = with_account(Cluster::new(0));
    let file = json!({"properties": {"nodeSetup": {"setupTask": {"commandLine": format!("touch {}", cluster.at("set-up"))}}}});
    cluster.write("cluster.json", file.to_string());
    let create = "cluster create -n nc6 -s Standard_NC6 -t 1 -f cluster.json --afs-name share --afs-mount-path external --storage-account-name";
    az(&cluster, &format!("{create} other")).fails(2, "ranq storage add other azfiles://other");
    az(&cluster, &format!("{create} lab --setup-task $AZ_BATCHAI_MOUNT_ROOT/x"))
        .fails(2, "only after its prep");
    az(&cluster, &format!("{create} lab")).ok();
    cluster.write("join-token", cluster.ranq(&["token", "create", "--pool", "nc6"]).ok());
    cluster.start_agent(0);
    cluster.wait_node(0, "ready");
    assert!(cluster.path("set-up").exists());
    assert_eq!(
        az(&cluster, "cluster show -n nc6 --query nodeStateCounts.idleNodeCount").ok(),
        "1\n"
    );

    let line = format!(
        "echo one; until [ -e {} ]; do sleep 0.1; done; echo two; sleep 600",
        cluster.at("go")
    );
    let job = json!({"node_count": 1, "std_out_err_path_prefix": "$AZ_BATCHAI_MOUNT_ROOT/external", "custom_toolkit_settings": {"command_line": line}});
    cluster.write("job.json", job.to_string());
    az(&cluster, "job create -n job -c nc6 -f job.json").ok();
    az(&cluster, "job create -n job -c nc6 -f job.json").fails(2, "exists");
    let stream = cluster.start(&[
        "batchai",
        "job",
        "file",
        "stream",
        "-g",
        "rg",
        "-w",
        "ws",
        "-e",
        "ex",
        "-j",
        "job",
        "-f",
        "stdout.txt",
    ]);
    crate::support::wait_until("the first line", || stream.stdout() == "one\n");
    cluster.write("go", "");
    crate::support::wait_until("the second line", || stream.stdout().len() > 4);
    az(&cluster, "cluster delete -n nc6 -y").fails(2, "job 1 has not ended");
    az(&cluster, "job terminate -n job -y").ok();
    assert_eq!(stream.finish().ok(), "one\ntwo\n");
    assert_eq!(
        az(&cluster, "job list --query [].[name,executionState] -o tsv").ok(),
        "job\tfailed\n"
    );
    assert_eq!(
        sorted_lines(&az(&cluster, "workspace list --query [].{W:name} -o table").ok()),
        ["W", "ws"]
    );
    az(&cluster, "cluster delete -n nc6 -y").ok();
    assert_eq!(az(&cluster, "cluster list --query [].name -o tsv").ok(), "default\n");
}

#[test]
fn outputs_beneath_a_mount_that_is_not_there_still_come_back() {
    let sandbox = Sandbox::new();
    let job = json!({"nodeCount": 1, "stdOutErrPathPrefix": "$AZ_BATCHAI_MOUNT_ROOT/gone", "customToolkitSettings": {"commandLine": "echo kept >$AZ_BATCHAI_OUTPUT_M/m"},
        "outputDirectories": [{"id": "M", "pathPrefix": "/mnt/batch/tasks/shared/LS_root/mounts/gone", "pathSuffix": "models", "createNew": "False"}]});
    let ran = sandbox
        .ranq(&["run", "--local", "1", &sandbox.write("job.json", job.to_string())])
        .exits(0);
    assert_has(ran.stderr, "pool default has no mount `gone`");
    assert_eq!(sandbox.read("ranq-out/gone/models/m"), "kept\n");
}

#[test]
fn nothing_is_dropped_silently() {
    let cluster = Cluster::new(0);
    let job = json!({"location": "eastus", "properties": {"nodeCount": 2.7, "stdOutErrPathPrefix": "/tmp",
        "cntkSettings": {"pythonScriptFilePath": "a.py", "process_count": 8},
        "mountVolumes": {"unmanagedFileSystems": [{"mountCommand": "mount", "relativeMountPath": "x"}]}}});
    let file = cluster.write("job.json", job.to_string());
    let checked = cluster.ranq(&["check", &file, "--json"]).exits(0);
    for warning in [
        "`location` is ignored",
        "`cntkSettings.process_count` is unknown, and ignored; did you mean `processCount`?",
        "refused: `mountVolumes.unmanagedFileSystems`",
    ] {
        assert_eq!(checked.stderr.matches(warning).count(), 1, "{warning} in {}", checked.stderr);
    }
    assert_eq!(checked.json()[0]["ranks"], 2);
    cluster
        .ranq(&["submit", &file])
        .fails(2, "`mountVolumes.unmanagedFileSystems` would run a command as root");
    cluster
        .ranq(&["check", &cluster.write("bad.json", "{\"nodeCount\": 1,\n}")])
        .fails(2, "trailing comma at line 2");
}
