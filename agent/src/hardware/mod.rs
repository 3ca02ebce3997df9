//! What this machine has.

mod gpu;
pub mod infiniband;
pub mod probe;
pub mod topology;

pub use gpu::probe_gpus;
pub use probe::ProbeOptions;

use probe::{Probe, Reading};
use ranq_proto::v1::{Hardware, RdmaPort};
use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};
use sysinfo::{MemoryRefreshKind, RefreshKind, System};

#[derive(clap::Args, Clone, Debug)]
pub struct InspectOptions {
    /// Read InfiniBand and PCI devices from here instead of /sys
    #[arg(long, value_name = "DIR", default_value = "/sys", hide_default_value = true)]
    pub(crate) sysfs: PathBuf,
    #[command(flatten)]
    pub(crate) probe: ProbeOptions,
}

/// All but what the GPU driver knows.
#[derive(Default)]
pub struct Scan {
    pub disk: Option<(u64, u64)>,
    pub ports: Vec<RdmaPort>,
    /// By PCI address, with their NUMA nodes. They show here with or without a driver.
    pub nvidia_gpus: BTreeMap<String, Option<u32>>,
}

/// The disk is the one that holds `folder`.
pub async fn inspect(options: &InspectOptions, folder: &Path) -> Hardware {
    let reading = match Probe::start(&options.probe) {
        Ok(mut probe) => probe.read().await,
        Err(error) => Reading::failed(error),
    };
    assemble(fixed_parts(), &scan(&options.sysfs, folder), &reading, false)
}

pub fn fixed_parts() -> Hardware {
    let sockets = topology::sockets();
    let memory = RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram());
    Hardware {
        cpus: sockets.iter().flatten().flatten().count() as u32,
        sockets: sockets.len() as u32,
        memory_bytes: System::new_with_specifics(memory).map_or(0, |system| system.total_memory()),
        ..Hardware::default()
    }
}

/// Blocks.
pub fn scan(sysfs: &Path, folder: &Path) -> Scan {
    let gpu = |(address, path): (String, PathBuf)| {
        let read = |file: &str| fs::read_to_string(path.join(file)).unwrap_or_default();
        let is_gpu = read("vendor").trim() == "0x10de" && read("class").starts_with("0x03");
        is_gpu.then(|| (address, read("numa_node").trim().parse().ok()))
    };
    let nvidia_gpus = entries(&sysfs.join("bus/pci/devices")).filter_map(gpu).collect();
    Scan { disk: disk_space(folder), ports: infiniband::ports(sysfs), nvidia_gpus }
}

pub fn assemble(fixed: Hardware, scan: &Scan, reading: &Reading, roce: bool) -> Hardware {
    let mut hardware = Hardware {
        disk_bytes: scan.disk.map(|(total, _)| total),
        disk_free_bytes: scan.disk.map(|(_, free)| free),
        gpus: reading.gpus.clone(),
        gpu_driver: reading.driver.clone(),
        infiniband: scan.ports.clone(),
        problems: reading.driver_error.iter().chain(&reading.unreadable).cloned().collect(),
        ..fixed
    };
    for gpu in &mut hardware.gpus {
        gpu.numa_node = scan.nvidia_gpus.get(gpu.pci_address()).copied().flatten();
    }
    for port in &mut hardware.infiniband {
        port.is_fabric = port.link_layer == "infiniband" || (roce && port.link_layer == "ethernet");
    }
    hardware
}

fn entries(folder: &Path) -> impl Iterator<Item = (String, PathBuf)> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| (entry.file_name().to_string_lossy().into_owned(), entry.path()))
}

/// Total and free bytes. Only that one file system is asked, since another may be hung.
pub fn disk_space(folder: &Path) -> Option<(u64, u64)> {
    let disk = nix::sys::statvfs::statvfs(folder).ok()?;
    let bytes = |blocks: u64| blocks.saturating_mul(disk.fragment_size());
    Some((bytes(disk.blocks()), bytes(disk.blocks_available()))).filter(|(total, _)| *total > 0)
}
