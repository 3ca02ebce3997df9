use super::*;

fn ending(rig: &Rig, job: JobId) -> (Option<i32>, String) {
    (rig.view(job).exit_code, rig.view(job).reason)
}

#[test]
fn the_earliest_failure_is_the_cause_whichever_report_comes_first() {
    let mut rig = Rig::new(3);
    let job = rig.submit("nodes: 3, launch: mpi");
    rig.report("n0", job, Phase::Done, failure(FailureKind::Launcher, None, 1, 1));
    rig.report("n1", job, Phase::Done, failure(FailureKind::Rank, Some(1), 1, 20));
    rig.report("n2", job, Phase::Done, failure(FailureKind::Rank, Some(2), 7, 10));
    assert_eq!(ending(&rig, job), (Some(7), "rank 2 on n2 exited with code 7".into()));
}

#[test]
fn a_rank_that_fails_because_a_node_died_is_not_blamed() {
    for scheduler_restarts in [false, true] {
        let mut rig = Rig::new(2);
        let job = rig.submit("nodes: 2");
        rig.disconnect("n1");
        rig.report("n0", job, Phase::Done, failure(FailureKind::Rank, Some(0), 1, rig.now + 500));
        if scheduler_restarts {
            rig.pass(2_000);
            rig.restart();
            rig.connect("n0");
        }
        rig.pass(LEASE_MS + MARGIN_MS);
        assert_eq!(rig.state(job), JobState::Queued);
        assert_eq!(rig.view(job).cause.unwrap().fault(), v1::Fault::Node);
    }
}

#[test]
fn a_node_that_is_lost_after_its_ranks_were_stopped_is_not_the_cause() {
    let mut rig = Rig::new(2);
    let job = rig.submit("nodes: 2");
    rig.report("n0", job, Phase::Done, failure(FailureKind::Rank, Some(0), 7, rig.now));
    rig.pass(2_000);
    rig.report("n1", job, Phase::Exited, None);
    rig.disconnect("n1");
    rig.pass(LEASE_MS + MARGIN_MS);
    assert_eq!(ending(&rig, job), (Some(7), "rank 0 on n0 exited with code 7".into()));
}

#[test]
fn a_failure_just_after_a_resume_costs_no_retry() {
    for (after_resume_ms, state) in [(5_000, JobState::Preparing), (61_000, JobState::Failed)] {
        let mut rig = Rig::new(1);
        let job = rig.submit("");
        let report = Report {
            id: rig.held("n0", job).unwrap().0.id,
            phase: Phase::Done.into(),
            failure: failure(FailureKind::Rank, Some(0), 1, 200 + after_resume_ms),
            paused_unix_ms: Some(100),
            resumed_unix_ms: Some(200),
            ..Report::default()
        };
        reactor::on_report(&mut rig.core, "n0", rig.agents["n0"].session.unwrap(), report);
        rig.settle();
        assert_eq!(rig.state(job), state);
    }
}

#[test]
fn retries_are_bounded_for_the_jobs_faults_and_for_its_nodes() {
    for (kind, attempts) in [(FailureKind::Rank, 3), (FailureKind::Node, 11)] {
        let mut rig = Rig::new(1);
        let job = rig.submit("retries: 2");
        for _ in 0..attempts {
            rig.report("n0", job, Phase::Done, failure(kind, Some(0), 3, 0));
            rig.pass(60_000);
        }
        assert_eq!((rig.state(job), rig.view(job).attempts.len()), (JobState::Failed, attempts));
    }
}

#[test]
fn a_launcher_that_runs_no_rank_is_no_success() {
    let mut rig = Rig::new(1);
    let job = rig.submit("launch: mpi, ranks_per_node: 2");
    let report = Report {
        id: rig.held("n0", job).unwrap().0.id,
        phase: Phase::Done.into(),
        ..Report::default()
    };
    reactor::on_report(&mut rig.core, "n0", rig.agents["n0"].session.unwrap(), report);
    rig.settle();
    let why = "the launcher ended without error, but only 0 of 2 ranks ran to their end";
    assert_eq!(ending(&rig, job), (Some(125), why.into()));
}

#[test]
fn a_late_cancel_does_not_hide_how_the_job_ended() {
    let mut rig = Rig::new(1);
    let job = rig.submit("");
    rig.report("n0", job, Phase::Collecting, None);
    reactor::on_cancel(&mut rig.core, job, "ada");
    rig.finish(job);
    assert_eq!(rig.state(job), JobState::Succeeded);
}

#[test]
fn an_impossible_transition_is_refused() {
    use crate::core::model::{AttemptState, Ending, Outcome, StoppedBy};
    let mut rig = Rig::new(1);
    let job = rig.submit("");
    let attempt = rig.core.tables.jobs.edit_attempt(job.task(0).attempt(1)).unwrap();
    let outcome = Outcome::cancelled_by("ada", Time(0));
    let ended = AttemptState::Ended(Ending { outcome, spent_retry: false, resources: None }.into());
    for next in [AttemptState::Preparing, AttemptState::Running, ended] {
        assert!(attempt.move_to(next).unwrap_err().0.contains("cannot go from Running"));
    }
    attempt.move_to(AttemptState::Collecting).unwrap();
    assert!(attempt.stop(StoppedBy::Cancel).is_err());
    assert!(reactor::on_purge_tasks(&mut rig.core, job, 0..=0).is_err());
}

#[test]
fn a_broken_index_is_found_and_what_follows_from_it_is_reported() {
    let mut rig = Rig::new(1);
    let id = rig.submit("").task(0).attempt(1);
    rig.core.tables.nodes.release("n0", id).unwrap();
    assert!(
        check_invariants(&rig.core.tables).unwrap_err().contains("nodes and the attempts disagree")
    );
    let done = Report { id: Some(id), phase: Phase::Done.into(), ..Report::default() };
    reactor::on_report(&mut rig.core, "n0", rig.agents["n0"].session.unwrap(), done);
    assert!(rig.core.committed().iter().any(|effect| matches!(effect, Effect::Refused(_))));
}
