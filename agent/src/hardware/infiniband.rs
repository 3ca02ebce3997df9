//! RDMA ports, from sysfs. Any file there may be missing or fail to read.

use ranq_proto::v1::RdmaPort;
use std::{
    fs,
    path::{Path, PathBuf},
};

pub fn ports(sysfs: &Path) -> Vec<RdmaPort> {
    let mut ports = Vec::new();
    for (device, path) in entries(&sysfs.join("class/infiniband")) {
        for (number, path) in entries(&path.join("ports")) {
            let Ok(port) = number.parse() else { continue };
            let read = |file: &str| {
                fs::read_to_string(path.join(file)).unwrap_or_default().trim().to_lowercase()
            };
            let known =
                |word: &str| if word.is_empty() { "unknown".to_owned() } else { word.to_owned() };
            let rate = read("rate")
                .split_once(" gb/sec")
                .and_then(|(number, _)| number.parse::<f64>().ok());
            ports.push(RdmaPort {
                device: device.clone(),
                port,
                state: known(read("state").split_once(": ").map_or("", |(_, name)| name)),
                link_layer: known(&read("link_layer")),
                rate_gbps: rate.filter(|rate| rate.is_finite()),
            });
        }
    }
    ports.sort_by(|a, b| (&a.device, a.port).cmp(&(&b.device, b.port)));
    ports
}

fn entries(folder: &Path) -> impl Iterator<Item = (String, PathBuf)> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| (entry.file_name().to_string_lossy().into_owned(), entry.path()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_value_costs_no_other() {
        let sysfs = tempfile::tempdir().unwrap();
        let device = sysfs.path().join("devices/mlx5_ib0");
        for (file, text) in [
            ("1/state", "4: ACTIVE\n"),
            ("1/link_layer", "InfiniBand\n"),
            ("1/rate", "2.5 Gb/sec (1X SDR)\n"),
            ("2/state", "1: DOWN\n"),
            ("2/rate", "garbage\n"),
        ] {
            let path = device.join("ports").join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        fs::create_dir_all(sysfs.path().join("class/infiniband")).unwrap();
        std::os::unix::fs::symlink(device, sysfs.path().join("class/infiniband/mlx5_ib0")).unwrap();

        let found = ports(sysfs.path());
        let found: Vec<_> = found
            .iter()
            .map(|p| (&*p.device, p.port, &*p.state, &*p.link_layer, p.rate_gbps))
            .collect();
        assert_eq!(
            found,
            [
                ("mlx5_ib0", 1, "active", "infiniband", Some(2.5)),
                ("mlx5_ib0", 2, "down", "unknown", None)
            ]
        );
    }
}
