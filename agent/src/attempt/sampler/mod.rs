//! Tells the scheduler what an attempt uses of this node, from the second after its start.

mod by_rank;
mod devices;
mod processes;

use super::record::Record;
use crate::{clock, node::Node, ranks};
use by_rank::{Quiet, RankMeters};
use devices::Devices;
use ranq_proto::v1::{Assignment, AttemptId, Readings, Sample, from_agent::Body};
use std::{convert::Infallible, sync::Arc, time::Duration};
use tokio::{
    sync::mpsc,
    task::spawn_blocking,
    time::{Instant, sleep, timeout},
};

/// The gap grows between these with the attempt's age.
const FIRST_GAP: Duration = Duration::from_secs(1);
const LONGEST_GAP: Duration = Duration::from_secs(5);
/// For these, the devices are read ahead of their turn. It takes two to give a rate.
const EAGER_SAMPLES: u32 = 2;

pub struct Sampler {
    node: Arc<Node>,
    id: AttemptId,
    devices: Devices,
    outbox: mpsc::Sender<Body>,
}

impl Sampler {
    pub fn new(node: Arc<Node>, assignment: &Assignment, outbox: mpsc::Sender<Body>) -> Self {
        let (id, devices) = (assignment.id.unwrap_or_default(), Devices::of(assignment));
        Self { node, id, devices, outbox }
    }

    pub async fn run(self) -> Infallible {
        sleep(FIRST_GAP).await;
        Box::pin(self.keep_sampling()).await
    }

    async fn keep_sampling(mut self) -> Infallible {
        let (record, started) = (Record::new(&self.node.state, self.id), Instant::now());
        let (mut cpu_time, mut taken, mut meters) = (Counter::default(), 0, RankMeters::default());
        loop {
            if taken < EAGER_SAMPLES && !self.devices.is_empty() {
                taken += 1;
                let _ = timeout(FIRST_GAP, self.node.health.refresh()).await;
            }
            let record = record.clone();
            let measure = move || {
                let (used, quiet) = (processes::measure(&record), Quiet::read(&record));
                let ranks = record.supervisor().map(|it| ranks::find(&processes::family(), it));
                let ranks = meters.read(&ranks.unwrap_or_default(), &quiet);
                (meters, used.map(|used| (used, ranks, quiet.of_all)))
            };
            let measured;
            (meters, measured) = spawn_blocking(measure).await.unwrap_or_default();
            if let Some((used, mut ranks, quiet_ms)) = measured {
                let (of_devices, gpus) = self.devices.read(&self.node.health.latest());
                let readings = Readings {
                    cpus: cpu_time.rate(used.cpu_micros, clock::boot_ms()).map(|rate| rate / 1e6),
                    memory_bytes: Some(used.memory_bytes),
                    ..of_devices
                };
                let (id, peak_memory_bytes) = (Some(self.id), used.peak_memory_bytes);
                by_rank::share_gpus(&mut ranks, &gpus);
                let sample = Sample {
                    id,
                    readings: Some(readings),
                    gpus,
                    peak_memory_bytes,
                    ranks,
                    quiet_ms,
                };
                let _ = self.outbox.send(Body::Sample(sample.into())).await;
            }
            sleep((started.elapsed() / 10).clamp(FIRST_GAP, LONGEST_GAP)).await;
        }
    }
}

/// A total that grows, and how fast it last did.
#[derive(Default)]
struct Counter {
    last: Option<(u64, u64)>,
    per_second: Option<f64>,
}

impl Counter {
    /// After a fall it starts afresh, since the total may jump back.
    fn rate(&mut self, total: u64, at_ms: u64) -> Option<f64> {
        match self.last.replace((total, at_ms)) {
            Some((last, _)) if total < last => *self = Self::default(),
            Some((last, last_ms)) if at_ms > last_ms => {
                self.per_second = Some((total - last) as f64 * 1000.0 / (at_ms - last_ms) as f64);
            }
            _ => {}
        }
        self.per_second
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_holds_until_the_next_reading_and_a_dip_makes_no_spike() {
        let mut counter = Counter::default();
        let totals = [(900, 0), (1000, 500), (1000, 500), (7, 1000), (1100, 2000), (1150, 3000)];
        let rates = totals.map(|(total, at_ms)| counter.rate(total, at_ms));
        assert_eq!(rates, [None, Some(200.0), Some(200.0), None, None, Some(50.0)]);
    }
}
