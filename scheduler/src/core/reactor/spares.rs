//! While a lost node's lease runs out, a spare and the gang's other nodes fetch what a retry needs.

use super::for_each;
use crate::core::{Core, policy::spares, view};
use ranq_proto::v1::question::Topic;
use std::collections::BTreeSet;

/// Bounds a tick, when a node with many small tasks is lost.
const ATTEMPTS_PER_TICK: usize = 64;

pub(super) fn prepare_retries(core: &mut Core) {
    let (in_doubt, mut taken) = (spares::attempts_in_doubt(&core.tables), BTreeSet::new());
    for_each(core, in_doubt.into_iter().take(ATTEMPTS_PER_TICK), |core, (id, since)| {
        let t = &mut core.tables;
        let is_new = t.jobs.get_active(id)?.1.live.prefetched_for != Some(since);
        if is_new {
            let live = &mut t.jobs.edit_attempt_unsaved(id)?.live;
            (live.prefetched_for, live.spares) = (Some(since), Default::default());
        }
        let (job, attempt) = t.jobs.get_active(id)?;
        let chosen = spares::choose(t, job, attempt, &taken);
        taken.extend(chosen.iter().map(|(_, name)| name.clone()));
        if !is_new && chosen.is_empty() {
            return Ok(());
        }
        let members = attempt.shares.iter().map(|share| &share.node).filter(|_| is_new);
        let names = chosen.iter().map(|(_, name)| name).chain(members);
        let nodes = names.filter_map(|name| t.nodes.find(name));
        let nodes = Vec::from_iter(nodes.filter(|node| node.is_connected()));
        let wanted = view::assignment::to_prefetch(t, job, attempt, &nodes);
        for (node, wanted) in nodes.into_iter().zip(wanted.into_iter().flatten()) {
            core.outbox.tell(node, Topic::Prefetch(wanted.into()));
        }
        t.jobs.edit_attempt_unsaved(id)?.live.spares.extend(chosen);
        Ok(())
    });
}
