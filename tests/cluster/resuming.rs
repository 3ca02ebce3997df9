//! What a retry finds in its folders.

use crate::support::*;

#[test]
fn working_files_come_back_after_prep_unless_the_job_asks_otherwise() {
    let cluster = Cluster::new(1);
    cluster.write("sent", "sent\n");
    let script = "[ $RANQ_ATTEMPT = 1 ] || { cat built/by sent $RANQ_OUTPUT/* checkpoints/latest 2>/dev/null; exit 0; }
        mkdir checkpoints; echo model >checkpoints/1; ln -s $PWD/checkpoints/1 checkpoints/latest
        echo command >built/by; echo edited >sent; echo output >$RANQ_OUTPUT/o; exit 1";
    for (restore, found) in [
        (None, "command\nedited\noutput\nmodel\n"),
        (Some("--restore=outputs"), "prep\nsent\noutput\n"),
        (Some("--restore=nothing"), "prep\nsent\n"),
    ] {
        let prep = "--prep=mkdir built && echo prep >built/by";
        let flags = ["run", "--retries=1", "--send=sent", prep, "--command", script];
        assert_eq!(cluster.ranq(&[&flags[..], restore.as_slice()].concat()).ok(), found);
    }
    let all = ["o", "work/built/by", "work/checkpoints/1", "work/checkpoints/latest", "work/sent"];
    assert_eq!(cluster.files("1"), all);
}

#[test]
fn an_attempt_that_fails_in_prep_does_not_replace_the_files_of_the_one_before() {
    let cluster = Cluster::new(1);
    let script = "cat model 2>/dev/null || { echo saved >model; exit 1; }";
    let flags = ["run", "--retries=2", "--prep=[ $RANQ_ATTEMPT != 2 ]", "--command", script];
    assert_eq!(cluster.ranq(&flags).ok(), "saved\n");
}

#[test]
fn every_attempt_on_a_node_has_the_same_paths() {
    let cluster = Cluster::new(1);
    let script = "echo $(pwd -P) $RANQ_OUTPUT | tee -a $RANQ_OUTPUT/paths; [ $RANQ_ATTEMPT = 3 ]";
    let line = format!("{0}/work {0}/output\n", cluster.at("n0/jobs/1.0"));
    assert_eq!(cluster.run("--retries 2", script).ok(), line.repeat(3));
}

#[test]
fn a_file_that_two_nodes_wrote_stays_each_ones_own() {
    let cluster = Cluster::new(2);
    let script = format!(
        "cd $RANQ_OUTPUT; done={}$RANQ_ATTEMPT
         case $RANQ_ATTEMPT.$RANK in 1.*) echo $RANK >predictions.csv;; 2.1) echo more >>predictions.csv;; esac
         [ $RANK = 0 ] || exec touch $done
         until [ -e $done ]; do sleep .02; done; [ $RANQ_ATTEMPT = 3 ]",
        cluster.at("done")
    );
    cluster.run("-N 2 --retries 2 --to got", &script).ok();
    assert_eq!(cluster.read("got/predictions.csv"), "0\n");
    assert_eq!(cluster.read("got/.nodes/1/predictions.csv"), "1\nmore\n");
}

#[test]
fn environments_caches_and_ignored_files_are_left_out() {
    let cluster = Cluster::new(1);
    let script = r"mkdir -p .venv env/conda-meta web/node_modules cache checkpoints/tmp
        touch .venv/{pyvenv.cfg,{1..14000}} env/python web/{node_modules/x,app.js} cache/{CACHEDIR.TAG,x}
        printf '\xef\xbb\xbf*.tmp\r\n[\r\n/scratch\r\n' >.ranqignore; printf 'tmp/\n!kept.tmp' >checkpoints/.ranqignore
        touch a.tmp scratch checkpoints/{model.pt,scratch,b.tmp,kept.tmp,tmp/x} $RANQ_OUTPUT/{pyvenv.cfg,c.tmp}";
    assert_eq!(cluster.run("", script).exits(0).stderr, "");
    assert_eq!(
        cluster.files("1").join(" "),
        "c.tmp pyvenv.cfg work/.ranqignore work/checkpoints/.ranqignore work/checkpoints/kept.tmp \
         work/checkpoints/model.pt work/checkpoints/scratch work/web/app.js"
    );
}

#[test]
fn a_job_goes_on_at_its_time_limit_from_what_it_saved_when_it_was_stopped() {
    let cluster = Cluster::new(1);
    let script = "trap 'echo saved >>checkpoint; exit' TERM; [ $(cat checkpoint 2>/dev/null | wc -l) = 2 ] || { sleep 600 & wait; }";
    cluster.run("--time-limit 3s --continuations 2", script).ok();
    assert_eq!(cluster.show("1")["attempts"].as_array().unwrap().len(), 3);
    cluster.run("--continuations 2", script).fails(2, "needs a `time_limit`");
}
