use super::*;
use crate::core::policy::storage;
use serde_json::json;

const GIB: u64 = 1 << 30;

#[test]
fn a_job_without_limits_gets_its_pools() {
    let mut rig = Rig::new(4);
    rig.set_pool("default_time_limit: 1h, max_time_limit: 2h, default_memory: 10G");
    for (fields, minutes, memory) in [
        ("", 60, Some(10)),
        ("gpus: 2, time_limit: 2h", 120, Some(40)),
        ("cpus: 8", 60, Some(64)),
        ("cpus: 2, memory: 1G", 60, Some(1)),
        ("cpus: 2, memory_per_cpu: 1G", 60, Some(2)),
        ("exclusive: true", 60, None),
    ] {
        let job = rig.submit(fields);
        let (given, _) = rig.held(&rig.nodes_of(job)[0], job).unwrap();
        let limits = (given.time_limit_ms, given.memory_limit_bytes);
        assert_eq!(limits, (Some(minutes * 60_000), memory.map(|it| it * GIB)), "{fields}");
        rig.finish(job);
    }
}

#[test]
fn the_default_memory_is_set_aside_on_the_node() {
    let mut rig = Rig::new(1);
    rig.set_pool("default_memory: 30G");
    let jobs = [""; 3].map(|fields| rig.submit(fields));
    assert_eq!(jobs.map(|job| rig.is_running(job)), [true, true, false]);
    rig.update("ada", jobs[2], json!({"memory": "4G"})).unwrap();
    assert_eq!(rig.node("n0").memory_used_bytes, 64 * GIB);
}

#[test]
fn a_user_who_is_taken_off_a_pool_starts_nothing_more_and_holds_up_no_one() {
    let mut rig = Rig::new(2);
    let cancelled = rig.submit("hold: true");
    rig.cancel(cancelled);
    let [running, queued] = ["gpus: 4", "nodes: 2, gpus: 4"].map(|fields| rig.submit(fields));
    let behind = rig.submit_as("ada", "gpus: 1");
    rig.set_pool("users: [bob]");
    assert_eq!([queued, behind].map(|it| rig.view(it).wait_cause()), [WaitCause::NotAllowed; 2]);
    assert!(
        rig.is_running(running) && rig.core.tables.jobs.queue().reservation("default").is_none()
    );
    let others = ["bob", ADMIN].map(|user| rig.submit_as(user, "gpus: 1"));
    assert_eq!(others.map(|job| rig.is_running(job)), [true; 2]);
    assert!(matches!(rig.submit_list("ada", &[""]), Err(Refusal::Forbidden(_))));
    assert!(matches!(rig.retry(cancelled), Err(Refusal::Forbidden(_))));
    others.into_iter().chain([running]).for_each(|job| rig.finish(job));
    assert!(!rig.is_running(queued));
    rig.set_pool("users: [bob, ada]");
    assert!(rig.is_running(queued));
}

#[test]
fn a_new_user_inherits_no_pool_from_a_removed_one_of_that_name() {
    let mut rig = Rig::new(1);
    rig.set_pool("users: [ada], user_limits: {ada: {gpus: 64}}");
    let admin = rig.caller(ADMIN);
    reactor::on_remove_user(&mut rig.core, "ada", &admin).unwrap();
    reactor::on_add_user(&mut rig.core, "ada", false, None).unwrap();
    rig.settle();
    rig.restart();
    assert!(matches!(rig.submit_list("ada", &[""]), Err(Refusal::Forbidden(_))));
    assert!(rig.core.tables.pool("default").unwrap().spec.user_limits.is_empty());
}

#[test]
fn a_transfer_neither_uses_nor_wakes_the_nodes_of_a_pool_that_is_closed_to_its_user() {
    let mut rig = Rig::new(1);
    rig.set_pool("users: [bob], power: {nodes: n1, start: ['{node}'], stop: ['{node}']}");
    let gateways = |pool, user| storage::gateways(&rig.core.tables, "data", pool, user, &[]);
    let users = [Some("ada"), Some("bob"), Some(ADMIN), None];
    assert_eq!(users.map(|user| gateways("", user).unwrap().len()), [0, 1, 1, 1]);
    assert!(matches!(gateways("default", Some("ada")), Err(Refusal::Forbidden(_))));
    let wakes = |user| reactor::on_transfer_wanted(&mut rig.core, None, "", user).is_some();
    assert_eq!(users.map(wakes), [false, true, true, true]);
}

#[test]
fn usage_counts_just_the_days_that_are_asked_for_over_more_than_a_year() {
    const DAY: i64 = 86_400_000;
    let mut rig = Rig::new(1);
    rig.submit("gpus: 1");
    rig.core.set_time(Time(420 * DAY));
    reactor::on_usage_wanted(&mut rig.core);
    let hours = |first, last| {
        let days = (Time(first * DAY), Time(last * DAY));
        let rows = view::cluster::usage(&rig.core.tables, &rig.caller("ada"), days);
        rows.first().map(|row| row.gpu_hours.round())
    };
    assert_eq!([hours(31, 58), hours(59, 59), hours(0, 19)], [Some(28.0 * 24.0), Some(24.0), None]);
}
