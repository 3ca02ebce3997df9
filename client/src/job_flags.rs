//! A flag for each field of a job.

use crate::Usage;
use anyhow::Result;
use ranq_spec::{
    AfterMode, Array, Command, Count, Duration, Fabric, Image, Job, JobInput, Launch, Mount,
    OnLost, Priority, Pull, RanksPerNode, Restore, SignalName, SignalTarget, Size, StopSignal,
    StoragePath, SweepMode, in_order,
};

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Job fields, which win over the file")]
pub struct Flags {
    /// A name for listings [default: the command's first word]
    #[arg(long)]
    name: Option<String>,
    /// The pool to run in [default: default]
    #[arg(long)]
    pool: Option<String>,
    /// How many nodes, or `all` of the pool [default: 1]
    #[arg(short = 'N', long, value_name = "N")]
    pub nodes: Option<Count>,
    /// GPUs on each node
    #[arg(long, value_name = "N")]
    gpus: Option<Count>,
    /// Only GPUs with these words in their name, such as H100
    #[arg(long, value_name = "MODEL")]
    gpu_model: Option<String>,
    /// Only GPUs with at least this much memory
    #[arg(long, value_name = "SIZE")]
    gpu_memory: Option<Size>,
    /// `ib` waits for InfiniBand or EFA, `tcp` turns it off, `auto` uses it if the nodes share it [default: auto]
    #[arg(long, value_name = "MODE")]
    fabric: Option<Fabric>,
    /// CPUs on each node [default: one for each rank, or the GPUs' share]
    #[arg(long, value_name = "N")]
    cpus: Option<u32>,
    /// Memory on each node, such as 16G
    #[arg(long, value_name = "SIZE")]
    memory: Option<Size>,
    /// Memory for each of its CPUs, unless --memory is given [default: the pool's]
    #[arg(long, value_name = "SIZE")]
    memory_per_cpu: Option<Size>,
    /// Share no node with another job
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    exclusive: Option<bool>,
    /// `ranks` starts the command once for each rank, `mpi` through mpirun, `leader` once [default: ranks]
    #[arg(long, value_name = "MODE")]
    launch: Option<Launch>,
    /// Run the command once, on the first node, with your input and terminal; `-it` does the same
    #[arg(short, long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true", short_alias = 't', overrides_with = "interactive")]
    interactive: Option<bool>,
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
    pub send: Vec<String>,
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
    /// Wait for that job, and find its outputs at $RANQ_INPUT_NAME; may be repeated
    #[arg(long = "input", alias = "inputs", value_name = "NAME=JOB[/PATH]", value_parser = input)]
    inputs: Vec<(String, JobInput)>,
    /// Make $RANQ_OUTPUT a new folder here [default: the pool's, or else the scheduler keeps the outputs]
    #[arg(long, value_name = "STORAGE[/PATH]")]
    output_to: Option<StoragePath>,
    /// A secret to get as a variable; may be repeated
    #[arg(long = "secret", alias = "secrets", value_name = "NAME", value_delimiter = ',')]
    secrets: Vec<String>,
    /// Shell text to run on every node before any rank starts
    #[arg(long, value_name = "TEXT")]
    pub prep: Option<String>,
    /// Shell text to run as the command
    #[arg(long, value_name = "TEXT")]
    pub command: Option<String>,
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
    /// A signal to send shortly before --time-limit, such as USR1
    #[arg(long, value_name = "SIGNAL")]
    early_signal: Option<SignalName>,
    /// How long before [default: 60s]
    #[arg(long, value_name = "TIME")]
    early_by: Option<Duration>,
    /// Who gets it: the `ranks`, the `steps`, the `command` or `all` processes [default: ranks]
    #[arg(long, value_name = "WHOM")]
    early_to: Option<SignalTarget>,
    /// With --requeue=false, no lost node, preemption or `ranq requeue` starts it again
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    requeue: Option<bool>,
    /// How often to try again after the job's own failure [default: 0]
    #[arg(long, value_name = "N")]
    retries: Option<u32>,
    /// How often to go on from its files at --time-limit, without spending retries [default: 0]
    #[arg(long, value_name = "N")]
    continuations: Option<u32>,
    /// What a retry gets back: `all` files, only the `outputs`, or `nothing` [default: all]
    #[arg(long, value_name = "WHAT")]
    restore: Option<Restore>,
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
    /// Nodes that must be among its nodes
    #[arg(long, value_name = "NODE,...", value_delimiter = ',')]
    on_nodes: Vec<String>,
    /// Nodes that it must not get
    #[arg(long, value_name = "NODE,...", value_delimiter = ',')]
    not_on_nodes: Vec<String>,
    /// For admins: the nodes of --on-nodes may be drained, or new and not yet verified
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    on_drained: Option<bool>,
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
    /// Start once these jobs have started
    #[arg(long, value_name = "JOB,...", value_delimiter = ',')]
    after_start: Vec<u64>,
    /// Start once these jobs have failed or been cancelled
    #[arg(long, value_name = "JOB,...", value_delimiter = ',')]
    after_failure: Vec<u64>,
    /// Start each task once the task of its index in these arrays has succeeded
    #[arg(long, value_name = "JOB,...", value_delimiter = ',')]
    after_each: Vec<u64>,
    /// Wait for `all` of those jobs, or for `any` one [default: all]
    #[arg(long, value_name = "MODE")]
    after_mode: Option<AfterMode>,
    /// Start once your earlier jobs of the same name have ended
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    singleton: Option<bool>,
    /// Wait in the queue until `ranq release`
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    hold: Option<bool>,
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

pub(crate) fn pair(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into())).ok_or("write NAME=VALUE")
}

fn input(text: &str) -> Result<(String, JobInput), String> {
    let (name, input) = text.split_once('=').ok_or("write NAME=JOB, such as data=17")?;
    Ok((name.into(), input.parse()?))
}

/// With no name, it takes its storage's.
fn mount(text: &str) -> Result<(String, Mount), String> {
    match text.split_once('=').filter(|(name, _)| !name.contains('/')) {
        Some((name, mount)) => Ok((name.into(), mount.parse()?)),
        None => text.parse().map(|mount: Mount| (mount.place.storage.clone(), mount)),
    }
}

impl Flags {
    pub fn apply_to_each(&self, mut jobs: Vec<Job>) -> Result<Vec<Job>> {
        for (place, job) in (1..).zip(&mut jobs) {
            self.clone().apply(job);
            let name = job.name.clone().unwrap_or(format!("{place} of the list"));
            job.check().map_err(|invalid| Usage(format!("in job {name}, {invalid}")))?;
        }
        Ok(in_order(jobs)?)
    }

    pub fn apply(self, job: &mut Job) {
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
            memory_per_cpu,
            exclusive,
            launch,
            interactive,
            time_limit,
            stop_signal,
            grace,
            retries,
            continuations,
            restore,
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
            on_drained,
            array,
            sweep_mode,
            sweep_samples,
            sweep_seed,
            each_file,
            parallel,
            early_signal,
            early_by,
            early_to,
            requeue,
            after_mode,
            singleton,
            hold
        );
        if job.interactive && job.launch == Launch::Ranks {
            job.launch = Launch::Leader;
        }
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
        macro_rules! replace {
            ($($field:ident),*) => { $(if !self.$field.is_empty() { job.$field = self.$field; })* };
        }
        replace!(after, after_any, after_start, after_failure, after_each, on_nodes, not_on_nodes);
        job.mounts.extend(self.mounts);
        job.inputs.extend(self.inputs);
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
