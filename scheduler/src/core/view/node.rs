//! A node as users see it, and its pool's settings as its agent gets them.

use super::assignment::command;
use crate::core::{
    model::{Extension, Node, NodeRollout, Pool, Step, Time},
    policy::provisions,
    tables::Tables,
};
use ranq_proto::{
    sha256_hex,
    v1::{self, CheckScript, EvictionWatch, HealthRules, NodePrep, NodeState, PrepState},
};
use std::collections::BTreeSet;

/// Between the runs of a `before: job` check that fails its trial.
const TRIAL_GAP_MS: u64 = 10_000;

pub fn whole(node: &Node) -> v1::Node {
    let is_missed = node.live.has_connected && !node.is_connected();
    let kept = (node.files_until == Time::MAX && node.live.held.is_empty()).then(|| {
        format!(
            "it may have files that were never collected; `ranq node discard {}` gives them up",
            node.name
        )
    });
    v1::Node {
        name: node.name.clone(),
        pool: node.pool.clone(),
        state: node.state().into(),
        reason: reason(node),
        drained: node.drain().is_some(),
        drain_reason: drain_reason(node),
        is_unverified: node.unverified.is_some(),
        has_failed_verify: node.has_failed_verify(),
        awaits_resume: node.drained.is_some(),
        address: node.address.clone(),
        agent_version: node.agent_version.clone(),
        hardware: Some(node.hardware.clone()),
        cpus_used: node.cpus_used(),
        gpus_used: node.gpus_used(),
        labels: node.live.labels.clone(),
        memory_used_bytes: node.grants().map(|grant| grant.memory_bytes).sum(),
        jobs: Vec::from_iter(BTreeSet::from_iter(node.live.held.keys().map(|id| id.job))),
        warnings: node.warnings.iter().cloned().chain(kept).collect(),
        findings: node.findings.clone(),
        storage_faults: node.live.storage_faults.clone(),
        last_heard_at: is_missed.then(|| node.live.last_heard.timestamp()),
    }
}

fn drain_reason(node: &Node) -> String {
    node.drain().map(|drain| drain.to_string()).unwrap_or_default()
}

/// Why the node is in its state.
fn reason(node: &Node) -> String {
    if let Some(why) = &node.revoked {
        return format!("shut out: {why}");
    }
    if let Some((_, doing)) = node.power_state() {
        let trouble = node.power.as_ref().and_then(|machine| machine.trouble.as_deref());
        let parts = [Some(doing), trouble];
        return Vec::from_iter(parts.into_iter().flatten().filter(|it| !it.is_empty())).join("; ");
    }
    match (node.state(), node.current_prep().filter(|prep| prep.state() != PrepState::Passed)) {
        (NodeState::Starting, _) if node.is_connected() && !node.live.waiting_for.is_empty() => {
            format!("waiting for {}", node.live.waiting_for)
        }
        (NodeState::Starting, _) => "connecting, and checking its health".into(),
        (NodeState::Lost, _) => {
            format!("{}{}", node.live.why_lost, extension_remark(node).unwrap_or_default())
        }
        (NodeState::Unverified, _) if let Some(standing) = &node.unverified => standing.to_string(),
        (NodeState::Drained, _) => drain_reason(node),
        _ if let Some((why, _)) = &node.set_aside => why.clone(),
        (_, Some(prep)) => prep.detail.clone(),
        (NodeState::Preparing, None) if node.step() == Some(Step::Waiting) => {
            "the pool's new settings wait for this node's jobs to end".into()
        }
        (NodeState::Preparing, None) if node.step() == Some(Step::Checking) => {
            "running the pool's checks".into()
        }
        (NodeState::Preparing, None) => "the pool's prep is due".into(),
        _ => Vec::from_iter(node.faults().map(|finding| &*finding.detail)).join("; "),
    }
}

/// It follows the words that say that the node is lost.
pub(super) fn extension_remark(node: &Node) -> Option<String> {
    match &node.live.extension {
        Extension::Granted(why) if !node.live.held.is_empty() => {
            Some(format!("; it gets one more lease, since {why}"))
        }
        _ => None,
    }
}

pub fn prep(pool: &Pool, node: &Node) -> NodePrep {
    let file = pool.file_of(node);
    NodePrep {
        revision: format!("{}.{}", pool.prep_revision, node.repreps),
        command: file.prep.as_ref().map(command),
        time_limit_ms: file.prep_time_limit.millis(),
        retries: file.prep_retries,
    }
}

pub fn rules(t: &Tables, pool: &Pool, node: &Node) -> HealthRules {
    let ((volumes, images), eviction) =
        (provisions::of_pool(t, pool, node), pool.spec.eviction.as_ref());
    let (pool, NodeRollout { trials, tries_job_checks, .. }) = (pool.file_of(node), &node.rollout);
    let mounted = Vec::from_iter(volumes.iter().map(|it| [&it.storage, &it.revision, &it.folder]));
    let is_on_trial = |check: &ranq_spec::Check| *tries_job_checks && check.is_only_before_jobs();
    let trial = (trials, pool.checks.iter().any(is_on_trial));
    let inputs = serde_json::json!([
        pool.expect,
        pool.roce,
        pool.ports,
        pool.checks,
        node.resets,
        mounted,
        trial
    ]);
    // Any agent runs a check that has `every` before it calls itself judged.
    let script = |check: &ranq_spec::Check| CheckScript {
        name: check.name.clone(),
        command: Some(command(&check.command)),
        every_ms: check
            .every
            .map(ranq_spec::Duration::millis)
            .or(is_on_trial(check).then_some(TRIAL_GAP_MS)),
        before_job: check.before.is_some(),
        time_limit_ms: check.time_limit.millis(),
        is_on_trial: is_on_trial(check),
    };
    let listed = BTreeSet::from_iter(&pool.ports);
    HealthRules {
        revision: sha256_hex(inputs.to_string().as_bytes()),
        expected_gpus: pool.expect.gpus,
        expected_fabric_ports: pool.expect.fabric_ports.max(listed.len() as u32),
        expected_fabric_gbps: pool.expect.fabric_gbps,
        roce: pool.roce,
        ports: pool.ports.clone(),
        scripts: pool.checks.iter().map(script).collect(),
        resets: node.resets,
        volumes,
        images,
        eviction: eviction
            .map(|it| EvictionWatch { cloud: it.cloud.to_string(), url: it.url.clone() }),
    }
}
