//! Mounts a volume, and proves that the mount works.

use super::{
    POLL, Volume,
    cache::Cache,
    mounters::{find_helper, mount_command},
    rclone,
    volume::{Condition, Work},
    worker,
};
use crate::{mount_table, process::Process, tool};
use anyhow::{Context, Result, bail, ensure};
use ranq_files::{create_private_dir, write_private};
use ranq_spec::Mounter;
use std::{
    fs::{self, File},
    os::unix::fs::{OpenOptionsExt, PermissionsExt},
    time::Duration,
};
use tokio::{
    process::Command,
    time::{Instant, sleep},
};

impl Volume {
    pub(super) async fn mount(&self, work: &mut Work, tries: u32) {
        let has_worked = self.condition.borrow().has_worked;
        for number in 1..=tries {
            match self.mount_once(work).await {
                Ok(generation) => {
                    tracing::info!("{} is mounted", self.definition.label());
                    let working =
                        Condition { generation: Some(generation), fault: None, has_worked: true };
                    self.change_condition(|condition| *condition = working);
                    return;
                }
                Err(error) if number == tries => {
                    let what =
                        if has_worked { "cannot be mounted again" } else { "cannot be mounted" };
                    self.set_fault(what, &self.definition.redact(&format!("{error:#}")), true);
                    let _ = self.dir.unmount().await;
                    work.last_failure = Some(Instant::now());
                }
                Err(_) => {
                    sleep(self.settings.interval.min(Duration::from_secs(number.into()))).await
                }
            }
        }
    }

    async fn mount_once(&self, work: &mut Work) -> Result<String> {
        let generation_file = self.dir.generation_file();
        self.change_condition(|condition| condition.generation = None);
        self.dir.unmount().await?;
        work.stuck_probe.take_if(|probe| {
            !matches!(probe.try_wait(), Ok(None)) || self.definition.folder().is_none()
        });
        ensure!(work.stuck_probe.is_none(), "it still hangs");
        create_private_dir(&self.dir.0)?;
        write_private(&self.dir.definition_file(), &serde_json::to_vec(&self.definition)?)?;
        let generation = format!("{} {}", self.settings.boot_id, ranq_proto::random_hex(8)?);
        // Before the mount, so that no later agent takes a new mount for the one that a job has.
        if generation_file.exists() {
            fs::write(&generation_file, &generation)?;
        }
        if self.definition.folder().is_none() {
            create_private_dir(&self.dir.mount_point())?;
            let bare = File::open(self.dir.mount_point())?;
            bare.set_permissions(fs::Permissions::from_mode(0o700))?;
            let mounted = self.run_helper().await;
            // If the mount goes, a job that has only a link to it cannot write to the folder beneath.
            bare.set_permissions(fs::Permissions::from_mode(0o500))?;
            mounted?;
        }
        if let Err(failed) = self.touch().await {
            let why = worker::describe(&failed);
            work.stuck_probe = failed.abandoned;
            bail!(why);
        }
        fs::write(generation_file, &generation)?;
        Ok(generation)
    }

    async fn run_helper(&self) -> Result<()> {
        let (definition, limit) = (&self.definition, self.settings.mount_timeout);
        let program = find_helper(&definition.storage)?;
        if let Some(rclone) = self.rclone(limit) {
            rclone.prepare().await?;
        }
        let wanted = mount_command(definition, &self.dir)?;
        let mut command = tool::command(&program);
        if definition.has_daemon() {
            File::create(self.dir.fence_mark())?;
            command = tool::ranq_agent("fence");
            command
                .arg(self.dir.leases())
                .arg("--")
                .arg(&program)
                .stdin(std::process::Stdio::null());
        }
        command
            .args(wanted.arguments)
            .envs(wanted.variables)
            .env_remove("NOTIFY_SOCKET")
            .current_dir(&self.dir.0);
        self.settings.home.as_ref().map(|home| home.admit_on_start(&mut command)).transpose()?;
        let log = File::options()
            .read(true)
            .append(true)
            .create(true)
            .mode(0o600)
            .open(self.dir.log())?;
        log.set_len(0)?;
        let ran = if definition.has_daemon() {
            self.start_daemon(command, &log).await
        } else {
            tool::run_logged(command, &log, limit).await.map(drop)
        };
        if let Err(failed) = ran {
            log.set_len(0)?;
            bail!(
                tool::Failed { output: definition.redact(&failed.output), ..failed }
                    .describe(&program)
            );
        }
        ensure!(
            !mount_table::beneath(&self.root())?.is_empty(),
            "its command passed, but mounted nothing"
        );
        if definition.storage.mounter() == Mounter::Rclone {
            self.note_cache().await?;
        }
        Ok(())
    }

    async fn start_daemon(&self, mut command: Command, log: &File) -> Result<(), tool::Failed> {
        let mut daemon =
            command.stdout(log.try_clone()?).stderr(log.try_clone()?).process_group(0).spawn()?;
        Process::remember(daemon.id().unwrap_or(0), &self.dir.daemon_pid())?;
        let deadline = Instant::now() + self.settings.mount_timeout;
        while mount_table::beneath(&self.root())?.is_empty() {
            let how = match daemon.try_wait()? {
                Some(status) => crate::shell::exit_of(status).to_string(),
                None if Instant::now() > deadline => "mounted nothing in time".into(),
                None => {
                    sleep(POLL).await;
                    continue;
                }
            };
            return Err(tool::Failed { exit: None, how, output: tool::tail(log), abandoned: None });
        }
        tokio::spawn(async move { daemon.wait().await });
        Ok(())
    }

    /// An admin's flag may have turned the cache off.
    async fn note_cache(&self) -> Result<()> {
        let stats = rclone::call(&self.dir, "vfs/stats").await?;
        if let Some(cache) = stats.get("diskCache") {
            let cache: Cache = serde_json::from_value(cache.clone())
                .context("rclone's cache is of an unknown kind")?;
            write_private(&self.dir.cache_note(), &serde_json::to_vec(&cache)?)?;
        }
        Ok(())
    }
}
