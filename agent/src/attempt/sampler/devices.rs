//! An attempt's GPUs and ports, as the health checks last saw them. So no driver can hang it.

use super::Counter;
use crate::health::View;
use ranq_proto::v1::{Assignment, GpuUse, RdmaPort, Readings};

pub struct Devices {
    gpus: Vec<String>,
    ports: Vec<String>,
    sent: Counter,
    received: Counter,
}

impl Devices {
    pub fn of(assignment: &Assignment) -> Self {
        let ports = assignment.fabric.iter().flat_map(|fabric| &fabric.ports);
        Self {
            gpus: assignment.gpus.clone(),
            ports: ports.map(RdmaPort::name).collect(),
            sent: Counter::default(),
            received: Counter::default(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.gpus.is_empty() && self.ports.is_empty()
    }

    pub fn read(&mut self, view: &View) -> (Readings, Vec<GpuUse>) {
        let Some(hardware) = &view.hardware else { return Default::default() };
        let gpu_use = |uuid: &String| {
            let offered = hardware.offered_gpus().find(|gpu| gpu.uuid == uuid);
            // A MIG instance has no readings of its own.
            let whole = offered.as_ref().map(|gpu| gpu.parent).filter(|gpu| gpu.uuid == *uuid);
            let readings = whole.and_then(|gpu| gpu.readings.as_ref());
            GpuUse {
                uuid: uuid.clone(),
                utilization_ratio: readings.and_then(|it| it.utilization_ratio),
                memory_used_bytes: readings.and_then(|it| it.memory_used_bytes),
                memory_bytes: offered.and_then(|gpu| gpu.memory_bytes),
            }
        };
        let gpus: Vec<_> = self.gpus.iter().map(gpu_use).collect();
        let of_gpu = |gpu: &GpuUse| Readings {
            gpu_utilization_ratio: gpu.utilization_ratio,
            gpu_memory_bytes: gpu.memory_used_bytes,
            ..Readings::default()
        };
        let rate = |counter: &mut Counter, name: &str| {
            let ports = hardware.infiniband.iter().filter(|port| self.ports.contains(&port.name()));
            let totals = ports.filter_map(|port| port.counters.get(name).copied());
            counter.rate(totals.reduce(u64::saturating_add)?, view.scanned_at_ms)
        };
        let readings = Readings {
            fabric_sent_bytes_per_second: rate(&mut self.sent, "port_xmit_data"),
            fabric_received_bytes_per_second: rate(&mut self.received, "port_rcv_data"),
            ..Readings::total(&gpus.iter().map(of_gpu).collect::<Vec<_>>()).unwrap_or_default()
        };
        (readings, gpus)
    }
}
