//! The versions that the scheduler does not know, and which of the named tools are on PATH.

use super::tell;
use std::{collections::BTreeSet, fs, io, path::Path};

pub fn run(tools: &[&str]) -> io::Result<()> {
    let one = |file: &str, label| field(file.as_ref(), label);
    let versions = [
        ("kernel", one("/proc/sys/kernel/osrelease", None)),
        ("CPU model", one("/proc/cpuinfo", Some("model name"))),
        ("BIOS", one("/sys/class/dmi/id/bios_version", None)),
        ("GPU firmware", of_each("/proc/driver/nvidia/gpus", "information", Some("Video BIOS"))),
        ("RDMA firmware", of_each("/sys/class/infiniband", "fw_ver", None)),
        ("RDMA driver", one("/sys/module/mlx5_core/version", None)),
    ];
    for (name, version) in versions {
        version.map(|version| tell("version", name, version)).transpose()?;
    }
    for tool in tools {
        crate::real_program(tool).map(|path| tell("tool", tool, path.display())).transpose()?;
    }
    Ok(())
}

/// The value of the first `LABEL: VALUE` line, or with no label the whole file.
fn field(file: &Path, label: Option<&str>) -> Option<String> {
    let text = fs::read_to_string(file).ok()?;
    let value = match label {
        Some(label) => text.lines().find_map(|line| line.strip_prefix(label)?.split_once(':'))?.1,
        None => &text,
    };
    // NVIDIA's driver shows question marks for a GPU that no program has opened.
    Some(value.trim().to_owned()).filter(|value| !value.is_empty() && !value.contains("??"))
}

/// The distinct values of all devices, since their names may differ between nodes.
fn of_each(folder: &str, file: &str, label: Option<&str>) -> Option<String> {
    let devices = fs::read_dir(folder).ok()?.flatten();
    let values = BTreeSet::from_iter(devices.filter_map(|it| field(&it.path().join(file), label)));
    (!values.is_empty()).then(|| Vec::from_iter(values).join(" and "))
}
