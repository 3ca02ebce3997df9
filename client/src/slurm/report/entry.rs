//! One line of a listing: a job, a task of an array, or the tasks that have yet to start.

use super::{date, now};
use prost_types::Timestamp;
use ranq_proto::v1::{self, EndCause, JobState, WaitCause};
use ranq_spec::{
    Job, RanksPerNode, Slurm,
    foreign::slurm::{JobId, hostlist, pattern, units},
};
use std::rc::Rc;

/// Each with its short form.
pub const STATES: [(&str, &str); 19] = [
    ("PENDING", "PD"),
    ("RUNNING", "R"),
    ("COMPLETING", "CG"),
    ("COMPLETED", "CD"),
    ("CANCELLED", "CA"),
    ("FAILED", "F"),
    ("TIMEOUT", "TO"),
    ("NODE_FAIL", "NF"),
    ("PREEMPTED", "PR"),
    ("OUT_OF_MEMORY", "OOM"),
    // No job is in these, but programs ask for them.
    ("CONFIGURING", "CF"),
    ("SUSPENDED", "S"),
    ("STOPPED", "ST"),
    ("BOOT_FAIL", "BF"),
    ("DEADLINE", "DL"),
    ("REQUEUED", "RQ"),
    ("REQUEUE_HOLD", "RH"),
    ("RESIZING", "RS"),
    ("SPECIAL_EXIT", "SE"),
];

/// The fields that need the job's file, which a list of jobs does not have.
pub const FROM_SPEC: [&str; 17] = [
    "Account",
    "QOS",
    "Comment",
    "Command",
    "WorkDir",
    "Dependency",
    "MinMemory",
    "NumTasks",
    "NumCPUs",
    "cpus-per-task",
    "StdOut",
    "StdErr",
    "StdIn",
    "Requeue",
    "ReqNodes",
    "ExcNodes",
    "exit_code",
];

#[derive(Clone)]
pub struct Entry {
    pub id: JobId,
    /// Set if it stands for several tasks that wait, as in `4-9%2`.
    pub waiting: Option<String>,
    pub job: Rc<v1::Job>,
    pub spec: Option<Rc<Job>>,
    pub task: v1::Task,
    pub expected_start: Option<i64>,
}

impl Entry {
    /// For a job of many tasks, the entry is a pattern for theirs.
    pub fn of(job: v1::Job) -> Self {
        let task = v1::Task {
            state: job.state,
            reason: job.reason.clone(),
            exit_code: job.exit_code,
            attempt_count: job.attempt_count,
            wait_cause: job.wait_cause,
            nodes: job.nodes.clone(),
            started_at: job.attempt_started_at.or(job.started_at),
            ended_at: job.ended_at,
            gpus: job.gpus,
            cpus: job.cpus,
            time_limit_ms: job.time_limit_ms,
            end_cause: job.end_cause,
            ..v1::Task::default()
        };
        let (id, spec) =
            (JobId { job: job.id, task: None }, serde_json::from_str(&job.spec).ok().map(Rc::new));
        Self { id, waiting: None, job: Rc::new(job), spec, task, expected_start: None }
    }

    pub fn with_task(&self, task: v1::Task) -> Self {
        let task =
            v1::Task { time_limit_ms: task.time_limit_ms.or(self.task.time_limit_ms), ..task };
        Self { id: JobId { task: Some(task.index), ..self.id }, task, ..self.clone() }
    }

    /// The tasks that have not started. They wait, or have ended with their job.
    pub fn unstarted(&self, indices: String) -> Self {
        let state =
            if self.job.state().has_ended() { JobState::Cancelled } else { JobState::Queued };
        let wait_cause = match self.job.wait_cause() {
            WaitCause::Unspecified if indices.contains('%') => WaitCause::ParallelLimit,
            cause => cause,
        };
        let task = v1::Task {
            state: state.into(),
            wait_cause: wait_cause.into(),
            ended_at: self.job.ended_at,
            time_limit_ms: self.task.time_limit_ms,
            ..v1::Task::default()
        };
        Self { waiting: Some(indices), task, ..self.clone() }
    }

    pub fn is_pending(&self) -> bool {
        self.task.state() == JobState::Queued
    }

    pub fn state(&self) -> &'static str {
        match (self.task.state(), self.task.end_cause()) {
            (JobState::Queued | JobState::Unspecified, _) => "PENDING",
            // submitit would take CONFIGURING for an end.
            (JobState::Preparing | JobState::Running, _) => "RUNNING",
            (JobState::Finishing, _) => "COMPLETING",
            (JobState::Succeeded, _) => "COMPLETED",
            (JobState::Cancelled, _) | (_, EndCause::Dependency | EndCause::Cancelled) => {
                "CANCELLED"
            }
            (_, EndCause::TimeLimit) => "TIMEOUT",
            (_, EndCause::NodeFailure) => "NODE_FAIL",
            (_, EndCause::OutOfMemory) => "OUT_OF_MEMORY",
            (_, EndCause::Preempted) => "PREEMPTED",
            (JobState::Failed, _) => "FAILED",
        }
    }

    fn reason(&self) -> &'static str {
        match (self.state(), self.task.wait_cause()) {
            ("PENDING", WaitCause::Held) => "JobHeldUser",
            ("PENDING", WaitCause::Dependency) => "Dependency",
            ("PENDING", WaitCause::ParallelLimit) => "JobArrayTaskLimit",
            ("PENDING", WaitCause::NoSuchNodes | WaitCause::OldAgents) => "PartitionConfig",
            ("PENDING", WaitCause::UserLimit | WaitCause::OverUserLimit) => "AssocGrpTRES",
            ("PENDING", WaitCause::Maintenance) => "ReqNodeNotAvail, Reserved for maintenance",
            ("PENDING", WaitCause::NotAllowed) => "AccountNotAllowed",
            ("PENDING", WaitCause::RetryDelay) => "BeginTime",
            ("PENDING", _) => "Resources",
            ("FAILED", _) => "NonZeroExitCode",
            ("TIMEOUT", _) => "TimeLimit",
            ("OUT_OF_MEMORY", _) => "OutOfMemory",
            _ if self.task.end_cause() == EndCause::Dependency => "DependencyNeverSatisfied",
            _ => "None",
        }
    }

    fn seconds(&self, time: Option<Timestamp>) -> Option<i64> {
        time.map(|time| time.seconds).filter(|_| !self.is_pending())
    }

    pub fn started(&self) -> Option<i64> {
        self.seconds(self.task.started_at)
    }

    pub fn ended(&self) -> Option<i64> {
        self.seconds(self.task.ended_at).filter(|_| self.task.state().has_ended())
    }

    pub fn submitted(&self) -> i64 {
        self.job.submitted_at.unwrap_or_default().seconds
    }

    pub fn elapsed(&self) -> u64 {
        self.started().map_or(0, |start| (self.ended().unwrap_or_else(now) - start).max(0) as u64)
    }

    pub fn limit(&self) -> Option<u64> {
        self.task.time_limit_ms.map(|millis| millis.div_ceil(1000))
    }

    /// The code and the signal.
    pub fn exit(&self) -> (i32, i32) {
        let ranks = self.job.attempts.last().map_or(&[][..], |attempt| &attempt.ranks);
        let signal = ranks.first().and_then(|rank| rank.signal);
        match (self.state(), signal) {
            ("FAILED" | "CANCELLED" | "TIMEOUT", Some(signal)) => (0, signal),
            ("FAILED", None) => (self.task.exit_code.unwrap_or(1), 0),
            ("NODE_FAIL", _) => (1, 0),
            ("OUT_OF_MEMORY", _) => (0, 125),
            _ => (0, 0),
        }
    }

    fn slurm(&self) -> Option<&Slurm> {
        self.spec.as_ref()?.slurm.as_ref()
    }

    fn variable(&self, name: &str) -> Option<String> {
        self.slurm()?.variables.get(name).cloned()
    }

    fn nodes(&self) -> &[String] {
        if self.is_pending() { &[] } else { &self.task.nodes }
    }

    fn node_count(&self) -> u32 {
        Some(self.nodes().len() as u32)
            .filter(|&count| count > 0)
            .or(self.job.requested_nodes)
            .unwrap_or(1)
    }

    fn task_count(&self) -> Option<u32> {
        let spec = self.spec.as_ref()?;
        let each =
            if let Some(RanksPerNode::Exactly(each)) = spec.ranks_per_node { each } else { 1 };
        Some(spec.ranks.unwrap_or(each.saturating_mul(self.node_count())))
    }

    fn cpus(&self) -> u32 {
        let asked = || Some(self.spec.as_ref()?.cpus?.saturating_mul(self.node_count()));
        Some(self.task.cpus)
            .filter(|&cpus| cpus > 0)
            .or_else(asked)
            .or(self.task_count())
            .unwrap_or(1)
    }

    fn file(&self, name: Option<&String>) -> Option<String> {
        let slurm = self.slurm().filter(|slurm| !slurm.attached)?;
        let usual = if self.job.tasks.is_some() { "slurm-%A_%a.out" } else { "slurm-%j.out" };
        let subject = pattern::Subject {
            job: self.id.number(),
            array: self.id.task.map(|task| (self.id.job, task)),
            name: self.job.name.clone(),
            user: crate::slurm::inside::account(),
            host: self.nodes().first().cloned().unwrap_or_default(),
            ..pattern::Subject::default()
        };
        let name =
            pattern::expand(name.or(slurm.output.as_ref()).map_or(usual, String::as_str), &subject);
        Some(std::path::Path::new(slurm.folder.as_ref()?).join(name).display().to_string())
    }

    /// A field by its name in `squeue --Format`. `None` is for each command to spell.
    pub fn get(&self, field: &str) -> Option<String> {
        let (job, spec) = (&self.job, self.spec.as_deref());
        let limit = |seconds: Option<u64>| seconds.map_or("UNLIMITED".into(), units::short_clock);
        let listed = |names: &[String]| Some(hostlist::fold(names)).filter(|list| !list.is_empty());
        Some(match field {
            "JobArrayID" => {
                self.waiting.as_ref().map_or(self.id.to_string(), |it| format!("{}_[{it}]", job.id))
            }
            "JobID" => self.id.number().to_string(),
            "ArrayJobID" => job.id.to_string(),
            "ArrayTaskID" => self.waiting.clone().or(self.id.task.map(|task| task.to_string()))?,
            "Name" => job.name.clone(),
            "UserName" => job.user.clone(),
            "Partition" => job.pool.clone(),
            "Cluster" => "ranq".into(),
            "State" => self.state().into(),
            "StateCompact" => STATES.iter().find(|state| state.0 == self.state())?.1.into(),
            "Reason" => self.reason().into(),
            "ReasonList" if self.is_pending() => format!("({})", self.reason()),
            "NodeList" | "ReasonList" => hostlist::fold(self.nodes()),
            "BatchHost" => self.nodes().first()?.clone(),
            "NumNodes" => self.node_count().to_string(),
            "NumCPUs" => self.cpus().to_string(),
            "NumTasks" => self.task_count()?.to_string(),
            "cpus-per-task" => self.variable("SLURM_CPUS_PER_TASK").unwrap_or("1".into()),
            "MinMemory" => {
                match spec?.memory.or(spec?.memory_per_cpu).map_or(0, |size| size.0 >> 20) {
                    0 => "0".into(),
                    size if size % 1024 == 0 => format!("{}G", size >> 10),
                    size => format!("{size}M"),
                }
            }
            "tres-per-node" => {
                format!("gres:gpu:{}", job.requested_gpus_per_node.filter(|&gpus| gpus > 0)?)
            }
            "tres-alloc" => {
                let gpus = Some(self.task.gpus)
                    .filter(|&gpus| gpus > 0)
                    .map(|gpus| format!(",gres/gpu={gpus}"));
                format!(
                    "cpu={},node={}{}",
                    self.cpus(),
                    self.node_count(),
                    gpus.unwrap_or_default()
                )
            }
            "TimeUsed" => units::short_clock(self.elapsed()),
            "TimeLimit" => limit(self.limit()),
            "TimeLeft" => limit(self.limit().map(|limit| limit.saturating_sub(self.elapsed()))),
            "SubmitTime" => date(self.submitted()),
            "StartTime" => date(self.started().or(self.expected_start)?),
            "EndTime" => {
                date(self.ended().or_else(|| Some(self.started()? + self.limit()? as i64))?)
            }
            "PriorityLong" => job.priority.to_string(),
            "RestartCnt" => {
                self.task.attempt_count.saturating_sub((!self.is_pending()).into()).to_string()
            }
            "Requeue" => u8::from(spec?.requeue).to_string(),
            "exit_code" => format!("{}:{}", self.exit().0, self.exit().1),
            "Account" => self.variable("SLURM_JOB_ACCOUNT")?,
            "QOS" => self.variable("SLURM_JOB_QOS")?,
            "Comment" => self.variable("SLURM_JOB_COMMENT")?,
            "Dependency" => {
                self.variable("SLURM_JOB_DEPENDENCY").filter(|_| self.reason() == "Dependency")?
            }
            "ReqNodes" => listed(&spec?.on_nodes)?,
            "ExcNodes" => listed(&spec?.not_on_nodes)?,
            "Command" => {
                self.slurm().map_or(Some(spec?.command.to_string()), |slurm| slurm.path.clone())?
            }
            "WorkDir" => self.slurm()?.folder.clone()?,
            "StdIn" => self.slurm()?.input.clone().unwrap_or("/dev/null".into()),
            "StdOut" => self.file(None)?,
            "StdErr" => self.file(self.slurm()?.error.as_ref())?,
            _ => return None,
        })
    }
}
