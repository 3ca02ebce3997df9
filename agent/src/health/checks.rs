//! The built-in checks. Pure: what the node has now and what it remembers go in, findings come out.

use super::{Check, names::finding, xid};
use crate::hardware::fabric_manager::FabricManager;
use ranq_proto::{
    count,
    v1::{Finding, Gpu, Hardware, HealthRules, RdmaPort},
};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};

/// A link that is back this soon is one that transfers can ride out.
const PORT_DOWN_PATIENCE_MS: u64 = 10_000;
const FLAPS: usize = 3;
const FLAP_WINDOW_MS: u64 = 10 * 60_000;
/// For a subnet manager to set a port up, and for Fabric Manager the NVSwitches.
const COMING_UP_MS: u64 = 5 * 60_000;

/// Stored as `health.json`, so that a restart of the agent clears no fault.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Memory {
    boot_id: String,
    resets: u64,
    has_had_rules: bool,
    gpus: BTreeSet<String>,
    /// How many GPUs the driver may lack of those on the PCI bus.
    excused_gpus: Excused,
    this_boot: ThisBoot,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Excused {
    AtMost(usize),
    /// After a reset: as many as the next count finds.
    AsFound,
}

impl Default for Excused {
    fn default() -> Self {
        Self::AtMost(0)
    }
}

/// What is wrong with hardware that needs time after a boot.
pub enum Unready {
    /// Completes "waiting for ...".
    ComingUp(String),
    Overdue(String),
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct ThisBoot {
    has_seen_gpus: bool,
    ecc_baselines: BTreeMap<String, u64>,
    fatal_xids: BTreeMap<String, u64>,
    last_xids: BTreeMap<String, u64>,
    switches_were_up: bool,
    switches_awaited_since_ms: Option<u64>,
    ports_awaited_since_ms: Option<u64>,
    /// Those that have been active.
    ports: BTreeMap<String, PortHistory>,
    most_active_ports: usize,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct PortHistory {
    best_gbps: f64,
    down_since_ms: Option<u64>,
    link_downed: Option<u64>,
    drops_ms: Vec<u64>,
}

impl Memory {
    pub fn in_boot(self, boot_id: &str) -> Self {
        if self.boot_id == boot_id {
            self
        } else {
            Self { boot_id: boot_id.into(), this_boot: ThisBoot::default(), ..self }
        }
    }

    pub fn obey(&mut self, rules: &HealthRules) {
        if self.resets != rules.resets {
            // A new machine may take the name of a node that was reset long ago.
            let excused_gpus =
                if self.has_had_rules { Excused::AsFound } else { Excused::default() };
            let boot_id = self.boot_id.clone();
            *self = Self { boot_id, resets: rules.resets, excused_gpus, ..Self::default() };
        }
        self.has_had_rules = true;
    }

    /// Whether an agent that restarted with `stored` would miss a GPU as this one would.
    pub fn has_gpus_of(&self, stored: &Self) -> bool {
        (&self.gpus, self.resets) == (&stored.gpus, stored.resets)
    }

    pub fn has_seen_gpus(&self) -> bool {
        self.this_boot.has_seen_gpus
    }

    pub fn note_xid(&mut self, uuid: &str, xid: u64) {
        if !xid::AFTERMATH.contains(&xid) {
            self.this_boot.last_xids.insert(uuid.into(), xid);
        }
        if xid::fatal_meaning(xid).is_some() {
            self.this_boot.fatal_xids.entry(uuid.into()).or_insert(xid);
        }
    }

    /// Only for a list that the driver really gave. `on_bus` is whether PCI shows any GPU.
    pub fn check_gpu_count(
        &mut self,
        hardware: &Hardware,
        rules: &HealthRules,
        on_bus: bool,
    ) -> Option<Finding> {
        let now: BTreeSet<_> = hardware.gpus.iter().map(|gpu| gpu.uuid.clone()).collect();
        // A VM that comes back with other GPUs, or as a size with none, is taken as it now is.
        if !now.is_subset(&self.gpus)
            || (now.is_empty() && !self.this_boot.has_seen_gpus && !on_bus)
        {
            self.gpus.clone_from(&now);
        }
        self.this_boot.has_seen_gpus |= !now.is_empty();
        let missing: Vec<_> = self.gpus.difference(&now).cloned().collect();
        if !missing.is_empty() {
            return Some(finding(
                Check::GpuMissing,
                format!("{} went missing", missing.join(", ")),
                missing,
            ));
        }
        let detail = format!(
            "it has {}, and its pool expects {}",
            count(now.len(), "GPU"),
            rules.expected_gpus
        );
        (now.len() < rules.expected_gpus as usize).then(|| finding(Check::GpuMissing, detail, []))
    }

    pub fn check_bus(&mut self, hardware: &Hardware, on_bus: usize) -> Option<Finding> {
        let (gpus, lacking) = (hardware.gpus.len(), on_bus.saturating_sub(hardware.gpus.len()));
        let excused = match self.excused_gpus {
            Excused::AtMost(most) => most,
            Excused::AsFound => lacking,
        };
        self.excused_gpus = Excused::AtMost(excused);
        let detail = format!("PCI shows {}, and the driver {gpus}", count(on_bus, "NVIDIA GPU"));
        (lacking > excused).then(|| finding(Check::GpuMissing, detail, []))
    }

    /// NVML's word counts where it gives one.
    pub fn check_switches(
        &mut self,
        hardware: &Hardware,
        manager: Option<FabricManager>,
        now_ms: u64,
    ) -> Option<Unready> {
        let readings = Vec::from_iter(hardware.gpus.iter().filter_map(|gpu| gpu.readings.as_ref()));
        let states = Vec::from_iter(readings.iter().filter_map(|it| it.nvswitch_state.as_deref()));
        let boot = &mut self.this_boot;
        if readings.is_empty() {
            return None;
        } else if states.contains(&"failed") {
            return Some(Unready::Overdue("a GPU could not be joined to the NVSwitches".into()));
        } else if !states.contains(&"pending")
            && (!states.is_empty() || manager != Some(FabricManager::NotUp))
        {
            boot.switches_were_up = true;
            return None;
        }
        let waited_ms =
            now_ms.saturating_sub(*boot.switches_awaited_since_ms.get_or_insert(now_ms));
        Some(match waited_ms < COMING_UP_MS && !boot.switches_were_up {
            true => Unready::ComingUp("Fabric Manager to set the NVSwitches up".into()),
            false => Unready::Overdue("Fabric Manager has not set the NVSwitches up".into()),
        })
    }

    /// A port that has a link, and that no subnet manager has set up in this boot.
    pub fn check_new_ports(&mut self, hardware: &Hardware, now_ms: u64) -> Option<Unready> {
        let ThisBoot { ports, ports_awaited_since_ms: since_ms, .. } = &mut self.this_boot;
        let is_linked =
            |port: &&RdmaPort| port.is_fabric && ["init", "armed"].contains(&&*port.state);
        let mut linked = hardware.infiniband.iter().filter(is_linked).map(RdmaPort::name);
        let name = linked.find(|name| !ports.contains_key(name))?;
        Some(match now_ms.saturating_sub(*since_ms.get_or_insert(now_ms)) < COMING_UP_MS {
            true => Unready::ComingUp(format!("a subnet manager to set port {name} up")),
            false => Unready::Overdue(format!(
                "no subnet manager has set port {name} up, so jobs do not use it"
            )),
        })
    }

    pub fn check_gpu(&mut self, gpu: &Gpu) -> Vec<Finding> {
        let (uuid, readings) = (&gpu.uuid, gpu.readings.clone().unwrap_or_default());
        let broken =
            |check, what: String| finding(check, format!("{uuid}: {what}"), [uuid.clone()]);
        let mut findings =
            Vec::from_iter(gpu.fault.clone().map(|fault| broken(Check::GpuLost, fault)));
        let of_xid = |&xid| Finding { xid: Some(xid), ..broken(Check::GpuXid, xid::describe(xid)) };
        match readings.recovery_action {
            None => findings.extend(self.this_boot.fatal_xids.get(uuid).map(of_xid)),
            Some(0) => drop(self.this_boot.fatal_xids.remove(uuid)),
            Some(action) => {
                let ((wish, stops_job), xid) =
                    (xid::recovery(action), self.this_boot.last_xids.get(uuid).copied());
                let cause =
                    xid.map(|it| format!(" after {}", xid::describe(it))).unwrap_or_default();
                let detail = format!("{uuid}: the driver asks for {wish}{cause}");
                let broken = stops_job.then(|| uuid.clone());
                findings.push(Finding { xid, ..finding(Check::GpuXid, detail, broken) });
            }
        }
        if let Some(errors) = readings.ecc_uncorrected {
            let baseline = self.this_boot.ecc_baselines.entry(uuid.clone()).or_insert(errors);
            *baseline = errors.min(*baseline);
            findings.extend((errors > *baseline).then(|| {
                broken(Check::GpuEcc, count(errors - *baseline, "new uncorrected ECC error"))
            }));
        }
        if readings.row_remap_failed() {
            findings.push(broken(
                Check::GpuRowRemap,
                "a memory row could not be remapped; replace it".into(),
            ));
        } else if readings.row_remap_pending() {
            findings.push(finding(
                Check::GpuRowRemap,
                format!("{uuid}: a memory row waits to be remapped; reset it, or reboot"),
                [],
            ));
        }
        findings
    }

    pub fn check_fabric(
        &mut self,
        hardware: &Hardware,
        rules: &HealthRules,
        now_ms: u64,
    ) -> Vec<Finding> {
        let ThisBoot { ports, most_active_ports, .. } = &mut self.this_boot;
        // A pool may stop counting RoCE ports.
        let disowned = hardware
            .infiniband
            .iter()
            .filter(|port| !port.is_fabric && ports.remove(&port.name()).is_some());
        *most_active_ports = most_active_ports.saturating_sub(disowned.count());
        let active: BTreeMap<_, _> =
            hardware.active_fabric_ports().map(|port| (port.name(), port)).collect();
        let mut findings = Vec::new();
        for (name, port) in &active {
            findings
                .extend(ports.entry(name.clone()).or_default().check_active(port, rules, now_ms));
        }
        // Devices get renamed at boot, so it is the number of active ports that must not fall.
        if active.len() >= *most_active_ports {
            *most_active_ports = active.len();
            ports.retain(|name, _| active.contains_key(name));
        }
        for (name, history) in ports.iter_mut().filter(|(name, _)| !active.contains_key(*name)) {
            let is_lasting = now_ms.saturating_sub(*history.down_since_ms.get_or_insert(now_ms))
                >= PORT_DOWN_PATIENCE_MS;
            findings.push(finding(
                Check::FabricDown,
                format!("port {name} is down"),
                is_lasting.then(|| name.clone()),
            ));
        }
        if active.len() == *most_active_ports && active.len() < rules.expected_fabric_ports as usize
        {
            let detail = format!(
                "it has {}, and its pool expects {}",
                count(active.len(), "active fabric port"),
                rules.expected_fabric_ports
            );
            findings.push(finding(Check::FabricDown, detail, []));
        }
        findings
    }
}

impl PortHistory {
    fn check_active(&mut self, port: &RdmaPort, rules: &HealthRules, now_ms: u64) -> Vec<Finding> {
        // The card's own counter also sees the drops that fall between two scans.
        let counter = port.counters.get("link_downed").copied();
        let counted = counter
            .zip(std::mem::replace(&mut self.link_downed, counter))
            .map_or(0, |(now, before)| now.saturating_sub(before));
        let drops = counted.max(self.down_since_ms.take().is_some().into()).min(FLAPS as u64);
        self.drops_ms.extend((0..drops).map(|_| now_ms));
        self.drops_ms.retain(|&at| now_ms.saturating_sub(at) < FLAP_WINDOW_MS);
        self.best_gbps = self.best_gbps.max(port.rate_gbps());

        let (name, least) = (port.name(), self.best_gbps.max(rules.expected_fabric_gbps.into()));
        let slow = port.rate_gbps.filter(|&rate| rate < least);
        let slow = slow.map(|rate| {
            finding(Check::FabricSlow, format!("port {name} runs at {rate} Gb/s, not {least}"), [])
        });
        let flapping = format!("port {name} is flapping: down {FLAPS} times or more in 10 minutes");
        slow.into_iter()
            .chain(
                (self.drops_ms.len() >= FLAPS)
                    .then(|| finding(Check::FabricFlapping, flapping, [])),
            )
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_gpus(uuids: &str) -> Hardware {
        Hardware {
            gpus: uuids
                .split_whitespace()
                .map(|uuid| Gpu { uuid: uuid.into(), ..Gpu::default() })
                .collect(),
            ..Hardware::default()
        }
    }

    #[test]
    fn a_lost_gpu_is_remembered_across_boots_but_other_hardware_is_accepted() {
        let mut memory = Memory::default();
        for (boot, uuids, on_bus, missing) in [
            ("1", "a b", true, ""),
            ("1", "", false, "a b"),
            ("2", "a", true, "b"),
            ("3", "c", true, ""),
            ("4", "", true, "c"),
            ("5", "", false, ""),
        ] {
            memory = memory.in_boot(boot);
            let found = memory.check_gpu_count(&with_gpus(uuids), &HealthRules::default(), on_bus);
            assert_eq!(found.unwrap_or_default().broken.join(" "), missing, "boot {boot}");
        }
    }

    fn word(unready: Option<Unready>) -> &'static str {
        match unready {
            None => "ready",
            Some(Unready::ComingUp(_)) => "coming",
            Some(Unready::Overdue(_)) => "overdue",
        }
    }

    #[test]
    fn switches_and_ports_get_five_minutes_once_in_a_boot() {
        let mut hardware = with_gpus("a");
        hardware.gpus[0].readings = Some(Default::default());
        let port = RdmaPort { state: "init".into(), is_fabric: true, ..RdmaPort::default() };
        hardware.infiniband.push(port);
        let (mut memory, down) = (Memory::default(), Some(FabricManager::NotUp));
        for (seconds, expected) in [(900, "coming"), (1199, "coming"), (1200, "overdue")] {
            assert_eq!(word(memory.check_switches(&hardware, down, seconds * 1000)), expected);
            assert_eq!(word(memory.check_new_ports(&hardware, seconds * 1000)), expected);
        }
        memory = memory.in_boot("next");
        assert_eq!(word(memory.check_switches(&hardware, Some(FabricManager::Up), 0)), "ready");
        assert_eq!(word(memory.check_switches(&hardware, down, 1)), "overdue");
    }

    #[test]
    fn ports_are_judged_by_what_they_have_been() {
        let mut memory = Memory::default();
        // The time in seconds; the device, its state, rate and link_downed; what is found.
        for (seconds, device, state, rate, link_downed, expected) in [
            (0, "mlx5_0", "init", 200.0, 9, ""),
            (1, "mlx5_0", "active", 200.0, 9, ""),
            (2, "mlx5_ib0", "active", 200.0, 9, ""),
            (3, "mlx5_ib0", "down", 200.0, 10, "fabric_down"),
            (13, "mlx5_ib0", "down", 200.0, 10, "fabric_down mlx5_ib0:1"),
            (14, "mlx5_ib0", "active", 100.0, 10, "fabric_slow"),
            (15, "mlx5_ib0", "active", 200.0, 12, "fabric_flapping"),
            (615, "mlx5_ib0", "active", 200.0, 12, ""),
        ] {
            let (device, state, counters) =
                (device.into(), state.into(), [("link_downed".into(), link_downed)].into());
            let port = RdmaPort {
                device,
                port: 1,
                state,
                rate_gbps: Some(rate),
                is_fabric: true,
                counters,
                ..RdmaPort::default()
            };
            let hardware = Hardware { infiniband: vec![port], ..Hardware::default() };
            let found = memory.check_fabric(&hardware, &HealthRules::default(), seconds * 1000);
            let words: Vec<_> = found
                .into_iter()
                .flat_map(|finding| [finding.check].into_iter().chain(finding.broken))
                .collect();
            assert_eq!(words.join(" "), expected, "at {seconds}s");
        }
    }
}
