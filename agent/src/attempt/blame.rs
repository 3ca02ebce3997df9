//! What the node's health means for one attempt.

use crate::health::{Check, View, xid};
use ranq_proto::{
    count,
    v1::{Assignment, Finding, RdmaPort},
};
use std::{collections::BTreeMap, sync::Arc};

#[derive(Clone)]
pub struct Blame {
    job: u64,
    started_ms: u64,
    gpus: Vec<String>,
    /// None for a job on one node, which does not need them.
    ports: Vec<String>,
    xids_before: BTreeMap<(String, u64), u64>,
}

impl Blame {
    pub fn new(assignment: &Assignment, view: Arc<View>) -> Self {
        let fabric = assignment.fabric.iter().filter(|_| assignment.node_count() > 1);
        Self {
            job: assignment.id.unwrap_or_default().job,
            started_ms: crate::clock::boot_ms(),
            gpus: assignment.gpus.clone(),
            ports: fabric.flat_map(|fabric| &fabric.ports).map(RdmaPort::name).collect(),
            xids_before: view.xids.clone(),
        }
    }

    pub fn uses_devices(&self) -> bool {
        !self.gpus.is_empty() || !self.ports.is_empty()
    }

    /// Whether it has this GPU, or a MIG instance of it.
    fn has_gpu(&self, view: &View, uuid: &String) -> bool {
        let mut offered = view.hardware.iter().flat_map(|hardware| hardware.offered_gpus());
        self.gpus.contains(uuid)
            || offered.any(|gpu| gpu.parent.uuid == *uuid && self.gpus.contains(gpu.uuid))
    }

    fn broken<'a>(&self, view: &'a View) -> Option<&'a Finding> {
        let is_ours = |device: &String| self.has_gpu(view, device) || self.ports.contains(device);
        view.findings.iter().find(|finding| finding.broken.iter().any(is_ours))
    }

    /// The failing check that bears on it the most.
    pub fn finding<'a>(&self, view: &'a View) -> Option<&'a Finding> {
        let is_suspect = |finding: &&Finding| match Check::of(finding) {
            Some(Check::GpuDriver | Check::GpuSwitches) => !self.gpus.is_empty(),
            Some(Check::FabricDown | Check::FabricFlapping) => !self.ports.is_empty(),
            // These bear on a job only if they name one of its own devices.
            Some(
                Check::GpuMissing
                | Check::GpuLost
                | Check::GpuXid
                | Check::GpuEcc
                | Check::GpuRowRemap,
            ) => false,
            // A full disk is an excuse only if another job has filled it.
            Some(Check::FabricSlow | Check::Unkillable | Check::DiskFull) => false,
            Some(Check::Eviction) => view.eviction().is_some(),
            Some(Check::ScanHung | Check::StateFolder) | None => true,
        };
        self.broken(view).or(view.findings.iter().find(is_suspect))
    }

    /// Why it cannot go on. Completes "node NAME ...".
    pub fn fault(&self, view: &View) -> Option<String> {
        Some(format!("broke: {}", self.broken(view)?.detail))
    }

    /// What may explain a failure that has already happened.
    pub fn excuse(&self, view: &View) -> Option<String> {
        let unhealthy = |it: &Finding| format!("was unhealthy when the job failed: {}", it.detail);
        let filler = view.filler.filter(|it| it.job != self.job && it.at_ms >= self.started_ms);
        let filled = filler.map(|it| format!("had a full disk when the job failed: {it}"));
        self.fault(view).or_else(|| self.finding(view).map(unhealthy)).or(filled)
    }

    pub fn notes(&self, view: &View) -> Vec<String> {
        let note = |(key @ (uuid, xid), now): (&(String, u64), &u64)| {
            let times = now.saturating_sub(self.xids_before.get(key).copied().unwrap_or(0));
            (times > 0 && self.has_gpu(view, uuid)).then(|| {
                format!("{uuid} reported {} {}", xid::describe(*xid), count(times, "time"))
            })
        };
        view.xids.iter().filter_map(note).collect()
    }
}
