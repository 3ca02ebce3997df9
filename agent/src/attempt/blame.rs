//! What the node's health means for one attempt.

use crate::health::{View, xid};
use ranq_proto::{
    count,
    v1::{Assignment, RdmaPort},
};
use std::{collections::BTreeMap, sync::Arc};

#[derive(Clone)]
pub struct Blame {
    /// Its GPUs, or the parents of its MIG instances.
    gpus: Vec<String>,
    /// None for a job on one node, which does not need them.
    ports: Vec<String>,
    xids_before: BTreeMap<(String, u64), u64>,
}

impl Blame {
    pub fn new(assignment: &Assignment, view: Arc<View>) -> Self {
        let offered = view.hardware.iter().flat_map(|hardware| hardware.offered_gpus());
        let parents = offered
            .filter(|gpu| assignment.gpus.contains(gpu.uuid))
            .map(|gpu| gpu.parent.uuid.clone());
        let fabric = assignment.fabric.iter().filter(|_| assignment.members.len() > 1);
        Self {
            gpus: parents.chain(assignment.gpus.clone()).collect(),
            ports: fabric.flat_map(|fabric| &fabric.ports).map(RdmaPort::name).collect(),
            xids_before: view.xids.clone(),
        }
    }

    pub fn uses_devices(&self) -> bool {
        !self.gpus.is_empty() || !self.ports.is_empty()
    }

    /// Why it cannot go on. Completes "node NAME ...".
    pub fn fault(&self, view: &View) -> Option<String> {
        let is_ours = |device: &String| self.gpus.contains(device) || self.ports.contains(device);
        let finding = view.findings.iter().find(|finding| finding.broken.iter().any(is_ours))?;
        Some(format!("broke: {}", finding.detail))
    }

    /// What may explain a failure that has already happened.
    pub fn excuse(&self, view: &View) -> Option<String> {
        let suspect = view.findings.iter().find(|finding| match finding.check.split('_').next() {
            Some("gpu") => !self.gpus.is_empty() && finding.check == "gpu_driver",
            Some("fabric") => !self.ports.is_empty() && finding.check != "fabric_slow",
            _ => finding.check != "unkillable",
        });
        self.fault(view)
            .or_else(|| Some(format!("was unhealthy when the job failed: {}", suspect?.detail)))
    }

    pub fn notes(&self, view: &View) -> Vec<String> {
        let note = |(key @ (uuid, xid), now): (&(String, u64), &u64)| {
            let times = now.saturating_sub(self.xids_before.get(key).copied().unwrap_or(0));
            (times > 0 && self.gpus.contains(uuid)).then(|| {
                format!("{uuid} reported {} {}", xid::describe(*xid), count(times, "time"))
            })
        };
        view.xids.iter().filter_map(note).collect()
    }
}
