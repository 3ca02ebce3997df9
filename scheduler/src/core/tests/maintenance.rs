use super::*;
use ranq_proto::v1::NodeState;
use serde_json::json;

impl Rig {
    /// With no nodes it is for the pool. The times are seconds from now.
    pub(super) fn plan(&mut self, nodes: &[&str], from: i64, length: u64) -> u64 {
        let request = v1::AddWindowRequest {
            pool: nodes.is_empty().then(|| "default".into()),
            nodes: nodes.iter().map(|name| name.to_string()).collect(),
            starts_at: Some(Time(self.now + 1000 * from).timestamp()),
            length_ms: 1000 * length,
            reason: "cables".into(),
        };
        let id = reactor::on_add_window(&mut self.core, &request).unwrap().id;
        self.settle();
        id
    }

    fn reserver(&self) -> Option<JobId> {
        self.core.tables.jobs.queue().reservation("default").map(|kept| kept.job)
    }

    fn windows(&self) -> Vec<v1::Window> {
        view::maintenance::windows(&self.core.tables, |_| true)
    }
}

#[test]
fn a_window_holds_the_jobs_that_would_run_into_it_and_lets_shorter_ones_pass() {
    let mut rig = Rig::new(2);
    let [endless, brief] = ["cpus: 1", "time_limit: 1m"].map(|fields| rig.submit(fields));
    rig.plan(&[], 600, 60);
    assert_eq!(rig.windows()[0].jobs, [endless.0]);
    let fields = ["nodes: 2, gpus: 4", "time_limit: 10m, grace: 1s", "time_limit: 10m, grace: 0s"];
    let [unlimited, long, short] = fields.map(|fields| rig.submit(fields));
    assert_eq!([unlimited, long, short].map(|job| rig.is_running(job)), [false, false, true]);
    assert_eq!((rig.why(unlimited).wait_cause(), rig.reserver()), (WaitCause::Maintenance, None));
    assert_eq!(
        rig.why(long).reason,
        "it would not end before maintenance window 1 (cables), from 1970-01-01T00:26:40Z to \
         1970-01-01T00:27:40Z; it can start after that, or before with \
         `ranq update 4 --time-limit 8m` or less"
    );
    [endless, brief, short].into_iter().for_each(|job| rig.finish(job));
    rig.pass(602_000);
    assert_eq!(rig.node("n0").state(), NodeState::Drained);
    assert!(rig.why(long).reason.starts_with("its nodes are in maintenance window 1"));
    let test = rig.submit_as(ADMIN, "on_drained: true, on_nodes: [n0]");
    assert!(rig.is_running(test));
    rig.finish(test);
    rig.pass(60_000);
    assert!(rig.is_running(unlimited) && rig.windows().is_empty());
}

#[test]
fn a_job_keeps_no_nodes_that_it_would_get_too_late() {
    let mut rig = Rig::new(2);
    rig.submit("gpus: 4, time_limit: 6m");
    rig.plan(&[], 600, 60);
    let [late, small] = ["nodes: 2, gpus: 4, time_limit: 5m", "gpus: 1, time_limit: 8m"];
    let [late, small] = [late, small].map(|fields| rig.submit(fields));
    assert!(!rig.is_running(late) && rig.is_running(small));
    let why = rig.why(late);
    assert_eq!(why.wait_cause(), WaitCause::Maintenance);
    assert!(why.reason.contains("too late for it to end before maintenance window 1"), "{why:?}");
    let in_time = rig.submit("gpus: 4, time_limit: 1m");
    assert_eq!(rig.why(in_time).wait_cause(), WaitCause::Resources);

    // Behind a job with no limit it may hope, until its own no longer fits.
    let mut rig = Rig::new(2);
    rig.submit("gpus: 4");
    rig.plan(&[], 600, 60);
    let [hopeful, small] = ["nodes: 2, gpus: 4, time_limit: 9m", "gpus: 1, time_limit: 1m"];
    let [hopeful, small] = [hopeful, small].map(|fields| rig.submit(fields));
    assert_eq!((rig.reserver(), rig.is_running(small)), (Some(hopeful), false));
    rig.pass(54_000);
    assert_eq!((rig.reserver(), rig.is_running(small)), (None, true));
}

#[test]
fn a_job_that_a_window_holds_neither_preempts_nor_keeps_its_user_at_a_limit() {
    let mut rig = Rig::new(2);
    rig.set_pool("limits: {gpus: 8}");
    let meek = rig.submit("gpus: 4, time_limit: 5m, preemptible: true, priority: -1");
    rig.plan(&[], 600, 60);
    rig.submit("nodes: 2, gpus: 4");
    rig.submit_as("bob", "nodes: 2, gpus: 4");
    let short = rig.submit("gpus: 1, time_limit: 1m");
    assert!(rig.is_running(short) && rig.held("n0", meek).unwrap().1 < Goal::Stop);
}

#[test]
fn a_time_limit_cannot_grow_into_a_window() {
    let mut rig = Rig::new(1);
    rig.connect_with("n0", GPUS, &[v1::Feature::Signals]);
    let job = rig.submit("time_limit: 1m");
    let window = rig.plan(&["n0"], 600, 60);
    let refusal = rig.update(ADMIN, job, json!({"time_limit": "10m"})).unwrap_err().to_string();
    assert!(refusal.starts_with("a `time_limit` above 9m50s would run into"), "{refusal}");
    rig.update("ada", job, json!({"time_limit": "9m50s"})).unwrap();
    reactor::on_remove_window(&mut rig.core, window).unwrap();
    rig.update("ada", job, json!({"time_limit": "10m"})).unwrap();
}

#[test]
fn a_window_outlasts_a_restart_covers_newcomers_and_undoes_no_other_drain() {
    let mut rig = Rig::new(2);
    rig.plan(&[], 0, 20);
    rig.plan(&["n0"], 10, 20);
    rig.set_pool("labels: {new: file}");
    let change = |rig: &mut Rig, name, change| {
        reactor::on_node_change(&mut rig.core, name, change, "broken".into()).unwrap();
        rig.settle();
    };
    change(&mut rig, "n0", v1::NodeChange::Resume);
    change(&mut rig, "n1", v1::NodeChange::Drain);
    rig.restart();
    reactor::on_join(&mut rig.core, "n2", "default", "n2").unwrap();
    let names = ["n0", "n1", "n2"];
    names.into_iter().for_each(|name| rig.connect(name));
    let mut drained_after = |millis| {
        rig.pass(millis);
        names.map(|name| rig.node(name).state() == NodeState::Drained)
    };
    let seen = [0, 22_000, 10_000].map(&mut drained_after);
    assert_eq!(seen, [[true, true, true], [true, true, false], [false, true, false]]);
}

#[test]
fn a_job_for_all_nodes_gets_them_all_when_a_window_ends() {
    let mut rig = Rig::new(3);
    rig.plan(&[], 0, 10);
    let job = rig.submit("nodes: all");
    // One node is heard from after the window's end, and before the next tick.
    rig.now += 10_000;
    rig.core.set_time(Time(rig.now));
    rig.core.tables.nodes.edit_live("n0").unwrap();
    rig.settle();
    assert_eq!(rig.nodes_of(job), ["n0", "n1", "n2"]);
}

#[test]
fn a_job_at_its_users_limit_lets_others_pass_once_it_no_longer_fits_before_a_window() {
    let mut rig = Rig::new(2);
    rig.set_pool("limits: {gpus: 4}");
    rig.submit("gpus: 1");
    rig.plan(&[], 600, 60);
    let [_, short] = ["gpus: 4, time_limit: 9m", "time_limit: 1m"].map(|it| rig.submit(it));
    rig.pass(48_000);
    assert!(!rig.is_running(short));
    rig.pass(4000);
    assert!(rig.is_running(short));
}

#[test]
fn no_job_is_preempted_for_one_that_its_grace_would_push_into_a_window() {
    // The second window is on the idle node alone, which has to wait for the other.
    for covered in [&[][..], &["n1"]] {
        for (grace, is_stopped) in [("1m", true), ("3m", false)] {
            let mut rig = Rig::new(2);
            let meek =
                rig.submit(&format!("gpus: 4, preemptible: true, priority: -1, grace: {grace}"));
            rig.plan(covered, 600, 60);
            rig.submit("nodes: 2, gpus: 4, time_limit: 8m");
            assert_eq!(rig.held("n0", meek).unwrap().1 == Goal::Stop, is_stopped, "{grace}");
        }
    }
}

#[test]
fn a_window_lists_a_job_whose_time_limit_began_late() {
    let mut rig = Rig::new(1);
    let job = rig.submit("time_limit: 1m, grace: 0s");
    rig.pass(30_000);
    rig.plan(&[], 50, 5);
    assert_eq!(rig.windows()[0].jobs, [job.0]);
    rig.report("n0", job, Phase::Running, None);
    rig.pass(10_000);
    rig.plan(&[], 55, 5);
    assert_eq!(Vec::from_iter(rig.windows().iter().map(|it| it.jobs.len())), [1, 0]);
}
