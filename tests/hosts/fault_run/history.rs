//! Judges the ledger by the faults alone, with no word from ranq.

use super::{
    Breach, Verdict,
    fault::{Fault, Kind},
    ledger::{Attempt, Ledger, TaskId, Uptime},
};

pub fn check(ledger: &Ledger, faults: &[Fault], verdict: &mut Verdict) {
    for (&task, attempts) in &ledger.tasks {
        for (&number, attempt) in attempts {
            let (id, label) = ((task, number), format!("attempt {}.{}.{number}", task.0, task.1));
            if attempt.ranks.values().any(|rank| rank.starts > 1) {
                verdict.breach(Breach::RanTwice, format!("a rank of {label} was started twice"));
            }
            let Some((_, retry)) = attempts.range(number + 1..).next() else { continue };
            if !could_be_lost(id, attempt, retry.first_at, faults) {
                verdict.breach(Breach::RanTwice, format!("{label} was retried for no fault"));
            } else if attempt.has_finished() {
                verdict.count("attempts that finished unreported, and were retried");
            } else {
                verdict.count("attempts that were cut short, and retried");
            }
            match attempt.late_lines.iter().find(|&&line| !was_unguarded(id, line, faults)) {
                Some((node, at)) => {
                    let what = format!("{label} wrote on n{node} at {at}, after its retry had");
                    verdict.breach(Breach::WroteBesideRetry, what);
                }
                None if attempt.late_lines.is_empty() => {}
                None => verdict.count("attempts that wrote late, with supervisor and agent down"),
            }
        }
    }
}

/// No fault of the scheduler or a client may cost an attempt, and nor may a frozen supervisor.
fn could_be_lost(id: (TaskId, u32), attempt: &Attempt, until: Uptime, faults: &[Fault]) -> bool {
    use Kind::*;
    let is_near =
        |fault: &&Fault| attempt.nodes.iter().any(|&it| fault.was_on(it, attempt.first_at, until));
    faults.iter().any(|fault| match fault.kind {
        SupervisorKilled => fault.attempt == Some(id),
        AgentKilled | AgentFrozen | Partition | NodeDiskFull | NodeWiped => is_near(&fault),
        _ => false,
    })
}

/// Ranks are left with nobody to stop them while their supervisor and its agent are both down.
fn was_unguarded(id: (TaskId, u32), (node, at): (usize, Uptime), faults: &[Fault]) -> bool {
    let mut of_supervisor = faults.iter().filter(|fault| fault.attempt == Some(id));
    of_supervisor.any(|struck| {
        let agent_was_down = |fault: &Fault| {
            matches!(fault.kind, Kind::AgentKilled | Kind::AgentFrozen)
                && fault.was_on(node, struck.from, at)
        };
        struck.was_on(node, 0.0, at) && faults.iter().any(agent_was_down)
    })
}

#[test]
fn a_history_passes_only_with_faults_that_account_for_it() {
    use super::{fault::Length, site::Daemon};
    use {Breach::*, Kind::*};
    let breaches = |lines: &[&str], struck: &[(Kind, usize)]| {
        let fault = |&(kind, node)| Fault {
            kind,
            length: Length::PastLease,
            place: Daemon::Agent(node),
            pid: 0,
            attempt: matches!(kind, SupervisorKilled | SupervisorFrozen).then_some(((7, 0), 1)),
            from: 1.5,
            until: 9.0,
        };
        let (mut ledger, mut verdict) = (Ledger::default(), Verdict::default());
        ledger.read_on((lines.join("\n") + "\n").as_bytes());
        check(&ledger, &struck.iter().map(fault).collect::<Vec<_>>(), &mut verdict);
        verdict.breaches.into_keys().collect::<Vec<_>>()
    };
    let [start, end, retry, late] =
        ["1 7 0 1 0 n0 start", "2 7 0 1 0 n0 end", "3 7 0 2 0 n1 start", "4 7 0 1 0 n0 step"];
    assert_eq!(breaches(&[start, start], &[(AgentKilled, 0)]), [RanTwice]);
    assert_eq!(breaches(&[start, end, retry], &[(Partition, 0)]), []);
    assert_eq!(breaches(&[start, end, retry], &[(Partition, 2)]), [RanTwice]);
    assert_eq!(breaches(&[start, end, retry], &[(SupervisorFrozen, 0)]), [RanTwice]);
    let overlap = [start, retry, late];
    assert_eq!(breaches(&overlap, &[(AgentKilled, 0)]), [WroteBesideRetry]);
    assert_eq!(breaches(&overlap, &[(SupervisorFrozen, 0), (Partition, 0)]), [WroteBesideRetry]);
    assert_eq!(breaches(&overlap, &[(SupervisorFrozen, 0), (AgentKilled, 0)]), []);
}
