use crate::Durations;
use axum::{
    http::header::CONTENT_TYPE,
    response::{IntoResponse, Response},
};
use prometheus::{
    TextEncoder,
    proto::{Counter, Gauge, LabelPair, Metric, MetricFamily, MetricType},
};
use std::collections::BTreeMap;

/// The metrics of one scrape. It is filled afresh each time, so what is gone or unknown is absent.
#[derive(Default)]
pub struct Sheet(BTreeMap<&'static str, MetricFamily>);

impl Sheet {
    /// A name that ends in `_total` is a counter. A value of `None` adds nothing.
    pub fn add(
        &mut self,
        name: &'static str,
        help: &str,
        labels: &[(&str, &str)],
        value: impl Into<Option<f64>>,
    ) {
        let Some(value) = value.into() else { return };
        let label = |(name, value): &(&str, &str)| {
            let mut pair = LabelPair::default();
            pair.set_name(name.to_string());
            pair.set_value(value.to_string());
            pair
        };
        let mut metric = Metric::from_label(labels.iter().map(label).collect());
        let family = self.family(name, help);
        if name.ends_with("_total") {
            let mut counter = Counter::default();
            counter.set_value(value);
            metric.set_counter(counter);
            family.set_field_type(MetricType::COUNTER);
        } else {
            let mut gauge = Gauge::default();
            gauge.set_value(value);
            metric.set_gauge(gauge);
            family.set_field_type(MetricType::GAUGE);
        }
        family.mut_metric().push(metric);
    }

    /// `labels` has a value for each of its labels. A series that has had nothing is added too.
    pub fn add_durations(&mut self, durations: &Durations, labels: &[&str]) {
        let Some(metric) = durations.read(labels) else { return };
        let family = self.family(durations.name, durations.help);
        family.set_field_type(MetricType::HISTOGRAM);
        family.mut_metric().push(metric);
    }

    fn family(&mut self, name: &'static str, help: &str) -> &mut MetricFamily {
        self.0.entry(name).or_insert_with(|| {
            let mut family = MetricFamily::default();
            family.set_name(name.into());
            family.set_help(help.into());
            family
        })
    }

    pub fn flag(
        &mut self,
        name: &'static str,
        help: &str,
        labels: &[(&str, &str)],
        is_set: impl Into<Option<bool>>,
    ) {
        self.add(name, help, labels, is_set.into().map(f64::from));
    }
}

impl IntoResponse for Sheet {
    fn into_response(self) -> Response {
        match TextEncoder::new().encode_to_string(&self.0.into_values().collect::<Vec<_>>()) {
            Ok(text) => ([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], text).into_response(),
            Err(error) => {
                (axum::http::StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response()
            }
        }
    }
}
