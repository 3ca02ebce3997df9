//! The CPUs and GPUs that running steps hold on each of the job's nodes.

use super::{
    Layout,
    options::{Options, Sharing},
};
use ranq_proto::count;
use std::collections::BTreeSet;

/// Of one node: what the job has, what is free, or what a step holds.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Room {
    pub cpus: u32,
    pub gpus: BTreeSet<u32>,
}

impl Room {
    pub fn new(cpus: u32, gpus: u32) -> Self {
        Self { cpus: cpus.max(1), gpus: (0..gpus).collect() }
    }

    pub fn take(&mut self, part: &Self) {
        self.cpus -= part.cpus;
        self.gpus = &self.gpus - &part.gpus;
    }

    pub fn give_back(&mut self, part: &Self) {
        self.cpus += part.cpus;
        self.gpus.extend(&part.gpus);
    }
}

/// What the step would have on each of its nodes, or `None` if it must wait.
pub fn find(
    options: &Options,
    layout: &Layout,
    granted: &[Room],
    free: &[Room],
) -> Result<Option<Vec<Room>>, String> {
    let on_node = |(&node, &tasks): (&u32, &u32)| {
        let (all, free) = (&granted[node as usize], &free[node as usize]);
        let for_tasks = options.gpus_per_task.map(|each| each.saturating_mul(tasks));
        let gpus =
            for_tasks.max(options.gpus_per_node).map_or(all.gpus.len(), |gpus| gpus as usize);
        if gpus > all.gpus.len() {
            let (wanted, has) = (count(gpus, "GPU"), all.gpus.len());
            return Err(format!("it asks for {wanted} on a node where the job has {has}"));
        }
        let (cpus, from) = match options.share {
            Sharing::Overlap => (0, all),
            Sharing::Exact => (options.cpus_per_task.saturating_mul(tasks).min(all.cpus), free),
            Sharing::Whole => (all.cpus, free),
        };
        let part = Room { cpus, gpus: from.gpus.iter().take(gpus).copied().collect() };
        Ok((cpus <= from.cpus && part.gpus.len() == gpus).then_some(part))
    };
    let parts = layout.nodes.iter().zip(&layout.counts).map(on_node);
    Ok(parts.collect::<Result<Vec<_>, _>>()?.into_iter().collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use clap::Parser;

    #[test]
    fn a_step_waits_only_for_what_it_would_hold() {
        let (granted, mut free) = ([Room::new(4, 4)], [Room::new(4, 4)]);
        let mut start = |flags: &str| {
            let options = Options::parse_from(flags.split(' ').chain(["program"]));
            let layout = Layout { nodes: vec![0], counts: vec![1], is_cyclic: false };
            let part = find(&options, &layout, &granted, &free)?.map(|mut parts| parts.remove(0));
            part.iter().filter(|part| part.cpus > 0).for_each(|part| free[0].take(part));
            Ok::<_, String>(part.map(|part| Vec::from_iter(part.gpus)))
        };
        assert_eq!(start("--share=exact --gpus-per-task=1"), Ok(Some(vec![0])));
        assert_eq!(start("--share=exact --gpus-per-node=2"), Ok(Some(vec![1, 2])));
        assert_eq!(start("--share=exact --gpus-per-node=2"), Ok(None));
        assert_eq!(start("--share=exact --gpus-per-node=0 --cpus-per-task=3"), Ok(None));
        assert_eq!(start("--share=whole"), Ok(None));
        assert_eq!(start("--share=overlap"), Ok(Some(vec![0, 1, 2, 3])));
        assert!(start("--gpus-per-task=5").unwrap_err().contains("5 GPUs"));
    }
}
