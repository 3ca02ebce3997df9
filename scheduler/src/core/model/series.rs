//! Readings over time in a fixed space: when it is full, each two steps become one.

use super::{Millis, Time};
use ranq_proto::v1::{Readings, UsePoint};
use serde::{Deserialize, Serialize};

const FIRST_STEP: Millis = Millis::seconds(2);

/// A running mean, and its weight.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct Mean(f32, f32);

impl Mean {
    pub fn add(&mut self, value: Option<f64>, weight: f32) {
        if let Some(value) = value.filter(|_| weight > 0.0) {
            self.1 += weight;
            self.0 += (value as f32 - self.0) * (weight / self.1);
        }
    }

    pub fn value(self) -> Option<f64> {
        // Rounded, since JSON would show the noise that widening adds.
        (self.1 > 0.0).then(|| (f64::from(self.0) * 1e4).round() / 1e4)
    }

    pub fn weight(self) -> f32 {
        self.1
    }
}

/// The step's number, and the fields of `Readings` in their order.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Point(i64, [Mean; 6]);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Series {
    pub started_at: Time,
    #[serde(rename = "step_ms")]
    pub step: Millis,
    most_steps: i64,
    points: Vec<Point>,
}

impl Series {
    pub fn new(started_at: Time, most_steps: i64) -> Self {
        Self { started_at, step: FIRST_STEP, most_steps, points: Vec::new() }
    }

    pub fn add(&mut self, at: Time, readings: Readings) {
        let age = (at - self.started_at).max(Millis::ZERO);
        while age.0 / self.step.0 >= self.most_steps {
            self.step = self.step * 2;
            for Point(step, means) in std::mem::take(&mut self.points) {
                self.merge(step / 2, means.map(|mean| (mean.value(), mean.weight())));
            }
        }
        let values = [
            readings.cpus,
            readings.memory_bytes.map(|bytes| bytes as f64),
            readings.gpu_utilization_ratio,
            readings.gpu_memory_bytes.map(|bytes| bytes as f64),
            readings.fabric_sent_bytes_per_second,
            readings.fabric_received_bytes_per_second,
        ];
        self.merge(age.0 / self.step.0, values.map(|value| (value, 1.0)));
    }

    /// A step before the last, from a clock that was ahead, counts to the last.
    fn merge(&mut self, step: i64, values: [(Option<f64>, f32); 6]) {
        if self.points.last().is_none_or(|last| last.0 < step) {
            self.points.push(Point(step, Default::default()));
        }
        let means = self.points.last_mut().into_iter().flat_map(|last| &mut last.1);
        means.zip(values).for_each(|(mean, (value, weight))| mean.add(value, weight));
    }

    pub fn view(&self) -> Vec<UsePoint> {
        let point = |Point(step, means): &Point| {
            let [cpus, memory, gpu, gpu_memory, sent, received] = means.map(Mean::value);
            UsePoint {
                started_at: Some((self.started_at + self.step * *step).timestamp()),
                readings: Some(Readings {
                    cpus,
                    memory_bytes: memory.map(|bytes| bytes as u64),
                    gpu_utilization_ratio: gpu,
                    gpu_memory_bytes: gpu_memory.map(|bytes| bytes as u64),
                    fabric_sent_bytes_per_second: sent,
                    fabric_received_bytes_per_second: received,
                }),
            }
        };
        self.points.iter().map(point).collect()
    }
}
