use super::*;
use ranq_proto::v1::EndCause;

fn first(job: JobId, task: u32) -> AttemptId {
    job.task(task).attempt(1)
}

#[test]
fn a_job_can_wait_for_a_start_or_a_failure() {
    let mut rig = Rig::new(1);
    let lead = rig.submit("hold: true");
    let [beside, rescue] =
        ["after_start", "after_failure"].map(|field| rig.submit(&format!("{field}: {lead}")));
    assert_eq!(rig.view(beside).reason, "waiting for job 1 to start");
    rig.restart();
    rig.connect("n0");
    let ada = rig.caller("ada");
    reactor::on_set_hold(&mut rig.core, lead, false, &ada).unwrap();
    rig.settle();
    assert!(rig.core.is_busy(), "the job that it let go needs another pass");
    rig.settle();
    assert!(rig.is_running(beside) && !rig.is_running(rescue));
    rig.end(first(lead, 0), 1);
    assert!(rig.is_running(rescue));

    let needless = rig.submit(&format!("after_failure: {beside}"));
    rig.finish(beside);
    let view = rig.view(needless);
    assert_eq!((view.state(), view.end_cause()), (JobState::Cancelled, EndCause::Dependency));
    assert!(view.reason.ends_with("only if job 2 failed, which succeeded"));
}

#[test]
fn with_any_one_is_enough_and_only_the_last_failure_cancels() {
    let mut rig = Rig::new(1);
    let [a, b, c] = [(); 3].map(|()| rig.submit("cpus: 1"));
    let [lucky, unlucky] =
        [b, c].map(|other| rig.submit(&format!("after: [{a}, {other}], after_mode: any")));
    rig.end(first(a, 0), 1);
    assert_eq!([lucky, unlucky].map(|job| rig.state(job)), [JobState::Queued; 2]);
    rig.finish(b);
    rig.end(first(c, 0), 1);
    assert!(rig.is_running(lucky));
    assert_eq!(rig.state(unlucky), JobState::Cancelled);
}

#[test]
fn each_task_follows_its_partner_in_any_order_and_across_a_restart() {
    let mut rig = Rig::new(1);
    let lead = rig.submit("array: 0-3");
    rig.end(first(lead, 3), 0);
    let next = rig.submit(&format!("array: 0-4, after_each: {lead}"));
    assert_eq!(rig.running_tasks(next), [3]);
    assert_eq!(rig.view(next).unstarted_tasks, "0-2,4");
    rig.end(first(lead, 1), 1);
    rig.restart();
    rig.connect("n0");
    rig.end(first(lead, 2), 0);
    assert_eq!(rig.running_tasks(next), [2, 3]);
    assert_eq!(rig.view(next).tasks.unwrap().cancelled, 1);

    // Task 4 has no partner, so it needs the whole job to succeed.
    rig.end(first(lead, 0), 0);
    assert_eq!(rig.running_tasks(next), [0, 2, 3]);
    [0, 2, 3].into_iter().for_each(|task| rig.end(first(next, task), 0));
    assert_eq!(
        rig.view(next).reason,
        "cancelled in 2 of 5 tasks with their partners in job 1, and 3 succeeded"
    );
    assert_eq!(rig.store.jobs_cancelled_for(lead).unwrap(), [next]);

    rig.retry(next).unwrap();
    assert_eq!(rig.state(next), JobState::Cancelled);
    rig.retry(lead).and_then(|()| rig.retry(next)).unwrap();
    assert!(!rig.is_running(next));
    rig.end(lead.task(1).attempt(2), 0);
    assert_eq!(rig.running_tasks(next), [1, 4]);
}

#[test]
fn singletons_of_one_user_and_name_run_one_at_a_time() {
    let mut rig = Rig::new(1);
    let [a, b, c, d] = [(); 4].map(|()| rig.submit("name: x, singleton: true"));
    let others = [("ada", "y"), ("bob", "x")]
        .map(|(user, name)| rig.submit_as(user, &format!("name: {name}, singleton: true")));
    assert!(others.iter().all(|&job| rig.is_running(job)));
    let running =
        |rig: &Rig| Vec::from_iter([a, b, c, d].into_iter().filter(|&it| rig.is_running(it)));
    rig.cancel(b);
    assert_eq!(running(&rig), [a]);
    assert!(rig.view(c).reason.contains("waits for job 1 of the same name"));
    rig.end(first(a, 0), 1);
    rig.retry(a).unwrap();
    assert_eq!(running(&rig), [c]);
    rig.finish(c);
    assert_eq!(running(&rig), [a]);
    rig.finish(a);
    assert_eq!(running(&rig), [d]);
}

#[test]
fn a_user_has_only_so_many_tasks_that_follow_partners() {
    let mut rig = Rig::new(0);
    let lead = rig.submit("array: 0-1");
    let fields = format!("array: 0-9999, after_each: {lead}");
    let first = rig.submit(&fields);
    rig.cancel(first);
    (0..5).for_each(|_| _ = rig.submit(&fields));
    assert!(rig.retry(first).unwrap_err().to_string().contains("50000 tasks in all"));
    rig.submit_as("bob", &fields);
}

#[test]
fn blockers_of_the_first_release_are_still_read() {
    let mut row = serde_json::json!(super::super::model::Job::default());
    row["blockers"] = serde_json::json!({"1": true, "2": false, "3": "start"});
    let job: super::super::model::Job = serde_json::from_str(&row.to_string()).unwrap();
    let expected = serde_json::json!({"1": "success", "2": "end", "3": "start"});
    assert_eq!(serde_json::json!(job.blockers), expected);
}

#[test]
fn tasks_are_paired_even_if_the_scheduler_stops_as_their_job_comes() {
    let mut rig = Rig::new(1);
    let lead = rig.submit("array: 0-1");
    rig.end(first(lead, 0), 1);
    rig.end(first(lead, 1), 0);
    let text = format!("{{command: x, array: 0-1, after_each: {lead}}}");
    let spec = Document::from_bytes("job", text.as_bytes()).unwrap().parse().unwrap();
    let (list, ended) = (vec![Submission { spec, ..Submission::default() }], rig.ended());
    let next = reactor::on_submit(&mut rig.core, "ada", list, &ended).unwrap()[0];
    reactor::on_stop(&mut rig.core);
    rig.store.commit(&Vec::from_iter(rig.core.changed_rows())).unwrap();
    rig.restart();
    rig.connect("n0");
    assert_eq!(rig.running_tasks(next), [1]);
    assert_eq!(rig.view(next).tasks.unwrap().cancelled, 1);
}
