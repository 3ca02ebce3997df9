//! Jobs of many tasks, and jobs that wait for others.

use super::*;

#[test]
fn a_million_tasks_are_one_range() {
    let mut rig = Rig::new(1);
    let job = rig.submit("array: 0-1999998:2%3");
    rig.end(rig.attempts_of(job)[1], 0);
    rig.restart();
    rig.connect("n0");
    assert_eq!(Vec::from_iter(rig.attempts_of(job).iter().map(|id| id.task)), [0, 4, 6]);
    assert_eq!(rig.core.tables.jobs.find(job).unwrap().tasks.len(), 3);
    let counts = rig.view(job).tasks.unwrap();
    assert_eq!(
        (counts.total, counts.queued, counts.running, counts.succeeded),
        (1_000_000, 999_996, 3, 1)
    );

    reactor::on_cancel(&mut rig.core, job, "ada");
    rig.attempts_of(job).into_iter().for_each(|id| rig.end(id, 0));
    assert_eq!(rig.view(job).tasks.unwrap().cancelled, 999_999);
    assert_eq!(rig.state(job), JobState::Cancelled);
}

#[test]
fn a_job_that_can_never_start_ends_and_says_why() {
    let mut rig = Rig::new(1);
    let first = rig.submit("");
    let [second, third, anyway] =
        ["after: 1", "after: 2", "after_any: [1, 3]"].map(|fields| rig.submit(fields));
    assert_eq!(rig.why(anyway).reason, "waiting for job 1 to end, job 3 to end");
    rig.restart();
    rig.connect("n0");
    assert_eq!(rig.attempts().len(), 1);
    rig.end(rig.attempts_of(first)[0], 1);
    assert_eq!(rig.view(second).reason, "cancelled, since it was to run after job 1, which failed");
    assert_eq!(
        rig.view(third).reason,
        "cancelled, since it was to run after job 2, which was cancelled"
    );
    assert!(rig.is_running(anyway));
}
