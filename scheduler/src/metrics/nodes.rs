//! Each node's state, and what jobs hold of it.

use crate::{core::model::Node, engine::Engine};
use ranq_monitor::Sheet;
use ranq_proto::{Offered, v1::NodeState, word};
use std::collections::BTreeSet;
use tonic::Status;

const STATES: [NodeState; 8] = [
    NodeState::Starting,
    NodeState::Preparing,
    NodeState::Ready,
    NodeState::Drained,
    NodeState::Unhealthy,
    NodeState::Lost,
    NodeState::Off,
    NodeState::Unverified,
];

pub struct Census {
    name: String,
    pool: String,
    state: NodeState,
    is_drained: bool,
    is_stuck_unverified: bool,
    failing: BTreeSet<String>,
    /// Each is a metric's name, its help and its value.
    amounts: [(&'static str, &'static str, u64); 6],
    held_gpus: Vec<HeldGpu>,
}

struct HeldGpu {
    gpu: String,
    mig: Option<String>,
    job: u64,
}

pub async fn count(engine: &Engine) -> Result<Vec<Census>, Status> {
    let names = engine.call(|state| Ok(state.tables().nodes.names_where(|_| true))).await?;
    let found =
        engine.map(names, |state, name| Ok(state.tables().nodes.find(name).map(Census::of)));
    Ok(found.await?.into_iter().flatten().collect())
}

impl Census {
    fn of(node: &Node) -> Self {
        let held = |offered: Offered| {
            let mut grants = node.live.held.iter().filter(|(_, grant)| !grant.is_freed);
            let (id, _) = grants.find(|(_, it)| it.exclusive || it.gpus.contains(offered.uuid))?;
            let gpu = offered.parent.uuid.clone();
            Some(HeldGpu {
                mig: (*offered.uuid != gpu).then(|| offered.uuid.clone()),
                gpu,
                job: id.job,
            })
        };
        let memory_used = node.grants().map(|grant| grant.memory_bytes).sum();
        Self {
            name: node.name.clone(),
            pool: node.pool.clone(),
            state: node.state(),
            is_drained: node.drain().is_some(),
            is_stuck_unverified: node.is_stuck_unverified(),
            failing: node.findings.iter().map(|finding| finding.check.clone()).collect(),
            amounts: [
                ("ranq_node_cpus", "CPUs offered.", node.hardware.cpus.into()),
                ("ranq_node_cpus_allocated", "CPUs given to jobs.", node.cpus_used().into()),
                ("ranq_node_gpus", "GPUs and MIG instances offered.", node.gpu_count().into()),
                ("ranq_node_gpus_allocated", "GPUs given to jobs.", node.gpus_used().into()),
                ("ranq_node_memory_bytes", "Memory offered.", node.hardware.memory_bytes),
                ("ranq_node_memory_allocated_bytes", "Memory given to jobs.", memory_used),
            ],
            held_gpus: node.hardware.offered_gpus().filter_map(held).collect(),
        }
    }

    pub fn describe(&self, sheet: &mut Sheet) {
        let (node, pool) = (("node", &*self.name), ("pool", &*self.pool));
        for state in STATES {
            let (help, word) = ("1 for the state that the node is in.", word(state));
            sheet.flag(
                "ranq_node_state",
                help,
                &[node, pool, ("state", &word)],
                self.state == state,
            );
        }
        let help = "1 while it is drained, whatever its state.";
        sheet.flag("ranq_node_drained", help, &[node, pool], self.is_drained);
        if self.is_stuck_unverified {
            let help = "1 for a new node that failed its tests, or had no result three times.";
            sheet.add("ranq_node_verify_failed", help, &[node, pool], 1.0);
        }
        for check in &self.failing {
            let help = "1 for each check that failed at the node's last report.";
            sheet.add("ranq_node_check_failing", help, &[node, pool, ("check", check)], 1.0);
        }
        for (name, help, amount) in self.amounts {
            sheet.add(name, help, &[node, pool], amount as f64);
        }
        for HeldGpu { gpu, mig, job } in &self.held_gpus {
            // Prometheus has a label `job` of its own.
            let job = job.to_string();
            let mut labels = vec![node, pool, ("gpu", gpu), ("job_id", &job)];
            labels.extend(mig.as_deref().map(|mig| ("mig", mig)));
            sheet.add("ranq_gpu_job_info", "The job that holds the GPU.", &labels, 1.0);
        }
    }
}
