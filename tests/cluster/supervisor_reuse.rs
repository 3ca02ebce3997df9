//! An array's tasks take over each other's supervisors, and must not be able to tell.

use crate::support::*;
use nix::sys::signal::SIGKILL;
use std::collections::BTreeSet;

#[test]
fn tasks_share_a_supervisor_and_nothing_else() {
    let cluster = Cluster::new(1);
    let ledger = cluster.write("ledger", "");
    let script = format!(
        r#"me=$RANQ_TASK_INDEX; echo $PPID >>{ledger}
        echo "$me in ${{PWD#*/jobs/}} finds: $(find . $TMPDIR $RANQ_OUTPUT -mindepth 1)"
        case $me in
        3) touch made ;; 6) touch $TMPDIR/made ;; 9) echo 9 >$RANQ_OUTPUT/f ;; 12) exit 3 ;;
        15) seq 5000 ;; 18) setsid sleep 600 & ;; 21) echo early >&2; sleep .3; echo late >&2 ;;
        esac"#
    );
    let job = cluster.submit("--array 0-29%1", &script);
    cluster.ranq(&["wait", &job]).exits(3);
    for task in 0..30 {
        let log = cluster.ranq(&["logs", &job, "--task", &task.to_string()]).exits(0);
        let first = format!("{task} in 1.{task}/work finds: ");
        assert_eq!(log.stdout.lines().next(), Some(&*first));
        assert_eq!(log.stdout.lines().count(), if task == 15 { 5001 } else { 1 });
        assert_eq!(log.stderr, if task == 21 { "early\nlate\n" } else { "" });
    }
    assert_eq!(cluster.files(&job), ["task-3/work/made", "task-9/f"]);
    let ledger = cluster.read("ledger");
    assert!(BTreeSet::from_iter(ledger.lines()).len() < 30, "no supervisor ran two tasks");
    wait_until("every supervisor and folder to go", || {
        cluster.is_quiet() && cluster.path("n0/jobs").read_dir().unwrap().count() == 0
    });
}

#[test]
fn the_tasks_behind_a_long_one_run_elsewhere() {
    let cluster = Cluster::new(2);
    let go = cluster.at("go");
    let script = format!("[ $RANQ_TASK_INDEX != 60 ] || until [ -e {go} ]; do sleep .05; done");
    let job = cluster.submit("--array 1-150%2", &script);
    wait_until("all the others", || cluster.show(&job)["tasks"]["succeeded"] == 149);
    cluster.write("go", "");
    cluster.ranq(&["wait", &job]).ok();
    let tasks = cluster.ranq(&["tasks", &job, "--json"]).json();
    let attempts = tasks.as_array().unwrap().iter().map(|task| task["attempt_count"].as_u64());
    assert_eq!(Vec::from_iter(attempts), [Some(1); 150]);
}

#[test]
fn each_short_task_runs_once_and_keeps_its_log_though_the_daemons_keep_dying() {
    const TASKS: usize = 1200;
    let mut cluster = Cluster::new(2);
    let ledger = cluster.write("ledger", "");
    let script = format!("echo $RANQ_TASK_INDEX >>{ledger}; echo $RANQ_TASK_INDEX");
    let job = cluster.submit(&format!("--array 1-{TASKS}"), &script);
    for round in 1..12 {
        wait_until("more tasks", || cluster.read("ledger").lines().count() >= round * TASKS / 12);
        if round % 3 == 2 {
            cluster.stop_scheduler(SIGKILL);
            cluster.start_scheduler();
        } else {
            cluster.kill_agent(round % 3);
            cluster.start_agent(round % 3);
        }
    }
    cluster.ranq(&["wait", &job]).ok();
    let numbers = |text: String| {
        let last_word = |line: &str| line.rsplit(' ').next().unwrap().parse::<usize>().unwrap();
        let mut numbers = Vec::from_iter(text.lines().map(last_word));
        numbers.sort_unstable();
        numbers
    };
    assert!(numbers(cluster.read("ledger")).into_iter().eq(1..=TASKS));
    assert!(numbers(cluster.ranq(&["logs", &job]).ok()).into_iter().eq(1..=TASKS));
    wait_until("every supervisor to go", || cluster.is_quiet());
}
