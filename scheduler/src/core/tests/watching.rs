//! Phases, meters and events.

use super::*;
use crate::store::EventFilter;
use v1::{EventKind, GpuUse, JobPhase, NodeChange, Readings, ResourceUse, Sample};

impl Rig {
    fn phases(&self, job: JobId) -> Vec<(JobPhase, Option<u64>)> {
        let phases = self.view(job).attempts.pop().unwrap().phases;
        phases.iter().map(|phase| (phase.phase(), phase.duration_ms)).collect()
    }

    fn report_stage(&mut self, node: &str, id: AttemptId, stage: JobPhase) {
        let report = Report { id: Some(id), stage: stage.into(), ..Report::default() };
        reactor::on_report(&mut self.core, node, self.agents[node].session.unwrap(), report);
        self.settle();
    }

    fn sample(&mut self, node: &str, id: AttemptId, cpus: f64, gpus: &[f64]) {
        let gpu = |&ratio| GpuUse { utilization_ratio: Some(ratio), ..GpuUse::default() };
        let sample = Sample {
            id: Some(id),
            readings: Some(Readings { cpus: Some(cpus), ..Readings::default() }),
            gpus: gpus.iter().map(gpu).collect(),
            peak_memory_bytes: cpus as u64 * 100,
            ..Sample::default()
        };
        reactor::on_sample(&mut self.core, node, self.agents[node].session.unwrap(), sample);
    }

    fn stored_series(&self, id: AttemptId) -> Option<ResourceUse> {
        let mut view = ResourceUse::default();
        self.store.meter(id).unwrap()?.fill_in_series(&mut view);
        Some(view)
    }

    /// Those since the last call.
    pub(super) fn events(&self, seen: &mut u64) -> Vec<EventKind> {
        self.whole_events(seen).iter().map(v1::Event::kind).collect()
    }

    pub(super) fn whole_events(&self, seen: &mut u64) -> Vec<v1::Event> {
        let filter = EventFilter { after: *seen, limit: u32::MAX, ..EventFilter::default() };
        *seen = self.core.last_event();
        self.store.events(&filter).unwrap()
    }
}

#[test]
fn a_phase_lasts_until_the_last_node_has_left_it_and_outlives_a_crash() {
    let mut rig = Rig::new(2);
    let ahead = rig.submit("nodes: 2, exclusive: true");
    let job = rig.submit("nodes: 2, prep: x");
    rig.pass(7_000);
    rig.finish(ahead);
    let id = rig.attempts_of(job)[0];
    rig.report_stage("n0", id, JobPhase::Pull);
    for (millis, stage) in
        [(100, JobPhase::Mounts), (2_000, JobPhase::Pull), (3_000, JobPhase::Prep)]
    {
        rig.pass(millis);
        rig.report_stage("n1", id, stage);
    }
    rig.pass(1_000);
    rig.report_stage("n0", id, JobPhase::Prep);
    rig.pass(2_000);
    rig.restart();
    ["n0", "n1"].into_iter().for_each(|node| rig.connect(node));
    assert_eq!(rig.phases(job).last(), Some(&(JobPhase::Prep, None)));
    for (millis, phase) in [(3_000, Phase::Running), (60_000, Phase::Exited), (600, Phase::Done)] {
        rig.pass(millis);
        ["n0", "n1"].into_iter().for_each(|node| rig.report(node, job, phase, None));
    }
    use JobPhase::*;
    let millis = [7_000, 100, 2_000, 4_000, 5_000, 60_000, 600].map(Some);
    let expected = [Queue, Setup, Mounts, Pull, Prep, Run, Collect].into_iter().zip(millis);
    assert_eq!(rig.phases(job), Vec::from_iter(expected));
}

#[test]
fn a_gang_whose_prep_fails_never_ran_and_its_retry_queues_afresh() {
    let mut rig = Rig::new(2);
    let job = rig.submit("nodes: 2, prep: x, retries: 1");
    rig.report("n0", job, Phase::Prepared, None);
    rig.pass(9_000);
    let report = Report {
        id: Some(rig.attempts_of(job)[0]),
        phase: Phase::Done.into(),
        failure: failure(FailureKind::Prep, None, 1, 0),
        ..Report::default()
    };
    for node in ["n1", "n0"] {
        reactor::on_report(&mut rig.core, node, rig.agents[node].session.unwrap(), report.clone());
        rig.settle();
    }
    assert!(rig.phases(job).iter().all(|(stage, _)| *stage != JobPhase::Run));
    rig.pass(2_000);
    assert_eq!(rig.phases(job), [(JobPhase::Queue, Some(2_000)), (JobPhase::Setup, None)]);
}

#[test]
fn a_short_task_costs_no_row_for_its_phases_or_its_use() {
    let mut rig = Rig::new(1);
    rig.pass(2_000);
    rig.pass(800);
    let job = rig.submit("array: 0-1%1");
    let id = rig.attempts_of(job)[0];
    let running = Report { id: Some(id), phase: Phase::Running.into(), ..Report::default() };
    reactor::on_report(&mut rig.core, "n0", rig.agents["n0"].session.unwrap(), running);
    rig.core.set_time(Time(rig.now + 500));
    reactor::on_tick(&mut rig.core);
    let is_of_task = |row| matches!(row, Row::Task(..) | Row::Event(..));
    assert!(!rig.core.changed_rows().any(is_of_task));
    rig.end(id, 0);
    assert!(rig.stored_series(id).is_none());
}

#[test]
fn a_long_series_is_thinned_and_keeps_its_shape_through_a_crash() {
    let mut rig = Rig::new(2);
    let job = rig.submit("nodes: 2, gpus: 2");
    let id = rig.attempts_of(job)[0];
    ["n0", "n1"].into_iter().for_each(|node| rig.report(node, job, Phase::Running, None));
    for cpus in [1.0, 3.0] {
        for _ in 0..1000 {
            rig.sample("n0", id, cpus, &[0.8, 0.8]);
            rig.sample("n1", id, cpus, &[0.8, 0.0]);
            rig.pass(4_000);
        }
        if cpus == 1.0 {
            rig.restart();
            ["n0", "n1"].into_iter().for_each(|node| rig.connect(node));
        }
    }
    rig.finish(job);
    assert!(
        rig.core.tables.meters.find(id).is_none()
            && rig.store.load().unwrap().unwrap().meters.is_empty()
    );

    let ResourceUse { series, step_ms, .. } = rig.stored_series(id).unwrap();
    let cpus: Vec<_> = series.iter().map(|point| point.readings.unwrap().cpus()).collect();
    assert!(step_ms == 64_000 && (112..=126).contains(&cpus.len()), "{step_ms} {cpus:?}");
    assert_eq!((cpus[10], cpus[100]), (2.0, 6.0));
    let used = rig.view(job).attempts.pop().unwrap().resources.unwrap();
    assert!((4.0..4.2).contains(&used.mean_cpus()), "{used:?}");
    assert_eq!((used.peak_memory_bytes, used.mean_gpu_utilization_ratio), (Some(300), Some(0.6)));
    assert_eq!(used.idle_gpus, [v1::IdleGpu { node: "n1".into(), uuid: "n1-1".into() }]);

    let removal = Removal { user: "ada".into(), claim_key: String::new() };
    reactor::on_remove(&mut rig.core, job, removal).unwrap();
    reactor::on_purge_tasks(&mut rig.core, job, 0..=0).unwrap();
    rig.settle();
    assert!(rig.stored_series(id).is_none());
}

#[test]
fn a_sample_counts_only_from_the_attempts_own_nodes_and_cannot_spoil_the_store() {
    let mut rig = Rig::new(2);
    let job = rig.submit("gpus: 1");
    let id = rig.attempts_of(job)[0];
    rig.report("n0", job, Phase::Running, None);
    rig.sample("n1", id, 1.0, &[]);
    assert!(rig.core.tables.meters.find(id).is_none());
    rig.sample("n0", id, f64::NAN, &[f64::INFINITY; 9]);
    rig.pass(12_000);
    rig.restart();
    let used = rig.view(job).attempts.pop().unwrap().resources.unwrap();
    assert_eq!((used.mean_cpus, used.mean_gpu_utilization_ratio), (None, None));
}

#[test]
fn an_array_has_a_few_events_however_many_tasks_fail() {
    let mut rig = Rig::new(1);
    let mut seen = rig.core.last_event();
    let job = rig.submit("array: 0-199");
    while let Some(&id) = rig.attempts_of(job).first() {
        rig.end(id, id.task as i32 % 2);
    }
    use EventKind::*;
    let expected = [&[JobSubmitted, JobStarted][..], &[AttemptFailed; 20], &[JobFailed]].concat();
    assert_eq!(rig.events(&mut seen), expected);
}

#[test]
fn a_nodes_changes_are_told_once_and_a_schedulers_restart_is_none() {
    use EventKind::*;
    let (mut rig, seen) = (Rig::new(1), &mut 0);
    assert_eq!(rig.events(seen), [NodeJoined, NodeReady]);
    rig.restart();
    rig.pass(4_000);
    rig.connect("n0");
    assert_eq!(rig.events(seen), []);
    for change in [NodeChange::Drain, NodeChange::Resume] {
        reactor::on_node_change(&mut rig.core, "n0", change, "why".into()).unwrap();
        rig.settle();
    }
    rig.disconnect("n0");
    assert_eq!(rig.events(seen), [NodeDrained, NodeEmpty, NodeReady, NodeLost]);
    for expected in [&[NodeGivenUp][..], &[]] {
        rig.restart();
        rig.pass(LEASE_MS + MARGIN_MS);
        assert_eq!(rig.events(seen), expected);
    }
    reactor::on_node_change(&mut rig.core, "n0", NodeChange::Remove, String::new()).unwrap();
    rig.settle();
    assert_eq!(rig.events(seen), [NodeRemoved]);
}
