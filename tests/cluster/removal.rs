//! `ranq rm` beside a retry, a backup and a crash.

use crate::{
    backup::{lose_everything_and_restore, on_state},
    support::*,
};
use nix::sys::signal::{SIGCONT, SIGKILL, SIGSTOP};
use ranq_scheduler::{
    core::model::JobId,
    store::{Sqlite, Store, TaskKind},
};
use std::{fs, time::Duration};

fn blob_count(cluster: &Cluster) -> usize {
    fs::read_dir(cluster.path("scheduler/data/blobs/admin")).unwrap().count()
}

#[test]
fn of_a_retry_and_a_removal_one_wins_whole() {
    let cluster = Cluster::new(1);
    let script = "echo $RANQ_JOB_DIR >$RANQ_OUTPUT/own; [ $RANQ_TASK_INDEX.$RANQ_ATTEMPT != 0.1 ]";
    // The delays only vary who comes first. Each order must give a right result.
    for head_start_ms in [0, 3, 10, 30] {
        let job = cluster.submit("--array 0-39", script);
        cluster.ranq(&["wait", &job]).exits(1);
        let removal = cluster.start(&["rm", &job]);
        std::thread::sleep(Duration::from_millis(head_start_ms));
        let (retried, removed) = (cluster.ranq(&["retry", &job]), removal.finish());
        if removed.code == 0 {
            cluster.ranq(&["show", &job]).fails(2, "there is no job");
        } else {
            retried.ok();
            cluster.ranq(&["wait", &job]).ok();
            cluster.ranq(&["get", &job]).ok();
            assert_eq!(cluster.files(&job).len(), 40);
            cluster.ranq(&["rm", &job]).ok();
        }
        assert_eq!(blob_count(&cluster), 0);
    }
}

#[test]
fn a_backup_has_the_outputs_of_every_job_in_it_whatever_is_removed_meanwhile() {
    let mut cluster = Cluster::new(1);
    let script = "for n in $(seq 300); do echo $RANQ_JOB_DIR $n >$RANQ_OUTPUT/$n; done";
    let jobs = [(); 4].map(|()| cluster.submit("", script));
    cluster.ranq(&[&["wait"], &strs(&jobs)[..]].concat()).ok();
    let args = crate::backup::state_args(&mut cluster, &["backup", "backup"]);
    let mut backup = cluster.start(&strs(&args));
    // The key is copied after the database, and before the outputs.
    while !cluster.path("backup/secrets.key").exists() && backup.is_running() {}
    backup.signal(SIGSTOP);
    cluster.ranq(&[&["rm"], &strs(&jobs)[..]].concat()).ok();
    cluster.ranq(&["show", "1"]).fails(2, "there is no job 1");
    backup.signal(SIGCONT);
    backup.finish().ok();
    wait_until("the removals", || blob_count(&cluster) == 0);

    lose_everything_and_restore(&mut cluster);
    for job in &jobs {
        cluster.ranq(&["get", job]).ok();
        assert_eq!(fs::read_dir(cluster.path("ranq-out").join(job)).unwrap().count(), 300);
    }
}

#[test]
fn a_removal_that_a_crash_cuts_short_goes_on() {
    let mut cluster = Cluster::new(1);
    let script = "[ $RANQ_TASK_INDEX != 0 ] || seq 9999 | tee $RANQ_OUTPUT/f";
    cluster.run("--array 0-519", script).ok();
    assert_eq!(blob_count(&cluster), 2);
    let backup = fs::File::create(cluster.path("scheduler/data/backup.lock")).unwrap();
    backup.lock().unwrap();
    assert_has(cluster.ranq(&["rm", "1"]).exits(0).stderr, "once the running backup has ended");
    cluster.stop_scheduler(SIGKILL);
    drop(backup);
    cluster.start_scheduler();
    cluster.ranq(&["retry", "1"]).fails(2, "there is no job 1");

    let mut copies = 0..;
    let store = wait_for("the removal", || {
        let folder = format!("copy-{}", copies.next()?);
        on_state(&mut cluster, &["backup", &folder, "--without-files"]).ok();
        let store = Sqlite::open(&cluster.path(&folder).join("ranq.db")).unwrap();
        Some(store).filter(|store| store.load().unwrap().unwrap().removals.is_empty())
    });
    assert!(store.tasks(JobId(1), TaskKind::Any, 0, 1).unwrap().is_empty());
    assert!(blob_count(&cluster) == 0 && !cluster.path("scheduler/data/logs/1").exists());
}
