//! The node's health. `watchers` and `scripts` each feed in what they see, at their own pace;
//! everything else reads the latest `View`, and so never waits for a probe.

mod checks;
pub mod disk;
mod eviction;
mod names;
pub mod notices;
mod scripts;
mod watchers;
pub mod xid;

pub use names::Check;

use crate::{
    clock,
    hardware::{
        self, InspectOptions, Scan,
        probe::{COLD_FACTOR, Reading},
    },
    process::Process,
    state_dir::StateDir,
};
use checks::{Memory, Unready};
use disk::Filler;
use eviction::Notice;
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
/// A job may fail this long after the write that found the disk full.
const FILLER_MEMORY_MS: u64 = 60_000;
/// Counting files takes a while, and every task that fails asks for it.
const RECOUNT_AFTER_MS: u64 = 5_000;

pub struct Settings {
    pub inspect: InspectOptions,
    pub fixed: Hardware,
    pub interval: Duration,
    /// Of the machine's GPUs dealt out to `count` local nodes, those of `index`.
    pub gpu_share: Option<(usize, usize)>,
    pub node_name: String,
    pub state: StateDir,
    /// The folder that jobs' accounts must be able to enter, unless they run as the agent does.
    pub passage: Option<PathBuf>,
}

impl Settings {
    /// Blocks.
    fn check_folders(&self) -> Option<Finding> {
        disk::check_folders(&[&self.state.jobs(), &self.state.bin()], self.passage.as_deref())
    }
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
    /// The hardware that is still coming up. Completes "waiting for ...".
    pub waiting_for: Option<String>,
    pub are_switches_awaited: bool,
    pub warnings: Vec<String>,
    /// Set while the disk is full, and for a little longer.
    pub filler: Option<Filler>,
    /// The cloud's notice leaves the node's jobs time to go on.
    is_eviction_distant: bool,
    /// The boot time at which the ports' counters were read.
    pub scanned_at_ms: u64,
    looks: [u64; 2],
}

impl View {
    /// Completes "node NAME ...".
    pub fn eviction(&self) -> Option<String> {
        self.findings
            .iter()
            .find(|finding| finding.check == Finding::EVICTION && !self.is_eviction_distant)
            .map(|finding| format!("was {}", finding.detail))
    }
}

#[derive(Default)]
struct Inputs {
    scan: Option<Scan>,
    scanned_at_ms: u64,
    scan_hangs: bool,
    folders: Vec<String>,
    folder_fault: Option<Finding>,
    filler: Option<Filler>,
    reading: Option<Reading>,
    /// For each script that has run, how it failed, if it did.
    scripts: BTreeMap<String, Option<String>>,
    /// For a script that failed before a job, the GPUs that it is repeated with.
    suspect_gpus: BTreeMap<String, String>,
    survivors: Vec<(u64, Process)>,
    /// What the cloud has announced, and why it cannot be asked.
    eviction: Option<Notice>,
    eviction_trouble: Option<String>,
    is_shutting_down: bool,
    /// The revision of the rules whose volumes have all been tried, and those that fail.
    storage: (Option<String>, Vec<Finding>),
    xids: BTreeMap<(String, u64), u64>,
    memory: Memory,
    /// As it was when it was last written, or that was tried.
    stored: Memory,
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
    /// The node has no job, and no file that exists nowhere else.
    pub is_empty: watch::Sender<bool>,
    /// Held while the files on a full disk are counted.
    recount_at_ms: Mutex<u64>,
    rescan: Notify,
    reprobe: Notify,
}

impl Health {
    pub fn new(settings: Settings, boot_id: &str) -> Self {
        let stored = std::fs::read(settings.state.health_memory()).unwrap_or_default();
        let memory = serde_json::from_slice::<Memory>(&stored).unwrap_or_default().in_boot(boot_id);
        Self {
            settings,
            inputs: Mutex::new(Inputs { stored: memory.clone(), memory, ..Inputs::default() }),
            view: watch::Sender::default(),
            rules: watch::Sender::new(None),
            prep: watch::Sender::new(Prep::Pending),
            is_empty: watch::Sender::new(false),
            recount_at_ms: Mutex::default(),
            rescan: Notify::new(),
            reprobe: Notify::new(),
        }
    }

    /// What a new agent would find at its first look.
    pub async fn first_look(settings: &Settings) -> View {
        let (scan, reading) = (
            hardware::scan(&settings.inspect.sysfs, disk::nearest(&settings.state.jobs())),
            Reading::once(&settings.inspect.probe).await,
        );
        let mut inputs = Inputs {
            scan: Some(scan),
            folder_fault: settings.check_folders(),
            ..Inputs::default()
        };
        inputs.take_reading(reading);
        inputs.judge(settings, Some(&HealthRules::default()))
    }

    /// Never returns.
    pub async fn keep_watch(self: &Arc<Self>) {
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

    /// For when the pool's prep may have mended or broken what they check.
    pub fn run_scripts_afresh(&self) {
        self.rules.send_modify(|_| {});
        self.update(|inputs| inputs.scripts.clear());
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

    /// Blocks. Call it before a job's files are removed too, so that its victims can still name it.
    pub fn look_for_filler(&self) {
        let is_full = disk::is_full(&self.settings.state.jobs());
        let mut recount_at_ms = self.recount_at_ms.lock().unwrap_or_else(PoisonError::into_inner);
        if !is_full {
            *recount_at_ms = 0;
        } else if clock::boot_ms() >= *recount_at_ms {
            let filler = disk::find_filler(&self.settings.state);
            self.update(|inputs| inputs.filler = filler.or(inputs.filler));
            *recount_at_ms = clock::boot_ms() + RECOUNT_AFTER_MS;
        }
    }

    /// The /path storages that a job's start must open. While one hangs, no such job can start.
    pub fn watch_folders(&self, folders: Vec<String>) {
        self.inputs.lock().unwrap_or_else(PoisonError::into_inner).folders = folders;
    }

    /// Looks at the machine again now, and waits for that as long as a probe may take.
    pub async fn refresh(&self) -> Arc<View> {
        self.refresh_within(self.probe_timeout() * 2).await
    }

    /// For a driver that has been let go of.
    pub async fn refresh_cold(&self) {
        self.refresh_within(self.probe_timeout() * (COLD_FACTOR as u32 + 2)).await;
    }

    async fn refresh_within(&self, patience: Duration) -> Arc<View> {
        let [scans, readings] = self.latest().looks;
        self.rescan.notify_one();
        self.reprobe.notify_one();
        let mut view = self.view.subscribe();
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
        if !inputs.memory.has_gpus_of(&inputs.stored) {
            self.rescan.notify_one();
        }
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
        let mut hardware = hardware::assemble(settings.fixed.clone(), scan, reading, &rules);
        let (memory, findings, now_ms) = (&mut self.memory, &mut view.findings, clock::boot_ms());

        known_rules.inspect(|rules| memory.obey(rules));
        if let Some(error) = &reading.driver_error {
            findings.push(finding(Check::GpuDriver, error.clone(), []));
        } else {
            let on_bus = scan.nvidia_gpus.len();
            let (missing, off_bus) = (
                memory.check_gpu_count(&hardware, &rules, on_bus > 0),
                memory.check_bus(&hardware, on_bus),
            );
            // A container may be given only some GPUs, and a laptop's may have no driver for CUDA.
            let is_whole_machine = !scan.is_contained && settings.gpu_share.is_none();
            match off_bus {
                Some(found) if !is_whole_machine => view.warnings.push(found.detail),
                _ if missing.is_some() => {}
                found => findings.extend(found),
            }
            findings.extend(missing);
        }
        match memory.check_switches(&hardware, scan.fabric_manager, now_ms) {
            Some(Unready::ComingUp(what)) => {
                (view.waiting_for, view.are_switches_awaited) = (Some(what), true)
            }
            Some(Unready::Overdue(why)) => findings.push(finding(Check::GpuSwitches, why, [])),
            None => {}
        }
        findings
            .extend(reading.unreadable.iter().map(|why| finding(Check::GpuLost, why.clone(), [])));
        findings.extend(hardware.gpus.iter().flat_map(|gpu| memory.check_gpu(gpu)));
        // Which ports are a fabric is the pool's to say.
        if known_rules.is_some() {
            let of_fabric = memory.check_fabric(&hardware, &rules, now_ms);
            let unready = memory.check_new_ports(&hardware, now_ms);
            // It is too early to count the ports, but not to see that one has broken.
            let is_early = matches!(unready, Some(Unready::ComingUp(_)));
            findings.extend(of_fabric.into_iter().filter(|it| !is_early || !it.broken.is_empty()));
            match unready {
                Some(Unready::ComingUp(what)) => drop(view.waiting_for.get_or_insert(what)),
                Some(Unready::Overdue(why)) => view.warnings.push(why),
                None => {}
            }
        }
        // A person is waiting for a local cluster, and may want neither.
        if settings.gpu_share.is_some() {
            view.warnings
                .extend(view.waiting_for.take().map(|what| format!("it did not wait for {what}")));
            view.warnings.extend(
                findings
                    .extract_if(.., |it| Check::of(it) == Some(Check::GpuSwitches))
                    .map(|it| it.detail),
            );
        }
        view.filler = self.filler.filter(|filler| now_ms < filler.at_ms + FILLER_MEMORY_MS);
        findings.extend(disk::check_disk(&hardware, view.filler));
        findings.extend(self.folder_fault.clone());
        findings.extend(self.scan_hangs.then(|| {
            finding(
                Check::ScanHung,
                "reading sysfs, the disk for jobs or a /path storage hangs".into(),
                [],
            )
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
            .map(|notice| format!("being evicted: {}", notice.words))
            .or(self.is_shutting_down.then(|| "shutting down".into()));
        findings.extend(leaving.map(|detail| finding(Check::Eviction, detail, [])));
        view.is_eviction_distant =
            !self.is_shutting_down && self.eviction.as_ref().is_some_and(|it| it.is_distant);
        view.warnings.extend(self.eviction_trouble.clone());
        findings.extend(self.storage.1.iter().cloned());
        let has_mounted =
            rules.volumes.is_empty() || self.storage.0.as_ref() == Some(&rules.revision);
        if has_mounted
            && view.waiting_for.is_none()
            && self.memory.has_gpus_of(&self.stored)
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
