//! What one attempt has used, from its nodes' samples.

use super::{
    Attempt, Habit, Millis, Time,
    series::{Mean, Series},
};
use ranq_proto::v1::{
    AttemptId, IdleGpu, NodeUse, Phase, Readings, ResourceSummary, ResourceUse, Sample,
};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

const STEPS: i64 = 240;
const STEPS_OF_ONE_OF_MANY_TASKS: i64 = 30;
/// Three times the longest gap between a node's samples.
const STALE: Millis = Millis::seconds(15);
/// A GPU is idle if it was less busy than this, and was watched for some seconds.
const IDLE_RATIO: f64 = 0.01;
const IDLE_SECONDS: f32 = 1.5;
const IDLE_GPUS_LISTED: usize = 64;
const MOST_RANKS: usize = 256;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Meter {
    pub id: AttemptId,
    series: Series,
    /// Keyed by node rank. It is empty once the attempt has ended, which then has their summary.
    tallies: BTreeMap<usize, Tally>,
    #[serde(default)]
    pub habit: Habit,
    #[serde(skip)]
    saved_at: Time,
}

/// Its means are weighted by seconds.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct Tally {
    peak_memory_bytes: u64,
    peak_gpu_memory_bytes: Option<u64>,
    cpus: Mean,
    gpus: Vec<Mean>,
    #[serde(skip)]
    latest: Option<(Time, Sample)>,
}

impl Meter {
    pub fn new(id: AttemptId, is_one_of_many: bool, now: Time) -> Self {
        let steps = if is_one_of_many { STEPS_OF_ONE_OF_MANY_TASKS } else { STEPS };
        let (series, habit) = (Series::new(now, steps), Habit::default());
        Self { id, series, tallies: BTreeMap::new(), habit, saved_at: now }
    }

    pub fn is_active(&self) -> bool {
        !self.tallies.is_empty()
    }

    pub fn close(&mut self) {
        self.tallies.clear();
    }

    pub fn take(&mut self, attempt: &Attempt, node_rank: usize, mut sample: Sample, now: Time) {
        let (share, tally) =
            (&attempt.shares[node_rank], self.tallies.entry(node_rank).or_default());
        sample.gpus.truncate(share.grant.gpus.len());
        sample.gpus.iter_mut().zip(&share.grant.gpus).for_each(|(it, id)| it.uuid.clone_from(id));
        sample.ranks.truncate(MOST_RANKS);
        drop_nonsense(&mut sample);
        tally.peak_memory_bytes = tally.peak_memory_bytes.max(sample.peak_memory_bytes);
        let gpu_memory = sample.gpus.iter().filter_map(|gpu| gpu.memory_used_bytes).max();
        tally.peak_gpu_memory_bytes = tally.peak_gpu_memory_bytes.max(gpu_memory);
        if share.report.phase() == Phase::Running {
            sample.quiet_ms.inspect(|&quiet| self.habit.note_sign(now - Millis::from_wire(quiet)));
            let second = Millis::seconds(1);
            let gap = tally.latest.as_ref().map_or(second, |(at, _)| (now - *at).min(STALE));
            let seconds = gap.ratio_to(second) as f32;
            tally.cpus.add(sample.readings.and_then(|readings| readings.cpus), seconds);
            tally.gpus.resize(share.grant.gpus.len(), Mean::default());
            for (mean, gpu) in tally.gpus.iter_mut().zip(&sample.gpus) {
                mean.add(gpu.utilization_ratio, seconds);
            }
        }
        tally.latest = Some((now, sample));
    }

    fn fresh(&self, node_rank: usize, now: Time) -> Option<&(Time, Sample)> {
        self.tallies.get(&node_rank)?.latest.as_ref().filter(|(at, _)| now - *at <= STALE)
    }

    pub fn has_heard_all(&self, attempt: &Attempt, now: Time) -> bool {
        attempt.busy_node_ranks().all(|node_rank| self.fresh(node_rank, now).is_some())
    }

    /// Adds what its nodes use now to the series.
    pub fn plot(&mut self, attempt: &Attempt, now: Time) {
        let samples = attempt.busy_node_ranks().filter_map(|node_rank| self.fresh(node_rank, now));
        let readings = samples.filter_map(|(_, sample)| sample.readings);
        if let Some(total) = Readings::total(&readings.collect::<Vec<_>>()) {
            self.series.add(now, total);
        }
    }

    /// A crash loses up to a tenth of the series, and never more than ten minutes.
    pub fn is_due_for_saving(&mut self, now: Time) -> bool {
        let age = now - self.series.started_at;
        let gap = (age / 10).clamp(Millis::seconds(10), Millis::minutes(10));
        let is_due = now - self.saved_at >= gap;
        if is_due {
            self.saved_at = now;
        }
        is_due
    }

    pub fn summary(&self, attempt: &Attempt) -> ResourceSummary {
        let tallies = || self.tallies.values();
        let mut all_gpus = Mean::default();
        let mut idle = Vec::new();
        for (tally, share) in
            self.tallies.iter().filter_map(|(&at, tally)| Some((tally, attempt.shares.get(at)?)))
        {
            for (mean, uuid) in tally.gpus.iter().zip(&share.grant.gpus) {
                all_gpus.add(mean.value(), mean.weight());
                if mean.weight() >= IDLE_SECONDS && mean.value() < Some(IDLE_RATIO) {
                    idle.push((&share.node, uuid));
                }
            }
        }
        let listed = idle.iter().take(IDLE_GPUS_LISTED);
        ResourceSummary {
            peak_memory_bytes: tallies().map(|tally| tally.peak_memory_bytes).max(),
            mean_cpus: tallies().filter_map(|tally| tally.cpus.value()).reduce(|a, b| a + b),
            mean_gpu_utilization_ratio: all_gpus.value(),
            peak_gpu_memory_bytes: tallies().filter_map(|tally| tally.peak_gpu_memory_bytes).max(),
            idle_gpu_count: idle.len() as u32,
            idle_gpus: listed
                .map(|&(node, uuid)| IdleGpu { node: node.clone(), uuid: uuid.clone() })
                .collect(),
        }
    }

    pub fn fill_in_node(&self, view: &mut NodeUse, node_rank: usize, now: Time) {
        view.peak_memory_bytes = self.tallies.get(&node_rank).map(|tally| tally.peak_memory_bytes);
        if let Some((at, sample)) = self.fresh(node_rank, now) {
            (view.sampled_at, view.readings) = (Some(at.timestamp()), sample.readings);
            view.gpus.clone_from(&sample.gpus);
            view.ranks.clone_from(&sample.ranks);
            let quiet = view.ranks.iter_mut().flat_map(|rank| &mut rank.quiet_ms);
            quiet.for_each(|quiet| *quiet = quiet.saturating_add((now - *at).to_wire()));
        }
    }

    pub fn fill_in_series(&self, view: &mut ResourceUse) {
        (view.series, view.step_ms) = (self.series.view(), self.series.step.to_wire());
    }
}

/// JSON has no NaN or infinity, so a row with one could not be read back.
fn drop_nonsense(sample: &mut Sample) {
    let of_node = sample.readings.iter_mut().flat_map(|readings| {
        [
            &mut readings.cpus,
            &mut readings.gpu_utilization_ratio,
            &mut readings.fabric_sent_bytes_per_second,
            &mut readings.fabric_received_bytes_per_second,
        ]
    });
    for value in of_node.chain(sample.gpus.iter_mut().map(|gpu| &mut gpu.utilization_ratio)) {
        value.take_if(|value| !(0.0..1e18).contains(value));
    }
}
