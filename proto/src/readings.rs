//! Adds up what a job uses of its nodes, for the scheduler and the client alike.

use crate::v1::Readings;

impl Readings {
    /// Sums, but for the GPUs' use, which is a mean. `None` if there is nothing to add up.
    pub fn total(parts: &[Self]) -> Option<Self> {
        let sum = |of: fn(&Self) -> Option<f64>| parts.iter().filter_map(of).reduce(|a, b| a + b);
        let bytes =
            |of: fn(&Self) -> Option<u64>| parts.iter().filter_map(of).reduce(u64::saturating_add);
        let with_gpus = parts.iter().filter(|part| part.gpu_utilization_ratio.is_some()).count();
        (!parts.is_empty()).then(|| Self {
            cpus: sum(|part| part.cpus),
            memory_bytes: bytes(|part| part.memory_bytes),
            gpu_utilization_ratio: sum(|part| part.gpu_utilization_ratio)
                .map(|sum| sum / with_gpus as f64),
            gpu_memory_bytes: bytes(|part| part.gpu_memory_bytes),
            fabric_sent_bytes_per_second: sum(|part| part.fabric_sent_bytes_per_second),
            fabric_received_bytes_per_second: sum(|part| part.fabric_received_bytes_per_second),
        })
    }
}
