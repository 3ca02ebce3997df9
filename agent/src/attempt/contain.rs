//! Starts an attempt's supervisor in a container, and sees that no container is left.

use super::{
    cache, limits, mounts,
    record::{Note, Record},
    setup::choose_cgroup,
};
use crate::{
    account::RunAs,
    cause::Cause,
    container::{Bind, Kind, Launch, Portable, Runtime, gpus, handover},
    isolation::hosts,
    node::Node,
    process::Process,
    shell::exit_of,
    storage::Definition,
    supervisor::{WORK, confinement},
    tool,
};
use anyhow::{Context, Result, anyhow};
use nix::unistd::{self, Gid, Uid};
use ranq_proto::v1::{self, Assignment, Container};
use ranq_spec::Image;
use serde::{Deserialize, Serialize};
use std::{fs::File, path::Path, time::Duration};
use tokio::process::Command;

const START_LIMIT: Duration = Duration::from_secs(600);
const SCRATCH: &str = "container";
const HOSTS: &str = "hosts";
/// Text for a shell, in an image that may have no bash.
const IN_A_SHELL: &str = r#"command -v bash >/dev/null && exec bash -c "$0"; exec sh -c "$0""#;
/// The image's /etc/profile adds to the variables, and changes none. It shares the text's first line.
const LOG_IN: &str = r#"__ranq_kept=$(export -p); { [ ! -r /etc/profile ] || . /etc/profile; __ranq_path=$PATH; eval "$__ranq_kept"; } >/dev/null 2>&1; PATH=$PATH:$__ranq_path; "#;

/// Stored in the attempt's record.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Contained {
    /// The supervisor runs in the container.
    Whole { runtime: Runtime, name: String },
    /// It runs on the host, and starts each rank after these words.
    EachRank(Vec<String>),
}

impl Contained {
    pub fn wrap(words: &[String], command: v1::Command) -> v1::Command {
        let own = if command.argv.is_empty() {
            vec![
                "/bin/sh".into(),
                "-c".into(),
                IN_A_SHELL.into(),
                [LOG_IN, &command.script].concat(),
            ]
        } else {
            command.argv
        };
        v1::Command { script: String::new(), argv: [words, &own].concat() }
    }
}

pub async fn start(
    node: &Node,
    record: &Record,
    assignment: &Assignment,
    container: &Container,
    run_as: &RunAs,
    tell: &tokio::sync::watch::Sender<String>,
) -> Result<(), Cause> {
    remove(record).await?;
    let wanted = container.image.clone().unwrap_or_default();
    let image: Image = wanted.name.parse().map_err(|why: String| anyhow!(why))?;
    let runtime = Runtime::find(&wanted.runtime, &image, container.host_mpirun).await?;
    if container.as_root && runtime.kind == Kind::Docker && run_as.uid != 0 {
        Err(anyhow!("under Docker, `as_root` needs an agent that is root"))?;
    }
    let attached = mounts::recorded(record);
    let on_mount = image.on_mount().and_then(|(variable, rest)| {
        Some(attached.iter().find(|mount| mount.variable == variable)?.seen_at.join(rest))
    });
    let image = match &image {
        Image::File(path) => on_mount
            .unwrap_or_else(|| record.job_dir().join(WORK).join(path))
            .to_string_lossy()
            .into(),
        _ => node.images.fetch(&runtime, &wanted, tell).await?,
    };

    if runtime.kind != Kind::Apptainer {
        record.write_json(Note::ImageVariables, &runtime.image_variables(&image).await?)?;
    }

    let same_path =
        |path: &Path, read_only| Bind { source: path.into(), target: path.into(), read_only };
    let mut binds = vec![same_path(record.job_dir(), false), same_path(&node.python_hook, true)];
    binds.push(same_path(&cache::folder(&node.state, assignment, run_as), false));
    let mut devices = Vec::new();
    if !assignment.gpus.is_empty() {
        let unready = |error| Cause::cannot_set_up(format!("{error:#}"));
        gpus::prepare(runtime.kind, &assignment.gpus).await.map_err(unready)?;
        binds.extend(gpus::nccl_files().iter().map(|file| same_path(file, true)));
        let minors = limits::gpu_filter(node, assignment).unwrap_or_default().minors;
        devices = gpus::devices(runtime.kind, "/dev".as_ref(), minors.into_iter());
    }
    // Slurm's scripts know a node's folders by their own paths, those that they only read too.
    for mount in attached.iter().filter(|it| it.read_only && !assignment.slurm.is_empty()) {
        let definition = assignment.mounts.get(&mount.variable).map(Definition::of).transpose()?;
        let target = mount.location.root.join(&mount.location.path);
        let is_covered = attached.iter().any(|other| target.starts_with(&other.seen_at))
            || binds.iter().any(|bind| bind.target == target);
        if definition.is_some_and(|it| it.folder().is_some()) && !is_covered {
            binds.push(Bind { source: mount.source.clone(), target, read_only: true });
        }
    }
    for mount in attached {
        if !binds.iter().any(|bind| bind.target == mount.seen_at) {
            binds.push(Bind {
                source: mount.source,
                target: mount.seen_at,
                read_only: mount.read_only,
            });
        }
    }
    let mut launch = Launch {
        kind: runtime.kind,
        name: format!("ranq-{}-{}", record.id, ranq_proto::random_hex(4)?),
        scratch: record.job_dir().join(SCRATCH),
        node_memory_bytes: node
            .health
            .latest()
            .hardware
            .as_ref()
            .map_or(1 << 30, |hardware| hardware.memory_bytes),
        cpus: limits::chosen_cpus(node, record, assignment),
        processes: limits::most_processes(),
        image,
        container,
        assignment,
        run_as,
        binds,
        devices,
    };
    if container.host_mpirun {
        let words =
            [runtime.program.to_string_lossy().into()].into_iter().chain(launch.arguments(None));
        record.write_json(Note::Container, &Contained::EachRank(words.collect()))?;
        return super::setup::start_supervisor(node, record);
    }
    let portable = node.portable.get_or_try_init(|| Portable::install(&node.helper)).await?;
    launch.binds.extend([same_path(portable.folder(), true), same_path(&node.helper, true)]);
    record.folder()?.run(|dir| dir.create_dir_all(SCRATCH)).await?;
    // Only Apptainer binds with the job's rights, and so may be given a path that the job can change.
    let mut source = record.path(Note::Hosts);
    if runtime.kind == Kind::Apptainer {
        let text = std::fs::read(&source)?;
        record.folder()?.run(move |dir| dir.write(HOSTS, text)).await?;
        source = record.job_dir().join(HOSTS);
    }
    launch.binds.push(Bind { source, target: hosts::FILE.into(), read_only: false });
    // Durably, since Docker and Podman remember a container across a power cut.
    let note = serde_json::to_vec(&Contained::Whole {
        runtime: runtime.clone(),
        name: launch.name.clone(),
    })
    .map_err(std::io::Error::from)?;
    ranq_files::write_private(&record.path(Note::Container), &note)?;

    let mut command = runtime.command();
    command.args(launch.arguments(portable.entry().to_str()));
    command
        .args(["agent", "supervise", &record.id.to_string(), "--in-container"])
        .arg(record.job_dir());
    if let Some(cgroup) = choose_cgroup(node, record)? {
        let limits =
            limits::of(node, record, assignment).filter(|_| runtime.kind == Kind::Apptainer);
        confinement::for_container(&cgroup, &limits.unwrap_or_default())?
            .admit_on_start(&mut command)?;
    }
    node.legacy_unit.as_ref().map(|unit| unit.admit_on_start(&mut command)).transpose()?;
    if runtime.kind == Kind::Apptainer {
        run_as_account(&mut command, run_as, &launch.scratch);
    }
    Ok(hand_over(command, &runtime, record).await?)
}

pub fn run_as_account(command: &mut Command, run_as: &RunAs, home: &Path) {
    command.env_clear().envs(super::setup::inherited()).env("HOME", home);
    command.env("APPTAINER_CONFIGDIR", home).env("SINGULARITY_CONFIGDIR", home);
    let (uid, gid, groups) =
        (Uid::from_raw(run_as.uid), Gid::from_raw(run_as.gid), run_as.groups());
    if uid != Uid::effective() {
        let change = move || {
            unistd::setgroups(&groups)?;
            Ok(unistd::setresgid(gid, gid, gid).and_then(|()| unistd::setresuid(uid, uid, uid))?)
        };
        // SAFETY: it makes three system calls and allocates nothing.
        unsafe { command.pre_exec(change) };
    }
}

async fn hand_over(mut command: Command, runtime: &Runtime, record: &Record) -> Result<()> {
    let door = handover::listen(&record.folder()?)?;
    let log = File::options()
        .read(true)
        .append(true)
        .create(true)
        .open(record.dir.join("supervisor.log"))?;
    let spawned =
        command.stdout(log.try_clone()?).stderr(log.try_clone()?).process_group(0).spawn();
    let mut child = spawned.with_context(|| format!("cannot run {}", runtime.program.display()))?;
    // If we are dropped, a runtime that is still on its way must not make the container after all.
    let mut starting = crate::shell::KillGroup(child.id().map(|pid| pid as i32));
    let how = tokio::select! {
        accepted = door.accept() => {
            let (supervisor, _) = accepted?;
            let pid = supervisor.peer_cred()?.pid().unwrap_or(0);
            Process::remember(pid as u32, &record.path(Note::Supervisor))?;
            handover::give(&supervisor, &record.listen()?)?;
            starting.0 = None;
            tokio::spawn(async move { child.wait().await });
            return Ok(());
        }
        status = child.wait() => {
            starting.0 = None;
            exit_of(status?).to_string()
        }
        () = tokio::time::sleep(START_LIMIT) => "took more than 10 minutes".into(),
    };
    let failed = tool::Failed { exit: None, how, output: tool::tail(&log), abandoned: None };
    Err(anyhow!("the container did not start: {}", failed.describe(&runtime.program)))
}

/// Apptainer's containers are only processes, which end with the supervisor.
pub async fn remove(record: &Record) -> Result<()> {
    if let Some(Contained::Whole { runtime, name }) = record.read_json(Note::Container) {
        if runtime.kind != Kind::Apptainer {
            runtime.remove(&name).await?;
        }
        std::fs::remove_file(record.path(Note::Container))?;
    }
    Ok(())
}
