//! RDMA ports, from sysfs. Any file there may be missing or fail to read.

use super::{driver_of, entries, version_in};
use ranq_proto::v1::{PartitionKey, RdmaPort};
use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::MetadataExt,
    path::Path,
    sync::{Mutex, PoisonError},
};

/// In a card's vital product data, on HGX B200 and later.
pub(super) const MANAGES_SWITCHES: &str = "SW_MNG";
pub(super) const COUNTER_FOLDERS: [&str; 3] = ["hw_counters", "counters", "counters_ext"];

pub fn ports(sysfs: &Path) -> Vec<RdmaPort> {
    let mut ports = Vec::new();
    for (device, path) in entries(&sysfs.join("class/infiniband")) {
        // EFA's link layer reads `Unknown`.
        let is_efa = driver_of(&path.join("device")).is_some_and(|driver| driver == "efa");
        let manages_switches = manages_switches(&path);
        let firmware = version_in(&path.join("fw_ver"));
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
                link_layer: if is_efa { "efa".into() } else { known(&read("link_layer")) },
                rate_gbps: rate.filter(|rate| rate.is_finite()),
                is_fabric: false,
                partition_keys: if is_efa { Vec::new() } else { partition_keys(&path) },
                counters: counters(&path, is_efa),
                manages_switches,
                firmware: firmware.clone(),
            });
        }
    }
    ports.sort_by(|a, b| (&a.device, a.port).cmp(&(&b.device, b.port)));
    ports
}

/// The card answers that file slowly, so each is read once.
pub(super) fn manages_switches(device: &Path) -> bool {
    static KNOWN: Mutex<BTreeMap<(u64, u64), bool>> = Mutex::new(BTreeMap::new());
    let file = device.join("device/vpd");
    let Ok(found) = file.metadata() else { return false };
    let read = || String::from_utf8_lossy(&fs::read(&file).unwrap_or_default()).into_owned();
    let mut known = KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
    *known.entry((found.dev(), found.ino())).or_insert_with(|| read().contains(MANAGES_SWITCHES))
}

fn partition_keys(port: &Path) -> Vec<PartitionKey> {
    let slot = |(index, path): (String, _)| {
        let key =
            u32::from_str_radix(fs::read_to_string(path).ok()?.trim().strip_prefix("0x")?, 16)
                .ok()?;
        Some(PartitionKey { index: index.parse().ok()?, key }).filter(|_| key & 0x7fff != 0)
    };
    let mut keys: Vec<_> = entries(&port.join("pkeys")).filter_map(slot).collect();
    keys.sort_by_key(|slot| slot.index);
    keys
}

/// The 64-bit counters of older cards come last, and replace their narrow namesakes.
fn counters(port: &Path, is_efa: bool) -> BTreeMap<String, u64> {
    let counter = |(name, path): (String, _)| {
        let name = name.strip_suffix("_64").unwrap_or(&name).to_owned();
        let value: u64 = fs::read_to_string(path).ok()?.trim().parse().ok()?;
        // Data is counted in words of four bytes, and `lifespan` is a setting.
        let scale = if name == "port_xmit_data" || name == "port_rcv_data" { 4 } else { 1 };
        let name = match &*name {
            "tx_bytes" if is_efa => "port_xmit_data".into(),
            "rx_bytes" if is_efa => "port_rcv_data".into(),
            _ => name,
        };
        (name != "lifespan").then(|| (name, value.saturating_mul(scale)))
    };
    COUNTER_FOLDERS
        .into_iter()
        .flat_map(|folder| entries(&port.join(folder)))
        .filter_map(counter)
        .collect()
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
            ("1/pkeys/0", "0x7fff\n"),
            ("1/pkeys/1", "0x800b\n"),
            ("1/pkeys/2", "0x0000\n"),
            ("1/pkeys/3", "?"),
            ("1/counters/port_rcv_data", "10\n"),
            ("1/counters/symbol_error", "N/A (no PMA)\n"),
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
        assert_eq!((found[0].partition_keys.len(), found[0].partition()), (2, 0xb));
        assert_eq!(found[0].counters, BTreeMap::from([("port_rcv_data".into(), 40)]));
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
