//! A job from the command line: a file, flags that win over it, or both.

use crate::{Usage, foreign::ForeignArgs, terminal::warn};
use anyhow::Result;
use ranq_spec::{
    Array, Command, Count, Document, Duration, Fabric, Image, Job, Launch, Mount, OnLost, Priority,
    Pull, RanksPerNode, Size, StopSignal, StoragePath, SweepMode,
    foreign::{Notes, SizedPool, Translated},
    in_order,
};
use serde::de::IgnoredAny;
use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

#[derive(clap::Args)]
pub struct JobArgs {
    /// A job file, YAML or JSON, a Batch AI job.json, or a Shipyard folder
    #[arg(value_name = "FILE")]
    file: Vec<PathBuf>,
    /// The command to run, as it is, with no shell
    #[arg(last = true, value_name = "COMMAND", conflicts_with = "command")]
    argv: Vec<String>,
    #[command(flatten)]
    foreign: ForeignArgs,
    #[command(flatten)]
    flags: Flags,
}

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Job fields, which win over the file")]
struct Flags {
    /// A name for listings [default: the command's first word]
    #[arg(long)]
    name: Option<String>,
    /// The pool to run in [default: default]
    #[arg(long)]
    pool: Option<String>,
    /// How many nodes, or `all` of the pool [default: 1]
    #[arg(short = 'N', long, value_name = "N")]
    nodes: Option<Count>,
    /// GPUs on each node
    #[arg(long, value_name = "N")]
    gpus: Option<Count>,
    /// Only GPUs with these words in their name, such as H100
    #[arg(long, value_name = "MODEL")]
    gpu_model: Option<String>,
    /// Only GPUs with at least this much memory
    #[arg(long, value_name = "SIZE")]
    gpu_memory: Option<Size>,
    /// `ib` waits for InfiniBand, `tcp` turns it off, `auto` uses it if the nodes share it [default: auto]
    #[arg(long, value_name = "MODE")]
    fabric: Option<Fabric>,
    /// CPUs on each node [default: one for each rank, or the GPUs' share]
    #[arg(long, value_name = "N")]
    cpus: Option<u32>,
    /// Memory on each node, such as 16G
    #[arg(long, value_name = "SIZE")]
    memory: Option<Size>,
    /// Share no node with another job
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    exclusive: Option<bool>,
    /// `ranks` starts the command once for each rank, `mpi` through mpirun, `leader` once [default: ranks]
    #[arg(long, value_name = "MODE")]
    launch: Option<Launch>,
    /// The launcher for --launch mpi, with any arguments [default: mpirun]
    #[arg(long, value_name = "TEXT")]
    mpirun: Option<String>,
    /// A number, `gpus` or `cpus` [default: 1]
    #[arg(long, value_name = "N", conflicts_with = "ranks_per_socket")]
    ranks_per_node: Option<RanksPerNode>,
    /// Take whole nodes, and pin this many ranks to each socket
    #[arg(long, value_name = "N")]
    ranks_per_socket: Option<u32>,
    /// Ranks in all, spread evenly over the nodes
    #[arg(long, value_name = "N")]
    ranks: Option<u32>,
    /// A file or folder for every node's working folder; may be repeated
    #[arg(long, value_name = "PATH")]
    send: Vec<String>,
    /// Download a file into the working folder of each node; may be repeated
    #[arg(long, value_name = "PATH=URL", value_parser = pair)]
    fetch: Vec<(String, String)>,
    /// Run in this container image, or in this .sif
    #[arg(long)]
    image: Option<Image>,
    /// Pull the image if it is `missing`, or `always` [default: missing]
    #[arg(long, value_name = "WHEN")]
    pull: Option<Pull>,
    /// The secret that holds USER:PASSWORD for the image's registry
    #[arg(long, value_name = "SECRET")]
    image_login: Option<String>,
    /// Be root in the container, if the pool allows it
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    as_root: Option<bool>,
    /// Run the node's mpirun, and each rank through `apptainer exec`
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    host_mpirun: Option<bool>,
    /// A flag for the container runtime, which the pool must allow; may be repeated
    #[arg(
        long = "container-option",
        alias = "container-options",
        value_name = "FLAG",
        allow_hyphen_values = true
    )]
    container_options: Vec<String>,
    /// Storage to find at $RANQ_MOUNT_NAME; may be repeated
    #[arg(long = "mount", alias = "mounts", value_name = "NAME=STORAGE[/PATH][:ro]", value_parser = mount)]
    mounts: Vec<(String, Mount)>,
    /// Make $RANQ_OUTPUT a new folder here [default: the scheduler keeps the outputs]
    #[arg(long, value_name = "STORAGE[/PATH]")]
    output_to: Option<StoragePath>,
    /// A secret to get as a variable; may be repeated
    #[arg(long = "secret", alias = "secrets", value_name = "NAME", value_delimiter = ',')]
    secrets: Vec<String>,
    /// Shell text to run on every node before any rank starts
    #[arg(long, value_name = "TEXT")]
    prep: Option<String>,
    /// Shell text to run as the command
    #[arg(long, value_name = "TEXT")]
    command: Option<String>,
    /// A variable for the job; a bare NAME takes its value from here; may be repeated
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = variable)]
    env: Vec<(String, String)>,
    /// Stop the job after this long, such as 90m or 1:30:00
    #[arg(long, value_name = "TIME")]
    time_limit: Option<Duration>,
    /// Stop and retry the job if it neither logs nor touches $RANQ_PROGRESS for this long
    #[arg(long, value_name = "TIME")]
    stall_limit: Option<Duration>,
    /// The signal that asks ranks to stop [default: TERM]
    #[arg(long, value_name = "SIGNAL")]
    stop_signal: Option<StopSignal>,
    /// The time between the stop signal and KILL [default: 10s]
    #[arg(long, value_name = "TIME")]
    grace: Option<Duration>,
    /// How often to try again after the job's own failure [default: 0]
    #[arg(long, value_name = "N")]
    retries: Option<u32>,
    /// `pause` or `keep` running, on a node that has lost the scheduler [default: pause]
    #[arg(long, value_name = "MODE")]
    on_lost: Option<OnLost>,
    /// From -1000 to 1000; the higher goes first among your jobs [default: 0]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    priority: Option<Priority>,
    /// Give way to a higher priority, and start again later
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    preemptible: Option<bool>,
    /// Only nodes with this label; may be repeated
    #[arg(long = "label", alias = "labels", value_name = "NAME=VALUE", value_parser = pair)]
    labels: Vec<(String, String)>,
    /// A task for each index, such as 0-99, 1,5,9, 0-99:10, or 0-99%8 for 8 at a time
    #[arg(long, value_name = "INDICES")]
    array: Option<Array>,
    /// A task for each of a variable's values; may be repeated
    #[arg(long, value_name = "NAME=A,B,...", value_parser = pair)]
    sweep: Vec<(String, String)>,
    /// `grid`, `zip` or `random` [default: grid]
    #[arg(long, value_name = "MODE")]
    sweep_mode: Option<SweepMode>,
    /// How many tasks a random sweep draws
    #[arg(long, value_name = "N")]
    sweep_samples: Option<u32>,
    /// The same seed draws the same values [default: 0]
    #[arg(long, value_name = "N")]
    sweep_seed: Option<u32>,
    /// A task for each file that matches, found at $RANQ_FILE
    #[arg(long, value_name = "STORAGE/PATTERN")]
    each_file: Option<String>,
    /// Run at most this many tasks at once
    #[arg(long, value_name = "N")]
    parallel: Option<u32>,
    /// Start once these jobs have succeeded
    #[arg(long, value_name = "JOB,...", value_delimiter = ',')]
    after: Vec<u64>,
    /// Start once these jobs have ended, however
    #[arg(long, value_name = "JOB,...", value_delimiter = ',')]
    after_any: Vec<u64>,
}

fn variable(text: &str) -> Result<(String, String), String> {
    match text.split_once('=') {
        Some((name, value)) => Ok((name.into(), value.into())),
        None => Ok((
            text.into(),
            std::env::var(text)
                .map_err(|_| format!("{text} is not set here; write {text}=VALUE"))?,
        )),
    }
}

fn pair(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into())).ok_or("write NAME=VALUE")
}

/// With no name, it takes its storage's.
fn mount(text: &str) -> Result<(String, Mount), String> {
    match text.split_once('=').filter(|(name, _)| !name.contains('/')) {
        Some((name, mount)) => Ok((name.into(), mount.parse()?)),
        None => text.parse().map(|mount: Mount| (mount.place.storage.clone(), mount)),
    }
}

pub struct LoadedJobs {
    /// Each comes after those that it needs.
    pub specs: Vec<Job>,
    /// What the paths in `send` are relative to.
    pub base: PathBuf,
    pub names_nodes: bool,
    /// Set if they came from another tool's files.
    pub notes: Option<Notes>,
}

impl JobArgs {
    fn only_file(&self) -> Option<&Path> {
        self.file.first().filter(|_| self.file.len() == 1).map(PathBuf::as_path)
    }

    /// Set if the file is a Batch AI cluster's.
    pub fn cluster(&self) -> Result<Option<Translated<SizedPool>>> {
        self.only_file().map_or(Ok(None), |path| self.foreign.read_cluster(path, None))
    }

    pub fn load(self) -> Result<LoadedJobs> {
        if let Some(Translated { spec, notes }) =
            self.only_file().map_or(Ok(None), |path| self.foreign.read_jobs(path))?
        {
            notes.warnings.iter().for_each(|warning| warn(warning));
            if !self.argv.is_empty()
                || self.flags.command.is_some()
                || self.flags.prep.is_some()
                || self.flags.nodes.is_some()
            {
                Err(Usage("another tool's job keeps its commands and nodes; edit its file, or what `ranq check` prints".into()))?;
            }
            let specs = self.flags.apply_to_each(spec)?;
            return Ok(LoadedJobs {
                specs,
                base: ".".into(),
                names_nodes: true,
                notes: Some(notes),
            });
        }
        let Self { file, argv, mut flags, .. } = self;
        let folder = file.first().and_then(|path| path.parent()).filter(|_| flags.send.is_empty());
        let base = Path::new(".").join(folder.unwrap_or(Path::new("")));
        let is_program = |path: &Path| {
            !path.extension().is_some_and(|end| {
                ["yaml", "yml", "json"].map(Into::into).contains(&end.to_owned())
            })
        };
        let as_command = || {
            let words: Vec<_> = file.iter().map(|word| word.to_string_lossy()).collect();
            format!("to run a command, put `--` before it: `-- {}`", words.join(" "))
        };
        let (document, mut spec): (_, Job) = match &file[..] {
            [] if argv.is_empty() && flags.command.is_none() => {
                Err(Usage("give a job file, or `--` and a command".into()))?
            }
            [] => (None, Job::default()),
            [path] => match Document::open(path) {
                Ok(list) if list.is_list() && argv.is_empty() && flags.command.is_none() => {
                    let specs = flags.apply_to_each(list.parse()?)?;
                    return Ok(LoadedJobs { specs, base, names_nodes: true, notes: None });
                }
                opened => match opened.and_then(|document| Ok((document.parse()?, document))) {
                    Ok((spec, document)) => (Some(document), spec),
                    Err(error) if is_program(path) => {
                        Err(Usage(format!("{error}\n{}", as_command())))?
                    }
                    Err(error) => Err(error)?,
                },
            },
            _ => Err(Usage(format!("give one job file; {}", as_command())))?,
        };
        let in_file = document
            .as_ref()
            .and_then(|document| document.parse::<BTreeMap<String, IgnoredAny>>().ok());
        let names_nodes =
            flags.nodes.is_some() || in_file.is_some_and(|fields| fields.contains_key("nodes"));
        let from_file = serde_json::json!(spec);
        if let Some(command) = flags
            .command
            .take()
            .map(Command::Script)
            .or((!argv.is_empty()).then_some(Command::Argv(argv)))
        {
            spec.command = command;
        }
        flags.apply(&mut spec);
        match (spec.check(), document) {
            (Ok(()), _) => {
                Ok(LoadedJobs { specs: in_order(vec![spec])?, base, names_nodes, notes: None })
            }
            (Err(invalid), Some(document))
                if from_file[invalid.field] == serde_json::json!(spec)[invalid.field] =>
            {
                Err(document.blame(&invalid).into())
            }
            (Err(invalid), _) => Err(invalid.into()),
        }
    }
}

impl Flags {
    fn apply_to_each(&self, mut jobs: Vec<Job>) -> Result<Vec<Job>> {
        for job in &mut jobs {
            self.clone().apply(job);
            job.check()
                .map_err(|invalid| Usage(format!("in job {}, {invalid}", job.display_name())))?;
        }
        Ok(in_order(jobs)?)
    }

    fn apply(self, job: &mut Job) {
        macro_rules! set {
            ($($field:ident),*) => { $(if let Some(value) = self.$field { job.$field = value.into(); })* };
        }
        if self.ranks_per_node.is_some() || self.ranks_per_socket.is_some() || self.ranks.is_some()
        {
            (job.ranks_per_node, job.ranks_per_socket, job.ranks) =
                (self.ranks_per_node, self.ranks_per_socket, self.ranks);
        }
        set!(
            name,
            pool,
            nodes,
            gpus,
            gpu_model,
            gpu_memory,
            fabric,
            cpus,
            memory,
            exclusive,
            launch,
            time_limit,
            stop_signal,
            grace,
            retries,
            on_lost,
            image,
            pull,
            image_login,
            as_root,
            host_mpirun,
            output_to,
            stall_limit,
            priority,
            preemptible,
            array,
            sweep_mode,
            sweep_samples,
            sweep_seed,
            each_file,
            parallel
        );
        job.labels.extend(self.labels);
        job.sweep.0.retain(|(known, _)| self.sweep.iter().all(|(name, _)| name != known));
        for (name, list) in self.sweep {
            // The comma of `uniform(0,1)` parts no values.
            let values = if list.ends_with(')') && list.matches('(').count() == 1 {
                vec![list]
            } else {
                list.split(',').map(String::from).collect()
            };
            match job.sweep.0.iter_mut().find(|(known, _)| *known == name) {
                Some((_, known)) => known.extend(values),
                None => job.sweep.0.push((name, values)),
            }
        }
        for (given, field) in [(self.after, &mut job.after), (self.after_any, &mut job.after_any)] {
            if !given.is_empty() {
                *field = given;
            }
        }
        job.mounts.extend(self.mounts);
        job.fetch.extend(self.fetch);
        job.container_options.extend(self.container_options);
        job.secrets.extend(self.secrets);
        job.mpirun = self.mpirun.map(Command::Script).or(job.mpirun.take());
        job.prep = self.prep.map(Command::Script).or(job.prep.take());
        job.env.extend(self.env);
        if !self.send.is_empty() {
            job.send = self.send;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use clap::{Args, FromArgMatches};

    fn load(args: &[&str]) -> Result<Job> {
        let matches = JobArgs::augment_args(clap::Command::new("x").no_binary_name(true))
            .try_get_matches_from(args)?;
        Ok(JobArgs::from_arg_matches(&matches)?.load()?.specs.remove(0))
    }

    #[test]
    fn every_field_is_a_flag_that_sets_it() {
        let unknown =
            Document::from_bytes("f", b"zzz: 1").unwrap().parse::<Job>().unwrap_err().to_string();
        let fields = unknown.lines().next().unwrap().split_once("the fields are ").unwrap().1;
        for field in fields.split(", ").filter(|field| !["roles", "needs"].contains(field)) {
            let flag = format!("--{}", field.replace('_', "-"));
            let mut base = vec!["--launch=mpi", "--command=base", "--gpus=1", "--image=base"];
            base.extend(match field {
                "sweep_mode" | "parallel" => &["--sweep=v=1"][..],
                "sweep_samples" | "sweep_seed" => {
                    &["--sweep=v=1", "--sweep-mode=random", "--sweep-samples=1"]
                }
                _ => &[],
            });
            base.retain(|other| !other.starts_with(&format!("{flag}=")));
            let values = [
                "7",
                "7G",
                "7m",
                "true",
                "leader",
                "keep",
                "ib",
                "INT",
                "A=b",
                "always",
                "zip",
                "a=http://b",
            ]
            .into_iter();
            let mut jobs = values.filter_map(|value| {
                load(&[&base[..], &[&*format!("{flag}={value}")]].concat()).ok()
            });
            let job = jobs.next().unwrap_or_else(|| panic!("there is no {flag}"));
            assert_ne!(
                serde_json::json!(job)[field],
                serde_json::json!(Job::default())[field],
                "{flag} does nothing"
            );
        }
    }

    #[test]
    fn flags_win_and_variables_merge() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(
            &file,
            "command: a\nexclusive: true\nranks_per_socket: 2\nenv: {A: 1, B: 1}",
        )
        .unwrap();
        let path = file.path().to_str().unwrap();
        let job =
            load(&[path, "--exclusive=false", "--ranks-per-node", "3", "-e", "B=2", "--", "b"])
                .unwrap();
        assert_eq!(
            (job.exclusive, job.ranks_per_socket, job.ranks_per_node),
            (false, None, Some(RanksPerNode::Exactly(3)))
        );
        assert_eq!(serde_json::json!(job.env), serde_json::json!({"A": "1", "B": "2"}));
        assert_eq!(job.command, Command::Argv(vec!["b".into()]));
    }
}
