use crate::support::*;
use nix::sys::signal::{SIGINT, SIGKILL};

#[test]
fn the_readmes_example_runs_and_leaves_nothing_behind() {
    let sandbox = Sandbox::new();
    std::fs::create_dir(sandbox.path("tmp")).unwrap();
    let mut run = sandbox.command(RANQ);
    run.env("TMPDIR", sandbox.path("tmp")).args([
        "run",
        "--local",
        "2",
        &in_project("examples/pi/job.yaml"),
    ]);
    let ran = Started::new(&mut run).finish().exits(0);
    assert_has(&ran.stdout, "[3] rank 3 of 4 on node1\n");
    assert_eq!(
        sorted_lines(&ran.stderr),
        ["[prep node0] compiled pi.c", "[prep node1] compiled pi.c", "ranq: sent 1 file (3.0 KiB)"]
    );
    assert_eq!(sandbox.read("ranq-out/pi.txt"), "3.1415926536\n");
    assert_eq!(sandbox.processes(), [0; 0]);
    assert_eq!(std::fs::read_dir(sandbox.path("tmp")).unwrap().count(), 0);
}

#[test]
fn a_local_run_that_is_interrupted_keeps_its_outputs_and_one_that_is_killed_leaves_no_process() {
    for signal in [SIGINT, SIGKILL] {
        let sandbox = Sandbox::new();
        let mut run = sandbox.command(RANQ);
        let script = "echo so far >model; setsid sleep 600 & echo up; wait";
        let run = Started::new(run.env("TMPDIR", sandbox.path("")).args([
            "run",
            "--local=2",
            "--command",
            script,
        ]));
        wait_until("both nodes", || run.stdout().lines().count() == 2);
        run.signal(signal);
        run.finish().exits(128 + signal as i32);
        wait_until("every process to end", || sandbox.processes().is_empty());
        assert_eq!(sandbox.path("ranq-out/work/model").exists(), signal == SIGINT);
    }
}

#[test]
fn a_second_interrupt_keeps_a_local_runs_files_and_says_where() {
    let sandbox = Sandbox::new();
    let mut run = sandbox.command(RANQ);
    let script = "trap '' TERM; echo so far >$RANQ_OUTPUT/model; echo up; sleep 600";
    let args = ["run", "--local=1", "--grace=10m", "--command", script];
    let run = Started::new(run.env("TMPDIR", sandbox.path("")).args(args));
    wait_until("the job", || run.stdout() == "up\n");
    run.signal(SIGINT);
    wait_until("the offer", || run.stderr().contains("Ctrl-C again"));
    run.signal(SIGINT);
    let said = run.finish().exits(130).stderr;
    let folder = said.split_once("a node's are in ").unwrap().1.trim();
    assert_eq!(sandbox.read(&format!("{folder}/output/model")), "so far\n");

    let dir = said.split_once("--dir ").unwrap().1.split('`').next().unwrap();
    sandbox.ranq(&["up", "--dir", dir]).ok();
    let ranq = |args: &[&str]| {
        let mut command = sandbox.command(RANQ);
        Started::new(command.env("RANQ_CONFIG", format!("{dir}/admin.yaml")).args(args)).finish()
    };
    ranq(&["wait", "1"]).exits(130);
    ranq(&["get", "1"]).ok();
    sandbox.ranq(&["down", "--dir", dir]).ok();
    assert_eq!(sandbox.read("ranq-out/1/model"), "so far\n");
}

#[test]
fn a_local_job_that_cannot_fit_is_refused_at_once() {
    let sandbox = Sandbox::new();
    sandbox.ranq(&["run", "--local=1", "-N3", "--", "true"]).fails(2, "give --local 3, or -N 1");
    sandbox
        .ranq(&["run", "--local=1", "--gpus=99", "--", "true"])
        .fails(2, "this machine cannot run the job");
}

#[test]
fn up_and_down_keep_the_history_and_leave_nothing_running() {
    let sandbox = Sandbox::new();
    sandbox.ranq(&["jobs"]).fails(2, "no cluster is set up");
    sandbox.ranq(&["up", "--nodes", "2"]).ok();
    assert_eq!(
        sorted_lines(&sandbox.ranq(&["run", "-N2", "--command", "echo $RANQ_NODE"]).ok()),
        ["[0] node0", "[1] node1"]
    );
    sandbox.ranq(&["submit", "--", "sleep", "600"]).ok();
    sandbox.ranq(&["up"]).ok();
    sandbox.ranq(&["down"]).ok();
    assert_eq!(sandbox.processes(), [0; 0]);
    sandbox
        .ranq(&["jobs"])
        .fails(125, "`ranq up` starts it: cannot reach the scheduler at 127.0.0.1:");

    sandbox.ranq(&["up"]).ok();
    let jobs = sandbox.ranq(&["jobs", "--json"]).json();
    assert_eq!([&jobs[0]["state"], &jobs[1]["state"]], ["succeeded", "cancelled"]);
    sandbox.ranq(&["run", "-N2", "--", "true"]).ok();
    sandbox.ranq(&["down"]).ok();
}

#[test]
fn several_ups_at_once_make_one_cluster_which_down_stops_whole() {
    let sandbox = Sandbox::new();
    for _new_and_restarted in 0..2 {
        for up in [(); 4].map(|()| sandbox.start(&["up", "-N2"])) {
            up.finish().fails(0, "2 nodes are up");
        }
        sandbox.ranq(&["run", "-N2", "--", "true"]).ok();
        for down in [(); 2].map(|()| sandbox.start(&["down"])) {
            down.finish().ok();
        }
        assert_eq!(sandbox.processes(), [0; 0]);
    }
}

#[test]
fn an_up_waits_for_a_down_that_is_under_way() {
    let sandbox = Sandbox::new();
    sandbox.ranq(&["up"]).ok();
    let (stopping, go) = (sandbox.at("stopping"), sandbox.at("go"));
    let slow_to_stop =
        format!("trap 'touch {stopping}' TERM; echo ready; until [ -e {go} ]; do sleep 0.05; done");
    let run = sandbox.start(&["run", "--grace=100s", "--command", &slow_to_stop]);
    wait_until("the job", || run.stdout().contains("ready"));
    let down = sandbox.start(&["down"]);
    wait_until("the cancel", || sandbox.path("stopping").exists());
    let up = sandbox.start(&["up"]);
    wait_until("up to wait", || up.stderr().contains("waiting for another"));
    sandbox.write("go", "");
    down.finish().ok();
    up.finish().ok();
    drop(run);
    sandbox.ranq(&["run", "--", "true"]).ok();
    sandbox.ranq(&["down"]).ok();
    assert_eq!(sandbox.processes(), [0; 0]);
}

#[test]
fn a_down_stops_all_that_an_unfinished_up_has_started() {
    for is_killed in [false, true] {
        let sandbox = Sandbox::new();
        sandbox.ranq(&["down", "--dir=c"]).fails(2, "there is no cluster in");
        sandbox.ranq(&["down", "--dir=."]).fails(2, "there is no cluster in");
        let up = sandbox.start(&["up", "-N2", "--dir=c"]);
        // The kill comes after the last daemon has started, and usually before it is ready.
        let last = if is_killed { "c/node1.pid" } else { "c/scheduler.pid" };
        wait_until(last, || sandbox.path(last).metadata().is_ok_and(|file| file.len() > 0));
        if is_killed {
            up.signal(SIGKILL);
        }
        sandbox.ranq(&["down", "--dir=c"]).ok();
        let code = up.finish().code;
        assert!(is_killed || code == 0, "up exited with {code}");
        assert_eq!(sandbox.processes(), [0; 0]);
    }
}
