//! What the ranks recorded. All append to one file, so its order is the order in which they wrote.

use std::{collections::BTreeMap, fs, io::Read};

/// Seconds since boot: the one clock that a shell can read without starting a process.
pub type Uptime = f64;
/// The job, and the index within it.
pub type TaskId = (u64, u32);

pub fn now() -> Uptime {
    fs::read_to_string("/proc/uptime").unwrap().split(' ').next().unwrap().parse().unwrap()
}

#[derive(Debug, Default)]
pub struct Rank {
    pub starts: usize,
    pub steps: usize,
    pub ends: usize,
}

#[derive(Debug, Default)]
pub struct Attempt {
    /// By rank, since each node has one.
    pub nodes: Vec<usize>,
    pub ranks: BTreeMap<usize, Rank>,
    pub first_at: Uptime,
    pub last_at: Uptime,
    /// The node and the time of each line that came after one from a later attempt.
    pub late_lines: Vec<(usize, Uptime)>,
}

impl Attempt {
    pub fn has_finished(&self) -> bool {
        self.ranks.values().filter(|rank| rank.ends > 0).count() == self.nodes.len()
    }
}

#[derive(Default)]
pub struct Ledger {
    pub tasks: BTreeMap<TaskId, BTreeMap<u32, Attempt>>,
    unfinished_line: String,
}

impl Ledger {
    pub fn read_on(&mut self, mut source: impl Read) {
        source.read_to_string(&mut self.unfinished_line).unwrap();
        let whole = self.unfinished_line.rfind('\n').map_or(0, |end| end + 1);
        let lines: String = self.unfinished_line.drain(..whole).collect();
        lines.lines().for_each(|line| self.add(line));
    }

    fn add(&mut self, line: &str) {
        let [at, job, task, number, rank, hosts, what] = line.split(' ').collect::<Vec<_>>()[..]
        else {
            panic!("the ledger has the line {line:?}");
        };
        let (at, number, rank) =
            (at.parse().unwrap(), number.parse().unwrap(), rank.parse().unwrap());
        let attempts = self.tasks.entry((job.parse().unwrap(), task.parse().unwrap())).or_default();
        let is_late = attempts.keys().any(|&other| other > number);
        let attempt = attempts.entry(number).or_insert_with(|| Attempt {
            nodes: hosts.split(',').map(|name| name[1..].parse().unwrap()).collect(),
            first_at: at,
            ..Attempt::default()
        });
        attempt.last_at = at;
        attempt.late_lines.extend(is_late.then(|| (attempt.nodes[rank], at)));
        let rank = attempt.ranks.entry(rank).or_default();
        *match what {
            "start" => &mut rank.starts,
            "step" => &mut rank.steps,
            _ => &mut rank.ends,
        } += 1;
    }

    pub fn finished_tasks(&self) -> usize {
        self.tasks.values().filter(|attempts| attempts.values().any(Attempt::has_finished)).count()
    }
}
