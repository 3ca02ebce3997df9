//! Nodes that run preps and checks, and reboot. A prep or a check whose command is `bad` fails on every node.

use super::*;
use ranq_proto::v1::{EventKind, Finding, HealthRules, NodeChange, NodePrep};

pub const MINUTE: i64 = 60_000;

/// What a node does with its pool's settings.
#[derive(Default)]
pub struct Behaviour {
    /// Its prep does not end.
    pub is_slow: bool,
    /// It fails every prep.
    pub is_odd: bool,
    /// It fails a built-in check.
    pub is_broken: bool,
    pub boots: u32,
    pub lacks_reboot_command: bool,
    pub is_told_to_reboot: bool,
    prep: NodePrep,
    /// The scripts that it has begun.
    pub preps: Vec<String>,
}

impl Behaviour {
    pub fn prepare(&mut self, prep: NodePrep) -> PrepStatus {
        let script = prep.command.as_ref().map(|command| command.script.clone());
        if (&prep.revision, &prep.command) != (&self.prep.revision, &self.prep.command) {
            self.preps.extend(script.clone());
        }
        let state = match script {
            Some(_) if self.is_slow => PrepState::Running,
            Some(script) if script == "bad" || self.is_odd => PrepState::Failed,
            _ => PrepState::Passed,
        };
        self.prep = prep;
        let detail = if state == PrepState::Failed { "its prep failed" } else { "" };
        PrepStatus {
            revision: self.prep.revision.clone(),
            state: state.into(),
            detail: detail.into(),
        }
    }

    /// Like a real agent, it runs only the checks that have `every`.
    pub fn findings(&self, rules: &HealthRules) -> Vec<Finding> {
        let run = rules.scripts.iter().filter(|script| script.every_ms.is_some());
        let failing = run.filter(|it| it.command.as_ref().is_some_and(|it| it.script == "bad"));
        let failing = failing.map(|script| format!("script:{}", script.name));
        let unmounted = rules.volumes.iter().filter(|volume| volume.storage.contains("/bad"));
        let others = unmounted.map(|_| "storage").chain(self.is_broken.then_some("gpu_xid"));
        let finding =
            |check: String| Finding { detail: check.clone(), check, ..Finding::default() };
        failing.chain(others.map(String::from)).map(finding).collect()
    }
}

impl Rig {
    pub(super) fn behaviour(&mut self, node: &str) -> &mut Behaviour {
        &mut self.agents.get_mut(node).unwrap().behaviour
    }

    /// Until the nodes have answered all that they can.
    pub(super) fn roll(&mut self) {
        (0..16).for_each(|_| self.settle());
    }

    pub(super) fn change(&mut self, fields: &str) {
        self.set_pool(fields);
        self.roll();
    }

    pub(super) fn reconnect(&mut self, node: &str) {
        self.disconnect(node);
        self.connect(node);
        self.roll();
    }

    pub(super) fn pool(&self) -> v1::Pool {
        let t = &self.core.tables;
        view::cluster::pool(t, &t.pools["default"], &self.caller(ADMIN))
    }

    pub(super) fn with_prep(&self, script: &str) -> Vec<&str> {
        let has = |agent: &Agent| agent.behaviour.preps.iter().any(|it| it == script);
        self.agents.iter().filter(|(_, agent)| has(agent)).map(|(name, _)| &**name).collect()
    }

    pub(super) fn ready(&self) -> u32 {
        self.pool().nodes_ready
    }

    pub(super) fn drain(&mut self, node: &str) {
        reactor::on_node_change(&mut self.core, node, NodeChange::Drain, "bad fan".into()).unwrap();
        self.roll();
    }

    pub(super) fn resume(&mut self) {
        reactor::on_resume_rollouts(&mut self.core, "default").unwrap();
        self.roll();
    }

    pub(super) fn reboot_all(&mut self) -> Result<Vec<String>, Refusal> {
        let names = Vec::from_iter(self.agents.keys().cloned());
        reactor::on_reboot(&mut self.core, &names).inspect(|_| self.roll())
    }

    pub(super) fn told_to_reboot(&self) -> Vec<String> {
        let told = self.agents.iter().filter(|(_, agent)| agent.behaviour.is_told_to_reboot);
        told.map(|(name, _)| name.clone()).collect()
    }

    pub(super) fn boot(&mut self, node: &str) {
        let behaviour = self.behaviour(node);
        (behaviour.boots, behaviour.is_told_to_reboot) = (behaviour.boots + 1, false);
        self.reconnect(node);
    }

    pub(super) fn told(&self, kind: EventKind) -> Vec<v1::Event> {
        let filter = crate::store::EventFilter { limit: 1000, ..Default::default() };
        self.store.events(&filter).unwrap().into_iter().filter(|it| it.kind() == kind).collect()
    }

    pub(super) fn add_folder(&mut self, name: &str) {
        let text = format!("{{name: {name}, source: /{name}}}");
        let spec = Document::from_bytes("storage", text.as_bytes()).unwrap().parse().unwrap();
        let storage = crate::core::model::Storage { spec, key: None, revision: name.into() };
        reactor::on_add_storage(&mut self.core, storage).unwrap();
    }
}
