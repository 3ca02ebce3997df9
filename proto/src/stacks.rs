//! Groups ranks by where they are, and picks out the odd ones.

use crate::v1::{StackFrame, StackGroup, ThreadStack};
use std::{collections::BTreeMap, fmt};

/// How the functions in which a rank waits for the others begin.
const COLLECTIVES: [&str; 8] =
    ["MPI_", "PMPI_", "mpi_", "pmpi_", "nccl", "gloo::", "c10d::", "cudaStreamSynchronize"];
const PYTORCH_COLLECTIVES: &str = "distributed_c10d.py";
/// The groups after these keep only their main thread.
const GROUPS_IN_FULL: usize = 32;

impl StackFrame {
    fn is_collective(&self) -> bool {
        COLLECTIVES.iter().any(|start| self.function.starts_with(start))
            || self.location.contains(PYTORCH_COLLECTIVES)
    }
}

impl fmt::Display for StackFrame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.location.is_empty() {
            true => write!(f, "{}", self.function),
            false => write!(f, "{} ({})", self.function, self.location),
        }
    }
}

impl ThreadStack {
    /// Its frames without the insides of a collective, in which a waiting rank moves about.
    pub fn frames_that_stay(&self) -> &[StackFrame] {
        &self.frames[self.frames.iter().rposition(StackFrame::is_collective).unwrap_or(0)..]
    }

    /// Equal for threads that are in the same place.
    pub fn place(&self) -> Vec<String> {
        match self.frames_that_stay() {
            [] => vec![self.state.clone()],
            frames => frames.iter().map(ToString::to_string).collect(),
        }
    }
}

impl StackGroup {
    pub fn main_thread(&self) -> Option<&ThreadStack> {
        self.processes.first()?.threads.first()
    }

    /// The highest is where the ranks should be. Of two equal halves, that is the one that waits.
    fn weight(&self) -> (usize, bool) {
        let mut frames = self.main_thread().into_iter().flat_map(|thread| &thread.frames);
        (self.ranks.len(), frames.any(StackFrame::is_collective))
    }

    pub fn keep_only_main_thread(&mut self) {
        self.processes.truncate(1);
        self.processes.iter_mut().for_each(|process| process.threads.truncate(1));
    }
}

/// Joins the groups that are in the same place, and orders them as `Stacks.groups` says.
pub fn group_stacks(mut parts: Vec<StackGroup>) -> Vec<StackGroup> {
    parts.retain(|part| !part.ranks.is_empty() && part.ranks.len() == part.nodes.len());
    parts.sort_by_key(|part| part.ranks[0]);
    let mut by_place = BTreeMap::<_, StackGroup>::new();
    for mut part in parts {
        let (ranks, nodes) = (std::mem::take(&mut part.ranks), std::mem::take(&mut part.nodes));
        let group = by_place.entry(part.main_thread().map(ThreadStack::place)).or_insert(part);
        group.ranks.extend(ranks);
        group.nodes.extend(nodes);
    }
    let mut groups = Vec::from_iter(by_place.into_values());
    groups.sort_by_cached_key(|group| (group.weight(), group.ranks[0]));
    let (usual, count) = (groups.last().map(StackGroup::weight).unwrap_or_default(), groups.len());
    for (at, group) in groups.iter_mut().enumerate() {
        group.is_odd = group.weight() < usual;
        if (GROUPS_IN_FULL..count - 1).contains(&at) {
            group.keep_only_main_thread();
        }
    }
    groups
}

/// Such as "0-4,6-15".
pub fn number_ranges(numbers: &[u32]) -> String {
    let range = |run: &[u32]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    let runs = numbers.chunk_by(|a, b| a.checked_add(1) == Some(*b));
    Vec::from_iter(runs.map(range)).join(",")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::v1::ProcessStack;

    /// Each rank is its functions, with the innermost first.
    fn grouped(ranks: &[&str]) -> String {
        let part = |(rank, stack): (u32, &&str)| {
            let frame = |name: &str| StackFrame { function: name.into(), location: String::new() };
            let frames = stack.split(' ').map(frame).collect();
            let threads = vec![ThreadStack { frames, ..ThreadStack::default() }];
            let processes = vec![ProcessStack { threads, ..ProcessStack::default() }];
            StackGroup { ranks: vec![rank], nodes: vec!["n".into()], is_odd: false, processes }
        };
        let groups = group_stacks((0..).zip(ranks).map(part).collect());
        let show = |it: &StackGroup| number_ranges(&it.ranks) + if it.is_odd { "!" } else { "" };
        Vec::from_iter(groups.iter().map(show)).join(" ")
    }

    #[test]
    fn ranks_that_spin_in_one_collective_are_one_group() {
        let (a, b) = ("poll progress PMPI_Barrier main", "sched_yield PMPI_Barrier main");
        assert_eq!(grouped(&[a, b, "read load main", b, a]), "2! 0-1,3-4");
    }

    #[test]
    fn the_minority_is_odd_and_of_equal_parts_the_one_that_does_not_wait() {
        assert_eq!(grouped(&["PMPI_Barrier main", "read main"]), "1! 0");
        assert_eq!(grouped(&["PMPI_Barrier main", "read main", "read main"]), "0! 1-2");
        assert_eq!(grouped(&["write main", "read main"]), "0 1");
    }
}
