use super::*;
use ranq_proto::v1::{NodeChange, NodeState};

pub(super) const SWITCHED: &str = "start: [up, '{node}'], stop: [down, '{node}']";
const MADE: &str = "create: [make, '{node}'], delete: [unmake, '{node}']";
const IDLE_MS: i64 = 60_000;

impl Rig {
    fn powered(more: &str) -> Self {
        let mut rig = Self::new(0);
        rig.set_pool(&format!("power: {{nodes: 'n[0-4]', idle: 1m, time_limit: 2m, {more}}}"));
        rig
    }

    fn ordered(&self) -> Vec<String> {
        let mut lines: Vec<_> = self.commands.iter().map(|order| order.words.join(" ")).collect();
        lines.sort();
        lines
    }

    fn answer(&mut self, failure: Option<&str>) -> Vec<PowerCommand> {
        let commands = std::mem::take(&mut self.commands);
        for order in &commands {
            reactor::on_power_result(
                &mut self.core,
                &order.node,
                order.verb,
                failure.map(String::from),
            );
        }
        self.settle();
        commands
    }

    /// i64 passes in a cloud that does as it is told.
    pub(super) fn obey_for(&mut self, millis: i64) {
        for _ in 0..millis / 2000 {
            self.pass(2000);
            for order in self
                .answer(None)
                .iter()
                .filter(|order| [PowerVerb::Start, PowerVerb::Create].contains(&order.verb))
            {
                reactor::on_join(&mut self.core, &order.node, "default", &order.node).unwrap();
                self.connect(&order.node);
            }
        }
    }

    pub(super) fn nodes_on(&self) -> usize {
        self.core.tables.nodes.iter().filter(|node| node.state() != NodeState::Off).count()
    }
}

#[test]
fn queued_work_starts_just_enough_nodes_and_idle_ones_stop() {
    let mut rig = Rig::powered(&format!("min: 1, max: 4, {SWITCHED}"));
    rig.obey_for(10_000);
    assert_eq!(rig.nodes_on(), 1);
    let hopeless = ["gpus: 5", "nodes: 5"].map(|fields| rig.submit(fields));
    assert!(rig.why(hopeless[1]).reason.ends_with("but pool default may have only 4 on"));
    rig.submit("array: 1-5, gpus: 2");
    rig.obey_for(3 * IDLE_MS);
    assert_eq!((rig.nodes_on(), rig.attempts().len()), (3, 5));
    let many = rig.submit("array: 1-100, gpus: 2");
    rig.obey_for(10_000);
    assert_eq!(rig.nodes_on(), 4);

    reactor::on_cancel(&mut rig.core, many, "ada");
    rig.attempts().into_keys().for_each(|id| rig.end(id, 0));
    rig.obey_for(IDLE_MS - 4000);
    assert_eq!(rig.nodes_on(), 4);
    rig.obey_for(10_000);
    assert_eq!(rig.nodes_on(), 1);
}

#[test]
fn a_node_is_off_only_once_its_stop_has_passed() {
    let mut rig = Rig::powered(SWITCHED);
    let job = rig.submit("");
    rig.obey_for(4000);
    rig.finish(job);
    rig.pass(IDLE_MS + 4000);
    for failures in 1..=2 {
        assert_eq!(rig.ordered(), ["down n0"]);
        rig.answer(Some("exited with code 1: no route"));
        rig.restart();
        rig.connect("n0");
        let reason = rig.node("n0").reason;
        assert!(reason.contains(&format!("no route (failure {failures})")), "{reason}");
        assert_eq!((rig.nodes_on(), rig.commands.len()), (1, 0));
        rig.pass(6000);
    }
    // This one is cut short, and run again.
    rig.restart();
    rig.obey_for(2000);
    assert_eq!((rig.nodes_on(), rig.node("n0").reason), (0, String::new()));
}

#[test]
fn a_node_that_arrives_for_a_cancelled_job_is_stopped() {
    let mut rig = Rig::powered(SWITCHED);
    let job = rig.submit("");
    rig.pass(10_000);
    reactor::on_cancel(&mut rig.core, job, "ada");
    assert_eq!(rig.ordered(), ["up n0"]);
    rig.obey_for(4000);
    assert_eq!(rig.node("n0").state(), NodeState::Ready);
    rig.obey_for(IDLE_MS + 4000);
    assert_eq!(rig.nodes_on(), 0);
}

#[test]
fn a_node_that_fails_to_start_or_never_arrives_is_replaced_and_stopped() {
    let mut rig = Rig::powered(SWITCHED);
    let job = rig.submit("");
    rig.pass(2000);
    rig.answer(Some("exited with code 1: quota"));
    assert!(rig.node("n0").reason.contains("its start command exited with code 1: quota"));
    rig.pass(2000);
    let silent = rig.answer(None).remove(0).node;
    rig.pass(122_000);
    assert!(rig.node(&silent).reason.contains("did not connect within 2m"));
    assert!(rig.ordered().contains(&format!("down {silent}")));
    rig.obey_for(2 * IDLE_MS);
    assert_eq!((rig.is_running(job), rig.nodes_on()), (true, 1));
}

#[test]
fn a_vm_that_is_booting_is_not_forgotten() {
    let mut rig = Rig::powered(SWITCHED);
    reactor::on_resize_pool(&mut rig.core, "default", Some(1)).unwrap();
    rig.pass(2000);
    rig.answer(None);
    let (without, admin) = (
        ranq_spec::Pool { name: "default".into(), ..Default::default() },
        rig.core.tables.caller(ADMIN).unwrap(),
    );
    let refusal =
        reactor::on_apply_pool(&mut rig.core, without.clone(), &admin).unwrap_err().to_string();
    assert!(refusal.contains("n0, whose VM may be on"), "{refusal}");
    reactor::on_resize_pool(&mut rig.core, "default", Some(0)).unwrap();
    rig.pass(2000);
    assert_eq!(rig.ordered(), ["down n0"]);
    rig.answer(None);
    reactor::on_apply_pool(&mut rig.core, without, &admin).unwrap();
}

#[test]
fn a_size_set_by_hand_holds_and_cuts_no_job_short() {
    let mut rig = Rig::powered(MADE);
    reactor::on_resize_pool(&mut rig.core, "default", Some(3)).unwrap();
    rig.obey_for(3 * IDLE_MS);
    assert_eq!(rig.nodes_on(), 3);
    let job = rig.submit("");
    reactor::on_resize_pool(&mut rig.core, "default", Some(0)).unwrap();
    rig.obey_for(10_000);
    assert_eq!((rig.is_running(job), rig.nodes_on()), (true, 1));
    rig.finish(job);
    rig.pass(2000);
    assert_eq!(rig.ordered(), ["unmake n0"]);
}

#[test]
fn no_node_is_started_for_a_job_that_waits_for_disk() {
    let mut rig = Rig::powered(SWITCHED);
    rig.submit("");
    reactor::on_room(&mut rig.core, StoreRoom::None);
    rig.obey_for(2 * IDLE_MS);
    assert_eq!(rig.nodes_on(), 0);
}

#[test]
fn the_node_that_is_started_is_one_that_the_users_limit_allows() {
    let mut rig = Rig::new(0);
    rig.set_pool(&format!("limits: {{gpus: 2}}, power: {{nodes: 'n[0-1]', idle: 1m, {SWITCHED}}}"));
    reactor::on_resize_pool(&mut rig.core, "default", Some(2)).unwrap();
    rig.obey_for(4000);
    rig.connect_with("n1", 2, &[]);
    reactor::on_resize_pool(&mut rig.core, "default", None).unwrap();
    rig.obey_for(3 * IDLE_MS);
    assert_eq!(rig.nodes_on(), 0);
    rig.submit("exclusive: true");
    rig.pass(2000);
    assert_eq!(rig.ordered(), ["up n1"]);
}

#[test]
fn no_vm_starts_for_a_job_that_a_window_holds_or_that_its_pool_no_longer_admits() {
    let mut rig = Rig::powered(SWITCHED);
    rig.plan(&[], 300, 20);
    // The second would fit, but for the time that a VM may take to start.
    let jobs = ["gpus: 1", "time_limit: 4m"].map(|fields| rig.submit(fields));
    rig.obey_for(318_000);
    assert_eq!(jobs.map(|job| rig.view(job).wait_cause()), [WaitCause::Maintenance; 2]);
    assert_eq!(rig.nodes_on(), 0);
    rig.obey_for(10_000);
    assert_eq!(jobs.map(|job| rig.is_running(job)), [true; 2]);

    let mut rig = Rig::powered(SWITCHED);
    rig.submit("gpus: 1");
    rig.set_pool(&format!("users: [], power: {{nodes: 'n[0-4]', {SWITCHED}}}"));
    rig.obey_for(10_000);
    assert_eq!(rig.nodes_on(), 0);
}

#[test]
fn a_vm_that_is_revoked_or_has_failed_its_tests_stays_off_and_is_not_counted() {
    let mut rig = Rig::new(0);
    rig.set_pool(&format!(
        "verify_new_nodes: true, power: {{nodes: 'n[0-2]', min: 3, idle: 1m, {SWITCHED}}}"
    ));
    rig.obey_for(4000);
    for (name, change) in
        [("n0", NodeChange::Admit), ("n1", NodeChange::Reject), ("n2", NodeChange::Admit)]
    {
        reactor::on_node_change(&mut rig.core, name, change, "slow".into()).unwrap();
    }
    reactor::on_revoke_node(&mut rig.core, "n0", "stolen".into()).unwrap();
    rig.pass(3 * IDLE_MS);
    assert_eq!(rig.ordered(), ["down n0", "down n1"]);
    rig.answer(None);
    let [all, pair] = ["nodes: all", "nodes: 2"].map(|fields| rig.submit(fields));
    assert_eq!(rig.nodes_of(all), ["n2"]);
    for name in ["n0", "n1"] {
        assert_eq!(reactor::on_transfer_wanted(&mut rig.core, Some(name), "", None), None);
    }
    rig.pass(3 * IDLE_MS);
    assert!(rig.ordered().is_empty(), "{:?}", rig.ordered());
    assert!(rig.view(pair).reason.contains("1 left off"), "{}", rig.view(pair).reason);
}

#[test]
fn a_revoked_vm_is_deleted_and_one_new_one_takes_its_name() {
    let mut rig = Rig::new(0);
    rig.set_pool(&format!("power: {{nodes: n0, min: 1, idle: 1m, {MADE}}}"));
    rig.obey_for(4000);
    reactor::on_revoke_node(&mut rig.core, "n0", "stolen".into()).unwrap();
    for (millis, order) in [(3 * IDLE_MS, "unmake n0"), (4000, "make n0")] {
        rig.pass(millis);
        assert_eq!(rig.ordered(), [order]);
        rig.answer(None);
    }
    assert!(!rig.core.tables.node("n0").unwrap().has_barred_vm());
    reactor::on_join(&mut rig.core, "n0", "default", "another key").unwrap();
    rig.connect("n0");
    assert_eq!(rig.node("n0").state(), NodeState::Ready);
}

#[test]
fn a_deleted_vm_does_not_hold_up_a_new_ca_and_a_stopped_one_does() {
    for (commands, retired) in [(MADE, Some(0)), (SWITCHED, None)] {
        let mut rig = Rig::powered(commands);
        let job = rig.submit("");
        rig.obey_for(4000);
        rig.rotate_ca();
        rig.finish(job);
        rig.obey_for(2 * IDLE_MS);
        assert_eq!(reactor::on_retire_ca(&mut rig.core, false).ok(), retired);
        assert_eq!(rig.core.tables.node("n0").unwrap().is_on_old_ca, retired.is_none());
    }
}
