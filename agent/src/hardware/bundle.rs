//! What ranq reads of a machine, in one file that can be replayed on another.
//!
//! It takes only the files that are named here, so that no secret can come along.

use super::{
    InspectOptions, assemble, entries, fabric_manager::FabricManager, fixed_parts, infiniband,
    nvidia_devices, probe::Reading, scan,
};
use anyhow::{Context, Result};
use cap_std::fs::Dir;
use ranq_proto::v1::{Hardware, HealthRules};
use serde::{Deserialize, Serialize};
use std::{collections::BTreeMap, fs, path::Path};

const PCI_FILES: [&str; 4] = ["vendor", "class", "numa_node", "uevent"];
const PORT_FILES: [&str; 4] = ["state", "phys_state", "link_layer", "rate"];

#[derive(Serialize, Deserialize)]
struct Bundle {
    ranq: String,
    kernel: String,
    /// By their paths within sysfs.
    sysfs: BTreeMap<String, String>,
    nvml: Reading,
    fabric_manager: Option<FabricManager>,
    /// What the ranq that captured it made of all that.
    hardware: Hardware,
}

/// Returns what `inspect` would.
pub async fn capture(options: &InspectOptions, folder: &Path, file: &Path) -> Result<Hardware> {
    let (nvml, scan) = (Reading::once(&options.probe).await, scan(&options.sysfs, folder));
    let bundle = Bundle {
        ranq: env!("CARGO_PKG_VERSION").into(),
        kernel: fixed_parts().kernel.unwrap_or_default(),
        sysfs: read_sysfs(&options.sysfs),
        hardware: assemble(fixed_parts(), &scan, &nvml, &HealthRules::default()),
        fabric_manager: scan.fabric_manager,
        nvml,
    };
    fs::write(file, serde_json::to_string_pretty(&bundle)? + "\n")
        .with_context(|| format!("cannot write {}", file.display()))?;
    Ok(bundle.hardware)
}

fn read_sysfs(sysfs: &Path) -> BTreeMap<String, String> {
    let within = |path: &Path| path.strip_prefix(sysfs).unwrap_or(path).display().to_string();
    let (mut paths, mut files) = (Vec::new(), BTreeMap::new());
    paths.extend(nvidia_devices(sysfs).flat_map(|(_, it)| PCI_FILES.map(|name| it.join(name))));
    for (_, device) in entries(&sysfs.join("class/infiniband")) {
        paths.extend([device.join("device/uevent"), device.join("fw_ver")]);
        // The rest of that file has the card's serial number.
        if infiniband::manages_switches(&device) {
            files.insert(within(&device.join("device/vpd")), infiniband::MANAGES_SWITCHES.into());
        }
        for (_, port) in entries(&device.join("ports")) {
            paths.extend(PORT_FILES.map(|name| port.join(name)));
            let folders = infiniband::COUNTER_FOLDERS.into_iter().chain(["pkeys"]);
            paths.extend(folders.flat_map(|name| entries(&port.join(name))).map(|(_, it)| it));
        }
    }
    files.extend(paths.iter().filter_map(|it| Some((within(it), fs::read_to_string(it).ok()?))));
    files
}

/// What this ranq makes of the machine in the file.
pub fn replay(file: &Path) -> Result<Hardware> {
    let not_one = || format!("cannot read {} as a bundle from `--bundle`", file.display());
    let text = std::io::BufReader::new(fs::File::open(file).with_context(not_one)?);
    let bundle: Bundle = serde_json::from_reader(text).with_context(not_one)?;
    let sysfs = tempfile::tempdir()?;
    let dir = Dir::open_ambient_dir(&sysfs, cap_std::ambient_authority())?;
    for (path, text) in &bundle.sysfs {
        let made = Path::new(path).parent().map_or(Ok(()), |above| dir.create_dir_all(above));
        made.and_then(|()| dir.write(path, text)).with_context(not_one)?;
    }
    let mut scan = scan(sysfs.path(), sysfs.path());
    scan.disk = bundle.hardware.disk_bytes.zip(bundle.hardware.disk_free_bytes);
    Ok(assemble(bundle.hardware, &scan, &bundle.nvml, &HealthRules::default()))
}
