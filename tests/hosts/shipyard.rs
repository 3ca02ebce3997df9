//! Shipyard's folders, under Podman.

use crate::{batchai::add_account, containers::Rig, servers::Server, support::*};

const CREDENTIALS: &str = "credentials: {storage: {link: {account: lab}}}";

fn run(cluster: &Cluster, jobs: &str) -> Ran {
    cluster.write("yard/credentials.yaml", CREDENTIALS);
    cluster.write("yard/jobs.yaml", format!("job_specifications:\n{jobs}"));
    cluster.ranq(&["run", "yard"])
}

#[test]
#[ignore = "needs root and Podman; tests/run runs it"]
fn tasks_pass_data_through_storage_to_a_merge_task() {
    let rig = Rig::new("podman", 1, &["tiny"]);
    let cluster = &rig.cluster;
    add_account(cluster, "box");
    cluster.write(
        "yard/config.yaml",
        "global_resources: {volumes: {shared_data_volumes: {v: {volume_driver: azurefile,
        storage_account_settings: link, azure_file_share_name: box, container_path: /data/v}}}}",
    );
    run(cluster, r#"
- id: j
  environment_variables: {WHO: job, N: 1}
  merge_task:
    docker_image: localhost/tiny
    shared_data_volumes: [v]
    input_data: {azure_storage: [{storage_account_settings: link, remote_path: box/made/here, exclude: ['b*'], blobxfer_extra_options: --strip-components 1}]}
    output_data: {azure_storage: [{storage_account_settings: link, remote_path: box/logs, include: [stdout.txt]}]}
    command: sh -c "cat here/*; echo $AZ_BATCH_TASK_ID >/data/v/id"
  tasks:
  - docker_image: localhost/tiny
    environment_variables: {WHO: task}
    task_factory: {parametric_sweep: {product_iterables: [ab, [7, 8]]}}
    command: sh -c "echo ${{WHO}} $N $AZ_BATCH_TASK_ID >{}{:03d}.txt; touch other"
    output_data: {azure_storage: [{storage_account_settings: link, remote_path: box/made/here, local_path: $AZ_BATCH_TASK_WORKING_DIR, include: ['*.txt']}]}
"#).ok();
    assert_eq!(
        cluster.on_hub("ls account/box/made/here"),
        "a007.txt\na008.txt\nb007.txt\nb008.txt\n"
    );
    assert_eq!(
        cluster.read("account/box/logs/stdout.txt"),
        "task 1 task-00000\ntask 1 task-00001\n"
    );
    assert_eq!(cluster.read("account/box/id"), "merge-task-00000\n");

    let ran = run(cluster, r#"
- id: k
  tasks:
  - id: second
    depends_on: [first]
    docker_image: localhost/tiny
    command: echo never
  - id: first
    docker_image: localhost/tiny
    task_factory:
      file: {azure_storage: {storage_account_settings: link, remote_path: box/made, include: ['b*8.txt']}, task_filepath: file_path}
    command: sh -c "cat {file_path}; echo {file_name_no_extension}; exit 4"
"#).exits(4);
    assert_eq!(ran.stdout, "[task 0] task 1 task-00003\n[task 0] b008\n");
    assert_has(ran.stderr, "which failed");
}

#[test]
#[ignore = "needs root and Podman; tests/run runs it"]
fn a_jobs_input_reaches_each_node_and_a_failed_task_sends_what_it_can() {
    let rig = Rig::new("podman", 2, &["tiny"]);
    add_account(&rig.cluster, "box");
    rig.cluster.write("account/box/in/file", "given\n");
    let ran = run(
        &rig.cluster,
        r#"
- id: j
  job_preparation: {command: false; true}
  input_data: {azure_storage: [{storage_account_settings: link, remote_path: box/in}]}
  tasks:
  - docker_image: localhost/tiny
    multi_instance: {num_instances: 2}
    command: mkdir -p a/b/c; ssh n1 cat in/file >a/b/c/d; exit 3
    output_data:
      azure_storage:
      - {storage_account_settings: link, remote_path: box/none, local_path: never, condition: taskcompletion}
      - {storage_account_settings: link, remote_path: box/out, local_path: a, condition: taskfailure, blobxfer_extra_options: --strip-components 1}
"#,
    );
    ran.fails(3, "never");
    assert_eq!(rig.cluster.read("account/box/out/c/d"), "given\n");
}

#[test]
#[ignore = "needs root and Podman; tests/run runs it"]
fn a_command_goes_to_the_entrypoint_and_options_need_permission() {
    let rig = Rig::new("podman", 1, &[]);
    let cluster = &rig.cluster;
    let changes = r#"--change 'ENTRYPOINT ["echo", "it said"]' --change 'CMD ["nothing"]'"#;
    cluster
        .on_host(0, &format!("podman import {changes} {} localhost/echo", part("images/tiny.tar")));
    let task = |fields: &str| {
        run(cluster, &format!("- {{id: j, tasks: [{{docker_image: localhost/echo, {fields}}}]}}"))
    };
    assert_eq!(task("id: null").ok(), "it said nothing\n");
    assert_eq!(
        task("command: $CCP_NODES $PWD, additional_docker_run_options: [-w /var/x, --net=host]")
            .ok(),
        format!(
            "it said 1 {} 1 /var/x\n",
            cluster.wait_node(0, "ready")["address"].as_str().unwrap()
        )
    );
    let bold =
        "entrypoint: hostname, additional_docker_run_options: [--hostname other, --uts=private]";
    assert_has(task(bold).stderr, "does not allow the option --hostname=other");
    rig.apply_pool("allowed_options: [--hostname=other, --uts=private]");
    assert_eq!(task(bold).ok(), "other\n");
}

#[test]
#[ignore = "needs root and Podman; tests/run runs it"]
fn a_multi_instance_task_gets_its_mpirun_line() {
    let rig = Rig::new("podman", 2, &["mpi"]);
    let ran = run(
        &rig.cluster,
        r#"
- id: j
  tasks:
  - docker_image: localhost/mpi
    multi_instance:
      num_instances: 2
      coordination_command: sleep 600
      pre_execution_command: launcher=mpirun; export WORD=hi
      mpi: {runtime: openmpi, executable_path: $launcher, options: [-x WORD], processes_per_node: echo 2}
    command: sh -c 'echo $WORD $OMPI_COMM_WORLD_RANK $(hostname)'
"#,
    );
    assert_eq!(sorted_lines(&ran.ok()), ["hi 0 n0", "hi 1 n0", "hi 2 n1", "hi 3 n1"]);
}

/// No image has these MPIs, so the translated job runs on the hosts themselves.
fn spreads_without_its_image(mpi: &str) {
    let cluster = Builder::on_hosts().start(2);
    // MPICH's mpirun fails if the first rank has gone before it has passed on the end of the input.
    let command = "sh -c 'test $PMI_RANK != 0 || cat; hostname'";
    let task = format!(
        "{{image: none, command: {command}, multi_instance: {{num_instances: 2, {mpi}, processes_per_node: 2}}}}}}"
    );
    cluster.write("yard/jobs.yaml", format!("job_specifications: [{{id: j, tasks: [{task}]}}]"));
    let mut job = cluster.ranq(&["check", "yard", "--json"]).json()[0].take();
    job.as_object_mut().unwrap().retain(|field, _| !["image", "as_root"].contains(&&**field));
    let log = cluster.ranq(&["run", &cluster.write("job.json", job.to_string())]).ok();
    assert_eq!(sorted_lines(&log), ["n0", "n0", "n1", "n1"]);
}

#[test]
#[ignore = "needs root and MPICH; tests/run runs it"]
fn the_line_for_mpich_spreads_its_ranks() {
    spreads_without_its_image("mpi: {runtime: mpich, executable_path: mpirun.mpich");
}

#[test]
#[ignore = "needs root and Intel MPI; tests/run --full runs it"]
fn the_line_for_intel_mpi_spreads_its_ranks() {
    let load = format!("export I_MPI_ROOT={0} PATH={0}/bin:$PATH", part("intelmpi"));
    spreads_without_its_image(&format!(
        "pre_execution_command: '{load}', mpi: {{runtime: intelmpi"
    ));
}

#[test]
#[ignore = "needs root and Apptainer; tests/run --full runs it"]
fn singularity_tasks_run_under_apptainer() {
    let rig = Rig::new("apptainer", 2, &["mpi"]);
    let ran = run(
        &rig.cluster,
        r#"
- id: j
  tasks:
  - {singularity_image: /srv/mpi.sif, command: ls -d /.singularity.d}
  - singularity_image: /srv/mpi.sif
    multi_instance: {num_instances: 2, mpi: {runtime: openmpi, executable_path: mpirun.openmpi, processes_per_node: 1}}
    command: echo $AZ_BATCH_IS_CURRENT_NODE_MASTER /.singularity.?
"#,
    );
    assert_eq!(
        sorted_lines(&ran.ok()),
        ["/.singularity.d", "[0] true /.singularity.d", "[1] false /.singularity.d"]
    );
}

/// Three hosts, Blob as storage `lab`, and an image with the example's script and program at these paths.
fn for_sgd(image: &str, [script, program]: [&str; 2], threads: u32) -> (Cluster, Server) {
    let cluster = Rig::hosts().start(3);
    cluster.link_program(&part("rclone/bin/rclone"));
    let server = Server::blob(&cluster);
    server.add_as(&cluster, "lab", &server.source.replace("/data", ""), "key").ok();
    let example = in_project("examples/shipyard-sgd");
    cluster.on_hub(&format!(
        "install -D {example}/start.sh added{script}; mpicc.openmpi -O2 -pthread -o added{program} {example}/sgd.c
        cp {} image.tar; tar -C added -rf image.tar .{script} .{program}; {example}/shred.sh 3 {threads} shards", part("images/mpi.tar")));
    for node in 0..3 {
        cluster.on_host(node, &format!("podman import {} {image}", cluster.at("image.tar")));
    }
    cluster.ranq(&["storage", "upload", "shards", "lab/data/shards"]).ok();
    (cluster, server)
}

/// Returns the weights.
fn train(cluster: &Cluster, folder: &str) -> Vec<f64> {
    cluster.ranq(&["pool", "apply", folder]).ok();
    let log = cluster.ranq(&["run", folder, "--to", "out"]).ok();
    (0..3).for_each(|rank| assert_has(&log, &format!("rank {rank} of 3 on n{rank}")));
    assert_has(&log, "pass 5 over 6000 rows");
    cluster.read("out/work/models/weights").lines().map(|line| line.parse().unwrap()).collect()
}

#[test]
#[ignore = "needs root, Podman and Azurite; tests/run runs it"]
fn the_sgd_example_finds_the_rule_of_its_data() {
    let (cluster, _server) = for_sgd("localhost/sgd", ["/sgd/start.sh", "/sgd/sgd"], 2);
    let weights = train(&cluster, &in_project("examples/shipyard-sgd/config"));
    assert_eq!(format!("{weights:.2?}"), "[2.00, -3.00, 0.50]");
}

#[test]
#[ignore = "needs root, Podman, Azurite and the corpus; tests/run runs it"]
fn the_hpmla_recipe_of_the_corpus_runs_once_filled_in() {
    let (cluster, _server) = for_sgd(
        "docker.io/msmadl/symsgd:0.0.1",
        ["/parasail/run_parasail.sh", "/parasail/supersgd"],
        1,
    );
    let recipe = in_project(
        "../shared/corpus/shipyard/Azure+batch-shipyard/recipes/HPMLA-CPU-OpenMPI/config",
    );
    cluster.on_hub(&format!(
        "cp -r {recipe} yard; sed -i 's/<job id>/sgd/; s/<pool id>/default/; s/<storage account name>/lab/
        s/<blob container name>/data/; s/<container_name[^>]*>/shards/g' yard/*"));
    // At its small rate, ten passes go half of the way.
    let weights = train(&cluster, "yard");
    assert!(
        weights
            .iter()
            .zip([2.0, -3.0, 0.5])
            .all(|(found, truth)| (0.4..0.6).contains(&(found / truth))),
        "{weights:?}"
    );
}
