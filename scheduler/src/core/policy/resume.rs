//! Which of an earlier attempt's files a retry starts with.

use crate::core::{
    model::{Attempt, Job},
    tables::Tables,
};
use ranq_proto::v1::Feature;
use ranq_spec::Restore;

#[derive(Clone, Copy)]
pub struct Restoring {
    pub outputs: bool,
    pub working_files: bool,
}

/// With `output_to` the outputs are in place already. An old agent would take working files for
/// outputs, and a gang must get them on all of its nodes or none.
pub fn of(t: &Tables, job: &Job, attempt: &Attempt) -> Restoring {
    let wanted = job.spec.restore.unwrap_or_default();
    let mut nodes = attempt.shares.iter().filter_map(|share| t.nodes.find(&share.node));
    Restoring {
        outputs: wanted != Restore::Nothing && job.spec.output_to.is_none(),
        working_files: wanted == Restore::All
            && nodes.all(|node| node.supports(Feature::SavePoints)),
    }
}
