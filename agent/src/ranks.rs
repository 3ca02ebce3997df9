//! Finds a job's ranks among its processes, by the variables that their launchers gave them. So it
//! also finds those of a torchrun or an mpirun that the job has started itself.
//!
//! It reads the processes' memory through /proc, which can hang on one that is stuck in a driver.

use crate::process::{Family, Process, is_launcher, is_shell};
use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    fs,
};

const MPI_RANKS: [&str; 3] = ["OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK"];
/// In a step, where every task has the variables above, these show that an mpirun has set them.
const SIGNS_OF_MPIRUN: [&str; 2] = ["OMPI_COMM_WORLD_RANK", "MPI_LOCALRANKID"];

pub struct Rank {
    pub number: u32,
    /// The rank that ranq started, and to whose log this one writes.
    pub log: Option<u32>,
    /// Its main process first.
    pub processes: Vec<Process>,
}

/// What a process's variables say of its place. A rank's workers inherit it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Claim {
    step: Option<u32>,
    local_rank: Option<u32>,
    rank: Option<u32>,
    node_rank: Option<u32>,
    world_size: Option<u32>,
    /// Its launcher is known not to be a rank itself.
    has_launcher: bool,
}

impl Claim {
    fn read(environment: &[u8]) -> Option<Self> {
        let variables =
            environment.split(|&byte| byte == 0).filter_map(crate::helper::wire::variable);
        let variables = BTreeMap::from_iter(variables);
        let number =
            |name: &str| str::from_utf8(variables.get(name.as_bytes())?).ok()?.parse().ok();
        let is_elastic = variables.contains_key(&b"TORCHELASTIC_RUN_ID"[..]);
        let step = number("RANQ_STEP");
        let has_mpirun = step.is_none() || SIGNS_OF_MPIRUN.into_iter().find_map(number).is_some();
        if let Some(rank) =
            MPI_RANKS.into_iter().find_map(number).filter(|_| has_mpirun && !is_elastic)
        {
            return Some(Self { step, rank: Some(rank), has_launcher: true, ..Self::default() });
        }
        let rank = ["RANK", "RANQ_STEP_RANK", "SLURM_PROCID"].into_iter().find_map(number);
        let local_rank = number("LOCAL_RANK");
        rank.or(local_rank).map(|_| Self {
            step,
            local_rank,
            rank,
            node_rank: number("NODE_RANK"),
            world_size: number("WORLD_SIZE"),
            has_launcher: is_elastic,
        })
    }
}

struct Member {
    process: Process,
    claim: Claim,
    /// The claim that it would have inherited.
    above: Option<Claim>,
    log: Option<u32>,
    /// The highest is its rank's main process: one that is no launcher and no worker, and the largest.
    weight: (bool, bool, u64),
}

/// Those beneath the supervisor, in order.
pub fn find(family: &Family, supervisor: Process) -> Vec<Rank> {
    let read = |process: Process, file| {
        fs::read(format!("/proc/{}/{file}", process.pid)).unwrap_or_default()
    };
    let mut pending =
        VecDeque::from_iter(family.children(supervisor.pid).map(|it| (it, None, None, Vec::new())));
    let (mut members, mut seen) = (Vec::new(), BTreeSet::new());
    while let Some((process, above, log, parents_command)) = pending.pop_front() {
        if !process.is_alive() || !seen.insert(process.pid) {
            continue;
        }
        let (claim, command) =
            (Claim::read(&read(process, "environ")).or(above), read(process, "cmdline"));
        let log = log.or(claim.and_then(|claim| claim.rank));
        let name = process.name();
        let is_worker = command == parents_command
            || String::from_utf8_lossy(&command).contains("from multiprocessing.");
        let weight =
            (!is_launcher(&name) && !is_shell(&name), !is_worker, process.resident_bytes());
        members.extend(claim.map(|claim| Member { process, claim, above, log, weight }));
        pending.extend(family.children(process.pid).map(|it| (it, claim, log, command.clone())));
    }
    group(members)
}

fn group(mut members: Vec<Member>) -> Vec<Rank> {
    // A script that waits for its steps is no rank.
    if members.iter().any(|member| member.claim.step.is_some()) {
        members.retain(|member| member.claim.step.is_some());
    }
    // Lightning's first rank starts the others itself, and gives none of them local rank 0.
    let launcher = |it: &Member| {
        let is_launched = it.claim.has_launcher || it.claim.local_rank == Some(0);
        it.above.filter(|above| *above != it.claim && is_launched)
    };
    let launchers = BTreeSet::from_iter(members.iter().filter_map(launcher));
    members.retain(|member| !launchers.contains(&member.claim));
    members.sort_by_key(|member| (member.claim, std::cmp::Reverse(member.weight)));
    let groups = Vec::from_iter(members.chunk_by(|a, b| a.claim == b.claim));
    let numbers = BTreeSet::from_iter(groups.iter().filter_map(|group| group[0].claim.rank));
    let (count, are_numbered) = (groups.len() as u32, numbers.len() == groups.len());
    let rank = |(at, group): (u32, &[Member])| {
        let Member { claim, log, .. } = group[0];
        let by_node = claim.node_rank.unwrap_or(0).saturating_mul(count).saturating_add(at);
        let processes = group.iter().map(|member| member.process).collect();
        Rank { number: claim.rank.filter(|_| are_numbered).unwrap_or(by_node), log, processes }
    };
    let mut ranks = Vec::from_iter((0..).zip(groups).map(rank));
    ranks.sort_by_key(|rank| rank.number);
    ranks
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The ranks of a process with the first variables, whose children have the others.
    fn numbers(parent: &str, children: &[&str]) -> Vec<u32> {
        let claim = |variables: &str| Claim::read(variables.replace(' ', "\0").as_bytes()).unwrap();
        let process = Process::find(std::process::id() as i32).unwrap();
        let member =
            |claim, above| Member { process, claim, above, log: None, weight: Default::default() };
        let children = children.iter().map(|child| member(claim(child), Some(claim(parent))));
        let ranks = group(children.chain([member(claim(parent), None)]).collect());
        ranks.iter().map(|rank| rank.number).collect()
    }

    #[test]
    fn a_launcher_is_no_rank_and_a_worker_is_part_of_one() {
        let own = "RANK=1 LOCAL_RANK=0 NODE_RANK=1 WORLD_SIZE=2";
        assert_eq!(numbers(own, &[own, own]), [1]);
        assert_eq!(
            numbers(own, &["RANK=2 LOCAL_RANK=0 WORLD_SIZE=4", "RANK=3 LOCAL_RANK=1 WORLD_SIZE=4"]),
            [2, 3]
        );
        assert_eq!(numbers(own, &["RANK=1 PMI_RANK=4", "RANK=1 PMI_RANK=5"]), [4, 5]);
    }

    #[test]
    fn ranks_that_their_first_has_started_are_numbered_by_their_node() {
        let first = "RANK=1 NODE_RANK=1";
        assert_eq!(
            numbers(first, &["LOCAL_RANK=1 NODE_RANK=1", "LOCAL_RANK=2 NODE_RANK=1"]),
            [3, 4, 5]
        );
        assert_eq!(numbers(first, &["RANK=1 LOCAL_RANK=1 NODE_RANK=1"]), [2, 3]);
    }
}
