use super::{Reader, spec::file, text};
use ranq_spec::{
    Document, Job,
    foreign::{batchai, shell, shipyard},
};

const UNIQUE: &str = "0123456789abcdef0123";

pub const READERS: &[Reader] = &[
    Reader {
        name: "batchai",
        samples: &[
            include_str!("../../../examples/batchai-horovod/job.json"),
            include_str!("../../../examples/batchai-pytorch/job.json"),
            r#"{"nodeCount": 2, "stdOutErrPathPrefix": "$AZ_BATCHAI_MOUNT_ROOT/a", "tensorFlowSettings":
                {"pythonScriptFilePath": "a.py", "workerCount": 2, "parameterServerCount": 1},
                "environmentVariables": [{"name": "A", "value": "b"}], "secrets": [{"name": "S", "value": "t"}]}"#,
            r#"{"vmSize": "NC6", "scaleSettings": {"manual": {"targetNodeCount": 2}}, "nodeSetup": {"setupTask":
                {"commandLine": "a", "stdOutErrPathPrefix": "$AZ_BATCHAI_MOUNT_ROOT/a"}, "mountVolumes":
                {"azureBlobFileSystems": [{"accountName": "a", "containerName": "c", "relativeMountPath": "a"}]}}}"#,
        ],
        check: read_batchai,
    },
    Reader {
        name: "shipyard",
        samples: &[
            concat!(
                include_str!("../../../examples/shipyard-sgd/config/jobs.yaml"),
                include_str!("../../../examples/shipyard-sgd/config/config.yaml"),
                include_str!("../../../examples/shipyard-sgd/config/credentials.yaml"),
                include_str!("../../../examples/shipyard-sgd/config/pool.yaml"),
            ),
            "job_specifications:\n- id: j\n  environment_variables: {A: b}\n  max_wall_time: 1.02:00:00\n  tasks:\n  \
             - {id: 1, docker_image: i, command: a, additional_docker_run_options: [-e A=b]}\n  \
             - {docker_image: i, command: a, depends_on_range: [1, 1]}\n  merge_task: {docker_image: i, command: m}",
            "job_specifications:\n- id: j\n  tasks:\n  - {docker_image: i, command: 'a {0:03d} {{', task_factory: \
             {parametric_sweep: {product: [{start: 1, stop: 9, step: 2}]}}}\n  \
             - {docker_image: i, command: 'a {}', task_factory: {parametric_sweep: {combinations: {iterable: abc, length: 2}}}}",
            "job_specifications:\n- id: j\n  tasks:\n  - {docker_image: i, command: 'a {:.2f}', task_factory: \
             {random: {generate: 3, seed: 1, distribution: {gamma: {alpha: 1, beta: 2}}}}}",
        ],
        check: read_shipyard,
    },
    Reader { name: "quoting", samples: &["a 'b' \"c\" $D ${E} $(f) `g` $$ \\"], check: quoting },
];

fn assert_submittable(job: &Job) {
    assert_eq!(file(job.to_json().as_bytes(), Job::check).as_ref(), Some(job));
}

fn read_batchai(bytes: &[u8]) -> bool {
    let Ok(document) = Document::from_bytes("file", bytes) else { return false };
    let context = batchai::Context {
        name: "name".into(),
        scope: ["group", "workspace", "experiment"].map(String::from),
        storage_account: Some("account".into()),
        unique: UNIQUE.into(),
        ..Default::default()
    };
    if batchai::recognise(&document) == Some(batchai::Kind::Cluster) {
        return batchai::read_cluster(&document, &context).is_ok();
    }
    batchai::read_job(&document, &context).inspect(|job| assert_submittable(&job.spec)).is_ok()
}

fn read_shipyard(bytes: &[u8]) -> bool {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("jobs.yaml"), bytes).unwrap();
    let open = || shipyard::Config::open(folder.path(), None).ok().flatten();
    drop(open().map(shipyard::read_pool));
    let jobs = open().and_then(|config| shipyard::read_jobs(config, UNIQUE).ok());
    jobs.inspect(|jobs| jobs.spec.iter().for_each(assert_submittable)).is_some()
}

/// Any text is one word to a shell, in which nothing is run.
fn quoting(bytes: &[u8]) -> bool {
    let text = text(bytes);
    for word in [shell::literal(&text), shell::expanded(&text)] {
        assert_eq!(shlex::split(&word), Some(vec![text.clone()]));
    }
    let live = shell::expanded(&text).replace("\\\\", "").replace("\\$", "_").replace("\\`", "_");
    assert!(!live.contains('`') && !live.contains("$(") && !live.contains("$["));
    true
}

#[test]
fn a_small_shipyard_file_cannot_grow_without_bound() {
    let reads = |tasks: String| {
        read_shipyard(format!("job_specifications:\n- id: j\n  tasks:\n{tasks}").as_bytes())
    };
    let factory = |tasks: u32, padding: usize| {
        reads(format!(
            "  - {{docker_image: i, command: 'a{} {{}}', task_factory: {{parametric_sweep: {{product: [{{stop: {tasks}}}]}}}}}}",
            "a".repeat(padding)
        ))
    };
    assert_eq!(
        [factory(10_000, 0), factory(10_001, 0), factory(10_000, 500_000)],
        [true, false, false]
    );
    assert!(!reads(
        "  - {docker_image: i, command: a, depends_on_range: [0, 9999]}\n".repeat(9000)
    ));
}
