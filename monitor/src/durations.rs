use prometheus::{HistogramOpts, HistogramVec, core::Metric, proto};
use std::time::Duration;

/// A histogram of seconds. Unlike the rest of a `Sheet`, it lasts from one scrape to the next.
#[derive(Clone)]
pub struct Durations {
    pub(crate) name: &'static str,
    pub(crate) help: &'static str,
    series: HistogramVec,
}

impl Durations {
    pub fn new(
        name: &'static str,
        help: &'static str,
        labels: &[&str],
        buckets: &[f64],
    ) -> anyhow::Result<Self> {
        let options = HistogramOpts::new(name, help).buckets(buckets.to_vec());
        Ok(Self { name, help, series: HistogramVec::new(options, labels)? })
    }

    /// `labels` has a value for each label.
    pub fn observe(&self, labels: &[&str], duration: Duration) {
        if let Ok(series) = self.series.get_metric_with_label_values(labels) {
            series.observe(duration.as_secs_f64());
        }
    }

    pub(crate) fn read(&self, labels: &[&str]) -> Option<proto::Metric> {
        Some(self.series.get_metric_with_label_values(labels).ok()?.metric())
    }
}
