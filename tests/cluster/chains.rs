//! Jobs that read the outputs of others, and the metrics of a sweep.

use crate::support::*;
use serde_json::json;

const PIPELINE: &str = r#"
- name: evaluate
  nodes: 2
  inputs: {runs: train, one-file: prepare/data/rows}
  command: cat $RANQ_INPUT_ONE_FILE $RANQ_INPUT_RUNS/task-*/model | xargs
- name: prepare
  command: mkdir $RANQ_OUTPUT/data; echo rows > $RANQ_OUTPUT/data/rows; echo other > $RANQ_OUTPUT/other
- name: train
  inputs: {data: prepare/data}
  sweep: {LR: [1, 2]}
  command: echo $(cat $RANQ_INPUT_DATA/*)-$LR > $RANQ_OUTPUT/model
"#;

#[test]
fn outputs_pass_down_a_list_wherever_they_are_kept() {
    let cluster = Cluster::new(2);
    cluster.write("share/.keep", "");
    cluster.ranq(&["storage", "add", "share", &cluster.at("share")]).ok();
    let file = cluster.write("pipeline.yaml", PIPELINE);
    for flags in [&[][..], &["--output-to", "share"]] {
        let ids = cluster.ranq(&[&["submit", &file], flags].concat()).ok();
        let last = ids.lines().last().unwrap();
        cluster.ranq(&["wait", last]).ok();
        assert_eq!(
            sorted_lines(&cluster.ranq(&["logs", last]).ok()),
            ["[0] rows rows-1 rows-2", "[1] rows rows-1 rows-2"]
        );
    }
}

#[test]
fn an_input_is_read_only_and_not_collected_again_and_slips_are_named() {
    let cluster = Cluster::new(1);
    cluster.add_user("ada");
    cluster.run("", "mkdir $RANQ_OUTPUT/a; echo x > $RANQ_OUTPUT/a/b; echo y > scratch").ok();
    let modes = cluster.run("--input old=1", "cd $RANQ_INPUT_OLD; find . -printf '%p %M\n'").ok();
    assert_eq!(sorted_lines(&modes), [". dr-xr-xr-x", "./a dr-xr-xr-x", "./a/b -r--r--r--"]);
    assert_eq!(cluster.files("2"), [""; 0]);
    assert_eq!(cluster.run("--input none=2", "ls -A $RANQ_INPUT_NONE").ok(), "");

    cluster.run("--input old=1/c", "true").fails(125, "job 1 has no `c` in its $RANQ_OUTPUT");
    cluster.run("--input old=99", "true").fails(2, "there is no job 99");
    cluster.run("--input old=train", "true").fails(2, "must be the `name` of just one job");
    cluster.run("--input 1", "true").fails(2, "write NAME=JOB");
    let hers = cluster.ranq_as("ada", &["submit", "--", "true"]).ok();
    cluster.run(&format!("--input x={hers}"), "true").fails(125, "is another user's");
}

#[test]
fn an_input_that_is_a_link_brings_what_it_leads_to_and_no_more() {
    let cluster = Cluster::new(1);
    let make = "cd $RANQ_OUTPUT; mkdir 100 200 views; echo old >100/model; echo new >200/model
        ln -s 200 latest; ln -s ../latest/model views/best; ln -s loop views/loop";
    cluster.run("", make).ok();
    for (path, within) in
        [("latest/model", ""), ("latest", "/model"), ("views/best", ""), ("views", "/best")]
    {
        let script = format!("cat $RANQ_INPUT_M{within}; find $RANQ_JOB_DIR/ -name 100");
        assert_eq!(cluster.run(&format!("--input m=1/{path}"), &script).ok(), "new\n", "{path}");
    }
}

#[test]
fn a_job_cannot_be_removed_while_another_needs_its_outputs() {
    let cluster = Cluster::new(1);
    cluster.run("", "echo x > $RANQ_OUTPUT/x").ok();
    let reader = cluster.submit("--hold --input data=1", "false");
    cluster
        .ranq(&["rm", "--force", "1"])
        .fails(125, "job 2 has not ended, and needs the outputs of job 1");
    cluster.ranq(&["requeue", "1"]).fails(125, "needs the outputs of job 1");
    cluster.ranq(&["release", &reader]).ok();
    cluster.ranq(&["wait", &reader]).exits(1);
    cluster.ranq(&["rm", "1"]).ok();
    cluster.ranq(&["retry", &reader]).fails(125, "job 1, which has been removed");
}

#[test]
fn retrying_a_stage_revives_those_that_its_failure_cancelled() {
    let cluster = Cluster::new(1);
    let first = cluster.submit("--hold", "[ $RANQ_ATTEMPT = 2 ] && echo good > $RANQ_OUTPUT/x");
    cluster.submit("--input in=1", "cp $RANQ_INPUT_IN/x $RANQ_OUTPUT");
    let last = cluster.submit("--input in=2", "cat $RANQ_INPUT_IN/x");
    let unwanted = cluster.submit("--after 1", "true");
    cluster.ranq(&["cancel", &unwanted]).ok();
    cluster.ranq(&["release", &first]).ok();
    cluster.ranq(&["wait", &last]).fails(130, "after job 2, which was cancelled");
    let late = cluster.submit("--after 1", "true");

    assert_has(cluster.ranq(&["retry", &first]).exits(0).stderr, "queued again too: 2, 3, 5\n");
    cluster.ranq(&["wait", &last, &late]).ok();
    assert_eq!(cluster.ranq(&["logs", &last]).ok(), "good\n");
    assert_eq!(cluster.show(&unwanted)["state"], "cancelled");
}

#[test]
fn a_sweeps_best_task_is_one_command() {
    let cluster = Cluster::new(1);
    cluster.write("share/.keep", "");
    cluster.ranq(&["storage", "add", "share", &cluster.at("share")]).ok();
    let script =
        r#"echo "{\"val\": {\"loss\": $LOSS}, \"epochs\": 3}" > $RANQ_OUTPUT/metrics.json"#;
    for (job, flags) in [("1", ""), ("2", "--output-to share")] {
        cluster.run(&format!("--sweep LOSS=0.5,NaN,2.5e-7,12 {flags}"), script).ok();
        let order = |flags: &[&str]| {
            let tasks =
                cluster.ranq(&[&["tasks", job, "--json", "--sort", "val.loss"], flags].concat());
            Vec::from_iter(
                tasks.json().as_array().unwrap().iter().map(|task| task["index"].clone()),
            )
        };
        assert_eq!(order(&[]), [2, 0, 3, 1]);
        assert_eq!(order(&["--descending", "--limit", "2"]), [3, 0]);
    }
    let best = cluster.ranq(&["tasks", "1", "--sort", "val.loss", "--limit", "1"]).ok();
    assert_eq!(
        Vec::from_iter(best.split_whitespace()).join(" "),
        "TASK STATE ATTEMPTS VARIABLES val.loss epochs REASON 2 succeeded 1 LOSS=2.5e-7 2.5e-7 3"
    );
    let one = cluster.ranq(&["show", "1", "--task", "0", "--json"]).json();
    assert_eq!(one["metrics"], json!({"val.loss": 0.5, "epochs": 3.0}));
    cluster.ranq(&["tasks", "1", "--sort", "val_loss"]).fails(2, "did you mean `val.loss`");
    let garbled = cluster.run("", "echo loss=1 > $RANQ_OUTPUT/metrics.json").exits(0);
    assert_has(garbled.stderr, "metrics.json gives no metrics: it is not JSON");
}
