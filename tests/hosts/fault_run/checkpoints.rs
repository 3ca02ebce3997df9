//! The first attempt of a long gang saves numbered checkpoints, each rank at its own pace. A retry
//! must find a pair of them that existed at one time, and the last of each must not be lost.

use super::{
    Breach, Verdict,
    fault::{Fault, Kind},
    ledger::{Attempt, Ledger},
};
use crate::support::*;
use std::fs;

pub fn check(
    cluster: &Cluster,
    job: u64,
    ledger: &Ledger,
    faults: &[Fault],
    verdict: &mut Verdict,
) {
    let Some(attempts) = ledger.tasks.get(&(job, 0)) else { return };
    let Some(first) = attempts.get(&1) else { return };
    for (number, found) in
        attempts.iter().flat_map(|(at, it)| it.found.iter().map(move |it| (at, it)))
    {
        if !has_existed(first, found) {
            verdict.breach(
                Breach::StartedFromAMix,
                format!("attempt {job}.0.{number} found {found:?}"),
            );
        } else if found.iter().any(|&checkpoint| checkpoint > 0) {
            verdict.count("ranks that started from a checkpoint");
        }
    }
    let folder = format!("first-attempts/{job}");
    cluster.ranq(&["get", &job.to_string(), "--attempt=1", "--to", &folder]);
    for (&rank, record) in &first.ranks {
        let is_wiped = |it: &Fault| {
            it.kind == Kind::NodeWiped
                && it.was_on(first.nodes[rank], first.first_at, f64::INFINITY)
        };
        let got = fs::read_to_string(cluster.path(&format!("{folder}/checkpoint-{rank}")));
        let got = got.ok().and_then(|text| text.trim().parse().ok()).unwrap_or(0);
        if got < record.saved.len() && !faults.iter().any(is_wiped) {
            let what =
                format!("job {job}, rank {rank}: checkpoint {got} of {}", record.saved.len());
            verdict.breach(Breach::OnlyCopyLost, what);
        }
    }
}

/// Checkpoint N of a rank can be there from when it begins to save N until it has saved N + 1.
fn has_existed(first: &Attempt, found: &[usize]) -> bool {
    let (mut from, mut until) = (0, usize::MAX);
    for (rank, &checkpoint) in found.iter().enumerate() {
        let record = first.ranks.get(&rank);
        if let Some(index) = checkpoint.checked_sub(1) {
            let Some(&begun) = record.and_then(|it| it.saving.get(index)) else { return false };
            from = from.max(begun);
        }
        until = until
            .min(record.and_then(|it| it.saved.get(checkpoint).copied()).unwrap_or(usize::MAX));
    }
    from < until
}

#[test]
fn only_checkpoints_that_were_there_together_pass() {
    let mut ledger = Ledger::default();
    for (rank, what) in
        [(0, "saving"), (0, "saved"), (1, "saving"), (0, "saving"), (0, "saved"), (1, "saved")]
    {
        ledger.read_on(format!("1 7 0 1 {rank} n0,n1 {what}\n").as_bytes());
    }
    let states = (0..4).flat_map(|first| [[first, 0], [first, 1]]);
    let existed =
        Vec::from_iter(states.filter(|state| has_existed(&ledger.tasks[&(7, 0)][&1], state)));
    assert_eq!(existed, [[0, 0], [1, 0], [1, 1], [2, 0], [2, 1]]);
}
