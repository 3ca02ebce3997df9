//! The command line of `ranq-step`.

use super::Layout;
use clap::{Parser, ValueEnum, value_parser};
use ranq_proto::{Member, count};
use std::{ffi::OsString, ops::Range};

const MOST_TASKS_ON_A_NODE: u32 = 4096;

/// Run a program on this job's nodes, with your variables and in your folder.
///
/// By default there is a task for each of the job's ranks. The exit code is the highest of theirs.
#[derive(Parser)]
#[command(name = "ranq-step", no_binary_name = true, max_term_width = 110)]
pub struct Options {
    /// How many tasks, spread evenly over the nodes
    #[arg(short = 'n', long, value_parser = value_parser!(u32).range(1..))]
    tasks: Option<u32>,
    /// Use only the first N nodes, by default with one task on each
    #[arg(short = 'N', long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    nodes: Option<u32>,
    /// Use these nodes in this order, with this many tasks on each; the count is 1 by default
    #[arg(short = 'w', long, value_name = "NODE[:TASKS],...", value_delimiter = ',', conflicts_with_all = ["tasks", "nodes"])]
    layout: Vec<String>,
    /// Place the ranks on the nodes round-robin
    #[arg(long)]
    cyclic: bool,
    /// The step's name in messages [default: the program's]
    #[arg(long)]
    name: Option<String>,
    /// Put the task's rank before each line
    #[arg(short, long)]
    pub label: bool,
    /// Which tasks get your input: all, none, or a rank
    #[arg(long, value_name = "WHICH", default_value = "all", value_parser = ranks_of_input)]
    pub stdin: Range<u32>,
    /// Stop the others when a task fails, as is always done for MPI programs
    #[arg(short, long)]
    pub kill_on_failure: bool,
    /// Stop the others this long after the first task ends
    #[arg(long, value_name = "SECONDS")]
    pub wait: Option<u32>,
    /// Stop the tasks after this long
    #[arg(long, value_name = "SECONDS")]
    pub time_limit: Option<u32>,
    /// How it shares its nodes with other steps
    #[arg(long, value_enum, default_value_t = Sharing::Overlap)]
    pub share: Sharing,
    /// With --share exact, the CPUs that each task takes
    #[arg(long, value_name = "N", default_value_t = 1)]
    pub cpus_per_task: u32,
    /// Show it only this many GPUs on each node; with --share exact they are its own
    #[arg(long, value_name = "N")]
    pub gpus_per_node: Option<u32>,
    /// Show each task only this many GPUs, of its own
    #[arg(long, value_name = "N")]
    pub gpus_per_task: Option<u32>,
    /// Whether tasks that call MPI_Init become one MPI program
    #[arg(long, value_enum, default_value_t = Mpi::Auto)]
    pub mpi: Mpi,
    /// The program, and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    pub argv: Vec<OsString>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Sharing {
    /// Start at once, beside whatever runs
    Overlap,
    /// Wait for the CPUs and GPUs that it asks for, and hold them
    Exact,
    /// Wait until no other step holds its nodes, and hold them whole
    Whole,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Mpi {
    Auto,
    None,
}

fn ranks_of_input(text: &str) -> Result<Range<u32>, &'static str> {
    match text {
        "all" => Ok(0..u32::MAX),
        "none" => Ok(0..0),
        rank => (rank.parse().map(|rank: u32| rank..rank.saturating_add(1)))
            .map_err(|_| "it is not `all`, `none` or a rank"),
    }
}

impl Options {
    pub fn name(&self) -> String {
        let program = self.argv.first().and_then(|word| std::path::Path::new(word).file_name());
        let program = || program.unwrap_or_default().to_string_lossy().into_owned();
        self.name.clone().unwrap_or_else(program).chars().take(60).collect()
    }

    pub fn layout(&self, members: &[Member]) -> Result<Layout, String> {
        let all = members.len() as u32;
        let mut tasks: Vec<(u32, u32)> = match (self.tasks, self.nodes) {
            (_, Some(nodes)) if nodes > all => {
                return Err(format!("the job has only {}", count(all, "node")));
            }
            (None, None) if self.layout.is_empty() => {
                (0..).zip(members.iter().map(|member| member.ranks)).collect()
            }
            (None, None) => {
                self.layout.iter().map(|item| named(item, members)).collect::<Result<_, _>>()?
            }
            (tasks, nodes) => {
                let nodes = nodes.unwrap_or(all);
                let spread = |node| ranq_spec::spread(tasks.unwrap_or(nodes), node, nodes).len();
                (0..nodes).map(|node| (node, spread(node) as u32)).collect()
            }
        };
        tasks.retain(|(_, count)| *count > 0);
        let distinct = std::collections::BTreeSet::from_iter(tasks.iter().map(|(node, _)| node));
        if distinct.len() < tasks.len() {
            return Err("a node is named twice; give its count of tasks as NODE:TASKS".into());
        } else if tasks.is_empty() || tasks.iter().any(|(_, count)| *count > MOST_TASKS_ON_A_NODE) {
            return Err(format!("a step has from 1 to {MOST_TASKS_ON_A_NODE} tasks on a node"));
        }
        let (nodes, counts) = tasks.into_iter().unzip();
        Ok(Layout { nodes, counts, is_cyclic: self.cyclic })
    }
}

fn named(item: &str, members: &[Member]) -> Result<(u32, u32), String> {
    let (name, tasks) = item.split_once(':').unwrap_or((item, "1"));
    let node = members.iter().position(|member| member.name == name);
    let node = node
        .ok_or_else(|| format!("{name} is not one of this job's nodes; $RANQ_HOSTS lists them"))?;
    Ok((node as u32, tasks.parse().map_err(|_| format!("`{item}` is not NODE or NODE:TASKS"))?))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn layout(flags: &str) -> Result<Vec<(u32, u32)>, String> {
        let members =
            ["a", "b", "c"].map(|name| Member { name: name.into(), ranks: 2, ..Member::default() });
        let options = Options::parse_from(flags.split_whitespace().chain(["program", "-n9"]));
        options.layout(&members).map(|it| it.nodes.into_iter().zip(it.counts).collect())
    }

    #[test]
    fn tasks_are_spread_as_asked() {
        assert_eq!(layout("").unwrap(), [(0, 2), (1, 2), (2, 2)]);
        assert_eq!(layout("-n2").unwrap(), [(0, 1), (1, 1)]);
        assert_eq!(layout("-N2").unwrap(), [(0, 1), (1, 1)]);
        assert_eq!(layout("-N2 -n5").unwrap(), [(0, 3), (1, 2)]);
        assert_eq!(layout("-w c:3,a").unwrap(), [(2, 3), (0, 1)]);
        for (flags, cause) in [
            ("-N4", "only 3 nodes"),
            ("-w d", "d is not one"),
            ("-w a,a", "twice"),
            ("-w a:x", "NODE:TASKS"),
            ("-w a:0", "from 1 to"),
            ("-n4000000000", "from 1 to"),
        ] {
            assert!(layout(flags).unwrap_err().contains(cause), "{flags}");
        }
    }
}
