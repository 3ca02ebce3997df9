//! Who pays for a failure: the job, its node, or nobody.

use super::*;

#[test]
fn evictions_are_free_up_to_their_cap() {
    let evict = |rig: &mut Rig, job| {
        rig.report("n0", job, Phase::Done, failure(FailureKind::Evicted, None, 0, rig.now))
    };
    let mut rig = Rig::new(1);
    let job = rig.submit("");
    (0..3).for_each(|_| evict(&mut rig, job));
    rig.end(rig.attempts_of(job)[0], 1);
    let view = rig.view(job);
    assert_eq!((view.state(), view.attempts.len(), view.exit_code), (JobState::Failed, 4, Some(1)));

    let job = rig.submit("");
    (0..101).for_each(|_| evict(&mut rig, job));
    assert!(
        rig.view(job).reason.ends_with("given up after 100 retries for evictions and preemptions")
    );
}

#[test]
fn a_retry_does_not_wait_longer_when_a_scheduler_starts_with_an_earlier_clock() {
    let mut rig = Rig::new(1);
    rig.now += 86_400_000;
    rig.pass(1);
    let job = rig.submit("retries: 1");
    rig.end(rig.attempts_of(job)[0], 1);
    assert_eq!(rig.view(job).wait_cause(), WaitCause::RetryDelay);
    rig.now -= 86_400_000;
    rig.restart();
    rig.connect("n0");
    rig.pass(60_000);
    assert!(rig.is_running(job));
}

#[test]
fn a_retry_of_many_tasks_comes_in_pages_and_outlives_a_restart() {
    let mut rig = Rig::new(1);
    let job = rig.submit("array: 0-799");
    let run = |rig: &mut Rig, most: usize, code: fn(u32) -> i32| {
        let next = |_| rig.attempts_of(job).first().map(|&id| (rig.end(id, code(id.task)), id).1);
        Vec::from_iter((0..most).map_while(next))
    };
    run(&mut rig, 700, |task| (task % 7 > 0).into());
    reactor::on_cancel(&mut rig.core, job, "ada");
    rig.settle();
    run(&mut rig, 8, |_| 0);
    rig.retry(job).unwrap();
    let counts = rig.view(job).tasks.unwrap();
    assert_eq!((counts.succeeded, counts.failed, counts.cancelled), (100, 0, 0));
    assert_eq!(
        rig.core.tables.jobs.find(job).unwrap().tasks.len(),
        Jobs::REOPENED_AT_ONCE as usize
    );

    let mut ran = run(&mut rig, 300, |task| (task == 1).into());
    rig.restart();
    rig.connect("n0");
    ran.extend(run(&mut rig, usize::MAX, |_| 0));
    let expected = (0..800).filter(|task| task % 7 > 0 || *task >= 700);
    assert_eq!(Vec::from_iter(ran.iter().map(|id| id.task)), Vec::from_iter(expected));
    assert!(rig.view(job).reason.starts_with("1 of 800 tasks failed; task 1:"));
}
