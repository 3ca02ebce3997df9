//! What one attempt has used, from its nodes' samples. `Meter` is a stored format.

use super::{
    Attempt, Time,
    series::{Mean, Series},
    view::timestamp,
};
use ranq_proto::v1::{
    AttemptId, IdleGpu, NodeUse, Phase, Readings, ResourceSummary, ResourceUse, Sample,
};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

const STEPS: Time = 240;
const STEPS_OF_ONE_OF_MANY_TASKS: Time = 30;
/// Three times the longest gap between a node's samples.
const STALE_MS: Time = 15_000;
/// A GPU is idle if it was less busy than this, and was watched for some seconds.
const IDLE_RATIO: f64 = 0.01;
const IDLE_SECONDS: f32 = 1.5;
const IDLE_GPUS_LISTED: usize = 64;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Meter {
    pub id: AttemptId,
    series: Series,
    /// By the nodes' places. Empty once the attempt has ended, and has their summary.
    tallies: BTreeMap<usize, Tally>,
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
    pub(super) fn new(id: AttemptId, is_one_of_many: bool, now: Time) -> Self {
        let steps = if is_one_of_many { STEPS_OF_ONE_OF_MANY_TASKS } else { STEPS };
        Self { id, series: Series::new(now, steps), tallies: BTreeMap::new(), saved_at: now }
    }

    pub fn is_active(&self) -> bool {
        !self.tallies.is_empty()
    }

    pub(super) fn close(&mut self) {
        self.tallies.clear();
    }

    pub(super) fn take(&mut self, attempt: &Attempt, place: usize, mut sample: Sample, now: Time) {
        let (share, tally) = (&attempt.shares[place], self.tallies.entry(place).or_default());
        sample.gpus.truncate(share.grant.gpus.len());
        sample.gpus.iter_mut().zip(&share.grant.gpus).for_each(|(it, id)| it.uuid.clone_from(id));
        drop_nonsense(&mut sample);
        tally.peak_memory_bytes = tally.peak_memory_bytes.max(sample.peak_memory_bytes);
        let gpu_memory = sample.gpus.iter().filter_map(|gpu| gpu.memory_used_bytes).max();
        tally.peak_gpu_memory_bytes = tally.peak_gpu_memory_bytes.max(gpu_memory);
        if share.report.phase() == Phase::Running {
            let gap_ms = tally.latest.as_ref().map_or(1_000, |(at, _)| (now - at).min(STALE_MS));
            let seconds = gap_ms as f32 / 1000.0;
            tally.cpus.add(sample.readings.and_then(|readings| readings.cpus), seconds);
            tally.gpus.resize(share.grant.gpus.len(), Mean::default());
            for (mean, gpu) in tally.gpus.iter_mut().zip(&sample.gpus) {
                mean.add(gpu.utilization_ratio, seconds);
            }
        }
        tally.latest = Some((now, sample));
    }

    fn fresh(&self, place: usize, now: Time) -> Option<&(Time, Sample)> {
        self.tallies.get(&place)?.latest.as_ref().filter(|(at, _)| now - at <= STALE_MS)
    }

    /// Adds what its nodes use now to the series.
    pub(super) fn plot(&mut self, attempt: &Attempt, now: Time) {
        let samples = open_places(attempt).filter_map(|place| self.fresh(place, now));
        let readings = samples.filter_map(|(_, sample)| sample.readings);
        if let Some(total) = Readings::total(&readings.collect::<Vec<_>>()) {
            self.series.add(now, total);
        }
    }

    /// A crash loses up to a tenth of the series, and never more than ten minutes.
    pub(super) fn is_due_for_saving(&mut self, now: Time) -> bool {
        let gap_ms = ((now - self.series.started_at) / 10).clamp(10_000, 600_000);
        let is_due = now - self.saved_at >= gap_ms;
        if is_due {
            self.saved_at = now;
        }
        is_due
    }

    pub(super) fn summary(&self, attempt: &Attempt) -> ResourceSummary {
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

    pub(super) fn fill_in_node(&self, view: &mut NodeUse, place: usize, now: Time) {
        view.peak_memory_bytes = self.tallies.get(&place).map(|tally| tally.peak_memory_bytes);
        if let Some((at, sample)) = self.fresh(place, now) {
            (view.sampled_at, view.readings) = (Some(timestamp(*at)), sample.readings);
            view.gpus.clone_from(&sample.gpus);
        }
    }

    pub fn fill_in_series(&self, view: &mut ResourceUse) {
        (view.series, view.step_ms) = (self.series.view(), self.series.step_ms as u64);
    }
}

/// Those of the nodes that may still have processes.
pub(super) fn open_places(attempt: &Attempt) -> impl Iterator<Item = usize> {
    (0..attempt.shares.len()).filter(|&at| !attempt.shares[at].has_reached(Phase::Collecting))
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
