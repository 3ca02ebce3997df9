//! A job as its user sees it.

use super::{Attempt, Core, Job, Time, job::Share, shape::Shape, verdict};
use ranq_proto::{
    count,
    v1::{
        self, FailureKind, Fault, Goal, JobState, LogSource, LogStream, NodeState, Phase, RankState,
    },
};
use std::collections::BTreeSet;

const MOST_WARNINGS: usize = 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Detail {
    Summary,
    Full,
}

pub(super) fn timestamp(time: Time) -> prost_types::Timestamp {
    prost_types::Timestamp {
        seconds: time.div_euclid(1000),
        nanos: time.rem_euclid(1000) as i32 * 1_000_000,
    }
}

/// The node and stream whose last lines explain the job's latest failure.
pub fn failed_stream(job: &Job) -> Option<(&Attempt, usize, LogStream)> {
    let attempt = job.attempts().next_back()?;
    let (node_rank, failure) = attempt.cause()?;
    let (source, index) = match failure.kind() {
        FailureKind::Rank | FailureKind::Memory => (LogSource::Rank, failure.rank?),
        FailureKind::Prep => (LogSource::Prep, node_rank as u32),
        FailureKind::Launcher => (LogSource::Launcher, node_rank as u32),
        FailureKind::Node
        | FailureKind::Setup
        | FailureKind::Unflushed
        | FailureKind::Storage
        | FailureKind::TimeLimit
        | FailureKind::Upload => {
            return None;
        }
    };
    Some((attempt, node_rank, LogStream::new(source, index, true)))
}

impl Core {
    pub fn job_view(&self, job: &Job, detail: Detail) -> v1::Job {
        let latest = job.attempts().next_back();
        let (state, reason) =
            match (&job.outcome, latest.filter(|attempt| attempt.outcome.is_none())) {
                (Some(outcome), _) => (outcome.state, outcome.reason.clone()),
                (None, Some(attempt)) => self.attempt_state(job, attempt),
                (None, None) => (JobState::Queued, self.why_queued(job)),
            };
        let mut view = v1::Job {
            id: job.id,
            name: job.spec.display_name(),
            user: job.user.clone(),
            pool: job.spec.pool.clone(),
            state: state.into(),
            reason,
            exit_code: job.outcome.as_ref().map(|outcome| outcome.exit_code),
            submitted_at: Some(timestamp(job.submitted_at)),
            started_at: job.attempts().next().map(|first| timestamp(first.started_at)),
            ended_at: job.outcome.as_ref().map(|outcome| timestamp(outcome.at)),
            node_count: latest.map(|attempt| attempt.shares.len() as u32),
            output_folder: job.output_root().map(|folder| folder.to_string()),
            ..v1::Job::default()
        };
        if detail == Detail::Full {
            view.warnings = self.warnings(job, state);
            view.cause = latest.and_then(cause_view);
            view.outputs = Some(outputs_view(job));
            view.attempts = job.attempts().map(|attempt| self.attempt_view(job, attempt)).collect();
            view.spec = job.spec.to_json();
        }
        view
    }

    fn why_queued(&self, job: &Job) -> String {
        let waiting = if job.tasks.iter().any(|task| task.not_before > self.now) {
            "retrying shortly".to_owned()
        } else {
            self.why_waiting(&Shape::of(&job.spec), job.id)
        };
        match job
            .attempts()
            .next_back()
            .and_then(|last| Some((last.id.number, last.outcome.as_ref()?)))
        {
            Some((number, outcome)) => {
                format!("{waiting} (attempt {number} failed: {})", outcome.reason)
            }
            None => waiting,
        }
    }

    fn attempt_state(&self, job: &Job, attempt: &Attempt) -> (JobState, String) {
        if let Some(outcome) = &attempt.outcome {
            return (outcome.state, outcome.reason.clone());
        }
        let open = || attempt.shares.iter().filter(|share| !share.has_reached(Phase::Done));
        let is_lost = |share: &&Share| {
            self.node(&share.node).is_ok_and(|node| node.state() == NodeState::Lost)
        };
        let lost = open().find(is_lost).map(|share| format!("node {} is out of reach", share.node));
        let busy = open().find(|share| !share.report.activity.is_empty());
        let doing = lost
            .or_else(|| busy.map(|share| format!("{} on {}", share.report.activity, share.node)));
        let stopped_for = match &job.cancelled_by {
            Some(by) if attempt.cancelled => Some(format!("cancelled by {by}")),
            _ => verdict::describe_cause(&job.spec, attempt),
        };
        if attempt.goal >= Goal::Stop {
            let usual = if attempt.goal == Goal::Stop { "stopping" } else { "collecting outputs" };
            let doing = doing.unwrap_or_else(|| usual.to_owned());
            (
                JobState::Finishing,
                stopped_for.map_or(doing.clone(), |why| format!("{why}; {doing}")),
            )
        } else if attempt.goal == Goal::Run && open().all(|share| share.has_reached(Phase::Running))
        {
            (JobState::Running, doing.unwrap_or_default())
        } else {
            (JobState::Preparing, doing.unwrap_or_else(|| "starting".to_owned()))
        }
    }

    fn attempt_view(&self, job: &Job, attempt: &Attempt) -> v1::Attempt {
        let (state, reason) = self.attempt_state(job, attempt);
        let ranks = attempt
            .shares
            .iter()
            .flat_map(|share| share.rank_range().map(move |rank| (share, rank)));
        let ranks = ranks.take(attempt.followed_ranks(&job.spec) as usize);
        let culprit = attempt.cause().and_then(|(_, failure)| Some((failure.rank?, failure.exit)));
        v1::Attempt {
            task: attempt.id.task,
            number: attempt.id.number,
            state: state.into(),
            reason,
            nodes: attempt.shares.iter().map(|share| share.node.clone()).collect(),
            started_at: Some(timestamp(attempt.started_at)),
            ended_at: attempt.outcome.as_ref().map(|outcome| timestamp(outcome.at)),
            working_files: attempt
                .shares
                .iter()
                .filter_map(|share| share.report.collected.as_ref())
                .map(|collected| collected.working_files)
                .fold(0, u64::saturating_add),
            ranks: ranks.map(|(share, rank)| rank_view(attempt, share, rank, culprit)).collect(),
        }
    }

    fn warnings(&self, job: &Job, state: JobState) -> Vec<String> {
        let mut warnings = job.spec.warnings();
        if state == JobState::Queued {
            let unfit = self.why_unfit(&Shape::of(&job.spec));
            warnings
                .extend(unfit.map(|why| format!("the job {why}; it waits until such nodes join")));
        }
        for attempt in
            job.attempts().filter(|attempt| attempt.launched && attempt.outcome.is_some())
        {
            if let Some(share) = attempt.shares.iter().find(|share| share.is_uncollected()) {
                let (number, keep) = (
                    attempt.id.number,
                    ranq_spec::Duration::from_millis(self.settings.keep_on_node_ms),
                );
                warnings.push(format!(
                    "the files of attempt {number} on {} were not collected; the node keeps them for {keep}, \
                     and `ranq get {} --attempt {number}` fetches them while it is up",
                    share.node, job.id
                ));
            }
        }
        if let Some(attempt) = job.attempts().next_back().filter(|attempt| attempt.shares.len() > 1)
        {
            let goes_unused = |share: &Share| {
                share.fabric.force_tcp
                    && self.node(&share.node).is_ok_and(|node| node.partition().is_some())
            };
            if job.spec.fabric == ranq_spec::Fabric::Auto && attempt.shares.iter().any(goes_unused)
            {
                warnings.push("its nodes share no fabric, so it runs over TCP; `fabric: ib` would wait for nodes that do".into());
            }
        }
        let mut seen = BTreeSet::new();
        for share in job.attempts().next_back().into_iter().flat_map(|attempt| &attempt.shares) {
            warnings.extend(
                share
                    .report
                    .warnings
                    .iter()
                    .chain(&share.report.notes)
                    .filter(|warning| seen.insert(*warning))
                    .cloned(),
            );
        }
        if warnings.len() > MOST_WARNINGS {
            let more = warnings.split_off(MOST_WARNINGS).len();
            warnings.push(format!("and {}", count(more, "more warning")));
        }
        warnings
    }
}

fn rank_view(
    attempt: &Attempt,
    share: &Share,
    rank: u32,
    culprit: Option<(u32, Option<v1::Exit>)>,
) -> v1::Rank {
    let ended = share.report.exits.iter().find(|ended| ended.rank == rank);
    let mut exit = ended.and_then(|ended| ended.exit);
    let node_failed =
        share.report.failure.as_ref().is_some_and(|failure| failure.kind() == FailureKind::Node);
    let state = match (ended, culprit) {
        (_, Some((culprit, its_exit))) if culprit == rank => {
            exit = its_exit;
            RankState::Failed
        }
        (Some(ended), _) if ended.stopped => RankState::Stopped,
        (Some(_), _) if exit.is_some_and(|exit| exit.code == 0) => RankState::Succeeded,
        (Some(_), _) => RankState::Failed,
        (None, _) if attempt.launched && (share.written_off || node_failed) => RankState::Lost,
        (None, _) if share.has_reached(Phase::Exited) => RankState::NotStarted,
        (None, _) if share.has_reached(Phase::Running) => RankState::Running,
        (None, _) => RankState::Waiting,
    };
    let (exit_code, signal) = (exit.map(|exit| exit.code), exit.and_then(|exit| exit.signal));
    v1::Rank { rank, node: share.node.clone(), state: state.into(), exit_code, signal }
}

fn cause_view(attempt: &Attempt) -> Option<v1::Cause> {
    let (at, failure) = attempt.cause()?;
    let fault = if verdict::is_excused(attempt) { Fault::Node } else { Fault::Job };
    let node = attempt.shares.get(at)?.node.clone();
    Some(v1::Cause { fault: fault.into(), node, rank: failure.rank, last_lines: Vec::new() })
}

fn outputs_view(job: &Job) -> v1::Outputs {
    let attempts = job.tasks.iter().filter_map(|task| task.last_collected(u32::MAX));
    let collected = || {
        attempts
            .clone()
            .flat_map(|attempt| &attempt.shares)
            .filter_map(|share| share.report.collected.as_ref())
    };
    let sum = |of: fn(&v1::Collected) -> u64| collected().map(of).fold(0, u64::saturating_add);
    v1::Outputs {
        files: sum(|part| part.files),
        bytes: sum(|part| part.bytes),
        files_on_nodes: sum(|part| part.files_on_node),
        bytes_on_nodes: sum(|part| part.bytes_on_node),
    }
}
