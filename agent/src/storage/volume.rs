//! One mount: who uses it, and whether it works.

use super::{
    Definition, VolumeDir,
    fence::is_fenced,
    rclone::Rclone,
    worker::{self, DEAD, Task},
};
use crate::{cgroup::Cgroup, mount_table, tool};
use anyhow::{Result, anyhow};
use ranq_spec::Mounter;
use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};
use tokio::{
    process::Child,
    sync::{Notify, watch},
    time::{Instant, sleep},
};

/// Trying rclone's server costs a process and a request, so only one check in this many does.
const CHECKS_PER_SERVER_TRY: u32 = 6;
const LONGEST_LOG: u64 = 4 << 20;

pub struct Settings {
    pub interval: Duration,
    pub probe_timeout: Duration,
    pub mount_timeout: Duration,
    pub boot_id: String,
    /// Where a daemon outlives the agent's own unit.
    pub home: Option<Cgroup>,
    /// Told whenever a volume's fault comes, changes or goes.
    pub fault_changed: Notify,
}

#[derive(Clone, Default, PartialEq)]
pub struct Condition {
    /// `None` while it is not mounted.
    pub generation: Option<String>,
    /// A sentence.
    pub fault: Option<String>,
    pub has_worked: bool,
}

/// Held while the volume is mounted or checked.
#[derive(Default)]
pub(super) struct Work {
    pub(super) stuck_probe: Option<Box<Child>>,
    pub(super) last_failure: Option<Instant>,
}

pub struct Volume {
    pub definition: Definition,
    pub dir: VolumeDir,
    pub(super) settings: Arc<Settings>,
    pub condition: watch::Sender<Condition>,
    work: tokio::sync::Mutex<Work>,
    users: Mutex<Users>,
}

struct Users {
    count: usize,
    last_left: Instant,
    /// Where jobs see it, and the path within it that each sees.
    views: Vec<(PathBuf, PathBuf)>,
}

/// Keeps a volume mounted, and from being mounted anew while it only hangs.
pub struct Use {
    volume: Arc<Volume>,
    view: Option<PathBuf>,
}

impl Use {
    pub fn new(volume: Arc<Volume>) -> Self {
        volume.users().count += 1;
        Self { volume, view: None }
    }

    pub fn seen_at(&mut self, view: &Path, path: &str) {
        self.volume.users().views.push((view.into(), path.into()));
        self.view = Some(view.into());
    }
}

impl std::ops::Deref for Use {
    type Target = Arc<Volume>;

    fn deref(&self) -> &Arc<Volume> {
        &self.volume
    }
}

impl Drop for Use {
    fn drop(&mut self) {
        let mut users = self.volume.users();
        (users.count, users.last_left) = (users.count - 1, Instant::now());
        users.views.retain(|(view, _)| Some(view) != self.view.as_ref());
    }
}

impl Volume {
    /// Takes over the mount that an earlier agent left in the folder, if there is one.
    pub fn new(definition: Definition, dir: VolumeDir, settings: Arc<Settings>) -> Arc<Self> {
        let generation = dir.generation(&settings.boot_id);
        let condition = Condition { has_worked: generation.is_some(), generation, fault: None };
        let users = Users { count: 0, last_left: Instant::now(), views: Vec::new() };
        Arc::new(Self {
            definition,
            dir,
            settings,
            condition: watch::Sender::new(condition),
            work: Default::default(),
            users: users.into(),
        })
    }

    fn users(&self) -> MutexGuard<'_, Users> {
        self.users.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn idle_for(&self) -> Option<Duration> {
        let users = self.users();
        (users.count == 0).then(|| users.last_left.elapsed())
    }

    pub fn root(&self) -> PathBuf {
        self.definition.folder().map_or_else(|| self.dir.mount_point(), PathBuf::from)
    }

    pub fn fault(&self) -> Option<String> {
        self.condition.borrow().fault.clone()
    }

    pub async fn until_faulty(&self) -> String {
        let _ = self.condition.subscribe().wait_for(|condition| condition.fault.is_some()).await;
        self.fault().unwrap_or_default()
    }

    pub(super) fn set_fault(&self, what: &str, why: &str, is_dead: bool) -> String {
        let fault = format!("{} {what}: {why}", self.definition.label());
        if self.fault().is_none() {
            tracing::warn!("{fault}");
        }
        self.change_condition(|condition| {
            condition.fault = Some(fault.clone());
            condition.generation.take_if(|_| is_dead);
        });
        fault
    }

    pub(super) fn change_condition(&self, change: impl FnOnce(&mut Condition)) {
        self.condition.send_if_modified(|condition| {
            let before = condition.clone();
            change(condition);
            if condition.fault != before.fault {
                self.settings.fault_changed.notify_one();
            }
            *condition != before
        });
    }

    /// Returns the generation of a mount that works.
    pub async fn ensure(&self, tries: u32) -> Result<String> {
        let asked = Instant::now();
        let mut work = self.work.lock().await;
        self.notice_death();
        if self.fault().is_some() && work.last_failure < Some(asked) {
            self.probe(&mut work, true).await;
        }
        // Those who waited for a mount that has just failed share its failure.
        if self.condition.borrow().generation.is_none() && work.last_failure < Some(asked) {
            self.mount(&mut work, tries).await;
        }
        match self.condition.borrow().clone() {
            Condition { generation: Some(generation), fault: None, .. } => Ok(generation),
            condition => Err(anyhow!(condition.fault.unwrap_or_default())),
        }
    }

    /// Looks at it now.
    pub async fn check(&self) {
        let mut work = self.work.lock().await;
        self.notice_death();
        self.probe(&mut work, true).await;
    }

    /// Checks it from time to time, and mounts it again when it has died. Never returns.
    pub async fn keep_up(&self) {
        for round in (0..CHECKS_PER_SERVER_TRY).cycle() {
            sleep(self.settings.interval).await;
            let mut work = self.work.lock().await;
            // A daemon that is paused would not answer, and is not at fault.
            if !self.condition.borrow().has_worked || is_fenced(&self.dir.leases()) {
                continue;
            }
            self.notice_death();
            self.probe(&mut work, round == 0 || self.fault().is_some()).await;
            let is_down = self.condition.borrow().generation.is_none();
            // A mount that only hangs may recover, and a new one would end its jobs for certain.
            if is_down || (work.stuck_probe.is_some() && self.idle_for().is_some()) {
                self.mount(&mut work, 1).await;
            }
        }
    }

    fn notice_death(&self) {
        if self.condition.borrow().generation.is_none() || self.definition.folder().is_some() {
            return;
        }
        if self.definition.has_daemon() && self.dir.daemon().is_none() {
            self.set_fault(
                "died",
                &format!("its {} has gone", self.definition.storage.mounter()),
                true,
            );
        } else if (0..3)
            .all(|_| mount_table::beneath(&self.root()).is_ok_and(|mounts| mounts.is_empty()))
        {
            // Older kernels can skip a line of the table while another mount goes.
            self.set_fault("died", "it was unmounted", true);
        }
    }

    async fn probe(&self, work: &mut Work, server_too: bool) {
        work.stuck_probe.take_if(|probe| !matches!(probe.try_wait(), Ok(None)));
        if self.condition.borrow().generation.is_none() || work.stuck_probe.is_some() {
            return;
        }
        let log = self.dir.log();
        if log.metadata().is_ok_and(|log| log.len() > LONGEST_LOG) {
            let _ = File::create(log);
        }
        if let Err(failed) = self.touch().await {
            let is_dead = failed.exit.is_some_and(|exit| exit.code == i32::from(DEAD));
            self.set_fault(
                if is_dead { "died" } else { "does not answer" },
                &worker::describe(&failed),
                is_dead,
            );
            work.stuck_probe = failed.abandoned;
        } else if let Some(rclone) = self.rclone(self.settings.probe_timeout).filter(|_| server_too)
            && let Err(error) = rclone.try_server().await
        {
            self.set_fault("does not answer", &format!("{error:#}"), false);
        } else {
            self.change_condition(|condition| condition.fault = None);
        }
    }

    /// A folder that once lay on a mount of its own, and no longer does, is the bare one beneath.
    pub(super) async fn touch(&self) -> Result<(), tool::Failed> {
        let holder =
            tool::run(Task::Probe(self.root()).command(), self.settings.probe_timeout).await?;
        let note = self.dir.0.join("holder");
        match fs::read_to_string(&note) {
            Ok(known) if Path::new(&known) > Path::new(&holder) => Err(tool::Failed {
                exit: Some(ranq_proto::v1::Exit::with_code(DEAD.into())),
                how: String::new(),
                output: format!("{known} is no longer mounted"),
                abandoned: None,
            }),
            Ok(_) => Ok(()),
            Err(_) => Ok(fs::write(note, holder)?),
        }
    }

    pub(super) fn rclone(&self, limit: Duration) -> Option<Rclone<'_>> {
        let program = tool::find("rclone")
            .filter(|_| self.definition.storage.mounter() == Mounter::Rclone)?;
        Some(Rclone { program, definition: &self.definition, dir: &self.dir, limit })
    }

    /// If it has several users: where each sees it, and the path within it that each sees.
    pub(super) fn views_of_others(&self) -> Option<Vec<(PathBuf, PathBuf)>> {
        let users = self.users();
        (users.count > 1).then(|| [&users.views[..], &[(self.root(), PathBuf::new())]].concat())
    }
}
