//! Which of a job's nodes get how many of a step's tasks.

use super::{getopt::Options, hostlist, units};

/// What a job holds of a node.
#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub name: String,
    pub tasks: u32,
    pub cpus: u32,
    pub gpus: u32,
}

#[derive(Debug, PartialEq)]
pub struct Layout {
    /// Places among the job's nodes, with their tasks.
    pub tasks: Vec<(usize, u32)>,
    pub warnings: Vec<String>,
}

const MOST_TASKS_PER_NODE: u32 = crate::job_checks::MAX_RANKS_PER_NODE;

/// From `--distribution`, of which only the part for nodes counts.
pub fn is_cyclic(text: &str) -> Result<bool, String> {
    match text.split([':', ',']).next().unwrap_or_default() {
        "block" | "*" | "" | "pack" | "nopack" => Ok(false),
        "cyclic" => Ok(true),
        _ => Err("only block and cyclic are supported".into()),
    }
}

/// `own` are the options of `srun`'s command line, and `all` include those that it inherits.
pub fn lay_out(nodes: &[Node], own: &Options, all: &Options) -> Result<Layout, String> {
    let mut warnings = Vec::new();
    let (usable, named) = usable_nodes(nodes, all)?;
    let range = all.read("nodes", units::node_range)?;
    let mut per_node = all.read("ntasks-per-node", units::positive)?;
    let tasks = all.read("ntasks", units::positive)?;
    let (least, most) =
        range.map_or((usable.len(), usable.len()), |it| (it.0 as usize, it.1 as usize));
    let mut count = most.min(usable.len()).max(least);
    if own.has("nodes") && (named > most || least > usable.len()) {
        return Err(match named > most {
            true => format!("--nodelist names {named} nodes, but --nodes allows {most}"),
            false => format!("Only allocated {} nodes asked for {least}", usable.len()),
        });
    }
    count = count.min(usable.len()).max(named);
    if let Some(tasks) = tasks.filter(|&tasks| (tasks as usize) < count) {
        if (tasks as usize) < named {
            return Err(format!("--nodelist names {named} nodes, but --ntasks is {tasks}"));
        } else if own.has("nodes") {
            warnings.push(format!(
                "can't run {tasks} processes on {count} nodes, setting nnodes to {tasks}"
            ));
        }
        count = tasks as usize;
    }
    let tasks = tasks.unwrap_or((count as u32).saturating_mul(per_node.unwrap_or(1)));
    if let Some(each) = per_node.filter(|&each| each < tasks.div_ceil(count as u32)) {
        warnings.push(format!(
            "can't honor --ntasks-per-node set to {each} which doesn't match the requested tasks {tasks} \
             with the number of requested nodes {count}. Ignoring --ntasks-per-node."
        ));
        per_node = None;
    }
    let mut chosen = usable[..count].to_vec();
    chosen.sort_unstable();
    let cpus_per_task = all.read("cpus-per-task", units::positive)?;
    let room = |node: &Node, cpus_per_task: Option<u32>| match cpus_per_task {
        Some(each) => node.cpus / each,
        // A job with GPUs may have fewer CPUs than tasks.
        None => node.cpus.max(node.tasks),
    };
    let rooms = |cpus_per_task| {
        Vec::from_iter(
            chosen
                .iter()
                .map(|&at| room(&nodes[at], cpus_per_task).min(per_node.unwrap_or(u32::MAX))),
        )
    };
    let granted =
        Vec::from_iter(chosen.iter().map(|&at| nodes[at].tasks.min(per_node.unwrap_or(u32::MAX))));
    let mut tries = vec![rooms(cpus_per_task)];
    if !own.has("cpus-per-task") {
        // Slurm 22.05 does not count an inherited --cpus-per-task, and scripts rely on either way.
        tries = vec![granted, rooms(cpus_per_task), rooms(None)];
    }
    if all.has("overcommit") {
        tries.push(vec![per_node.unwrap_or(u32::MAX); count]);
    }
    let dealt = tries.iter().find_map(|rooms| deal(tasks, rooms)).ok_or_else(|| {
        let cpus: u64 = chosen.iter().map(|&at| u64::from(nodes[at].cpus)).sum();
        format!(
            "More processors requested than permitted: {tasks} tasks of {} CPUs, where the job has {cpus} on \
             {count} nodes; ask sbatch for more, or give --overcommit",
            cpus_per_task.unwrap_or(1)
        )
    })?;
    Ok(Layout { tasks: chosen.into_iter().zip(dealt).collect(), warnings })
}

/// The places of the nodes that the step may use, and how many of them, at the front, it must use.
fn usable_nodes(nodes: &[Node], options: &Options) -> Result<(Vec<usize>, usize), String> {
    let wanted = options.read("nodelist", hostlist::expand)?.unwrap_or_default();
    let excluded = options.read("exclude", hostlist::expand)?.unwrap_or_default();
    let skipped = options.read("relative", units::whole::<usize>)?.unwrap_or(0);
    let mut usable =
        Vec::from_iter((skipped..nodes.len()).filter(|&at| !excluded.contains(&nodes[at].name)));
    let names = || hostlist::fold(&Vec::from_iter(nodes.iter().map(|node| &node.name)));
    if let Some(name) = wanted.iter().find(|name| usable.iter().all(|&at| nodes[at].name != **name))
    {
        return Err(format!(
            "Requested node configuration is not available: {name} is not among the job's nodes, {}, or is excluded",
            names()
        ));
    } else if usable.is_empty() {
        return Err(format!("--exclude or --relative leaves none of the job's nodes, {}", names()));
    }
    usable.sort_by_key(|&at| !wanted.contains(&nodes[at].name));
    let named = usable.iter().filter(|&&at| wanted.contains(&nodes[at].name)).count();
    Ok((usable, named))
}

/// Gives each node a task in turn, while it has room.
fn deal(mut tasks: u32, rooms: &[u32]) -> Option<Vec<u32>> {
    let mut dealt = vec![0; rooms.len()];
    while tasks > 0 {
        let before = tasks;
        for (count, &room) in dealt.iter_mut().zip(rooms) {
            if tasks > 0 && *count < room.min(MOST_TASKS_PER_NODE) {
                (*count, tasks) = (*count + 1, tasks - 1);
            }
        }
        if tasks == before {
            return None;
        }
    }
    Some(dealt).filter(|dealt| !dealt.contains(&0))
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_step_gets_its_tasks_within_the_cpus_or_is_refused_for_want_of_them(
            size in 1..6u32, cpus in 1..9u32, tasks in 1..50u32, each in 1..4u32,
        ) {
            let nodes = Vec::from_iter((0..size).map(|at| Node { name: format!("n{at}"), tasks: 1, cpus, gpus: 0 }));
            let mut options = Options::default();
            options.set("ntasks", tasks.to_string());
            options.set("cpus-per-task", each.to_string());
            match lay_out(&nodes, &options, &options) {
                Ok(layout) => {
                    prop_assert_eq!(layout.tasks.iter().map(|it| it.1).sum::<u32>(), tasks);
                    prop_assert!(layout.tasks.iter().all(|it| (1..=cpus / each).contains(&it.1)));
                }
                Err(_) => prop_assert!(tasks > size * (cpus / each)),
            }
        }
    }
}
