use super::*;
use ranq_proto::v1::{Lease, Synced, Welcome};

fn id(job: u64) -> AttemptId {
    AttemptId { job, task: 0, number: 1 }
}

/// A whole connection: the snapshot, then a lease. Returns the actions in short form.
fn session(
    reconciler: &mut Reconciler,
    epoch: u64,
    jobs: &[u64],
) -> Result<Vec<String>, &'static str> {
    let assign = |&job: &u64| {
        let assignment = Some(Assignment { id: Some(id(job)), ..Assignment::default() });
        Body::Assign(Assign { assignment, ..Assign::default() }.into())
    };
    let welcome = Body::Welcome(Welcome { incarnation: "a".into(), epoch, heartbeat_ms: 1 });
    let ending = [
        Body::Synced(Synced::default()),
        Body::Lease(Lease { sent_at_ms: 100, duration_ms: epoch, is_drained: false }),
    ];
    reconciler.connected();
    let mut actions = Vec::new();
    for (sequence, body) in
        (1..).zip([welcome].into_iter().chain(jobs.iter().map(assign)).chain(ending))
    {
        actions.extend(reconciler.hear(ToAgent { sequence, body: Some(body) })?);
    }
    let short = |action| match action {
        Action::Run(assignment, _) => Some(format!("run {}", assignment.id?.job)),
        Action::Update(id, orders) => {
            Some(format!("lease {} until {}", id.job, orders.lease_until_ms))
        }
        Action::Retire(id) => Some(format!("retire {}", id.job)),
        Action::Report(report) => Some(format!("report {}", report.id?.job)),
        _ => None,
    };
    Ok(actions.into_iter().filter_map(short).collect())
}

#[test]
fn a_superseded_attempt_is_retired_first_and_gets_no_new_lease() {
    let mut reconciler = Reconciler::new("", vec![id(1), id(2)], BTreeMap::new());
    assert_eq!(
        session(&mut reconciler, 1, &[2]).unwrap(),
        ["retire 1", "run 2", "lease 2 until 101"]
    );
    assert_eq!(
        session(&mut reconciler, 2, &[3]).unwrap(),
        ["retire 2", "run 3", "lease 3 until 102"]
    );
}

#[test]
fn a_reconnect_repeats_reports_and_starts_nothing_twice() {
    let mut reconciler = Reconciler::default();
    session(&mut reconciler, 1, &[1]).unwrap();
    assert_eq!(reconciler.reported(Report { id: Some(id(1)), ..Report::default() }).len(), 1);
    assert_eq!(reconciler.reported(Report { id: Some(id(9)), ..Report::default() }), []);
    assert_eq!(session(&mut reconciler, 1, &[1]).unwrap(), ["report 1", "lease 1 until 101"]);
}

#[test]
fn a_damaged_list_of_peers_is_refused_and_starts_nothing() {
    let mut reconciler = Reconciler::default();
    session(&mut reconciler, 1, &[]).unwrap();
    let assign = Assign { peers: vec![0xff].into(), ..Assign::default() };
    let heard = reconciler.hear(ToAgent { sequence: 4, body: Some(Body::Assign(assign.into())) });
    assert!(heard.unwrap_err().contains("damaged"));
    assert_eq!(reconciler.attempts(), 0);
}

#[test]
fn a_signal_outlasts_the_next_goal_and_is_news_only_once() {
    let mut reconciler = Reconciler::default();
    session(&mut reconciler, 1, &[1]).unwrap();
    let signals = vec![NumberedSignal { number: 1, signal: None }];
    let bare = Advance { id: Some(id(1)), ..Advance::default() };
    let signal = Advance { signals: signals.clone(), ..bare.clone() };
    let longer = Advance { time_limit_ms: Some(9), ..bare.clone() };
    let stop = Advance { goal: Goal::Stop.into(), ..bare };
    let mut heard = Vec::new();
    for (sequence, advance) in (5..).zip([signal.clone(), signal, stop, longer]) {
        let message = ToAgent { sequence, body: Some(Body::Advance(advance)) };
        heard.extend(reconciler.hear(message).unwrap());
    }
    heard.retain(|action| matches!(action, Action::Change(..)));
    let change =
        |time_limit_ms| Action::Change(id(1), Changes { signals: signals.clone(), time_limit_ms });
    assert_eq!(heard, [change(None), change(Some(9))]);
}

#[test]
fn an_older_leader_or_a_gap_is_refused() {
    let mut reconciler = Reconciler::default();
    session(&mut reconciler, 5, &[1]).unwrap();
    assert!(reconciler.hear(ToAgent { sequence: 99, body: Some(Body::Release(id(1))) }).is_err());
    assert!(session(&mut reconciler, 4, &[]).is_err());
    assert_eq!(reconciler.attempts(), 1);
}

fn task(task: u32) -> AttemptId {
    AttemptId { job: 1, task, number: 1 }
}

fn in_range(index: u32) -> Body {
    let (id, range) = (Some(task(index)), Some(task(0)));
    let assignment = Some(Assignment { id, range, ..Assignment::default() });
    Body::Assign(Assign { assignment, ..Assign::default() }.into())
}

fn done(index: u32) -> Report {
    Report { id: Some(task(index)), phase: Phase::Done.into(), ..Report::default() }
}

fn by_task(actions: Vec<Action>) -> String {
    let short = |action| match action {
        Action::Run(assignment, _) => Some(format!("run {}", assignment.id?.task)),
        Action::Report(report) => Some(format!("report {}", report.id?.task)),
        Action::GiveBack(id) => Some(format!("back {}", id.task)),
        Action::Retire(id) => Some(format!("retire {}", id.task)),
        _ => None,
    };
    Vec::from_iter(actions.into_iter().filter_map(short)).join(", ")
}

fn tell(reconciler: &mut Reconciler, bodies: impl IntoIterator<Item = Body>) -> String {
    let hear = |body| {
        reconciler.hear(ToAgent { sequence: reconciler.sequence + 1, body: Some(body) }).unwrap()
    };
    by_task(bodies.into_iter().flat_map(hear).collect())
}

fn with_range(length: u32) -> Reconciler {
    let mut reconciler = Reconciler::default();
    assert_eq!(tell(&mut reconciler, (0..length).map(in_range)), "run 0");
    reconciler
}

#[test]
fn a_range_runs_in_order_and_is_reported_at_its_end() {
    let mut reconciler = with_range(3);
    let heard = [0, 1, 2].map(|index| by_task(reconciler.reported(done(index))));
    assert_eq!(heard, ["run 1", "run 2", "report 0, report 1, report 2"]);
}

#[test]
fn a_failure_or_a_revocation_gives_the_rest_of_a_range_back() {
    let failed = Report { failure: Some(Default::default()), ..done(0) };
    assert_eq!(by_task(with_range(3).reported(failed)), "report 0, back 1, back 2");
    let mut reconciler = with_range(3);
    reconciler.reported(done(0));
    assert_eq!(tell(&mut reconciler, [Body::Revoke(task(0))]), "report 0, back 2");
    assert_eq!(by_task(reconciler.reported(done(1))), "report 1");
}

#[test]
fn a_node_that_is_cut_off_starts_no_more_of_a_range() {
    let mut reconciler = with_range(2);
    reconciler.disconnected();
    assert_eq!(by_task(reconciler.reported(done(0))), "report 0");
}

#[test]
fn a_new_agent_reports_what_has_passed_adopts_what_runs_and_gives_back_the_rest() {
    let after_boot = |boot_id| {
        let passed = [0, 1].map(|index| (task(index), done(index)));
        let mut reconciler = Reconciler::new(boot_id, vec![task(2)], passed.into());
        reconciler.connected();
        tell(&mut reconciler, (1..4).map(in_range).chain([Body::Synced(Synced::default())]))
    };
    assert_eq!(after_boot(""), "retire 0, report 1, back 3, run 2");
    // Their runners fail them, since any may have started before the reboot.
    assert_eq!(after_boot("later"), "retire 0, run 1, run 2, run 3");
}
