use super::*;
use crate::core::policy::update::Update;
use ranq_proto::v1::{EndCause, Feature, Signal};
use serde_json::json;

impl Rig {
    fn set_hold(&mut self, user: &str, id: JobId, hold: bool) -> Result<(), Refusal> {
        let by = self.caller(user);
        reactor::on_set_hold(&mut self.core, id, hold, &by).map(|()| self.settle())
    }

    fn requeue(&mut self, id: JobId) -> Result<(), Refusal> {
        reactor::on_requeue(&mut self.core, id, None, "ada").map(|()| self.settle())
    }

    pub(super) fn update(
        &mut self,
        user: &str,
        id: JobId,
        changes: serde_json::Value,
    ) -> Result<(), Refusal> {
        let (by, ended) = (self.caller(user), self.ended());
        let spec = &self.core.tables.jobs.find(id).unwrap().spec;
        let update = Update::of(spec, changes.as_object().unwrap())?;
        reactor::on_update(&mut self.core, id, update, (&by, &ended)).map(|()| self.settle())
    }

    fn cancel_task(&mut self, id: JobId, index: u32) {
        reactor::on_cancel_task(&mut self.core, id.task(index), "ada").unwrap();
        self.settle();
    }
}

#[test]
fn a_held_job_starts_nothing_more_and_an_admins_hold_is_the_admins_to_lift() {
    let mut rig = Rig::new(1);
    let job = rig.submit("array: 0-2%1");
    rig.set_hold(ADMIN, job, true).unwrap();
    rig.end(job.task(0).attempt(1), 0);
    assert_eq!(rig.view(job).wait_cause(), WaitCause::Held);
    rig.set_hold("ada", job, true).unwrap();
    assert!(matches!(rig.set_hold("ada", job, false), Err(Refusal::Forbidden(_))));
    rig.set_hold(ADMIN, job, false).unwrap();
    assert_eq!(rig.running_tasks(job), [1]);
}

#[test]
fn a_requeue_costs_no_retry_and_counts_even_if_the_job_then_exits_well() {
    let mut rig = Rig::new(1);
    let job = rig.submit("retries: 1");
    for number in 1..=120 {
        rig.requeue(job).unwrap();
        // Its ranks had exited with 0 before the order to stop came.
        rig.agents.get_mut("n0").unwrap().held.values_mut().for_each(|held| held.1 = Goal::Run);
        rig.end(job.task(0).attempt(number), 0);
    }
    let view = rig.view(job);
    assert_eq!((view.attempt_count, view.attempts[0].end_cause()), (121, EndCause::Requeued));
    rig.end(job.task(0).attempt(121), 1);
    assert_eq!(rig.view(job).wait_cause(), WaitCause::RetryDelay);
}

#[test]
fn a_job_that_is_stopping_at_its_time_limit_can_still_requeue_itself() {
    let mut rig = Rig::new(1);
    let job = rig.submit("time_limit: 1m");
    rig.report("n0", job, Phase::Running, failure(FailureKind::TimeLimit, None, 0, rig.now));
    rig.requeue(job).unwrap();
    rig.finish(job);
    assert_eq!(rig.attempts_of(job), [job.task(0).attempt(2)]);
}

#[test]
fn without_requeue_a_lost_node_ends_the_job() {
    let mut rig = Rig::new(2);
    let job = rig.submit("requeue: false, retries: 3");
    assert!(rig.requeue(job).unwrap_err().to_string().contains("`requeue: false`"));
    rig.disconnect("n0");
    rig.pass(LEASE_MS + 2 * MARGIN_MS);
    let view = rig.view(job);
    assert_eq!(
        (view.state(), view.end_cause(), view.attempt_count),
        (JobState::Failed, EndCause::NodeFailure, 1)
    );
}

#[test]
fn one_task_can_be_cancelled_before_or_after_its_start() {
    let mut rig = Rig::new(1);
    let job = rig.submit("array: '1,5,7-11:2%1'");
    [7, 7, 1].into_iter().for_each(|index| rig.cancel_task(job, index));
    assert_eq!(rig.view(job).unstarted_tasks, "5,9-11:2%1");
    rig.restart();
    rig.connect("n0");
    for index in [1, 5, 9, 11] {
        assert_eq!(rig.running_tasks(job), [index]);
        rig.end(job.task(index).attempt(1), 0);
    }
    assert_eq!(rig.view(job).reason, "cancelled in 2 of 5 tasks, and 3 succeeded");
    rig.retry(job).unwrap();
    rig.end(job.task(1).attempt(2), 0);
    rig.end(job.task(7).attempt(1), 0);
    assert_eq!(rig.state(job), JobState::Succeeded);
}

#[test]
fn a_signal_is_stored_for_a_node_that_is_away_and_refused_for_an_old_agent() {
    let mut rig = Rig::new(1);
    let (job, signal) = (rig.submit("cpus: 1"), Signal { name: "SIGUSR1".into(), target: 0 });
    let refusal = reactor::on_signal(&mut rig.core, job, None, &signal).unwrap_err();
    assert!(refusal.to_string().contains("the agent on n0 is too old"));
    rig.disconnect("n0");
    rig.connect_with("n0", GPUS, &[Feature::Signals]);
    rig.disconnect("n0");
    reactor::on_signal(&mut rig.core, job, None, &signal).unwrap();
    rig.settle();
    rig.restart();
    let t = &rig.core.tables;
    let assign = view::assignment::held_by(t, t.node("n0").unwrap(), job.task(0).attempt(1));
    assert_eq!(assign.unwrap().signals, [v1::NumberedSignal { number: 1, signal: Some(signal) }]);
}

#[test]
fn a_job_that_an_old_agent_started_takes_no_signal_after_the_upgrade() {
    let mut rig = Rig::new(1);
    let (job, signal) = (rig.submit("cpus: 1"), Signal { name: "SIGUSR1".into(), target: 0 });
    rig.disconnect("n0");
    rig.connect_with("n0", GPUS, &[Feature::Signals]);
    let attempt = rig.core.tables.jobs.edit_attempt(job.task(0).attempt(1)).unwrap();
    attempt.shares[0].report.peer = Some(v1::Peer::default());
    let refusal = reactor::on_signal(&mut rig.core, job, None, &signal).unwrap_err();
    assert!(refusal.to_string().contains("was started on n0 by an agent that was too old"));
}

#[test]
fn named_nodes_are_in_the_gang_or_out_of_it() {
    let mut rig = Rig::new(4);
    let first = rig.submit("nodes: 2, gpus: 4, on_nodes: n3, not_on_nodes: n0");
    assert_eq!(rig.nodes_of(first), ["n1", "n3"]);
    let second = rig.submit("nodes: 2, gpus: 4, on_nodes: n3");
    assert!(rig.view(second).reason.starts_with("waiting for 2 nodes (including n3) with 4 GPUs"));
    rig.finish(first);
    assert!(rig.nodes_of(second).contains(&"n3".into()));
    let hopeless = rig.submit("nodes: 4, not_on_nodes: n0");
    assert!(rig.view(hopeless).reason.ends_with("has 3 beside those of `not_on_nodes`"));
    assert!(rig.submit_list("ada", &["on_nodes: n9"]).unwrap_err().to_string().contains("no node"));
}

#[test]
fn only_an_admin_can_lengthen_a_job_into_anothers_reservation() {
    let mut rig = Rig::new(2);
    for node in ["n0", "n1"] {
        rig.disconnect(node);
        rig.connect_with(node, GPUS, &[Feature::Signals]);
    }
    let [short, _] = ["1h", "3h"].map(|limit| rig.submit(&format!("gpus: 4, time_limit: {limit}")));
    let next = rig.submit_as("bob", "nodes: 2, gpus: 4");
    let promised = rig.why(next).estimated_start_at.unwrap().seconds;
    rig.update("ada", short, json!({"time_limit": "3h"})).unwrap();
    let refusal = rig.update("ada", short, json!({"time_limit": "4h", "retries": 1})).unwrap_err();
    assert!(
        refusal.to_string().starts_with("a `time_limit` above 3h would delay job 3"),
        "{refusal}"
    );
    assert!(rig.view(short).spec.contains(r#""retries":0"#));
    assert_eq!(rig.why(next).estimated_start_at.unwrap().seconds, promised);

    rig.update(ADMIN, short, json!({"time_limit": "4h"})).unwrap();
    assert_eq!(rig.why(next).estimated_start_at.unwrap().seconds, promised + 3600);
    rig.restart();
    ["n0", "n1"].into_iter().for_each(|node| rig.connect(node));
    assert_eq!(rig.why(next).estimated_start_at.unwrap().seconds, promised + 3600);
    assert_eq!(rig.held("n0", short).unwrap().0.time_limit_ms, Some(4 * 3_600_000));
}

#[test]
fn an_update_can_change_what_a_job_waits_for_but_lifts_no_admins_hold() {
    let mut rig = Rig::new(1);
    let [failing, endless] = [(); 2].map(|()| rig.submit("name: x"));
    let [freed, doomed] = [(); 2].map(|()| rig.submit(&format!("after: {endless}, array: 0-2%1")));
    rig.end(failing.task(0).attempt(1), 1);
    rig.update("ada", doomed, json!({"after": [failing]})).unwrap();
    assert_eq!(rig.state(doomed), JobState::Cancelled);
    rig.update("ada", freed, json!({"after": null, "singleton": true, "name": "x"})).unwrap();
    assert!(rig.view(freed).reason.contains("waits for job 2 of the same name"));
    rig.set_hold(ADMIN, freed, true).unwrap();
    assert!(matches!(rig.update("ada", freed, json!({"hold": false})), Err(Refusal::Forbidden(_))));
    rig.update(ADMIN, freed, json!({"hold": false, "name": "y"})).unwrap();
    assert_eq!(rig.running_tasks(freed), [0]);
    rig.update("ada", freed, json!({"parallel": 2})).unwrap();
    assert_eq!(rig.running_tasks(freed), [0, 1]);
    let slip = rig.update("ada", freed, json!({"retries": "many"})).unwrap_err();
    assert!(slip.to_string().starts_with("`retries` is wrong"), "{slip}");
}
