//! What this machine has.

mod gpu;
mod infiniband;
pub mod topology;

pub use gpu::{ProbeOptions, probe_gpus};

use ranq_proto::v1::Hardware;
use std::path::{Path, PathBuf};
use sysinfo::{DiskRefreshKind, Disks, MemoryRefreshKind, RefreshKind, System};

#[derive(clap::Args, Debug)]
pub struct InspectOptions {
    /// Read InfiniBand devices from here instead of /sys
    #[arg(long, value_name = "DIR", default_value = "/sys", hide_default_value = true)]
    sysfs: PathBuf,
    #[command(flatten)]
    probe: ProbeOptions,
}

/// The disk is the one that holds `folder`.
pub async fn inspect(options: &InspectOptions, folder: &Path) -> Hardware {
    let sockets = topology::sockets();
    let memory = RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram());
    let disk = disk_space(folder);
    Hardware {
        cpus: sockets.iter().flatten().flatten().count() as u32,
        sockets: sockets.len() as u32,
        memory_bytes: System::new_with_specifics(memory).map_or(0, |system| system.total_memory()),
        disk_bytes: disk.map(|(total, _)| total),
        disk_free_bytes: disk.map(|(_, free)| free),
        infiniband: infiniband::ports(&options.sysfs),
        ..gpu::from_child(&options.probe).await
    }
}

pub fn has_rdma() -> bool {
    std::fs::read_dir("/sys/class/infiniband").is_ok_and(|mut devices| devices.next().is_some())
}

/// Total and free bytes. Only that one file system is asked, since another may be hung.
pub fn disk_space(folder: &Path) -> Option<(u64, u64)> {
    let folder = folder.canonicalize().ok()?;
    let mut disks = Disks::new_with_refreshed_list_specifics(DiskRefreshKind::nothing()).ok()?;
    let above = disks.iter_mut().filter(|disk| folder.starts_with(disk.mount_point()));
    let disk = above.max_by_key(|disk| disk.mount_point().as_os_str().len())?;
    disk.refresh_specifics(DiskRefreshKind::nothing().with_storage());
    Some((disk.total_space(), disk.available_space())).filter(|(total, _)| *total > 0)
}
