use crate::support::*;
use nix::sys::signal::{SIGKILL, SIGTERM};

#[test]
fn jobs_outlive_the_scheduler_and_an_agent() {
    let mut cluster = Cluster::new(2);
    let (gate, ended) = (cluster.at("gate-"), cluster.at("ended"));
    let script = format!(
        "for step in 1 2 3; do echo $step $$; until [ -e {gate}$step ]; do sleep .02; done; done"
    );
    let run = cluster.start(&["run", "-N2", "--command", &script]);
    wait_until("step 1", || run.stdout().lines().count() == 2);
    let short = cluster.submit(
        "",
        &format!(
            "echo up; until [ -e {gate}1 ]; do sleep .02; done; echo down | tee -a {ended}; exit 5"
        ),
    );
    cluster.wait_lines(&short, 1);
    let queued = cluster.submit("--exclusive", "true");

    cluster.stop_scheduler(SIGKILL);
    cluster.write("gate-1", "");
    wait_until("a job to end during the outage", || cluster.path("ended").exists());
    cluster.start_scheduler();
    cluster.ranq(&["wait", &short]).exits(5);
    assert_eq!(
        [cluster.ranq(&["logs", &short]).ok(), cluster.read("ended")],
        ["up\ndown\n", "down\n"]
    );

    cluster.kill_agent(1);
    cluster.write("gate-2", "");
    cluster.write("gate-3", "");
    wait_until("the loss to show", || {
        cluster.show("1")["reason"] == "node n1 is out of reach, and has until its lease ends"
    });
    cluster.start_agent(1);
    let log = run.finish().ok();
    let lines = sorted_lines(&log);
    let expected = [0, 1]
        .map(|rank| [1, 2, 3].map(|step| format!("[{rank}] {step} {}", &lines[rank * 3][6..])));
    assert_eq!(lines, expected.concat());
    assert_eq!(cluster.show("1")["attempts"].as_array().unwrap().len(), 1);
    cluster.ranq(&["wait", &queued]).ok();
}

#[test]
fn a_cut_off_attempt_is_paused_before_its_retry_starts_and_killed_on_return() {
    let mut cluster = Builder::default().scheduler(&["--lease", "4s"]).start(2);
    let script = format!(
        "echo $$ | tee $RANQ_OUTPUT/ck; while :; do echo $RANQ_ATTEMPT >>{}; sleep .02; done",
        cluster.at("writes")
    );
    let job = cluster.submit("", &script);
    let pid = cluster.wait_lines(&job, 1);
    cluster.kill_agent(0);
    wait_until("the retry", || cluster.read("writes").contains("2\n2\n2\n"));
    assert_eq!(process_state(&pid), Some('T'));
    cluster.start_agent(0);
    wait_until("the old attempt to be killed", || process_state(&pid).is_none());
    assert!(!cluster.read("writes").contains("2\n1\n"));
    assert_has(cluster.show(&job)["attempts"][0]["reason"].to_string(), "node n0 was out of reach");
    assert_eq!(cluster.ranq(&["logs", &job, "--attempt", "1"]).ok(), pid);
    assert_has(
        cluster.ranq(&["show", &job]).ok(),
        "the files of attempt 1 on n0 were not collected",
    );
    wait_until("the node to hand them over", || {
        cluster.ranq(&["get", &job, "--attempt=1"]).code == 0
    });
    assert_eq!(cluster.read("ranq-out/1/ck"), pid);
}

#[test]
fn a_paused_job_resumes_when_the_scheduler_returns() {
    let mut cluster = Builder::default().scheduler(&["--lease", "4s"]).start(1);
    let script = format!("echo $$; until [ -e {} ]; do sleep .02; done", cluster.at("go"));
    let jobs = ["", "--on-lost keep"].map(|flags| cluster.submit(flags, &script));
    let [paused, kept] = jobs.each_ref().map(|job| cluster.wait_lines(job, 1));
    cluster.stop_scheduler(SIGKILL);
    wait_until("the pause", || process_state(&paused) == Some('T'));
    cluster.write("go", "");
    wait_until("the kept job to end by itself", || process_state(&kept).is_none());
    assert_eq!(process_state(&paused), Some('T'));
    cluster.start_scheduler();
    cluster.ranq(&["wait", &jobs[0], &jobs[1]]).ok();
    assert_eq!(cluster.ranq(&["logs", &jobs[0]]).ok(), paused);
}

#[test]
fn after_a_clean_stop_jobs_run_on_past_their_lease() {
    let mut cluster = Builder::default().scheduler(&["--lease", "4s"]).start(1);
    let (go, ended) = (cluster.at("go"), cluster.at("ended"));
    let job = cluster.submit(
        "",
        &format!("echo up; until [ -e {go} ]; do sleep .02; done; sleep 6; touch {ended}"),
    );
    cluster.wait_lines(&job, 1);
    cluster.stop_scheduler(SIGTERM).ok();
    cluster.write("go", "");
    wait_until("the job to end with no scheduler", || cluster.path("ended").exists());
    cluster.start_scheduler();
    cluster.ranq(&["wait", &job]).ok();
}

#[test]
fn a_killed_supervisor_costs_no_retry_and_leaves_no_process() {
    let cluster = Cluster::new(1);
    let script = "[ $RANQ_ATTEMPT = 2 ] && exit; setsid sleep 600 & echo $PPID $!; wait";
    let job = cluster.submit("", script);
    let log = cluster.wait_lines(&job, 1);
    let (supervisor, stray) = log.trim().split_once(' ').unwrap();
    nix::sys::signal::kill(nix::unistd::Pid::from_raw(supervisor.parse().unwrap()), SIGKILL)
        .unwrap();
    cluster.ranq(&["wait", &job]).ok();
    assert_eq!(process_state(stray), None);
    assert_eq!(
        cluster.show(&job)["attempts"][0]["reason"],
        "node n0 lost the job's supervisor, which was killed"
    );
}

#[test]
fn a_warm_supervisor_serves_the_next_job_and_costs_none_if_it_dies_and_ends_with_its_agent() {
    let mut cluster = Cluster::new(1);
    let supervisor = || cluster.run("", "echo $PPID").ok().trim().parse::<i32>().unwrap();
    let warm = || {
        let find = || cluster.processes().into_iter().find(|pid| is_warm_supervisor(pid));
        wait_for("a warm supervisor", find)
    };
    supervisor();
    assert_eq!(warm(), supervisor());

    let killed = warm();
    nix::sys::signal::kill(nix::unistd::Pid::from_raw(killed), SIGKILL).unwrap();
    wait_until("it to end", || process_state(&killed.to_string()).is_none());
    assert_ne!(supervisor(), killed);
    assert_eq!(cluster.show("3")["attempts"].as_array().unwrap().len(), 1);

    let unused = warm().to_string();
    cluster.kill_agent(0);
    wait_until("it to end with its agent", || process_state(&unused).is_none());
}

#[test]
fn state_that_is_in_use_lost_or_too_new_is_refused() {
    let mut cluster = Builder::on_sqlite().start(1);
    let (scheduler, agent) = (cluster.at("scheduler"), cluster.at("n0"));
    let start = |cluster: &Cluster| {
        cluster.ranq(&["scheduler", "run", "--state", &scheduler, "--listen", "127.0.0.1:0"])
    };
    start(&cluster).fails(125, "another ranq daemon is using");
    cluster.ranq(&["agent", "run", "--state", &agent]).fails(125, "another ranq daemon is using");

    cluster.kill_agent(0);
    cluster.write("n0/format", "99\n");
    cluster.ranq(&["agent", "run", "--state", &agent]).fails(125, "it has format \"99\"");

    cluster.stop_scheduler(SIGTERM).ok();
    const USER_VERSION_LOW_BYTE: usize = 63;
    let mut newer = std::fs::read(cluster.path("scheduler/ranq.db")).unwrap();
    newer[USER_VERSION_LOW_BYTE] = 99;
    for (database, words) in [
        (&newer[..], "schema version 99"),
        (b"junk", "not a database"),
        (b"", "a cluster has lived here"),
    ] {
        cluster.write("scheduler/ranq.db", database);
        start(&cluster).fails(125, words);
        assert!(std::fs::read(cluster.path("scheduler/ranq.db")).unwrap() == database);
    }
}

#[test]
fn a_lost_admin_profile_is_written_again() {
    let mut cluster = Cluster::new(0);
    cluster.stop_scheduler(SIGTERM).ok();
    std::fs::remove_file(cluster.path("scheduler/admin.yaml")).unwrap();
    cluster.start_scheduler();
    assert_eq!(
        cluster.ranq(&["user", "list"]).ok(),
        "NAME   ADMIN  ACCOUNT\nadmin  yes    ranq-admin\n"
    );
}
