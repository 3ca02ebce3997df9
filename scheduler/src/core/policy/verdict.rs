//! Why an attempt ended, in words and as an exit code.

use super::blame;
use crate::core::model::{Attempt, Outcome, Time};
use ranq_proto::{
    count, number_ranges,
    v1::{Failure, FailureKind, JobState, StackGroup},
};

const EXIT_TIME_LIMIT: i32 = 124;
const EXIT_RANQ_FAILED: i32 = 125;
const FRAMES_NAMED: usize = 5;
const RANKS_NAMED: usize = 8;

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
        FailureKind::Requeued => format!("requeued by {what}"),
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
        FailureKind::Memory => match attempt.shares[at].grant.memory_limit().map(ranq_spec::Size) {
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
    Some(match describe_stacks(attempt) {
        Some(place) => format!("{reason}; {place}"),
        None if blame::follows_pause(attempt, failure) => {
            format!("{reason}, just after a node was paused")
        }
        None => reason,
    })
}

/// The stacks from before the stall or the time limit that has stopped it.
fn last_stacks(attempt: &Attempt) -> &[StackGroup] {
    let applies =
        matches!(attempt.failed_as(), Some(FailureKind::Stalled | FailureKind::TimeLimit));
    attempt.stacks.as_ref().filter(|_| applies).map_or(&[], |stacks| &stacks.groups)
}

/// The ranks that were apart from the rest. Those of a sound job are all over the place at its
/// time limit, so there it takes a majority in one place.
pub fn odd_ranks(attempt: &Attempt) -> Option<&StackGroup> {
    let (groups, has_stalled) =
        (last_stacks(attempt), attempt.failed_as() == Some(FailureKind::Stalled));
    let all: usize = groups.iter().map(|group| group.ranks.len()).sum();
    let has_majority = groups.last()?.ranks.len() * 2 > all;
    groups.first().filter(|first| first.is_odd && (has_stalled || has_majority))
}

fn describe_stacks(attempt: &Attempt) -> Option<String> {
    let place = |group: &StackGroup, frames: usize| {
        let thread = group.main_thread()?;
        let named = Vec::from_iter(thread.place().into_iter().take(frames)).join(" < ");
        Some(if thread.frames.is_empty() { named } else { format!("in {named}") })
    };
    let (groups, odd) = (last_stacks(attempt), odd_ranks(attempt));
    let usual = groups.last()?;
    let Some(odd) = odd else {
        let who = match usual.ranks.len() {
            1 => "it was".into(),
            all => format!("all {all} ranks were"),
        };
        let is_news = groups.len() == 1 && attempt.failed_as() == Some(FailureKind::Stalled);
        return Some(format!("{who} {}", place(usual, FRAMES_NAMED).filter(|_| is_news)?));
    };
    let (first, others) = odd.ranks.split_first()?;
    let with = match others.len() {
        0 => String::new(),
        1..RANKS_NAMED => format!(" (and {})", number_ranges(others)),
        more => format!(" (and {more} more)"),
    };
    Some(format!(
        "rank {first} on {}{with} was {}, and {} {}",
        odd.nodes.first()?,
        place(odd, FRAMES_NAMED)?,
        count(usual.ranks.len(), "other rank"),
        place(usual, 1)?
    ))
}
