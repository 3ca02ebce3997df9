//! Many jobs or tasks at once: all or none, and never a long turn.

use super::*;

#[test]
fn a_list_is_queued_whole_or_not_at_all() {
    let mut rig = Rig::new(1);
    for bad in ["pool: nowhere", "needs: [later]", "after: 7"] {
        rig.submit_list("ada", &["name: a", bad, "name: later"]).unwrap_err();
        assert!(rig.core.tables.jobs.iter().next().is_none() && rig.attempts().is_empty());
    }
    let ids = rig.submit_list("ada", &["name: a", "needs: [a]"]).unwrap();
    assert_eq!(ids, [JobId(1), JobId(2)]);
    assert_eq!(rig.why(ids[1]).reason, "waiting for job 1 to succeed");
}

#[test]
fn a_cancel_of_many_running_tasks_takes_several_turns_and_outlives_a_crash() {
    let mut rig = Rig::new(40);
    let job = rig.submit("array: 0-999");
    rig.settle();
    let stopping = |rig: &Rig| rig.attempts().values().filter(|goal| **goal == Goal::Stop).count();
    assert_eq!(rig.attempts().len(), 320);
    reactor::on_cancel(&mut rig.core, job, "ada");
    let first_turn = Vec::from_iter(rig.core.changed_rows());
    assert!(first_turn.len() < 300 && rig.core.is_busy());
    rig.store.commit(&first_turn).unwrap();
    rig.restart();
    (0..40).for_each(|node| rig.connect(&format!("n{node}")));
    assert_eq!((stopping(&rig), rig.core.is_busy()), (320, false));
}

#[test]
fn of_a_removal_and_a_retry_the_first_wins() {
    let mut rig = Rig::new(1);
    let job = rig.submit("");
    let removal = Removal { user: "ada".into(), claim_key: String::new() };
    rig.end(rig.attempts_of(job)[0], 1);
    rig.retry(job).unwrap();
    assert!(matches!(
        reactor::on_remove(&mut rig.core, job, removal.clone()),
        Err(Refusal::NotNow(_))
    ));
    rig.end(rig.attempts_of(job)[0], 1);
    reactor::on_remove(&mut rig.core, job, removal).unwrap();
    assert_eq!(rig.retry(job), Err(Refusal::no_job(job)));
    rig.settle();
    rig.restart();
    assert!(rig.store.job(job).unwrap().is_none() && rig.core.tables.removals.contains_key(&job));
}
