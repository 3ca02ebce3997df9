//! Takes each test through its rounds, and writes what it finds into the nodes' reports.

use super::{
    Verify,
    jobs::{NotRun, Runner},
    judge::{Evidence, Finding, MOST_RETEST_ROUNDS, Outcome, Trial},
    report::Rate,
    rounds::{self, Group},
    subject::{Subject, is_idle},
    test::{self, Kind, Test},
    versions,
};
use crate::terminal::Indicator;
use anyhow::Result;
use ranq_proto::{
    count,
    v1::{Node, Pool},
};
use std::collections::{BTreeMap, BTreeSet};

const SKIPPED: &str = "--skip";

pub struct Verification<'a> {
    pub flags: &'a Verify,
    pub pool: Pool,
    pub runner: Runner<'a>,
    pub subjects: Vec<Subject>,
    pub busy_peers: Vec<Node>,
    pub status: Indicator,
}

impl Verification<'_> {
    pub async fn run(mut self) -> Result<Vec<Subject>> {
        self.run_test(&Test::Inventory).await?;
        self.subjects.iter_mut().for_each(|it| it.is_out |= !it.has_run_a_job);
        self.refresh().await?;
        for test in test::list(&self.pool, &self.subjects) {
            self.run_test(&test).await?;
        }
        // The tests may have brought out a fault, such as an Xid.
        self.refresh().await?;
        if self.flags.settings.skip.contains(&Kind::Versions) {
            for Subject { report, .. } in &mut self.subjects {
                report.untested.insert("versions".into(), SKIPPED.into());
            }
        } else {
            versions::compare(&mut self.subjects, &self.busy_peers);
        }
        Ok(self.subjects)
    }

    async fn refresh(&mut self) -> Result<BTreeMap<String, Node>> {
        let nodes = self.runner.nodes().await?.into_iter();
        let nodes = BTreeMap::from_iter(nodes.map(|node| (node.name.clone(), node)));
        for subject in self.subjects.iter_mut().filter(|it| !it.is_out) {
            subject.update(nodes.get(subject.name()), &self.pool, &self.runner.submitted);
        }
        Ok(nodes)
    }

    /// The nodes that can take this test. The others' reports say why they cannot.
    fn takers(&mut self, test: &Test) -> Vec<usize> {
        let is_skipped = test.kind().is_some_and(|kind| self.flags.settings.skip.contains(&kind));
        let mut takers = Vec::new();
        for (index, subject) in self.subjects.iter_mut().enumerate() {
            // It takes minutes and gives no rate, so a peer would be held for nothing.
            if subject.is_out || (subject.is_peer && *test == Test::Dcgm) {
                continue;
            }
            match if is_skipped { Some(SKIPPED.into()) } else { test.lack(subject) } {
                Some(why) => drop(subject.report.untested.insert(test.name(), why)),
                None => takers.push(index),
            }
        }
        if let (&[only], 2) = (&takers[..], test.size()) {
            let why = "no other node could be its partner".into();
            self.subjects[only].report.untested.insert(test.name(), why);
            self.subjects[only].lacks_peers = true;
            takers.clear();
        }
        if takers.iter().all(|&it| self.subjects[it].is_peer) { Vec::new() } else { takers }
    }

    async fn run_test(&mut self, test: &Test) -> Result<()> {
        let takers = self.takers(test);
        if takers.is_empty() {
            return Ok(());
        }
        let standard = takers.iter().copied().filter(|&it| self.subjects[it].sets_standard);
        let standard = BTreeSet::from_iter(standard);
        let percent = self.flags.settings.tolerance.unwrap_or(test.tolerance_percent());
        let (tolerance, mut trials) = (f64::from(percent) / 100.0, Vec::new());
        let first_rounds = match test.size() {
            1 => vec![takers.iter().map(|&node| vec![node]).collect()],
            _ => rounds::of_pairs(&takers),
        };
        for groups in first_rounds {
            trials.extend(self.run_round(test, groups, 0).await?);
        }
        for retest in 1..=MOST_RETEST_ROUNDS {
            let left = takers.iter().filter(|&&node| !self.subjects[node].is_out);
            let (idle_peers, judged): (Vec<_>, Vec<_>) =
                left.partition(|&&it| self.subjects[it].is_peer);
            let evidence = Evidence::new(&trials, &standard, tolerance);
            let groups = evidence.next_round(&judged, &idle_peers, test.size(), retest);
            if groups.is_empty() {
                break;
            }
            trials.extend(self.run_round(test, groups, retest).await?);
        }
        let evidence = Evidence::new(&trials, &standard, tolerance);
        takers.iter().for_each(|&node| self.record(test, &evidence, node));
        Ok(())
    }

    async fn run_round(
        &mut self,
        test: &Test,
        mut groups: Vec<Group>,
        retest: usize,
    ) -> Result<Vec<Trial>> {
        self.refresh().await?;
        groups.retain(|group| group.iter().all(|&node| !self.subjects[node].is_out));
        let (again, nodes) = (if retest > 0 { " again" } else { "" }, groups.len() * test.size());
        self.status.set(&format!("testing {}{again} on {}", test.name(), count(nodes, "node")));
        let job = |group: &Group| test.job(self.flags, &self.members(group), groups.len());
        let results = self.runner.run(&Vec::from_iter(groups.iter().map(job))).await?;
        let (mut trials, mut not_run) = (Vec::new(), Vec::new());
        for (nodes, result) in groups.into_iter().zip(results) {
            let reading = match result {
                Ok(ended) => test.read(&ended, &self.members(&nodes)),
                Err(NotRun(reason)) => {
                    not_run.push((nodes, reason));
                    continue;
                }
            };
            for &node in &nodes {
                let subject = &mut self.subjects[node];
                subject.has_run_a_job |= matches!(reading.outcome, Outcome::Passed(_));
                subject.tools.extend(reading.tools.clone());
                subject.report.versions.extend(reading.versions.clone());
                subject.report.untested.extend(reading.untested.clone());
            }
            trials.push(Trial { nodes, retest, outcome: reading.outcome });
        }
        if !not_run.is_empty() {
            self.give_up_on(test, not_run).await?;
        }
        Ok(trials)
    }

    fn members(&self, group: &Group) -> Vec<&Subject> {
        group.iter().map(|&node| &self.subjects[node]).collect()
    }

    /// An idle node stays in if its partner is what the job waited for.
    async fn give_up_on(&mut self, test: &Test, not_run: Vec<(Group, String)>) -> Result<()> {
        let now = self.refresh().await?;
        for (group, reason) in not_run {
            let is_in_the_way = |node: &&usize| {
                let node = now.get(self.subjects[**node].name());
                !node.is_some_and(|node| is_idle(node, &self.runner.submitted))
            };
            let in_the_way = Group::from_iter(group.iter().filter(is_in_the_way).copied());
            for node in if in_the_way.is_empty() { group } else { in_the_way } {
                if !self.subjects[node].is_out {
                    self.subjects[node]
                        .give_up(&format!("its {} job did not run: {reason}", test.name()));
                }
            }
        }
        Ok(())
    }

    fn record(&mut self, test: &Test, evidence: &Evidence, node: usize) {
        let (name, rate) = (test.name(), |value| Rate { value, unit: test.unit() });
        for (metric, &best) in evidence.best(node).into_iter().flatten() {
            let report = &mut self.subjects[node].report;
            report.rates.insert(metric.clone(), rate(best));
            if evidence.nodes_measured() <= test.size() {
                report.untested.insert(format!("{name} speed"), "too few nodes to compare".into());
                self.subjects[node].lacks_peers = true;
            }
        }
        for finding in evidence.findings(node) {
            let (is_proven, text) = match finding {
                Finding::Slow { metric, best, usual, is_proven } => (
                    is_proven,
                    format!("{metric}: {}, and its peers reach {}", rate(best), rate(usual)),
                ),
                Finding::Broken { why, is_proven } => (is_proven, format!("{name}: {why}")),
                Finding::BrokenLink { partner, why } => {
                    (false, format!("{name} with {}: {why}", self.subjects[partner].name()))
                }
                Finding::FailedOnce(why) => {
                    self.subjects[node].report.notes.push(format!("{name} failed at first: {why}"));
                    continue;
                }
                Finding::Untested(why) if *test == Test::Inventory => {
                    (false, format!("not tested: {why}"))
                }
                Finding::Untested(why) => {
                    self.subjects[node].report.untested.insert(name.clone(), why);
                    continue;
                }
                // Its report says already why it is out.
                Finding::NeverRan if self.subjects[node].is_out => continue,
                Finding::NeverRan => (false, format!("{name}: no partner was free")),
            };
            let report = &mut self.subjects[node].report;
            if is_proven { &mut report.failures } else { &mut report.inconclusive }.push(text);
        }
    }
}
