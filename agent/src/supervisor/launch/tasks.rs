//! Starts the tasks of steps, in their caller's surroundings.

use super::{Launcher, pid_of, replace};
use crate::{
    shell::is_a,
    supervisor::{
        TMP, diagnose,
        environment::{self, Place, Variables},
        mpi,
        programs::Unstarted,
        session::Session,
        step::{Call, Share, Welcome, pmix},
        streams::Streams,
        wire,
    },
};
use nix::sys::stat::SFlag;
use ranq_proto::v1::{Exit, LogSource};
use rustix::io::{FdFlags, fcntl_setfd};
use std::{
    ffi::{OsStr, OsString},
    fs, io,
    os::{
        fd::AsRawFd,
        unix::{
            ffi::{OsStrExt, OsStringExt},
            net::UnixStream,
            process::CommandExt,
        },
    },
    path::PathBuf,
    process::{Command, Stdio},
};
use tokio::sync::oneshot;

/// All that the child with libpmix gets of a task's variables.
const FOR_PMIX: [&str; 7] =
    ["PATH", "LD_LIBRARY_PATH", "HOME", "TMPDIR", "RANQ_JOB_DIR", "PMIX_", "HWLOC_"];

/// A call as it is on this node.
struct Surroundings {
    argv: Vec<OsString>,
    folder: PathBuf,
    changes: Vec<Vec<u8>>,
}

impl Launcher {
    /// From the helper's `STEP`.
    pub fn read_call(&self, payload: &[u8]) -> Call {
        let mut items = wire::split(payload);
        let folder = self.at_full_path(items.next().unwrap_or_default());
        let count = items.next().and_then(|count| str::from_utf8(count).ok()?.parse().ok());
        let args =
            items.by_ref().take(count.unwrap_or(0)).map(|arg| self.at_full_path(arg)).collect();
        let (theirs, ours) = (Variables::parse(items), self.node_variables());
        let unset = ours.0.keys().filter(|name| !theirs.0.contains_key(*name));
        let mut changes = Vec::from_iter(unset.map(|name| name.as_bytes().to_vec()));
        changes.extend(theirs.changes_since(&ours).items().map(|item| self.at_full_path(&item)));
        changes.retain(|item| {
            let name = wire::variable(item).map_or(&item[..], |(name, _)| name);
            !environment::is_of_one_task(&self.job, &String::from_utf8_lossy(name))
        });
        Call { args, folder, changes, job_dir: self.own.job_dir.clone() }
    }

    fn surroundings(&self, share: &Share) -> Surroundings {
        let Some(call) = &share.call else {
            let argv = self.job.argv_of(self.job.own_ranks().start).into_iter().map(OsString::from);
            return Surroundings {
                argv: argv.collect(),
                folder: self.job.work(),
                changes: Vec::new(),
            };
        };
        let moved = |text: &Vec<u8>| replace(text, &call.job_dir, &self.own.job_dir);
        Surroundings {
            argv: call.args.iter().map(moved).map(OsString::from_vec).collect(),
            folder: OsString::from_vec(moved(&call.folder)).into(),
            changes: call.changes.iter().map(moved).collect(),
        }
    }

    /// Checks that the share can start here, and says how to offer it PMIx if it is to have MPI.
    pub fn open_share(&self, share: &Share) -> io::Result<Option<pmix::Plan>> {
        let here = self.surroundings(share);
        // The caller may have made it in its own node's working folder.
        if here.folder.starts_with(&self.job.dir) {
            fs::create_dir_all(&here.folder)?;
        } else if !is_a(SFlag::S_IFDIR, &here.folder) {
            let folder = here.folder.display();
            return Err(io::Error::other(format!(
                "it has no folder {folder}; start the step from one that it has"
            )));
        }
        if share.world.is_empty() {
            return Ok(None);
        }
        let mut variables = self.node_variables();
        variables.apply(&here.changes);
        let path = variables.get("PATH").unwrap_or_default().to_owned();
        // `srun` runs the program after its own words. An argument may name one that is never run.
        let words = texts(&here.argv);
        let wrapper = words.first().filter(|first| first.ends_with("/ranq-slurm"));
        let at = wrapper.and(words.iter().position(|word| word == "--")).map_or(0, |end| end + 1);
        let program =
            words.get(at).and_then(|word| diagnose::open_mpi_program(word, &here.folder, &path));
        variables
            .0
            .retain(|name, _| FOR_PMIX.iter().any(|it| name.as_bytes().starts_with(it.as_bytes())));
        let command = |program: &PathBuf| {
            let mut command = self.command(&[program.as_os_str()], &variables, &[]);
            command
                .args(["agent", "pmix"])
                .process_group(0)
                .stdout(Stdio::null())
                .stderr(Stdio::null());
            command
        };
        let name = |&node: &u32| Some(self.job.members().get(node as usize)?.name.clone());
        let folder = self.job.short_dir.join(TMP).join(format!("pmix-{}", share.step));
        let setup = pmix::Setup {
            share: Share { call: None, ..share.clone() },
            names: share.layout.nodes.iter().filter_map(name).collect(),
            libraries: mpi::pmix_libraries(&here.folder, &path),
            folder: folder.to_string_lossy().into(),
        };
        let needed_by = program.map(|program| program.name);
        Ok(Some(pmix::Plan {
            setup,
            commands: self.job.ways_to_run_ranq().iter().map(command).collect(),
            needed_by: if share.call.is_some() { needed_by } else { Some("the job".into()) },
        }))
    }

    /// One for each of the share's ranks.
    pub fn start_tasks(
        &self,
        share: &Share,
        welcomes: Vec<Welcome>,
    ) -> Vec<Result<(Session, oneshot::Sender<Exit>), Unstarted>> {
        let (here, as_job) = (self.surroundings(share), self.job.narrowed_to(share));
        let start = |((local, rank), welcome): ((u32, u32), Welcome)| {
            let mut variables = self.variables(Place::Task(&as_job, local));
            variables.apply(&here.changes);
            variables.set_path("PWD", &here.folder);
            environment::set_task_position(&mut variables, &self.job, share, rank, local);
            if welcome.pmi.is_some() {
                mpi::set_direct_launch(&mut variables, &self.job);
            }
            variables.0.extend(welcome.variables.0);
            let mut command = self.command(&here.argv, &variables, &[]);
            pass_pmi(command.current_dir(&here.folder), welcome.pmi);
            let started = Streams::pipes_to(&mut command)
                .and_then(|streams| Ok(Session::of(pid_of(command.spawn()?), Some(streams))));
            started.map_err(|error| {
                Unstarted::new(
                    &here.folder,
                    &texts(&here.argv),
                    &variables,
                    LogSource::Rank,
                    &error,
                )
            })
        };
        (0..).zip(share.ranks()).zip(welcomes).map(start).collect()
    }

    /// Whether mpirun would only slow the job down. It is kept for all that is not plainly a program of
    /// Open MPI that starts no other.
    pub fn can_launch_directly(&self) -> bool {
        let (variables, argv) = (self.node_variables(), self.job.argv_of(0));
        let path = variables.get("PATH").unwrap_or(OsStr::new(""));
        self.job.assignment.may_launch_directly
            && self.peers.iter().all(|peer| peer.takes_steps)
            && !mpi::has_settings_for_mpirun(&self.job, &self.prepared.exported)
            && diagnose::only_program(&argv)
                .and_then(|word| diagnose::open_mpi_program(word, &self.job.work(), path))
                .is_some_and(|program| !program.starts_others)
    }
}

fn texts(argv: &[OsString]) -> Vec<String> {
    argv.iter().map(|word| word.to_string_lossy().into()).collect()
}

/// Only this child inherits the socket.
pub(super) fn pass_pmi(command: &mut Command, socket: Option<UnixStream>) {
    if let Some(socket) = socket {
        command.env("PMI_FD", socket.as_raw_fd().to_string());
        // SAFETY: it makes one system call and allocates nothing.
        unsafe { command.pre_exec(move || Ok(fcntl_setfd(&socket, FdFlags::empty())?)) };
    }
}
