//! Whether a node is fit for work: its pool's prep and health rules go out, and its results come back.

use super::{Core, Pool, RowKey, SessionId, assignment::command};
use ranq_proto::{
    sha256_hex,
    v1::{CheckScript, HealthRules, NodePrep, NodeStatus, PrepStatus, to_agent::Body},
};

impl Core {
    pub(super) fn send_pool_settings(&mut self, name: &str) {
        let Some(node) = self.state.nodes.get(name) else { return };
        let Some(pool) = self.state.pools.get(&node.pool) else { return };
        let prep = NodePrep {
            revision: format!("{}.{}", pool.prep_revision, node.repreps),
            command: pool.spec.prep.as_ref().map(command),
            time_limit_ms: pool.spec.prep_time_limit.millis(),
            retries: pool.spec.prep_retries,
        };
        let rules = self.rules(pool, node.resets);
        let Some(node) = self.state.nodes.get_mut(name) else { return };
        (node.live.wanted_prep, node.live.wanted_rules) =
            (prep.revision.clone(), rules.revision.clone());
        self.send(name, Body::Prep(prep));
        self.send(name, Body::Rules(Box::new(rules)));
    }

    pub(super) fn resend_pool_settings(&mut self, applies: impl Fn(&ranq_spec::Pool) -> bool) {
        let members =
            self.nodes().filter(|node| self.pool(&node.pool).is_ok_and(|pool| applies(&pool.spec)));
        for node in members.map(|node| node.name.clone()).collect::<Vec<_>>() {
            self.send_pool_settings(&node);
        }
    }

    pub fn prep_reported(&mut self, name: &str, session: SessionId, status: PrepStatus) {
        if let Some(node) = self.attending(name, session) {
            node.live.prep = Some(status);
            self.queue.wake();
            self.tell_of_state(name);
        }
    }

    pub fn status_reported(&mut self, name: &str, session: SessionId, status: NodeStatus) {
        let faults = self.current_faults(status.storage_faults);
        let Some(node) = self.attending(name, session) else { return };
        let storage_changed =
            std::mem::replace(&mut node.live.storage_faults, faults) != node.live.storage_faults;
        (node.live.holds_files, node.live.is_transferring) =
            (status.holds_files, status.is_transferring);
        let has_no_more_files = !status.holds_files && std::mem::take(&mut node.files_until) > 0;
        let hardware = status.hardware.unwrap_or_default();
        let is_news = (hardware.inventory(), &status.findings, &status.warnings)
            != (node.hardware.inventory(), &node.findings, &node.warnings);
        let checks = ranq_proto::v1::Finding::list_checks;
        let (was_failing, failing) = (checks(&node.findings), checks(&status.findings));
        (node.hardware, node.findings, node.warnings) =
            (hardware, status.findings, status.warnings);
        if node.live.judged_by.replace(status.rules_revision) != node.live.judged_by
            || is_news
            || storage_changed
        {
            self.queue.wake();
        }
        if is_news || has_no_more_files {
            self.changed.insert(RowKey::Node(name.to_owned()));
        }
        if failing != was_failing {
            self.note(if failing.is_empty() {
                format!("node {name} passes its checks")
            } else {
                format!("node {name} fails {failing}")
            });
        }
        self.tell_of_state(name);
    }

    fn rules(&self, pool: &Pool, resets: u64) -> HealthRules {
        let ((volumes, images), pool) = (self.pool_provisions(pool), &pool.spec);
        let mounted: Vec<_> =
            volumes.iter().map(|volume| [&volume.storage, &volume.revision]).collect();
        let script = |check: &ranq_spec::Check| CheckScript {
            name: check.name.clone(),
            command: Some(command(&check.command)),
            every_ms: check.every.map(ranq_spec::Duration::millis),
            before_job: check.before.is_some(),
            time_limit_ms: check.time_limit.millis(),
        };
        HealthRules {
            revision: sha256_hex(
                serde_json::json!([pool.expect, pool.roce, pool.checks, resets, mounted])
                    .to_string()
                    .as_bytes(),
            ),
            expected_gpus: pool.expect.gpus,
            expected_fabric_ports: pool.expect.fabric_ports,
            expected_fabric_gbps: pool.expect.fabric_gbps,
            roce: pool.roce,
            scripts: pool.checks.iter().map(script).collect(),
            resets,
            volumes,
            images,
            eviction: pool.eviction.as_ref().map(|watch| ranq_proto::v1::EvictionWatch {
                cloud: watch.cloud.to_string(),
                url: watch.url.clone(),
            }),
        }
    }
}
