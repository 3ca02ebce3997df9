//! Short tasks go to a node many at a time, and come back if they do not start soon.

use super::*;

const ARRAY: &str = "array: 0-999, cpus: 8";

fn rig() -> Rig {
    let mut rig = Rig::new(1);
    rig.connect_with("n0", GPUS, &[v1::Feature::Ranges]);
    rig
}

impl Rig {
    /// The job's first attempt on the node passes, after this long.
    fn pass_task(&mut self, job: JobId, millis: i64) {
        self.pass(millis);
        self.end(self.attempts_of(job)[0], 0);
    }

    /// Runs tasks of 10 ms until a whole new range of the full length is on the node.
    fn with_range(&mut self, fields: &str) -> (JobId, Vec<AttemptId>) {
        let job = self.submit(fields);
        for _ in 0..32 {
            self.pass_task(job, 10);
        }
        let range = self.attempts_of(job);
        assert_eq!(range.len(), 25);
        (job, range)
    }

    fn give_back(&mut self, ids: &[AttemptId]) {
        for &id in ids {
            reactor::on_given_back(&mut self.core, "n0", self.agents["n0"].session.unwrap(), id);
        }
        self.settle();
    }

    fn task_line(&self, id: AttemptId) -> v1::Task {
        let (t, job) = (&self.core.tables, JobId::from(id));
        let task = self.store.tasks(job, TaskKind::Any, id.task, 1).unwrap().remove(0);
        view::job::task_line(t, t.jobs.get(job).unwrap(), &task)
    }
}

#[test]
fn a_range_holds_one_grant_and_its_other_tasks_read_as_queued() {
    let mut rig = rig();
    let (job, range) = rig.with_range(&ARRAY.replace("999", "999%1"));
    let (view, second) = (rig.view(job), rig.task_line(range[1]));
    let counts = view.tasks.unwrap();
    assert_eq!((counts.running, counts.queued, view.cpus), (1, 967, 8));
    assert_eq!(
        (second.state(), second.attempt_count, second.started_at),
        (JobState::Queued, 0, None)
    );
    rig.restart();
    rig.connect_with("n0", GPUS, &[v1::Feature::Ranges]);
    assert_eq!(rig.attempts_of(job), range);
    rig.pass_task(job, 10);
    assert_eq!(rig.task_line(range[1]).state(), JobState::Preparing);
}

#[test]
fn tasks_go_one_at_a_time_unless_they_are_short_and_safe_to_repeat() {
    let most_at_once = |mut rig: Rig, more: &str, millis| {
        let job = rig.submit(&format!("{ARRAY}, {more}"));
        (0..8).map(|_| (rig.pass_task(job, millis), rig.attempts_of(job).len()).1).max().unwrap()
    };
    assert_eq!(most_at_once(rig(), "", 10), 8);
    assert_eq!(most_at_once(rig(), "", 200), 1);
    assert_eq!(most_at_once(Rig::new(1), "", 10), 1);
    for more in ["requeue: false", "on_lost: keep", "gpus: 1"] {
        assert_eq!(most_at_once(rig(), more, 10), 1, "{more}");
    }
}

#[test]
fn tasks_that_are_reported_together_keep_their_own_times() {
    let mut rig = rig();
    let (_, range) = rig.with_range(ARRAY);
    let began = rig.now;
    rig.pass(100);
    for (&id, took_ms) in range.iter().zip([7, 30]) {
        let exits = vec![RankExit { exit: Some(Exit::with_code(0)), ..RankExit::default() }];
        let (phase, took_ms) = (Phase::Done.into(), Some(took_ms));
        let report = Report { id: Some(id), phase, exits, took_ms, ..Report::default() };
        reactor::on_report(&mut rig.core, "n0", rig.agents["n0"].session.unwrap(), report);
    }
    rig.settle();
    let second = rig.task_line(range[1]);
    let times = [second.started_at, second.ended_at].map(|at| Time::from(at.unwrap()).0 - began);
    assert_eq!(times, [7, 37]);
}

#[test]
fn a_long_task_strands_none_and_those_behind_it_lose_no_attempt() {
    let mut rig = rig();
    let (job, range) = rig.with_range(ARRAY);
    rig.pass(499);
    assert_eq!(rig.agents["n0"].revoked, []);
    rig.pass(1);
    assert_eq!(rig.agents["n0"].revoked, [range[0]]);
    rig.give_back(&range);
    assert_eq!(rig.attempts_of(job), [range[0]], "the first is never given back");
    reactor::on_join(&mut rig.core, "n1", "default", "n1").unwrap();
    rig.connect("n1");
    assert_eq!(Vec::from_iter(rig.agents["n1"].held.keys()), [&range[1]]);
}

#[test]
fn a_hold_a_drain_a_signal_or_a_cancel_revokes_it_at_once() {
    let orders: [fn(&mut Rig, JobId); _] = [
        |rig, job| {
            let ada = rig.caller("ada");
            reactor::on_set_hold(&mut rig.core, job, true, &ada).unwrap()
        },
        |rig, _| {
            reactor::on_node_change(&mut rig.core, "n0", v1::NodeChange::Drain, "x".into()).unwrap()
        },
        |rig, job| reactor::on_signal(&mut rig.core, job, None, &v1::Signal::default()).unwrap(),
        |rig, job| reactor::on_cancel_task(&mut rig.core, job.task(40), "ada").unwrap(),
    ];
    for order in orders {
        let mut rig = Rig::new(1);
        rig.connect_with("n0", GPUS, &[v1::Feature::Ranges, v1::Feature::Signals]);
        let (job, range) = rig.with_range(ARRAY);
        order(&mut rig, job);
        rig.settle();
        assert_eq!(rig.agents["n0"].revoked, [range[0]]);
    }
}

#[test]
fn a_task_that_is_queued_in_a_range_has_no_process_to_signal() {
    let mut rig = Rig::new(1);
    rig.connect_with("n0", GPUS, &[v1::Feature::Ranges, v1::Feature::Signals]);
    let (job, range) = rig.with_range(ARRAY);
    let mut signal = |task| reactor::on_signal(&mut rig.core, job, Some(task), &Default::default());
    assert!(signal(range[1].task).unwrap_err().to_string().contains("is not running"));
    signal(range[0].task).unwrap();
}

#[test]
fn a_requeue_spares_the_queued_tasks_of_a_range_unless_it_names_one() {
    let mut rig = rig();
    let (job, range) = rig.with_range(ARRAY);
    for task in [None, Some(range[2].task)] {
        reactor::on_requeue(&mut rig.core, job, task, "ada").unwrap();
    }
    rig.settle();
    range[..4].iter().for_each(|&id| rig.end(id, 0));
    let has_succeeded = |at: usize| rig.task_line(range[at]).state() == JobState::Succeeded;
    assert_eq!([0, 1, 2, 3].map(has_succeeded), [false, true, false, true]);
}

#[test]
fn a_running_array_says_what_its_next_task_waits_for() {
    let mut rig = rig();
    let job = rig.submit(ARRAY);
    assert_eq!(
        rig.why(job).details[0],
        "Its next task: waiting for 1 node with 8 CPUs in pool default: 1 busy."
    );
}

#[test]
fn a_cancelled_job_ends_once_its_range_is_back() {
    let mut rig = rig();
    let (job, range) = rig.with_range(ARRAY);
    rig.cancel(job);
    rig.end(range[0], 0);
    assert_eq!(rig.state(job), JobState::Finishing);
    rig.give_back(&range[1..]);
    let view = rig.view(job);
    assert_eq!((view.state(), view.tasks.unwrap().cancelled), (JobState::Cancelled, 968));
}

#[test]
fn a_range_is_one_turn_among_other_users_jobs() {
    let mut rig = rig();
    let (job, range) = rig.with_range(ARRAY);
    let other = rig.submit_as("bob", "cpus: 8");
    // The array was first to wait, and so has the next turn too.
    (0..2 * range.len()).for_each(|_| rig.pass_task(job, 10));
    assert_eq!((rig.is_running(job), rig.is_running(other)), (false, true));
}

#[test]
fn the_range_of_a_lost_node_runs_elsewhere_at_no_cost() {
    let mut rig = rig();
    let (job, range) = rig.with_range(ARRAY);
    rig.disconnect("n0");
    rig.pass(LEASE_MS + MARGIN_MS + 2000);
    rig.connect_with("n0", GPUS, &[v1::Feature::Ranges]);
    rig.pass(60_000);
    for id in range {
        assert_eq!(rig.attempts_of(job), [AttemptId { number: 2, ..id }]);
        rig.pass_task(job, 10);
    }
    assert_eq!(rig.view(job).tasks.unwrap().succeeded, 57);
}
