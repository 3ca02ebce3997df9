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
    /// The numbers of the lines at which it began and finished each checkpoint.
    pub saving: Vec<usize>,
    pub saved: Vec<usize>,
}

#[derive(Debug, Default)]
pub struct Attempt {
    /// By rank, since each node has one.
    pub nodes: Vec<usize>,
    pub ranks: BTreeMap<usize, Rank>,
    /// The checkpoints of all ranks, as each rank found them at its start.
    pub found: Vec<Vec<usize>>,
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
    lines: usize,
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
        self.lines += 1;
        match what.split_once(':').unwrap_or((what, "")) {
            ("start", _) => rank.starts += 1,
            ("step", _) => rank.steps += 1,
            ("saving", _) => rank.saving.push(self.lines),
            ("saved", _) => rank.saved.push(self.lines),
            // A file that is empty or damaged is no checkpoint that was ever saved.
            ("found", list) => attempt
                .found
                .push(list.split(',').map(|it| it.parse().unwrap_or(usize::MAX)).collect()),
            _ => rank.ends += 1,
        }
    }

    pub fn finished_tasks(&self) -> usize {
        self.tasks.values().filter(|attempts| attempts.values().any(Attempt::has_finished)).count()
    }
}
