//! Decides from the trials of one test whom to test again, and who is an outlier.
//!
//! Noise and a slow partner can only lower a rate, so a node is judged by its best. It fails as slow
//! only if that stays low in several retests, in which a control does well at the same time.

use super::rounds::{self, Group};
use std::collections::{BTreeMap, BTreeSet};

const RETESTS: usize = 3;
/// On a noisy machine a sound node can lose three in a row, so one that is about to fail gets more.
const RETESTS_IF_SLOW: usize = 8;
/// About a quarter of the nodes are sound by definition, so each has to partner three others.
pub const MOST_RETEST_ROUNDS: usize = 4 * RETESTS_IF_SLOW;

/// By metric. Higher is better.
pub type Rates = BTreeMap<String, f64>;

#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    /// A test that only passes or fails has no rates.
    Passed(Rates),
    /// It found a fault, such as wrong data. A later pass does not make up for that.
    Failed(String),
    /// It did not come to a result, for which the node may not be to blame.
    Error(String),
    /// The node lacks the means for it.
    Untested(String),
}

pub struct Trial {
    pub nodes: Group,
    /// The round of retests, or 0 before those.
    pub retest: usize,
    pub outcome: Outcome,
}

#[derive(Debug, PartialEq)]
pub enum Finding {
    /// `is_proven` is false if no sound partner was there to tell the node from its partners.
    Slow {
        metric: String,
        best: f64,
        usual: f64,
        is_proven: bool,
    },
    /// `is_proven` is false unless the fault is known to be this node's.
    Broken {
        why: String,
        is_proven: bool,
    },
    /// Both nodes work with others.
    BrokenLink {
        partner: usize,
        why: String,
    },
    /// It passed afterwards.
    FailedOnce(String),
    Untested(String),
    NeverRan,
}

pub struct Evidence<'a> {
    of_round: BTreeMap<usize, Vec<&'a Trial>>,
    of_node: BTreeMap<usize, Vec<&'a Trial>>,
    best: BTreeMap<usize, Rates>,
    /// The upper quartile before any retest. Slow nodes drag their partners down, so the median
    /// would hide them while they are still a minority.
    high: Rates,
    /// The median, once retests have cleared those partners.
    usual: Rates,
    /// The share of a rate that a node must reach.
    share: f64,
}

fn best_rates<'a>(trials: impl Iterator<Item = &'a Trial>) -> BTreeMap<usize, Rates> {
    let mut all = BTreeMap::<usize, Rates>::new();
    for trial in trials {
        let Outcome::Passed(rates) = &trial.outcome else { continue };
        for &node in &trial.nodes {
            let best = all.entry(node).or_default();
            for (metric, &rate) in rates {
                best.entry(metric.clone()).and_modify(|it| *it = it.max(rate)).or_insert(rate);
            }
        }
    }
    all
}

fn quantile(rates: impl Iterator<Item = f64>, level: f64) -> Option<f64> {
    let mut rates = Vec::from_iter(rates);
    rates.sort_by(f64::total_cmp);
    rates.get((rates.len() as f64 * level) as usize).copied()
}

/// It is at least the peers' median, so that a batch of slow new nodes cannot set the standard.
fn quantiles(best: &BTreeMap<usize, Rates>, peers: &BTreeSet<usize>, level: f64) -> Rates {
    let of = |metric: &String, only_peers: bool, level: f64| {
        let nodes = best.iter().filter(|(node, _)| !only_peers || peers.contains(node));
        quantile(nodes.filter_map(|(_, rates)| rates.get(metric).copied()), level).unwrap_or(0.0)
    };
    let metrics = BTreeSet::from_iter(best.values().flat_map(Rates::keys));
    let entry = |it: &String| (it.clone(), of(it, false, level).max(of(it, true, 0.5)));
    metrics.into_iter().map(entry).collect()
}

impl<'a> Evidence<'a> {
    /// `tolerance` is the share by which a node may fall short.
    pub fn new(trials: &'a [Trial], peers: &BTreeSet<usize>, tolerance: f64) -> Self {
        let [mut of_round, mut of_node] = [(); 2].map(|()| BTreeMap::<_, Vec<_>>::new());
        for trial in trials {
            of_round.entry(trial.retest).or_default().push(trial);
            trial.nodes.iter().for_each(|&node| of_node.entry(node).or_default().push(trial));
        }
        let first = best_rates(trials.iter().filter(|trial| trial.retest == 0));
        let best = best_rates(trials.iter());
        let (high, usual) = (quantiles(&first, peers, 0.75), quantiles(&best, peers, 0.5));
        Self { of_round, of_node, best, high, usual, share: 1.0 - tolerance }
    }

    pub fn best(&self, node: usize) -> Option<&Rates> {
        self.best.get(&node)
    }

    pub fn nodes_measured(&self) -> usize {
        self.best.len()
    }

    fn trials_of(&self, node: usize) -> impl DoubleEndedIterator<Item = &'a Trial> + Clone {
        self.of_node.get(&node).into_iter().flatten().copied()
    }

    fn is_sound(&self, node: usize) -> bool {
        let is_high =
            |(metric, &rate)| self.high.get(metric).is_none_or(|it| rate >= it * self.share);
        self.best(node).is_some_and(|best| best.iter().all(is_high))
    }

    /// Those that say something of this node, since any partner in them is sound.
    fn retests_of(&self, node: usize) -> impl Iterator<Item = &'a Trial> {
        let is_fair = move |&other: &usize| other == node || self.is_sound(other);
        self.trials_of(node).filter(move |it| it.retest > 0 && it.nodes.iter().all(is_fair))
    }

    /// What no retest could change.
    fn final_finding(&self, node: usize) -> Option<Finding> {
        let fault = self.trials_of(node).find_map(|trial| match &trial.outcome {
            Outcome::Failed(why) if trial.nodes.len() == 1 => Some(why.clone()),
            _ => None,
        });
        let lack = self.trials_of(node).try_fold(None, |_, trial| match &trial.outcome {
            Outcome::Untested(why) => Some(Some(why.clone())),
            _ => None,
        });
        let broken = fault.map(|why| Finding::Broken { why, is_proven: true });
        broken.or(lack.flatten().map(Finding::Untested))
    }

    /// The sound partners with which this sound node has had a fault, or nothing but errors.
    fn broken_links(&self, node: usize) -> BTreeMap<usize, &'a String> {
        let mut links = BTreeMap::new();
        for trial in self.trials_of(node).filter(|_| self.is_sound(node)) {
            let partner = trial.nodes.iter().find(|&&it| it != node && self.is_sound(it));
            let Some(&partner) = partner else { continue };
            let mut shared = self.trials_of(node).filter(|it| it.nodes.contains(&partner));
            match &trial.outcome {
                Outcome::Error(_) if shared.any(|it| matches!(it.outcome, Outcome::Passed(_))) => {}
                Outcome::Error(why) | Outcome::Failed(why) => _ = links.insert(partner, why),
                Outcome::Passed(_) | Outcome::Untested(_) => {}
            }
        }
        links
    }

    /// `judged` and `peers` are the nodes that can still take part. Empty once all is settled.
    pub fn next_round(
        &self,
        judged: &[usize],
        peers: &[usize],
        size: usize,
        round: usize,
    ) -> Vec<Group> {
        let is_open = |node: &usize| self.final_finding(*node).is_none();
        let is_suspect = |&node: &usize| {
            let retests = self.retests_of(node).count();
            let is_slow = || !self.slow_metrics(node).is_empty();
            !self.is_sound(node) && (retests < RETESTS || (retests < RETESTS_IF_SLOW && is_slow()))
        };
        let suspects = Vec::from_iter(judged.iter().copied().filter(is_open).filter(is_suspect));
        let all = judged.iter().chain(peers).copied();
        let sound = Vec::from_iter(all.filter(is_open).filter(|&node| self.is_sound(node)));
        let mut groups = rounds::of_retest(&suspects, &sound, size, round);
        if groups.is_empty() {
            let mut free = BTreeSet::from_iter(sound);
            for &node in judged {
                for partner in self.broken_links(node).into_keys() {
                    let tries = self.trials_of(node).filter(|it| it.nodes.contains(&partner));
                    if tries.count() == 1 && free.contains(&node) && free.remove(&partner) {
                        free.remove(&node);
                        groups.push(vec![node, partner]);
                    }
                }
            }
        }
        groups
    }

    pub fn findings(&self, node: usize) -> Vec<Finding> {
        if let Some(finding) = self.final_finding(node) {
            return vec![finding];
        }
        let last_error = |only_alone: bool| {
            self.trials_of(node).rev().find_map(|trial| match &trial.outcome {
                _ if only_alone && trial.nodes.len() > 1 => None,
                Outcome::Error(why) | Outcome::Failed(why) => Some(why.clone()),
                Outcome::Passed(_) | Outcome::Untested(_) => None,
            })
        };
        if self.best(node).is_none() {
            // A test that runs nowhere is more likely set up wrong.
            let is_proven = self.retests_of(node).count() >= RETESTS && !self.best.is_empty();
            let broken = last_error(false).map(|why| Finding::Broken { why, is_proven });
            return vec![broken.unwrap_or(Finding::NeverRan)];
        }
        let links = self.broken_links(node).into_iter();
        let links = links.map(|(partner, why)| Finding::BrokenLink { partner, why: why.clone() });
        self.slow_metrics(node)
            .into_iter()
            .chain(links)
            .chain(last_error(true).map(Finding::FailedOnce))
            .collect()
    }

    fn slow_metrics(&self, node: usize) -> Vec<Finding> {
        let is_proven = self.retests_of(node).count() >= RETESTS_IF_SLOW;
        let slow = self.best(node).into_iter().flatten().filter_map(|(metric, &best)| {
            let usual = self.usual.get(metric)?.min(*self.high.get(metric)?);
            let is_slow = best < usual * self.share
                && self.control(node, metric).is_none_or(|control| best < control * self.share);
            is_slow.then(|| Finding::Slow { metric: metric.clone(), best, usual, is_proven })
        });
        slow.collect()
    }

    /// The median of what sound nodes reached while this one was retested.
    fn control(&self, node: usize, metric: &str) -> Option<f64> {
        let beside = self.retests_of(node).filter_map(|it| self.of_round.get(&it.retest)).flatten();
        let controls = beside.filter(|trial| trial.nodes.iter().all(|&it| self.is_sound(it)));
        let rates = controls.filter_map(|it| match &it.outcome {
            Outcome::Passed(rates) => rates.get(metric).copied(),
            _ => None,
        });
        quantile(rates, 0.5)
    }
}

#[cfg(test)]
mod tests;
