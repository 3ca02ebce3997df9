//! How Shipyard's folders are read, and the job fields that they need. They run in tests/hosts.

use crate::support::{Cluster, Ran, Sandbox, assert_has};
use serde_json::json;
use std::io::{Read, Write};

fn check(sandbox: &Sandbox, job: &str, task: &str) -> Ran {
    sandbox.write(
        "yard/jobs.yaml",
        format!("job_specifications: [{{id: j, {job} tasks: [{{image: a, {task}}}]}}]"),
    );
    sandbox.ranq(&["check", "yard", "--json"])
}

#[test]
fn factories_give_the_commands_that_python_gave() {
    let sandbox = Sandbox::new();
    let commands = |factory: &str, command: &str| {
        check(&sandbox, "", &format!("task_factory: {{{factory}}}, command: '{command}'")).json()[0]
            ["sweep"]["SHIPYARD_COMMAND"]
            .take()
    };
    for (kind, command, expected) in [
        (
            "product: [{start: 0, stop: 2, step: 1}, {start: 1, stop: -3, step: -2}]",
            "{1:03d} {0}",
            json!(["001 0", "-01 0", "001 1", "-01 1"]),
        ),
        ("zip: [abc, [1.5, 2]]", "{} {:.2f} ${{X}}", json!(["a 1.50 ${X}", "b 2.00 ${X}"])),
        ("combinations: {iterable: abc, length: 2}", "{}{}", json!(["ab", "ac", "bc"])),
        (
            "combinations: {iterable: ab, length: 2, replacement: true}",
            "{}{}",
            json!(["aa", "ab", "bb"]),
        ),
        ("permutations: {iterable: [x, z], length: 2}", "{}{}", json!(["xz", "zx"])),
    ] {
        assert_eq!(commands(&format!("parametric_sweep: {{{kind}}}"), command), expected);
    }
    let random = "random: {generate: 40, seed: 1, integer: {start: 10, stop: 13, step: 2}}";
    let drawn = commands(random, "{}");
    assert_eq!(drawn, commands(random, "{}"));
    assert_eq!(
        std::collections::BTreeSet::from_iter(
            drawn.as_array().unwrap().iter().flat_map(|it| it.as_str())
        ),
        ["10", "12"].into()
    );
    assert_eq!(
        commands("random: {generate: 1, distribution: {gauss: {mu: 5, sigma: 0.0001}}}", "{:.1f}"),
        json!(["5.0"])
    );
    check(&sandbox, "", "task_factory: {parametric_sweep: {zip: [ab]}}, command: '${HOME}'")
        .fails(2, "double the braces");
}

#[test]
fn what_would_change_the_result_is_refused_by_name() {
    let cluster = Cluster::new(0);
    for (job, task, name) in [
        ("recurrence: {},", "", "recurrence"),
        ("job_release: {command: x},", "", "job_release"),
        (
            "",
            "exit_conditions: {default: {exit_options: {dependency_action: satisfy}}}",
            "dependency_action",
        ),
        ("", "task_factory: {custom: {module: m}}", "custom"),
        ("", "additional_docker_run_options: [-w $(pwd)]", "additional_docker_run_options"),
        ("", "input_data: {azure_batch: []}", "azure_batch"),
    ] {
        assert_has(check(&cluster, job, task).exits(0).stderr, &format!("{name}` "));
        cluster.ranq(&["submit", "yard"]).fails(2, name);
    }
    check(&cluster, "", "depends_on_range: [3, 1]").fails(2, "the lower first");
    assert_eq!(check(&cluster, "gpus: all,", "gpu: false").json()[0]["gpus"], 0);
    let staged = check(
        &cluster,
        "",
        "command: x, multi_instance: {num_instances: 1, coordination_command: stage && sshd}",
    );
    assert_has(staged.json()[0]["prep"].to_string(), "stage && sshd");
    let job = check(
        &cluster,
        "max_wall_time: 2.01:00:00, gpu: false, max_task_retries: 2,",
        "max_task_retries: 3, comand: x",
    )
    .exits(0);
    assert_has(&job.stderr, "comand` is unknown, and ignored; did you mean `command`?");
    let job = job.json();
    assert_eq!(
        json!([job[0]["time_limit"], job[0]["gpus"], job[0]["retries"]]),
        json!(["2d1h", 0, 3])
    );
    cluster.write("yard/pool.yaml", "pool_specification: {vm_configuration: {custom_image: {image_uris: [blob.core.windows.net]}}}");
    check(&cluster, "", "").ok();
    cluster.write("yard/pool.yaml", "pool_specification: {publisher: MicrosoftWindowsServer}");
    check(&cluster, "", "").fails(2, "Windows pool");
}

#[test]
fn the_jobs_of_one_file_wait_for_each_other_by_name() {
    let cluster = Cluster::new(1);
    let file = |text: &str| cluster.write("jobs.yaml", text);
    let two = "[{name: b, needs: a, command: echo second}, {name: a, command: echo first}]";
    assert_eq!(cluster.ranq(&["run", &file(two)]).ok(), "first\nsecond\n");
    assert_has(cluster.show("2")["spec"].to_string(), r#""after":[1]"#);
    cluster.ranq(&["check", &file("[{name: a, needs: a, command: x}]")]).fails(2, "circle");
    cluster.ranq(&["check", &file("{needs: a, command: x}")]).fails(2, "of the same file");
}

#[test]
fn fetch_brings_a_file_or_says_why_not() {
    let (cluster, server) = (Cluster::new(1), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let flags = format!("--fetch in/file=http://{}/x", server.local_addr().unwrap());
    std::thread::spawn(move || {
        for (status, mut stream) in [200, 404].into_iter().zip(server.incoming().flatten()) {
            assert_ne!(stream.read(&mut [0; 4096]).unwrap(), 0);
            write!(stream, "HTTP/1.1 {status} X\r\nContent-Length: 3\r\n\r\nhi\n").unwrap();
        }
    });
    assert_eq!(cluster.run(&flags, "cat in/file").ok(), "hi\n");
    cluster.run(&flags, "true").fails(125, "404");
    cluster.run("--fetch ../file=http://127.0.0.1", "true").fails(2, "within the working folder");
}
