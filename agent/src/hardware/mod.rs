//! What this machine has.

pub mod bundle;
pub mod fabric_manager;
mod gpu;
pub mod infiniband;
pub mod load;
pub mod probe;
pub mod topology;

pub use gpu::probe_gpus;
pub use probe::ProbeOptions;

use fabric_manager::FabricManager;
use probe::Reading;
use ranq_proto::v1::{Hardware, HealthRules, RdmaPort};
use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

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
    /// The agent is in a container, which may have been given only some of them.
    pub is_contained: bool,
    /// `None` if there is no NVSwitch for it to set up, or it cannot be seen from here.
    pub fabric_manager: Option<FabricManager>,
}

const NVIDIA: &str = "0x10de";

/// The disk is the one that holds `folder`.
pub async fn inspect(options: &InspectOptions, folder: &Path) -> Hardware {
    let reading = Reading::once(&options.probe).await;
    assemble(fixed_parts(), &scan(&options.sysfs, folder), &reading, &HealthRules::default())
}

pub fn fixed_parts() -> Hardware {
    let sockets = topology::sockets();
    Hardware {
        cpus: sockets.iter().flatten().flatten().count() as u32,
        sockets: sockets.len() as u32,
        memory_bytes: load::memory().map_or(0, |(total, _)| total),
        kernel: version_in("/proc/sys/kernel/osrelease".as_ref()),
        ..Hardware::default()
    }
}

/// Blocks.
pub fn scan(sysfs: &Path, folder: &Path) -> Scan {
    let read = |device: &Path, file| fs::read_to_string(device.join(file)).unwrap_or_default();
    let of_nvidia = Vec::from_iter(nvidia_devices(sysfs));
    let of_class =
        |class| of_nvidia.iter().filter(move |(_, it)| read(it, "class").starts_with(class));
    // One that vfio holds is for a guest, and not for this machine.
    let nvidia_gpus = of_class("0x03")
        .filter(|(_, path)| driver_of(path).is_none_or(|driver| driver != "vfio-pci"))
        .map(|(address, path)| (address.clone(), read(path, "numa_node").trim().parse().ok()));
    let is_contained = sysfs == Path::new("/sys") && is_in_container();
    let has_switches = of_class("0x0680").next().is_some();
    Scan {
        disk: disk_space(folder),
        ports: infiniband::ports(sysfs),
        nvidia_gpus: nvidia_gpus.collect(),
        is_contained,
        fabric_manager: (has_switches && !is_contained).then(FabricManager::now),
    }
}

fn nvidia_devices(sysfs: &Path) -> impl Iterator<Item = (String, PathBuf)> + use<> {
    let vendor = |path: &Path| fs::read_to_string(path.join("vendor")).unwrap_or_default();
    entries(&sysfs.join("bus/pci/devices")).filter(move |(_, path)| vendor(path).trim() == NVIDIA)
}

fn driver_of(device: &Path) -> Option<String> {
    let settings = fs::read_to_string(device.join("uevent")).ok()?;
    settings.lines().find_map(|line| line.strip_prefix("DRIVER=")).map(String::from)
}

fn is_in_container() -> bool {
    ["/.dockerenv", "/run/.containerenv"].iter().any(|mark| Path::new(mark).exists())
        || ["container", "KUBERNETES_SERVICE_HOST"].iter().any(|it| std::env::var_os(it).is_some())
}

fn is_fabric(port: &RdmaPort, rules: &HealthRules) -> bool {
    match &*port.link_layer {
        _ if !rules.ports.is_empty() => {
            rules.ports.contains(&port.device) || rules.ports.contains(&port.name())
        }
        _ if port.manages_switches => false,
        "infiniband" | "efa" => true,
        other => rules.roce && other == "ethernet",
    }
}

pub fn assemble(fixed: Hardware, scan: &Scan, reading: &Reading, rules: &HealthRules) -> Hardware {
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
        port.is_fabric = is_fabric(port, rules);
    }
    hardware
}

fn version_in(file: &Path) -> Option<String> {
    Some(fs::read_to_string(file).ok()?.trim().to_owned()).filter(|version| !version.is_empty())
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
