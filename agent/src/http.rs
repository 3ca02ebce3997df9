//! The agent's metrics and probes. They read only what is already known, and the kernel's own
//! counts of CPU time and memory, so nothing can delay them.

use crate::{
    hardware::load,
    health::{Health, Prep},
};
use axum::{Router, extract::State, http::StatusCode, routing::get};
use ranq_monitor::Sheet;
use ranq_proto::v1::{Gpu, RdmaPort};
use std::{collections::BTreeSet, sync::Arc};
use tokio::sync::watch;

#[derive(Clone)]
pub struct Sources {
    pub health: Arc<Health>,
    pub connected: watch::Receiver<bool>,
    pub is_drained: watch::Receiver<Option<bool>>,
    pub attempts: watch::Receiver<usize>,
}

pub fn routes(sources: Sources) -> Router {
    Router::new()
        .route("/metrics", get(metrics))
        .route("/readyz", get(readiness))
        .with_state(sources)
}

impl Sources {
    /// A word for each reason why the node is not fit for work.
    fn obstacles(&self) -> BTreeSet<String> {
        let view = self.health.latest();
        let is_starting =
            *self.health.prep.borrow() != Prep::Passed || view.rules_revision.is_empty();
        let own = [(!*self.connected.borrow(), "disconnected"), (is_starting, "unprepared")];
        let own = own.into_iter().filter(|(holds, _)| *holds).map(|(_, word)| word.to_owned());
        own.chain(view.findings.iter().map(|finding| finding.check.clone())).collect()
    }
}

async fn readiness(State(sources): State<Sources>) -> (StatusCode, String) {
    match Vec::from_iter(sources.obstacles()).join(" ") {
        words if words.is_empty() => (StatusCode::OK, "ok\n".into()),
        words => (StatusCode::SERVICE_UNAVAILABLE, words + "\n"),
    }
}

async fn metrics(State(sources): State<Sources>) -> Sheet {
    let (mut sheet, view) = (Sheet::default(), sources.health.latest());
    sheet.add(
        "ranq_agent_info",
        "The agent's version.",
        &[("version", env!("CARGO_PKG_VERSION"))],
        1.0,
    );
    sheet.flag(
        "ranq_agent_connected",
        "1 while it has a connection to the scheduler.",
        &[],
        *sources.connected.borrow(),
    );
    sheet.flag(
        "ranq_agent_ready",
        "1 while it is connected, prepared and healthy.",
        &[],
        sources.obstacles().is_empty(),
    );
    let help = "1 while its node is drained, as the scheduler last said.";
    sheet.flag("ranq_agent_drained", help, &[], *sources.is_drained.borrow());
    sheet.add("ranq_agent_jobs", "Jobs on this node.", &[], *sources.attempts.borrow() as f64);
    for check in view.findings.iter().map(|finding| &*finding.check).collect::<BTreeSet<_>>() {
        sheet.add(
            "ranq_agent_check_failing",
            "1 for each check that is failing.",
            &[("check", check)],
            1.0,
        );
    }
    for ((uuid, xid), times) in &view.xids {
        let labels = [("gpu", uuid.as_str()), ("xid", &xid.to_string())];
        sheet.add(
            "ranq_gpu_xids_total",
            "Xid events since the agent started.",
            &labels,
            *times as f64,
        );
    }
    add_load(&mut sheet);
    if let Some(hardware) = &view.hardware {
        sheet.add(
            "ranq_agent_disk_size_bytes",
            "The size of the disk for jobs.",
            &[],
            float(hardware.disk_bytes),
        );
        sheet.add(
            "ranq_agent_disk_free_bytes",
            "Free space on the disk for jobs.",
            &[],
            float(hardware.disk_free_bytes),
        );
        hardware.gpus.iter().for_each(|gpu| add_gpu(&mut sheet, gpu, hardware.gpu_driver()));
        hardware.infiniband.iter().for_each(|port| add_port(&mut sheet, port));
    }
    sheet
}

fn float(value: Option<u64>) -> Option<f64> {
    value.map(|value| value as f64)
}

fn add_load(sheet: &mut Sheet) {
    for (mode, seconds) in load::cpu_seconds() {
        let help = "The time of all the machine's CPUs, by what they did.";
        sheet.add("ranq_agent_cpu_seconds_total", help, &[("mode", mode)], seconds);
    }
    let (size, available) = load::memory().unzip();
    sheet.add("ranq_agent_memory_size_bytes", "The machine's memory.", &[], float(size));
    let help = "The memory that programs could still get without swapping.";
    sheet.add("ranq_agent_memory_available_bytes", help, &[], float(available));
}

fn add_gpu(sheet: &mut Sheet, gpu: &Gpu, driver: &str) {
    let (id, now) = (("gpu", &*gpu.uuid), gpu.readings.clone().unwrap_or_default());
    let minor = gpu.minor.map(|minor| minor.to_string()).unwrap_or_default();
    let about = [
        id,
        ("model", gpu.name()),
        ("minor", &minor),
        ("pci", gpu.pci_address()),
        ("driver", driver),
    ];
    sheet.add("ranq_gpu_info", "What the GPU is.", &about, 1.0);
    for (name, help, value) in [
        (
            "ranq_gpu_utilization_ratio",
            "The share of time in which a kernel ran.",
            now.utilization_ratio,
        ),
        ("ranq_gpu_memory_size_bytes", "GPU memory in all.", float(gpu.memory_bytes)),
        ("ranq_gpu_memory_used_bytes", "GPU memory in use.", float(now.memory_used_bytes)),
        (
            "ranq_gpu_temperature_celsius",
            "The chip's temperature.",
            now.temperature_celsius.map(f64::from),
        ),
        ("ranq_gpu_power_watts", "Power drawn.", now.power_watts),
        (
            "ranq_gpu_row_remap_pending",
            "1 while a remapping waits for a reset.",
            now.row_remap_pending.map(f64::from),
        ),
        (
            "ranq_gpu_row_remap_failed",
            "1 if a remapping has failed.",
            now.row_remap_failed.map(f64::from),
        ),
    ] {
        sheet.add(name, help, &[id], value);
    }
    for (kind, errors, rows) in [
        ("corrected", now.ecc_corrected, now.rows_remapped_corrected),
        ("uncorrected", now.ecc_uncorrected, now.rows_remapped_uncorrected),
    ] {
        sheet.add(
            "ranq_gpu_ecc_errors_total",
            "ECC errors since the driver was loaded.",
            &[id, ("kind", kind)],
            float(errors),
        );
        sheet.add(
            "ranq_gpu_remapped_rows_total",
            "Memory rows remapped, by the kind of error.",
            &[id, ("kind", kind)],
            float(rows),
        );
    }
    for (reason, &holds) in &now.throttling {
        sheet.flag(
            "ranq_gpu_throttled",
            "1 while this lowers its clock.",
            &[id, ("reason", reason)],
            holds,
        );
    }
}

fn add_port(sheet: &mut Sheet, port: &RdmaPort) {
    let name = port.name();
    let id = ("port", &*name);
    sheet.add(
        "ranq_rdma_port_info",
        "What the port is.",
        &[id, ("link_layer", &port.link_layer), ("fabric", &port.is_fabric.to_string())],
        1.0,
    );
    sheet.flag(
        "ranq_rdma_port_active",
        "1 while it is active.",
        &[id],
        (port.state != "unknown").then(|| port.is_active()),
    );
    sheet.add(
        "ranq_rdma_port_rate_bytes_per_second",
        "Its link's rate.",
        &[id],
        port.rate_gbps.map(|rate| rate * 1e9 / 8.0),
    );
    for (counter, &value) in &port.counters {
        match counter.as_str() {
            "port_xmit_data" => {
                sheet.add("ranq_rdma_port_sent_bytes_total", "Data sent.", &[id], value as f64)
            }
            "port_rcv_data" => sheet.add(
                "ranq_rdma_port_received_bytes_total",
                "Data received.",
                &[id],
                value as f64,
            ),
            other => sheet.add(
                "ranq_rdma_port_events_total",
                "Its other counters, by their sysfs names.",
                &[id, ("event", other)],
                value as f64,
            ),
        }
    }
}
