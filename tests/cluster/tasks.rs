//! Arrays, sweeps, a task for each file, and jobs that wait for others.

use crate::support::{Cluster, assert_has, sorted_lines};
use serde_json::json;

#[test]
fn an_array_is_summed_up_and_retry_runs_only_what_failed() {
    let cluster = Cluster::new(2);
    let script = format!(
        "echo $RANQ_TASK_INDEX >> {}; echo I am $RANQ_TASK_INDEX of $RANQ_TASK_COUNT
        echo $RANQ_ATTEMPT > $RANQ_OUTPUT/try
        [ $RANQ_TASK_INDEX != 12 -o $RANQ_ATTEMPT = 2 ] || {{ echo no luck >&2; exit 7; }}",
        cluster.write("ran", "")
    );
    let ran = cluster.run("--array 1,10-14:2%2", &script).exits(7);
    assert_has(&ran.stdout, "[task 14] I am 14 of 4");
    assert_has(&ran.stderr, "1 of 4 tasks failed; task 12");

    let job = cluster.show("1");
    assert_eq!(
        [&job["tasks"]["succeeded"], &job["tasks"]["failed"], &job["failures"][0]["index"]],
        [3, 1, 12]
    );
    assert_has(cluster.ranq(&["show", "1", "--task", "12"]).ok(), "no luck");
    assert_eq!(cluster.ranq(&["logs", "1", "--task", "10"]).ok(), "I am 10 of 4\n");
    cluster.ranq(&["logs", "1", "--task", "11"]).fails(2, "has no task 11");

    cluster.ranq(&["retry", "1"]).ok();
    cluster.ranq(&["wait", "1"]).ok();
    assert_eq!(sorted_lines(&cluster.read("ran")), ["1", "10", "12", "12", "14"]);
    cluster.ranq(&["retry", "1"]).fails(2, "nothing to retry");
    assert_eq!(cluster.files("1"), ["task-1/try", "task-10/try", "task-12/try", "task-14/try"]);
    cluster.ranq(&["get", "1", "--to", "all"]).ok();
    cluster.ranq(&["get", "1", "--task", "12", "--to", "one"]).ok();
    assert_eq!(
        ["all/task-14/try", "all/task-12/try", "one/try"].map(|file| cluster.read(file)),
        ["1\n", "2\n", "2\n"]
    );
}

#[test]
fn a_sweep_gives_each_task_its_values() {
    let cluster = Cluster::new(1);
    let job = cluster
        .write("job.yaml", "{sweep: {LR: [0.10, 1e-3], NET: [a, b c]}, command: echo $LR $NET}");
    cluster.ranq(&["run", &job]).ok();
    assert_eq!(cluster.ranq(&["logs", "1", "--task", "1"]).ok(), "0.10 b c\n");
    let tasks = cluster.ranq(&["tasks", "1", "--json"]).json();
    assert_eq!(tasks.as_array().unwrap().len(), 4);
    assert_eq!(tasks[2]["variables"], json!({"LR": "1e-3", "NET": "a"}));
    assert_eq!(
        cluster.ranq(&["check", &job, "--sweep=LR=1", "--sweep=LR=2", "--json"]).json()[0]["sweep"]
            ["LR"],
        json!(["1", "2"])
    );
    cluster
        .ranq(&[
            "check",
            &job,
            "--sweep=LR=unifrom(0,1)",
            "--sweep-mode=random",
            "--sweep-samples=1",
        ])
        .fails(2, "did you mean `uniform`");
}

#[test]
fn each_file_that_matches_gets_a_task() {
    let cluster = Cluster::new(1);
    for name in ["a.txt", "b c.txt", "skip.csv"] {
        cluster.write(&format!("share/in/{name}"), name.to_uppercase());
    }
    cluster.ranq(&["storage", "add", "data", &cluster.at("share")]).ok();
    cluster
        .run("--each-file data/in/*.txt", r#"cp "$RANQ_FILE" "$RANQ_OUTPUT/$RANQ_FILE_NAME""#)
        .ok();
    assert_eq!(cluster.files("1"), ["task-0/a.txt", "task-1/b c.txt"]);
    cluster.run("--each-file data/in/*.png", "true").fails(2, "matches no file");
    cluster.run("--each-file data/in/a.txt", "true").fails(2, "needs a folder or a pattern");
}

#[test]
fn a_job_waits_for_another_and_ends_if_that_fails() {
    let cluster = Cluster::new(1);
    cluster.add_user("ada");
    let first = cluster
        .submit("", &format!("until [ -e {} ]; do sleep 0.05; done; exit 1", cluster.at("go")));
    let [needy, anyway] =
        ["--after", "--after-any"].map(|flag| cluster.submit(&format!("{flag} {first}"), "true"));
    assert_eq!(
        cluster.ranq(&["why", &needy]).ok(),
        "Job 2 is queued: waiting for job 1 to succeed\n"
    );
    cluster
        .ranq_as("ada", &["submit", "--after", &first, "--", "true"])
        .fails(125, "job 1 belongs to another user");
    cluster.write("go", "");
    cluster.ranq(&["wait", &anyway]).ok();
    cluster.ranq(&["wait", &needy]).fails(130, "it was to run after job 1, which failed");
    cluster.run("--after 1", "true").fails(130, "which failed");
    cluster.ranq(&["rm", &first]).ok();
    assert_has(cluster.ranq(&["retry", &needy]).stderr, "job 1, which has been removed");
}
