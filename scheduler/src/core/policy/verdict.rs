//! Why an attempt ended, in words and as an exit code.

use super::blame;
use crate::core::model::{Attempt, Outcome, Time};
use ranq_proto::v1::{Failure, FailureKind, JobState};

const EXIT_TIME_LIMIT: i32 = 124;
const EXIT_RANQ_FAILED: i32 = 125;

pub fn outcome(spec: &ranq_spec::Job, attempt: &Attempt, at: Time) -> Outcome {
    let failed = |exit_code, reason| Outcome { state: JobState::Failed, exit_code, reason, at };
    if let Some((_, failure)) = attempt.cause() {
        return failed(exit_code(failure), describe_cause(spec, attempt).unwrap_or_default());
    }
    // Success takes a word from every rank, not just the lack of a complaint.
    let exits = attempt.shares.iter().flat_map(|share| &share.report.exits);
    let passed = exits.filter(|rank| rank.exit.is_some_and(|exit| exit.code == 0)).count() as u32;
    let services: u32 = spec.roles.iter().filter(|role| role.service).map(|role| role.ranks).sum();
    let reason = match attempt.followed_ranks(spec).saturating_sub(services) {
        all if passed < all => {
            let why = format!(
                "the launcher ended without error, but only {passed} of {all} ranks ran to their end"
            );
            return failed(EXIT_RANQ_FAILED, why);
        }
        1 => "the command exited with code 0".to_owned(),
        all => format!("all {all} ranks exited with code 0"),
    };
    Outcome { state: JobState::Succeeded, exit_code: 0, reason, at }
}

fn exit_code(failure: &Failure) -> i32 {
    match (failure.kind(), failure.exit) {
        (FailureKind::TimeLimit | FailureKind::Stalled, _) => EXIT_TIME_LIMIT,
        (_, Some(exit)) if (1..=255).contains(&exit.code) => exit.code,
        (FailureKind::Rank, _) => 1,
        _ => EXIT_RANQ_FAILED,
    }
}

pub fn describe_cause(spec: &ranq_spec::Job, attempt: &Attempt) -> Option<String> {
    let (at, failure) = attempt.cause()?;
    let node = &attempt.shares.get(at)?.node;
    let what = match failure.exit {
        Some(exit) if failure.detail.is_empty() => exit.to_string(),
        _ => failure.detail.clone(),
    };
    let reason = match failure.kind() {
        FailureKind::Preempted => format!("gave way to {what}"),
        FailureKind::Stalled => format!(
            "stalled: it neither logged nor touched $RANQ_PROGRESS{}",
            spec.stall_limit.map(|limit| format!(" for {limit}")).unwrap_or_default()
        ),
        FailureKind::Node | FailureKind::Evicted => format!("node {node} {what}"),
        FailureKind::Setup | FailureKind::Storage => {
            format!("could not be set up on {node}: {what}")
        }
        FailureKind::Upload => {
            format!("its files could not be stored, and are still on {node}: {what}")
        }
        FailureKind::Unflushed => {
            format!("what it wrote on {node} did not all reach its storage: {what}")
        }
        FailureKind::Memory => match spec.memory {
            Some(limit) => {
                format!("ran out of memory on {node}: its limit is {limit}; raise `memory`")
            }
            None => format!("ran out of memory on {node}, and the kernel killed it"),
        },
        FailureKind::Prep => format!("prep on {node} {what}"),
        FailureKind::Rank => format!("rank {} on {node} {what}", failure.rank.unwrap_or(0)),
        FailureKind::Launcher => format!("mpirun on {node} {what}"),
        FailureKind::TimeLimit => {
            format!(
                "reached its time limit{}",
                spec.time_limit.map(|limit| format!(" of {limit}")).unwrap_or_default()
            )
        }
    };
    Some(if blame::follows_pause(attempt, failure) {
        format!("{reason}, just after a node was paused")
    } else {
        reason
    })
}
