//! How long a job has waited for nodes, and how long its work has been unsaved.

use super::*;
use crate::core::model::SavePoint;

impl Rig {
    fn waited_ms(&self, id: JobId) -> Option<i64> {
        Some(self.now - self.core.tables.jobs.get(id).unwrap().live.waiting_since?.0)
    }

    fn unsaved_ms(&self, id: JobId) -> Option<i64> {
        Some(self.now - self.core.tables.jobs.get(id).unwrap().oldest_save_point()?.0)
    }
}

#[test]
fn a_wait_counts_from_when_the_job_was_free_to_start_even_after_a_restart() {
    let mut rig = Rig::new(1);
    let [ahead, first] = ["gpus: 4, cpus: 4", "cpus: 1"].map(|fields| rig.submit(fields));
    let after = format!("gpus: 1, after: [{first}]");
    let jobs =
        ["gpus: 1", "gpus: 1, hold: true", &after, "gpus: 1, array: 0-1"].map(|it| rig.submit(it));
    rig.pass(10_000);
    assert_eq!(jobs.map(|job| rig.waited_ms(job)), [Some(10_000), None, None, Some(10_000)]);
    assert_eq!(rig.waited_ms(ahead), None);

    let ada = rig.caller("ada");
    reactor::on_set_hold(&mut rig.core, jobs[1], false, &ada).unwrap();
    rig.pass(2_000);
    rig.finish(first);
    rig.pass(4_000);
    let waits = [16_000, 6_000, 4_000, 16_000];
    assert_eq!(jobs.map(|job| rig.waited_ms(job)), waits.map(Some));
    rig.restart();
    assert_eq!(jobs.map(|job| rig.waited_ms(job)), waits.map(Some));

    rig.connect("n0");
    rig.waits.clear();
    rig.finish(ahead);
    rig.finish(jobs[0]);
    assert_eq!(rig.attempts_of(jobs[3]).len(), 2);
    assert_eq!(rig.waits, waits.map(Millis));
}

#[test]
fn a_retry_waits_from_its_failure_and_not_from_its_submission() {
    let mut rig = Rig::new(1);
    let [job, _] = ["gpus: 4, retries: 1", "gpus: 4"].map(|fields| rig.submit(fields));
    rig.pass(50_000);
    rig.end(rig.attempts_of(job)[0], 1);
    rig.pass(20_000);
    for _ in 0..2 {
        assert!((10_000..=20_000).contains(&rig.waited_ms(job).unwrap()));
        rig.restart();
    }
}

#[test]
fn a_save_point_has_an_age_only_while_there_is_newer_work() {
    let mut rig = Rig::new(1);
    let job = rig.submit("gpus: 1");
    let (id, session) = (rig.attempts_of(job)[0], rig.agents["n0"].session.unwrap());
    rig.pass(8_000);
    assert_eq!(rig.unsaved_ms(job), None);
    reactor::on_unsaved(&mut rig.core, "n0", session, id);
    assert_eq!(rig.unsaved_ms(job), Some(8_000));
    let point = SavePoint { attempt: 1, taken_at: Time(rig.now), nodes: vec![], claim: "c".into() };
    reactor::on_save_point(&mut rig.core, id.into(), point).unwrap();
    rig.pass(2_000);
    assert_eq!(rig.unsaved_ms(job), Some(2_000));
    reactor::on_all_saved(&mut rig.core, id);
    assert_eq!(rig.unsaved_ms(job), None);
}

#[test]
fn a_scrapes_steps_see_each_job_once() {
    let mut rig = Rig::new(0);
    assert_eq!(rig.core.tables.jobs.id_ranges(3), []);
    let ids = rig.submit_list("ada", &["gpus: 1"; 8]).unwrap();
    rig.cancel(ids[3]);
    let jobs = &rig.core.tables.jobs;
    let steps =
        jobs.id_ranges(3).into_iter().map(|ids| Vec::from_iter(jobs.range(ids).map(|it| it.id.0)));
    assert_eq!(Vec::from_iter(steps), [&[1, 2, 3][..], &[5, 6, 7], &[8]]);
}
