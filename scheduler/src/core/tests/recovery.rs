//! What keeps a long run going: its nodes and its turn after a loss, continuations, and hangs.

use super::*;
use crate::store::EventFilter;
use v1::{EventKind, Fault, NodeChange, ProcessStack, Sample, StackFrame, StackGroup, ThreadStack};

impl Rig {
    fn tell(&mut self, node: &str, job: JobId, report: Report) {
        let report = Report { id: self.held(node, job).unwrap().0.id, ..report };
        reactor::on_report(&mut self.core, node, self.agents[node].session.unwrap(), report);
        self.settle();
    }

    fn run_gang(&mut self, job: JobId) {
        for phase in [Phase::Prepared, Phase::Running] {
            self.nodes_of(job).iter().for_each(|node| self.report(node, job, phase, None));
        }
    }

    fn fault(&self, job: JobId) -> Fault {
        self.view(job).cause.unwrap().fault()
    }
}

#[test]
fn a_gang_that_loses_a_node_keeps_the_others_and_its_turn_and_is_not_blamed_meanwhile() {
    let mut rig = Rig::new(3);
    let job = rig.submit("nodes: 2, gpus: 4");
    rig.run_gang(job);
    let rival = rig.submit_as(ADMIN, "nodes: 2, gpus: 4, priority: 5");
    rig.disconnect("n0");
    rig.report("n1", job, Phase::Done, failure(FailureKind::Rank, Some(1), 1, rig.now + 1));
    assert_eq!(rig.fault(job), Fault::Unspecified);
    rig.pass(LEASE_MS / 2);
    rig.restart();
    ["n1", "n2"].into_iter().for_each(|node| rig.connect(node));
    assert!(!rig.is_running(rival));
    rig.pass(LEASE_MS + MARGIN_MS);
    assert_eq!(rig.nodes_of(job), ["n2", "n1"]);
    assert!(!rig.is_running(rival));
}

#[test]
fn the_job_is_blamed_once_all_of_its_nodes_are_heard() {
    let mut rig = Rig::new(2);
    let job = rig.submit("nodes: 2");
    rig.run_gang(job);
    rig.report("n1", job, Phase::Done, failure(FailureKind::Rank, Some(1), 1, rig.now));
    rig.report("n0", job, Phase::Collecting, None);
    assert_eq!(rig.fault(job), Fault::Job);
    assert!(rig.held("n1", job).is_none());
}

#[test]
fn continuations_spend_no_retry_and_come_to_an_end() {
    let mut rig = Rig::new(1);
    let job = rig.submit("time_limit: 1h, continuations: 12, retries: 1");
    for _ in 0..12 {
        rig.report("n0", job, Phase::Done, failure(FailureKind::TimeLimit, None, 0, rig.now));
    }
    rig.report("n0", job, Phase::Done, failure(FailureKind::Rank, Some(0), 1, rig.now));
    rig.pass(MARGIN_MS);
    rig.report("n0", job, Phase::Done, failure(FailureKind::TimeLimit, None, 0, rig.now));
    let view = rig.view(job);
    assert_eq!(
        (view.state(), view.exit_code, view.attempts.len()),
        (JobState::Failed, Some(124), 14)
    );
}

#[test]
fn a_job_that_only_collects_holds_no_gpu() {
    let mut rig = Rig::new(1);
    let [first, second] = ["gpus: 4"; 2].map(|fields| rig.submit(fields));
    let collecting = Report { phase: Phase::Collecting.into(), ..Report::default() };
    rig.tell("n0", first, collecting.clone());
    assert!(!rig.is_running(second));
    rig.tell("n0", first, Report { is_idle: true, ..collecting });
    rig.restart();
    rig.connect("n0");
    assert!(rig.is_running(first) && rig.is_running(second));
    assert_eq!(rig.node("n0").gpus_used, 4);
}

#[test]
fn a_lost_node_with_a_jobs_files_is_removed_only_by_force() {
    let mut rig = Rig::new(2);
    rig.restart_with(Settings { keep_on_node: Millis::MAX, ..settings() });
    ["n0", "n1"].into_iter().for_each(|node| rig.connect(node));
    rig.submit("");
    rig.disconnect("n0");
    rig.pass(10 * LEASE_MS);
    let mut change = |change| reactor::on_node_change(&mut rig.core, "n0", change, String::new());
    assert!(change(NodeChange::Remove).unwrap_err().to_string().contains("never collected"));
    change(NodeChange::ForceRemove).unwrap();
}

#[test]
fn a_job_is_pointed_out_only_while_it_is_quiet_far_beyond_its_habit() {
    let mut rig = Rig::new(1);
    let job = rig.submit("");
    rig.run_gang(job);
    let stay_quiet = |rig: &mut Rig, minutes: u64| {
        for quiet_ms in (0..minutes * 60_000).step_by(5000).map(Some) {
            let sample = Sample { id: Some(job.task(0).attempt(1)), quiet_ms, ..Sample::default() };
            reactor::on_sample(&mut rig.core, "n0", rig.agents["n0"].session.unwrap(), sample);
            rig.pass(5000);
        }
        rig.view(job).reason
    };
    for minutes in [1, 3, 1, 1, 1, 14] {
        assert_eq!(stay_quiet(&mut rig, minutes), "");
    }
    let remark = "has logged nothing for over 1h10m, far longer than usual; `ranq stacks 1` shows where it is";
    assert_eq!(stay_quiet(&mut rig, 71), remark);
    assert_eq!(rig.held("n0", job).unwrap().1, Goal::Run);
    assert_eq!(stay_quiet(&mut rig, 1), "");
    let events =
        rig.store.events(&EventFilter { limit: u32::MAX, ..EventFilter::default() }).unwrap();
    assert_eq!(events.iter().filter(|event| event.kind() == EventKind::JobQuiet).count(), 1);
}

#[test]
fn at_a_time_limit_a_rank_is_named_only_if_most_others_are_in_one_place() {
    let group = |ranks: &[u32], function: &str| {
        let frames = vec![StackFrame { function: function.into(), location: "a.py:1".into() }];
        let threads = vec![ThreadStack { frames, ..ThreadStack::default() }];
        let processes = vec![ProcessStack { threads, ..ProcessStack::default() }];
        StackGroup {
            ranks: ranks.into(),
            nodes: vec!["n0".into(); ranks.len()],
            is_odd: false,
            processes,
        }
    };
    let verdict = |groups: Vec<StackGroup>| {
        let mut rig = Rig::new(1);
        let job = rig.submit("time_limit: 1h, ranks_per_node: 4");
        rig.tell(
            "n0",
            job,
            Report { phase: Phase::Running.into(), is_near_time_limit: true, ..Report::default() },
        );
        let id = rig.wanted_stacks.pop().unwrap();
        reactor::on_stacks(&mut rig.core, id, ranq_proto::group_stacks(groups), Vec::new());
        rig.report("n0", job, Phase::Done, failure(FailureKind::TimeLimit, None, 0, rig.now));
        rig.view(job).reason
    };
    let hung = verdict(vec![group(&[0, 1, 3], "barrier"), group(&[2], "read")]);
    assert!(
        hung.ends_with(
            "; rank 2 on n0 was in read (a.py:1), and 3 other ranks in barrier (a.py:1)"
        ),
        "{hung}"
    );
    assert!(
        !verdict(vec![group(&[0, 1], "a"), group(&[2], "b"), group(&[3], "c")]).contains("rank")
    );
}

#[test]
fn a_long_run_outlasts_many_lost_nodes_and_never_gives_its_turn_away() {
    let mut rig = Rig::new(3);
    let job = rig.submit("nodes: 2, gpus: 4");
    let rival = rig.submit_as("bob", "nodes: 2, gpus: 4");
    for _ in 0..12 {
        rig.run_gang(job);
        rig.pass(31 * 60_000);
        let lost = rig.nodes_of(job).remove(0);
        rig.disconnect(&lost);
        rig.pass(LEASE_MS + MARGIN_MS);
        rig.finish(job);
        rig.connect(&lost);
        assert!(rig.is_running(job) && !rig.is_running(rival));
    }
    assert!(rig.view(job).warnings.iter().any(|it| it.contains("too old for save points")));
}

#[test]
fn a_gang_whose_last_reports_come_as_the_scheduler_stops_still_ends() {
    let mut rig = Rig::new(2);
    let job = rig.submit("nodes: 2");
    for phase in [Phase::Prepared, Phase::Exited] {
        ["n0", "n1"].into_iter().for_each(|node| rig.report(node, job, phase, None));
    }
    for (name, agent) in &rig.agents {
        let (_, attempt) = rig.core.tables.jobs.get_active(job.task(0).attempt(1)).unwrap();
        let last = attempt.shares[attempt.node_rank(name).unwrap()].report.clone();
        let done = Report { phase: Phase::Done.into(), ..last };
        reactor::on_report(&mut rig.core, name, agent.session.unwrap(), done);
    }
    reactor::on_stop(&mut rig.core);
    rig.store.commit(&Vec::from_iter(rig.core.changed_rows())).unwrap();
    rig.restart();
    assert_eq!(rig.view(job).state(), JobState::Succeeded);
}
