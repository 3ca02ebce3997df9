use crate::support::*;
use serde_json::json;

#[test]
fn the_first_rank_to_fail_is_named_and_the_rest_are_stopped() {
    let cluster = Cluster::new(2);
    let up = cluster.at("up-");
    let script = format!(
        "touch {up}$RANK; [ $RANK = 2 ] || exec sleep 600
         until [ -e {up}0 -a -e {up}1 -a -e {up}3 ]; do sleep .02; done
         seq 20 >&2; echo the marker >&2; exit 7"
    );
    cluster
        .run("-N 2 --ranks-per-node 2", &script)
        .fails(7, "job 1 failed: rank 2 on n1 exited with code 7");
    let job = cluster.show("1");
    assert_eq!(
        (&job["state"], &job["exit_code"], &job["cause"]["fault"]),
        (&json!("failed"), &json!(7), &json!("job"))
    );
    let states: Vec<_> =
        job["attempts"][0]["ranks"].as_array().unwrap().iter().map(|rank| &rank["state"]).collect();
    assert_eq!(states, ["stopped", "stopped", "failed", "stopped"]);
    let shown = cluster.ranq(&["show", "1"]).ok();
    assert_has(&shown, "Last lines of stderr of rank 2 on n1:\n  12\n");
    assert_has(&shown, "  20\n  the marker\n");
    cluster.ranq(&["wait", "1"]).exits(7);
}

#[test]
fn every_way_to_end_has_its_words_and_its_code() {
    let cluster = Cluster::new(2);
    cluster.write("crlf.sh", "#!/bin/sh\r\ntrue\r\n");
    for (args, code, words) in [
        (&["--command", "kill -SEGV $$"][..], 139, "rank 0 on n0 was killed by signal 11 (SIGSEGV"),
        (&["--command", "kill -9 0"], 137, "killed by signal 9 (SIGKILL, often from the kernel"),
        (&["--command", "no-such-program"], 127, "exited with code 127 (a program was not found)"),
        (
            &["--", "no-such-program"],
            127,
            "could not be started: `no-such-program`: there is no such program",
        ),
        (&["--send", "crlf.sh", "--", "./crlf.sh"], 126, "`./crlf.sh`: Permission denied"),
        (
            &["--send", "crlf.sh", "--prep", "chmod +x *", "--", "./crlf.sh"],
            127,
            "for CRLF line ends",
        ),
        (
            &["-N2", "--prep", "exit $((RANQ_NODE_RANK * 3))", "--", "echo", "ran"],
            3,
            "prep on n1 exited with code 3",
        ),
        (&["-N2", "--time-limit", "1s", "--", "sleep", "600"], 124, "reached its time limit of 1s"),
        (
            &["--time-limit", "1s", "--prep", "sleep 600", "--", "echo", "ran"],
            124,
            "reached its time limit",
        ),
        (
            &["-N2", "--launch", "mpi", "--mpirun", "no-mpirun", "--", "true"],
            127,
            "mpirun on n0 could not be started",
        ),
    ] {
        let ran = cluster.ranq(&[&["run"], args].concat());
        assert_eq!(ran.stdout, "");
        ran.fails(code, words);
    }
    cluster.run("-N 2", "true").ok();
}

#[test]
fn a_cancel_leaves_no_process_however_it_detached() {
    let cluster = Cluster::new(2);
    let job = cluster.submit(
        "-N 2 --grace 1s",
        r#"trap '' TERM; (setsid env -i sh -c 'echo $$; exec sleep 600' &); sleep 600"#,
    );
    let log = cluster.wait_lines(&job, 2);
    let pids: Vec<_> = log.lines().map(|line| &line[4..]).collect();
    assert!(pids.iter().all(|pid| process_state(pid).is_some()));
    cluster.ranq(&["cancel", &job]).ok();
    cluster.ranq(&["wait", &job]).fails(130, "was cancelled by admin");
    assert!(pids.iter().all(|pid| process_state(pid).is_none()));
    wait_until("the supervisors to go", || cluster.is_quiet());
}

#[test]
fn the_stop_signal_reaches_the_program_and_spares_its_children() {
    let cluster = Cluster::new(1);
    cluster.write("train.sh", "sleep 600 & trap 'sleep .3; kill $! && echo saved >$RANQ_OUTPUT/ck; exit 0' $1; echo up; wait");
    for signal in ["TERM", "USR1", "INT"] {
        // The program is not the shell's last command, so the shell stays as its parent.
        let job = cluster.submit(
            &format!("--send train.sh --grace 1h --stop-signal {signal}"),
            &format!("sh train.sh {signal}; true"),
        );
        cluster.wait_lines(&job, 1);
        cluster.ranq(&["cancel", &job]).ok();
        cluster.ranq(&["wait", &job]).exits(130);
        cluster.ranq(&["get", &job]).ok();
        assert_eq!(cluster.read(&format!("ranq-out/{job}/ck")), "saved\n", "{signal}");
    }
}

#[test]
fn a_queued_job_says_why_it_waits_and_can_be_cancelled() {
    let cluster = Cluster::new(1);
    let submitted = cluster.ranq(&["submit", "--gpus", "2", "--", "true"]).exits(0);
    assert_eq!(submitted.stdout, "1\n");
    assert_has(
        submitted.stderr,
        "warning: the job needs 1 node with 2 GPUs, but pool default has no node that large",
    );
    assert_eq!(cluster.show("1")["exit_code"], json!(null));
    cluster.ranq(&["cancel", "99", "1"]).fails(2, "there is no job 99");
    assert_eq!(cluster.ranq(&["jobs", "--json"]).json()[0]["state"], "cancelled");
}

#[test]
fn ctrl_c_cancels_a_run() {
    let cluster = Cluster::new(1);
    let run = cluster.start(&["run", "--command", "echo up; exec sleep 600"]);
    wait_until("a live line", || run.stdout() == "up\n");
    run.signal(nix::sys::signal::SIGINT);
    run.finish().exits(130);
    assert_eq!(cluster.show("1")["state"], "cancelled");
}

#[test]
fn a_retry_starts_with_the_outputs_of_the_last_attempt() {
    let cluster = Cluster::new(2);
    let script = "cd $RANQ_OUTPUT; echo had $(cat ck 2>/dev/null)
                  [ $RANK = 0 ] || exit 0; echo $RANQ_ATTEMPT >>ck; [ $RANQ_ATTEMPT = 3 ]";
    let ran = cluster.run("-N 2 --retries 2 --to out", script).exits(0);
    assert_has(
        &ran.stderr,
        "attempt 2 of job 1 failed, and is retried: rank 0 on n0 exited with code 1",
    );
    assert_eq!(cluster.read("out/ck"), "1\n2\n3\n");
    assert!(!cluster.path("out/.nodes").exists());
    assert_eq!(sorted_lines(&cluster.ranq(&["logs", "1"]).ok()), ["[0] had 1 2", "[1] had 1 2"]);
    assert_eq!(cluster.ranq(&["logs", "1", "--attempt", "2", "--rank", "0"]).ok(), "had 1\n");
}

#[test]
fn a_job_that_signals_its_supervisor_or_litters_its_folder_ends_once_and_harms_nothing() {
    let cluster = Cluster::new(1);
    let deep = "deep=$(printf 'd/%.0s' $(seq 1500)); cd $TMPDIR; mkdir -p a/$deep; \
                for more in $(seq 12); do mkdir -p b/$deep; mv a b/$deep; mv b a; done";
    for script in [
        "kill $PPID; kill -HUP $PPID",
        "kill -STOP $PPID",
        "echo stray >../logs/rank-7.stdout.0",
        deep,
    ] {
        let job = cluster.submit("", &format!("{script}; echo done"));
        cluster.ranq(&["wait", &job]).ok();
        assert_eq!(cluster.ranq(&["logs", &job, "--attempt", "1"]).ok(), "done\n");
        assert_eq!(cluster.show(&job)["attempts"].as_array().unwrap().len(), 1, "{script}");
        wait_until("the folder to go", || !cluster.path(&format!("n0/records/{job}.0.1")).exists());
    }
}

#[test]
fn a_leaders_remote_commands_get_the_signal_and_the_grace_too() {
    let cluster = Cluster::new(2);
    let remote = r#"ssh n1 'trap "sleep .5; touch $RANQ_OUTPUT/saved; exit" TERM; echo up; while :; do sleep .1; done'"#;
    let job = cluster.submit("-N 2 --launch leader --grace 1h", remote);
    cluster.wait_lines(&job, 1);
    cluster.ranq(&["cancel", &job]).ok();
    cluster.ranq(&["wait", &job]).exits(130);
    assert_eq!(cluster.ranq(&["files", &job, "--json"]).json()[0]["path"], "saved");
}
