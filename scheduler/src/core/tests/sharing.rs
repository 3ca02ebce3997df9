//! Who goes next.

use super::*;

const WHOLE: &str = "gpus: 4";

/// Ends whatever runs, again and again, and returns the jobs in the order that they ran.
fn order_of_runs(rig: &mut Rig) -> Vec<JobId> {
    let next = || {
        let id = rig.attempts().into_keys().next()?;
        rig.pass(10_000);
        rig.end(id, 0);
        Some(id.into())
    };
    std::iter::from_fn(next).collect()
}

#[test]
fn users_take_turns_whoever_came_first() {
    let mut rig = Rig::new(1);
    let ada = [(); 4].map(|()| rig.submit(WHOLE));
    let bob = [(); 2].map(|()| rig.submit_as("bob", WHOLE));
    assert_eq!(
        rig.why(ada[3]).details.last().unwrap(),
        "Among the 2 users who wait, ada has 100% of the recent use; the least goes first."
    );
    // Her second job had the node kept for it before he came.
    assert_eq!(order_of_runs(&mut rig), [ada[0], ada[1], bob[0], ada[2], bob[1], ada[3]]);
}

#[test]
fn a_priority_orders_a_users_own_jobs_and_an_admins_orders_all() {
    let mut rig = Rig::new(1);
    let running = rig.submit(WHOLE);
    let bobs = rig.submit_as("bob", WHOLE);
    let [plain, urgent, lifted] =
        ["", "priority: 900", ""].map(|more| rig.submit(&format!("{WHOLE}, {more}")));
    let admin = rig.core.tables.caller(ADMIN).unwrap();
    reactor::on_set_priority(&mut rig.core, lifted, ranq_spec::Priority(1), &admin).unwrap();
    assert_eq!(order_of_runs(&mut rig), [running, lifted, bobs, urgent, plain]);
}

#[test]
fn a_limit_holds_one_user_and_says_so() {
    let mut rig = Rig::new(2);
    rig.set_pool("limits: {gpus: 3}, user_limits: {bob: {gpus: 5}}");
    let [hopeless, first, second] =
        ["gpus: 4", "gpus: 2", "gpus: 2"].map(|fields| rig.submit(fields));
    let bobs = rig.submit_as("bob", WHOLE);
    assert_eq!(
        [hopeless, first, second, bobs].map(|job| rig.is_running(job)),
        [false, true, false, true]
    );
    assert_eq!(rig.why(hopeless).reason, "needs 4 GPUs, but ada's limit in pool default is 3 GPUs");
    assert_eq!(
        rig.why(second).reason,
        "ada holds 2 of a limit of 3 GPUs in pool default, and it needs 2"
    );
    rig.finish(first);
    assert!(rig.is_running(second));
}

#[test]
fn only_a_job_that_ends_in_time_uses_kept_nodes() {
    let mut rig = Rig::new(2);
    rig.submit("gpus: 4, time_limit: 1h, grace: 0s");
    let gang = rig.submit("nodes: 2, gpus: 4");
    let others = ["", "time_limit: 2h", "time_limit: 59m, grace: 2m", "time_limit: 30m"];
    let others = others.map(|limit| rig.submit_as("bob", &format!("gpus: 1, {limit}")));
    assert_eq!(others.map(|job| rig.is_running(job)), [false, false, false, true]);
    assert_eq!(rig.why(gang).estimated_start_at.unwrap().seconds, rig.now / 1000 + 3600);
    assert!(
        rig.why(others[0]).reason.ends_with("1 busy, 1 kept for job 2"),
        "{:?}",
        rig.why(others[0])
    );
}

#[test]
fn small_jobs_leave_whole_nodes_free() {
    let mut rig = Rig::new(3);
    let small = [(); 5].map(|()| rig.submit("gpus: 1"));
    assert_eq!(small.map(|job| rig.nodes_of(job).concat()), ["n0", "n0", "n0", "n0", "n1"]);
}

#[test]
fn a_preemptible_job_gives_way_and_comes_back_at_no_cost() {
    let mut rig = Rig::new(2);
    let victim = rig.submit("gpus: 4, preemptible: true");
    let fixed = rig.submit(WHOLE);
    let stopping = |rig: &Rig| {
        Vec::from_iter(
            rig.attempts()
                .into_iter()
                .filter(|(_, goal)| *goal >= Goal::Stop)
                .map(|(id, _)| JobId::from(id)),
        )
    };
    // Neither another user's own priority, nor a gang that still would not fit, stops it.
    for (user, fields) in
        [("bob", "gpus: 4, priority: 9"), (ADMIN, "nodes: 2, gpus: 4, priority: 9")]
    {
        let job = rig.submit_as(user, fields);
        assert_eq!(stopping(&rig), []);
        reactor::on_cancel(&mut rig.core, job, user);
    }
    let urgent = rig.submit_as(ADMIN, "gpus: 4, priority: 9");
    assert_eq!(stopping(&rig), [victim]);
    rig.finish(victim);
    assert_eq!((rig.state(victim), rig.is_running(urgent)), (JobState::Queued, true));
    rig.finish(fixed);
    rig.finish(victim);
    assert_eq!(rig.state(victim), JobState::Succeeded);
}

#[test]
fn usage_adds_up_and_outlives_a_restart() {
    let mut rig = Rig::new(2);
    let job = rig.submit("gpus: 2, cpus: 2");
    rig.pass(360_000);
    rig.finish(job);
    reactor::on_stop(&mut rig.core);
    rig.settle();
    rig.restart();
    let hours = |user| {
        let usage = view::cluster::usage(
            &rig.core.tables,
            &rig.core.tables.caller(user).unwrap(),
            (Time(0), Time::MAX),
        );
        Vec::from_iter(usage.iter().map(|row| {
            format!(
                "{:?} {:.2} {:.2} {:.2}",
                row.user, row.gpu_hours, row.cpu_hours, row.node_hours
            )
        }))
    };
    assert_eq!(hours(ADMIN), ["None 0.60 1.39 0.10", "Some(\"ada\") 0.20 0.20 0.05"]);
    assert_eq!(hours("bob"), [""; 0]);
}

#[test]
fn an_exclusive_job_is_charged_for_its_whole_nodes() {
    let mut rig = Rig::new(3);
    rig.set_pool("limits: {gpus: 4}");
    let [wide, whole, more] =
        ["nodes: 3, exclusive: true", "exclusive: true", "gpus: 1"].map(|it| rig.submit(it));
    assert_eq!(rig.why(wide).reason, "needs 12 GPUs, but ada's limit in pool default is 4 GPUs");
    let causes = [wide, whole, more].map(|job| rig.view(job).wait_cause());
    assert_eq!(causes, [WaitCause::OverUserLimit, WaitCause::Unspecified, WaitCause::UserLimit]);
    rig.restart();
    ["n0", "n1", "n2"].into_iter().for_each(|node| rig.connect(node));
    assert_eq!((rig.node("n0").gpus_used, rig.is_running(more)), (4, false));
    rig.pass(3_600_000);
    let t = &rig.core.tables;
    let usage = view::cluster::usage(t, &t.caller(ADMIN).unwrap(), (Time(0), Time::MAX));
    assert_eq!(Vec::from_iter(usage.iter().map(|row| row.gpu_hours.round())), [8.0, 4.0]);
}

#[test]
fn under_a_limit_an_exclusive_job_keeps_to_the_nodes_that_it_can_afford() {
    let mut rig = Rig::new(2);
    rig.connect_with("n1", 0, &[]);
    rig.set_pool("limits: {gpus: 2}");
    let [first, second] = ["exclusive: true"; 2].map(|fields| rig.submit(fields));
    assert_eq!(rig.nodes_of(first), ["n1"]);
    assert!(rig.why(second).reason.ends_with("1 busy, 1 too large for ada's limit"));
    rig.finish(first);
    assert_eq!(rig.nodes_of(second), ["n1"]);
}

#[test]
fn small_jobs_do_not_keep_their_users_job_off_the_only_nodes_in_service() {
    let mut rig = Rig::new(3);
    rig.connect_with("n2", 0, &[]);
    rig.core.tables.nodes.edit("n2").unwrap().drained = Some("repair".into());
    rig.set_pool("limits: {gpus: 4}");
    let [small, whole, later] = ["gpus: 1", "exclusive: true", "gpus: 1"].map(|it| rig.submit(it));
    assert!(rig.why(later).reason.starts_with("it is behind job 2"), "{:?}", rig.why(later));
    rig.finish(small);
    assert_eq!([whole, later].map(|job| rig.is_running(job)), [true, false]);
}

#[test]
fn a_small_job_passes_its_users_array_that_waits_for_disk() {
    let mut rig = Rig::new(1);
    reactor::on_room(&mut rig.core, StoreRoom::ForSmallJobs);
    let array = rig.submit("array: 1-200");
    order_of_runs(&mut rig);
    assert_eq!(rig.view(array).wait_cause(), WaitCause::SchedulerDisk);
    let small = rig.submit("");
    assert!(rig.is_running(small));
}
