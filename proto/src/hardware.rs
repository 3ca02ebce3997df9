//! What follows from a node's hardware, for the scheduler, the agent and the client alike.

use crate::{
    count,
    v1::{Finding, Gpu, Hardware, PartitionKey, RdmaPort},
};

const DEFAULT_PARTITION: u32 = 0x7fff;
/// EFA has no partitions, and can talk to no other fabric. No real key is this large.
const EFA_PARTITION: u32 = 1 << 16;

/// A GPU or a MIG instance: what a job can be given.
pub struct Offered<'a> {
    pub uuid: &'a String,
    pub memory_bytes: Option<u64>,
    pub parent: &'a Gpu,
}

impl Finding {
    /// The check that fails while a node's VM is about to go, which is no fault of the node's.
    pub const EVICTION: &str = "eviction";

    /// The checks' names, as logs and events give them.
    pub fn list_checks(findings: &[Self]) -> String {
        findings.iter().map(|finding| &*finding.check).collect::<Vec<_>>().join(", ")
    }
}

impl Hardware {
    pub fn offered_gpus(&self) -> impl Iterator<Item = Offered<'_>> {
        self.gpus.iter().flat_map(|parent| {
            let whole = (!parent.mig_enabled).then_some((&parent.uuid, parent.memory_bytes));
            let instances = parent.mig_instances.iter().map(|mig| (&mig.uuid, mig.memory_bytes));
            whole.into_iter().chain(instances).map(move |(uuid, memory_bytes)| Offered {
                uuid,
                memory_bytes,
                parent,
            })
        })
    }

    pub fn active_fabric_ports(&self) -> impl Iterator<Item = &RdmaPort> {
        self.infiniband.iter().filter(|port| port.is_fabric && port.is_active())
    }

    /// Without the values that change all the time.
    pub fn inventory(&self) -> Self {
        let mut inventory = Self { disk_free_bytes: None, ..self.clone() };
        inventory.gpus.iter_mut().for_each(|gpu| gpu.readings = None);
        inventory.infiniband.iter_mut().for_each(|port| port.counters.clear());
        inventory
    }

    /// Labelled lines for a person to read.
    pub fn facts(&self) -> Vec<(&'static str, String)> {
        let mut facts = vec![
            ("cpus", format!("{} on {}", self.cpus, count(self.sockets, "socket"))),
            ("memory", size(Some(self.memory_bytes))),
            ("disk", format!("{} free of {}", size(self.disk_free_bytes), size(self.disk_bytes))),
        ];
        facts.extend(self.kernel.iter().map(|release| ("kernel", release.clone())));
        facts.extend(self.gpu_driver.iter().map(|version| ("driver", version.clone())));
        facts.extend(self.gpus.is_empty().then(|| ("gpu", "none".into())));
        for gpu in &self.gpus {
            facts.push(("gpu", gpu.describe()));
            facts.extend(
                gpu.mig_instances
                    .iter()
                    .map(|mig| ("  mig", format!("{}, {}", mig.uuid, size(mig.memory_bytes)))),
            );
        }
        facts.extend(self.infiniband.is_empty().then(|| ("rdma", "none".into())));
        facts.extend(self.infiniband.iter().map(|port| ("rdma", port.describe())));
        facts.extend(self.problems.iter().map(|problem| ("problem", problem.clone())));
        facts
    }
}

fn size(bytes: Option<u64>) -> String {
    bytes.map_or("unknown".into(), |bytes| bytesize::ByteSize(bytes).to_string())
}

fn known(parts: impl IntoIterator<Item = Option<String>>) -> String {
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

impl Gpu {
    fn describe(&self) -> String {
        let readings = self.readings.clone().unwrap_or_default();
        known([
            Some(self.uuid.clone()),
            self.name.clone(),
            self.memory_bytes.map(|bytes| size(Some(bytes))),
            self.minor.map(|minor| format!("/dev/nvidia{minor}")),
            self.mig_enabled.then(|| "MIG on".into()),
            readings.utilization_ratio.map(|ratio| format!("{:.0}% busy", ratio * 100.0)),
            readings.temperature_celsius.map(|degrees| format!("{degrees} C")),
            readings.power_watts.map(|watts| format!("{watts:.0} W")),
            self.fault.clone(),
        ])
    }
}

impl RdmaPort {
    /// `DEVICE:PORT`, as NCCL and UCX write it.
    pub fn name(&self) -> String {
        format!("{}:{}", self.device, self.port)
    }

    pub fn is_active(&self) -> bool {
        self.state == "active"
    }

    /// AWS's Elastic Fabric Adapter.
    pub fn is_efa(&self) -> bool {
        self.link_layer == "efa"
    }

    /// The largest key wins: a full membership over a limited one, and so on Azure the tenant's.
    pub fn partition_key(&self) -> Option<PartitionKey> {
        self.partition_keys.iter().copied().rev().max_by_key(|slot| slot.key)
    }

    /// Two ports can talk only if this is equal. RoCE has no partitions, and gets 0.
    pub fn partition(&self) -> u32 {
        match self.partition_key() {
            _ if self.is_efa() => EFA_PARTITION,
            _ if self.link_layer != "infiniband" => 0,
            slot => slot.map_or(DEFAULT_PARTITION, |slot| slot.key & 0x7fff),
        }
    }

    fn describe(&self) -> String {
        known([
            Some(self.name()),
            Some(self.link_layer.clone()),
            Some(self.state.clone()),
            self.rate_gbps.map(|rate| format!("{rate} Gb/s")),
            self.partition_key().map(|slot| format!("partition {:#06x}", slot.key)),
            self.firmware.as_ref().map(|version| format!("firmware {version}")),
            self.manages_switches.then(|| "only for the NVSwitches".into()),
        ])
    }
}
