//! Nodes that fail jobs, and jobs that break nodes.

use super::*;
use ranq_proto::v1::{Finding, NodeState};

const MINUTE_MS: i64 = 60_000;

impl Rig {
    fn node_of(&self, id: AttemptId) -> String {
        self.agents.iter().find(|(_, agent)| agent.held.contains_key(&id)).unwrap().0.clone()
    }

    /// Runs the job to its end. The failures of each round come first, since they are quick.
    fn run(&mut self, job: JobId, fails: impl Fn(&str, AttemptId) -> bool) {
        for _ in 0..100 {
            let mut round = Vec::from_iter(
                self.attempts_of(job).into_iter().map(|id| (!fails(&self.node_of(id), id), id)),
            );
            round.sort();
            round.into_iter().for_each(|(passes, id)| self.end(id, (!passes).into()));
            if self.state(job).has_ended() {
                return;
            }
            self.pass(2000);
        }
        panic!("{:?}", self.why(job));
    }

    fn set_aside(&self) -> Vec<&str> {
        let names =
            self.agents.keys().filter(|name| self.node(name).state() == NodeState::Unhealthy);
        names.map(String::as_str).collect()
    }

    /// The attempt runs for a while, and then its node's GPU fails.
    fn raise_xid(&mut self, id: AttemptId, after_ms: i64, xid: u64) {
        self.report_on(&self.node_of(id), id, Phase::Running, None);
        self.pass(after_ms);
        self.end_unwell(id, ("gpu_xid", Some(xid)), true);
    }

    fn end_unwell(&mut self, id: AttemptId, (check, xid): (&str, Option<u64>), has_failed: bool) {
        let node = self.node_of(id);
        let exit = RankExit { exit: Some(Exit::with_code(0)), ..RankExit::default() };
        let report = Report {
            id: Some(id),
            phase: Phase::Done.into(),
            failure: has_failed.then(|| Failure { detail: "broke".into(), ..Failure::default() }),
            exits: Vec::from_iter((!has_failed).then_some(exit)),
            finding: Some(Finding { check: check.into(), xid, ..Finding::default() }),
            ..Report::default()
        };
        reactor::on_report(&mut self.core, &node, self.agents[&node].session.unwrap(), report);
        self.settle();
    }

    fn launch(&mut self, job: JobId) -> Vec<AttemptId> {
        let attempts = self.attempts_of(job);
        attempts.iter().for_each(|&id| self.report_on(&self.node_of(id), id, Phase::Running, None));
        attempts
    }

    /// It waits out the back-off of a retry first.
    fn next_attempt(&mut self, job: JobId) -> AttemptId {
        self.pass(MINUTE_MS);
        self.attempts_of(job)[0]
    }
}

#[test]
fn a_node_is_set_aside_for_an_hour_if_its_peers_pass_what_it_fails() {
    let mut rig = Rig::new(2);
    rig.now += 86_400_000;
    rig.pass(1);
    let job = rig.submit("array: 1-8, gpus: 1, retries: 1");
    rig.run(job, |node, _| node == "n0");
    assert_eq!((rig.state(job), rig.set_aside()), (JobState::Succeeded, vec!["n0"]));
    assert!(rig.node("n0").reason.contains("3 tasks in a row failed here and passed elsewhere"));
    let job = rig.submit("");
    assert_eq!(rig.nodes_of(job), ["n1"]);

    // The hour does not grow when a scheduler starts with an earlier clock.
    rig.now -= 86_400_000;
    rig.restart();
    ["n0", "n1"].into_iter().for_each(|node| rig.connect(node));
    rig.pass(59 * MINUTE_MS);
    assert_eq!(rig.set_aside(), ["n0"]);
    rig.pass(2 * MINUTE_MS);
    assert_eq!(rig.set_aside(), [""; 0]);
}

#[test]
fn no_more_than_a_quarter_of_a_pool_is_set_aside() {
    let mut rig = Rig::new(8);
    let job = rig.submit("array: 1-32, gpus: 1, retries: 9");
    rig.run(job, |node, _| node < "n4");
    assert_eq!((rig.state(job), rig.set_aside().len()), (JobState::Succeeded, 2));
}

#[test]
fn a_later_success_elsewhere_is_no_evidence() {
    let mut rig = Rig::new(6);
    for _ in 0..5 {
        // The user supplies what was missing, for all of the tasks or for some, and retries.
        for (fields, failing) in [("array: 0-2", 3), ("array: 0-7, gpus: 1", 4)] {
            let job = rig.submit(fields);
            rig.run(job, |_, id| id.task < failing);
            rig.retry(job).unwrap();
            rig.run(job, |_, _| false);
        }
        // What was missing turns up between two attempts.
        for fields in ["retries: 1", "array: 0-2, retries: 1"] {
            let job = rig.submit(fields);
            rig.run(job, |_, id| id.number == 1);
        }
        assert_eq!(rig.set_aside(), [""; 0]);
    }
}

#[test]
fn a_job_that_fails_everywhere_harms_no_node() {
    let mut rig = Rig::new(2);
    let job = rig.submit("array: 1-20, retries: 2");
    rig.run(job, |_, _| true);
    assert_eq!((rig.view(job).tasks.unwrap().failed, rig.set_aside()), (20, vec![]));
}

#[test]
fn a_job_that_breaks_a_second_node_is_stopped_until_it_is_retried() {
    let mut rig = Rig::new(5);
    let job = rig.submit("gpus: 1, retries: 5");
    for nodes in ["n0 and then n1", "n2 and then n3"] {
        let first = rig.next_attempt(job);
        rig.raise_xid(first, 5_000, 119);
        rig.restart();
        (0..5).for_each(|node| rig.connect(&format!("n{node}")));
        let second = rig.next_attempt(job);
        rig.raise_xid(second, 5_000, 119);
        let view = rig.view(job);
        assert_eq!((view.state(), view.exit_code), (JobState::Failed, Some(125)));
        assert!(
            view.reason.contains(&format!("{nodes} failed the check gpu_xid")),
            "{}",
            view.reason
        );
        rig.retry(job).unwrap();
    }
}

#[test]
fn unrelated_faults_stay_free() {
    let mut rig = Rig::new(6);
    let job = rig.submit("gpus: 1");
    let late = 31 * MINUTE_MS;
    for (after_ms, xid) in [(5_000, 119), (late, 119), (late, 119), (5_000, 119), (5_000, 79)] {
        let id = rig.next_attempt(job);
        rig.raise_xid(id, after_ms, xid);
    }
    let last = rig.next_attempt(job);
    rig.end(last, 0);
    assert_eq!(rig.state(job), JobState::Succeeded);
}

#[test]
fn an_array_that_breaks_nodes_starts_no_more_tasks_unless_others_succeed() {
    let mut rig = Rig::new(4);
    let job = rig.submit("array: 0-99, gpus: 4");
    let first_of = |task| job.task(task).attempt(1);
    rig.raise_xid(first_of(0), 5_000, 119);
    rig.end(first_of(1), 0);
    rig.raise_xid(first_of(2), 5_000, 119);
    assert_eq!(rig.state(job), JobState::Running);
    rig.raise_xid(first_of(3), 5_000, 119);
    assert!(rig.view(job).reason.contains("it seems to break its nodes"));
    let still_running = rig.attempts_of(job);
    still_running.iter().for_each(|&id| rig.end(id, 0));
    let (view, passed) = (rig.view(job), 1 + still_running.len() as u32);
    assert_eq!((view.state(), view.tasks.unwrap().succeeded), (JobState::Failed, passed));
    assert!(passed > 1 && rig.attempts().is_empty());
}

#[test]
fn an_outage_that_fails_many_nodes_at_once_stops_no_job() {
    let mut rig = Rig::new(4);
    let job = rig.submit("array: 0-9, gpus: 4");
    for id in rig.launch(job) {
        rig.end_unwell(id, ("script:home", None), true);
    }
    rig.run(job, |_, _| false);
    assert_eq!(rig.state(job), JobState::Succeeded);
}

#[test]
fn tasks_that_pass_but_break_their_nodes_are_stopped_too() {
    let mut rig = Rig::new(2);
    let job = rig.submit("array: 0-99, gpus: 4");
    for id in rig.launch(job) {
        rig.end_unwell(id, ("gpu_xid", Some(119)), false);
    }
    rig.run(job, |_, _| false);
    let view = rig.view(job);
    assert!(view.reason.contains("it seems to break its nodes"), "{}", view.reason);
    assert_eq!(view.tasks.unwrap().succeeded, 3);
}
