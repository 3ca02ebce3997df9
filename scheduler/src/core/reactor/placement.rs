//! Carries out what the placement pass decides.

use super::{attempts, for_each};
use crate::core::{
    Core,
    model::Checked,
    policy::placement::{Decision, Pass},
};
use ranq_proto::v1::FailureKind;

/// Bounds a pass, so that heartbeats are not kept waiting.
const STARTS_PER_PASS: u32 = 256;

pub(super) fn place(core: &mut Core) {
    let queue = core.tables.jobs.queue();
    if !queue.is_pass_due() || core.tables.cluster.awaits_nodes() {
        return;
    }
    let (pools, mut is_cut_short) = (Vec::from_iter(queue.pools().keys().cloned()), false);
    for_each(core, pools, |core, pool| {
        is_cut_short |= place_in(core, &pool)?;
        Ok(())
    });
    core.tables.jobs.queue_mut().set_pass_due(is_cut_short);
}

/// Returns whether another pass may start more.
fn place_in(core: &mut Core, pool: &str) -> Checked<bool> {
    let mut has_let_others_go = false;
    let (mut pass, mut started, now) = (Pass::new(&core.tables, pool), 0, core.tables.now);
    while started < STARTS_PER_PASS
        && let Some(decision) = pass.next(&core.tables)
    {
        match decision {
            Decision::Start { job, gang, followers, uses_turn } => {
                has_let_others_go |= core.tables.jobs.dependents_of(job).is_some()
                    && core.tables.jobs.get(job)?.state_for_dependents().is_none();
                attempts::start(core, job, gang, followers)?;
                started += 1 + followers;
                if uses_turn {
                    let user = core.tables.jobs.get(job)?.user.clone();
                    core.tables.jobs.queue_mut().had_turn(pool, &user, now);
                }
            }
            Decision::Preempt { job, victims } => for_each(core, victims, |core, id| {
                attempts::interrupt(core, id, FailureKind::Preempted, format!("job {job}"))
            }),
            Decision::AtLimit { user } => core.tables.jobs.queue_mut().had_turn(pool, &user, now),
        }
    }
    core.tables.jobs.queue_mut().set_reservation(pool, pass.finish());
    Ok(started >= STARTS_PER_PASS || has_let_others_go)
}
