//! The node's health. `watchers` and `scripts` each feed in what they see, at their own pace;
//! everything else reads the latest `View`, and so never waits for a probe.

mod checks;
mod eviction;
mod names;
pub mod notices;
mod scripts;
mod watchers;
pub mod xid;

pub use names::Check;

use crate::{
    clock,
    hardware::{self, InspectOptions, Scan, probe::Reading},
    process::Process,
};
use checks::Memory;
use names::finding;
use ranq_proto::v1::{Finding, Hardware, HealthRules};
use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};
use tokio::sync::{Notify, watch};

const MOST_XID_KINDS: usize = 512;

pub struct Settings {
    pub inspect: InspectOptions,
    pub fixed: Hardware,
    pub interval: Duration,
    /// Of the machine's GPUs dealt out to `count` local nodes, those of `index`.
    pub gpu_share: Option<(usize, usize)>,
    pub node_name: String,
    pub jobs_dir: PathBuf,
    pub memory_file: PathBuf,
}

#[derive(Default)]
pub struct View {
    /// `None` until the first look at the machine is complete.
    pub hardware: Option<Hardware>,
    pub findings: Vec<Finding>,
    /// Empty until every check of the rules has run.
    pub rules_revision: String,
    /// How often each GPU has had each Xid since the agent started.
    pub xids: BTreeMap<(String, u64), u64>,
    /// Those that PCI shows and the driver does not. In a container that is no fault.
    pub hidden_gpus: usize,
    pub eviction_trouble: Option<String>,
    /// The boot time at which the ports' counters were read.
    pub scanned_at_ms: u64,
    looks: [u64; 2],
}

impl View {
    /// Completes "node NAME ...".
    pub fn eviction(&self) -> Option<String> {
        self.findings
            .iter()
            .find(|finding| finding.check == Finding::EVICTION)
            .map(|finding| format!("was {}", finding.detail))
    }
}

#[derive(Default)]
struct Inputs {
    scan: Option<Scan>,
    scanned_at_ms: u64,
    scan_hangs: bool,
    reading: Option<Reading>,
    /// For each script that has run, how it failed, if it did.
    scripts: BTreeMap<String, Option<String>>,
    /// For a script that failed before a job, the GPUs that it is repeated with.
    suspect_gpus: BTreeMap<String, String>,
    survivors: Vec<(u64, Process)>,
    /// What the cloud has announced, and why it cannot be asked.
    eviction: Option<String>,
    eviction_trouble: Option<String>,
    is_shutting_down: bool,
    /// The revision of the rules whose volumes have all been tried, and those that fail.
    storage: (Option<String>, Vec<Finding>),
    xids: BTreeMap<(String, u64), u64>,
    memory: Memory,
    /// Counts scans, and GPU readings.
    looks: [u64; 2],
}

/// Where the pool's prep stands, as far as health is concerned.
#[derive(Clone, Copy, PartialEq)]
pub enum Prep {
    Pending,
    /// The driver is left alone, so that the script can reload it.
    Running,
    Passed,
}

pub struct Health {
    settings: Settings,
    inputs: Mutex<Inputs>,
    pub view: watch::Sender<Arc<View>>,
    pub rules: watch::Sender<Option<HealthRules>>,
    pub prep: watch::Sender<Prep>,
    rescan: Notify,
    reprobe: Notify,
}

impl Health {
    pub fn new(settings: Settings, boot_id: &str) -> Self {
        let stored = std::fs::read(&settings.memory_file).unwrap_or_default();
        let memory = serde_json::from_slice::<Memory>(&stored).unwrap_or_default().in_boot(boot_id);
        Self {
            settings,
            inputs: Mutex::new(Inputs { memory, ..Inputs::default() }),
            view: watch::Sender::default(),
            rules: watch::Sender::new(None),
            prep: watch::Sender::new(Prep::Pending),
            rescan: Notify::new(),
            reprobe: Notify::new(),
        }
    }

    /// Never returns.
    pub async fn keep_watch(&self) {
        tokio::join!(
            self.watch_gpus(),
            self.watch_machine(),
            self.run_scripts(),
            self.watch_for_eviction()
        );
    }

    pub fn latest(&self) -> Arc<View> {
        self.view.borrow().clone()
    }

    pub fn set_rules(&self, rules: HealthRules) {
        if self.rules.borrow().as_ref() != Some(&rules) {
            self.rules.send_replace(Some(rules));
            self.update(|inputs| inputs.scripts.clear());
        }
    }

    pub fn set_storage(&self, judged_by: Option<String>, findings: Vec<Finding>) {
        let storage = (judged_by, findings);
        if self.read(|inputs| inputs.storage != storage) {
            self.update(|inputs| inputs.storage = storage);
        }
    }

    pub fn note_shutdown(&self) {
        self.update(|inputs| inputs.is_shutting_down = true);
    }

    pub fn note_survivors(&self, job: u64, processes: Vec<Process>) {
        if !processes.is_empty() {
            self.update(|inputs| {
                inputs.survivors.extend(processes.into_iter().map(|process| (job, process)))
            });
        }
    }

    /// Looks at the machine again now, and waits for that as long as a probe may take.
    pub async fn refresh(&self) -> Arc<View> {
        let [scans, readings] = self.latest().looks;
        self.rescan.notify_one();
        self.reprobe.notify_one();
        let (mut view, patience) = (self.view.subscribe(), self.probe_timeout() * 2);
        let _ = tokio::time::timeout(
            patience,
            view.wait_for(|view| view.looks[0] > scans && view.looks[1] > readings),
        )
        .await;
        self.latest()
    }

    fn probe_timeout(&self) -> Duration {
        Duration::from_millis(self.settings.inspect.probe.probe_timeout.millis())
    }

    fn read<R>(&self, look: impl FnOnce(&Inputs) -> R) -> R {
        look(&self.inputs.lock().unwrap_or_else(PoisonError::into_inner))
    }

    fn update<R>(&self, change: impl FnOnce(&mut Inputs) -> R) -> R {
        let mut inputs = self.inputs.lock().unwrap_or_else(PoisonError::into_inner);
        let result = change(&mut inputs);
        self.view
            .send_replace(Arc::new(inputs.judge(&self.settings, self.rules.borrow().as_ref())));
        result
    }
}

impl Inputs {
    fn take_xids(&mut self, xids: Vec<(String, u64, u64)>) {
        for (uuid, xid, count) in xids {
            self.memory.note_xid(&uuid, xid);
            if self.xids.len() < MOST_XID_KINDS || self.xids.contains_key(&(uuid.clone(), xid)) {
                *self.xids.entry((uuid, xid)).or_default() += count;
            }
        }
    }

    fn take_reading(&mut self, mut reading: Reading) {
        self.take_xids(std::mem::take(&mut reading.xids));
        if !reading.has_driver && self.memory.has_seen_gpus() {
            reading
                .driver_error
                .get_or_insert_with(|| "the GPU driver or its library has gone".into());
        }
        // The GPUs are still there, and their jobs may be fine. Only their values are now unknown.
        if let Some(last) = self.reading.take().filter(|_| reading.driver_error.is_some()) {
            reading.gpus = last
                .gpus
                .into_iter()
                .map(|gpu| ranq_proto::v1::Gpu { readings: None, ..gpu })
                .collect();
        }
        self.reading = Some(reading);
        self.looks[1] += 1;
    }

    fn judge(&mut self, settings: &Settings, known_rules: Option<&HealthRules>) -> View {
        let mut view = View {
            xids: self.xids.clone(),
            looks: self.looks,
            scanned_at_ms: self.scanned_at_ms,
            ..View::default()
        };
        let (Some(scan), Some(reading)) = (&self.scan, &self.reading) else { return view };
        let rules = known_rules.cloned().unwrap_or_default();
        let mut hardware = hardware::assemble(settings.fixed.clone(), scan, reading, rules.roce);
        view.hidden_gpus = scan.nvidia_gpus.len().saturating_sub(hardware.gpus.len());
        let (memory, findings) = (&mut self.memory, &mut view.findings);

        known_rules.inspect(|rules| memory.obey(rules));
        match &reading.driver_error {
            Some(error) => findings.push(finding(Check::GpuDriver, error.clone(), [])),
            None => findings.extend(memory.check_gpu_count(
                &hardware,
                &rules,
                !scan.nvidia_gpus.is_empty(),
            )),
        }
        findings
            .extend(reading.unreadable.iter().map(|why| finding(Check::GpuLost, why.clone(), [])));
        findings.extend(hardware.gpus.iter().flat_map(|gpu| memory.check_gpu(gpu)));
        // Which ports are a fabric is the pool's to say.
        if known_rules.is_some() {
            findings.extend(memory.check_fabric(&hardware, &rules, clock::boot_ms()));
        }
        findings.extend(checks::check_disk(&hardware));
        findings.extend(self.scan_hangs.then(|| {
            finding(Check::ScanHung, "reading sysfs or the disk for jobs hangs".into(), [])
        }));
        self.survivors.retain(|(_, process)| process.is_alive());
        findings.extend(self.survivors.first().map(|(job, process)| {
            finding(
                Check::Unkillable,
                format!(
                    "process {} of job {job} does not die; the node may need a reboot",
                    process.pid
                ),
                [],
            )
        }));
        for (name, failure) in &self.scripts {
            findings.extend(failure.as_ref().map(|how| {
                let (check, detail) = (format!("script:{name}"), format!("check {name} {how}"));
                Finding { check, detail, ..Finding::default() }
            }));
        }

        let leaving = self
            .eviction
            .as_ref()
            .map(|notice| format!("being evicted: {notice}"))
            .or(self.is_shutting_down.then(|| "shutting down".into()));
        findings.extend(leaving.map(|detail| finding(Check::Eviction, detail, [])));
        view.eviction_trouble.clone_from(&self.eviction_trouble);
        findings.extend(self.storage.1.iter().cloned());
        let has_mounted =
            rules.volumes.is_empty() || self.storage.0.as_ref() == Some(&rules.revision);
        if has_mounted
            && rules
                .scripts
                .iter()
                .all(|script| script.every_ms.is_none() || self.scripts.contains_key(&script.name))
        {
            view.rules_revision = rules.revision;
        }
        if let Some((index, count)) = settings.gpu_share {
            hardware.gpus = hardware.gpus.into_iter().skip(index).step_by(count.max(1)).collect();
        }
        View { hardware: Some(hardware), ..view }
    }
}
