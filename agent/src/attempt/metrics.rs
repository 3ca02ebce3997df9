//! Reads the numbers that a task has left in `$RANQ_OUTPUT/metrics.json`.

use super::{mounts::Mounts, record::Record};
use crate::supervisor::OUTPUT;
use cap_std::fs::Dir;
use ranq_files::open_regular;
use ranq_proto::{MOST_METRICS, is_fit_metric, v1::Assignment};
use serde_json::Value;
use std::{
    collections::BTreeMap,
    io::{self, Read},
    path::Path,
};

const FILE: &str = "metrics.json";
const MOST_BYTES: u64 = 1 << 20;

#[derive(Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Metrics {
    pub numbers: BTreeMap<String, f64>,
    pub warning: Option<String>,
}

impl Metrics {
    fn unreadable(why: impl std::fmt::Display) -> Self {
        let warning = Some(format!("$RANQ_OUTPUT/{FILE} gives no metrics: {why}"));
        Self { warning, ..Self::default() }
    }

    /// Call it while the attempt's mounts are still there.
    pub(super) async fn of_attempt(
        record: &Record,
        assignment: &Assignment,
        mounts: &Mounts,
    ) -> Self {
        if assignment.output.is_none() {
            let Ok(folder) = record.folder() else { return Self::default() };
            let read = folder.run(|dir| Ok(Self::in_folder(dir, OUTPUT.as_ref())));
            read.await.unwrap_or_default()
        } else if assignment.node_rank == 0 {
            mounts
                .read_metrics()
                .await
                .unwrap_or_else(|error| Self::unreadable(format!("{error:#}")))
        } else {
            Self::default()
        }
    }

    pub fn in_folder(dir: &Dir, folder: &Path) -> Self {
        let mut bytes = Vec::new();
        let opened = open_regular(dir, folder.join(FILE));
        match opened.and_then(|file| file.take(MOST_BYTES + 1).read_to_end(&mut bytes)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Self::default(),
            Err(error) => Self::unreadable(error),
            Ok(length) if length as u64 > MOST_BYTES => Self::unreadable("it is larger than 1 MiB"),
            Ok(_) => Self::parse(&String::from_utf8_lossy(&bytes)),
        }
    }

    fn parse(text: &str) -> Self {
        let mut numbers = BTreeMap::new();
        match serde_json::from_str(&without_python_floats(text)) {
            Ok(top @ Value::Object(_)) => flatten("", &top, &mut numbers),
            Ok(_) => return Self::unreadable(r#"write an object, such as {"loss": 0.25}"#),
            Err(error) => return Self::unreadable(format!("it is not JSON ({error})")),
        }
        let warning = (numbers.len() > MOST_METRICS).then(|| {
            format!(
                "only the first {MOST_METRICS} numbers of $RANQ_OUTPUT/{FILE}, by name, are shown"
            )
        });
        Self { numbers: numbers.into_iter().take(MOST_METRICS).collect(), warning }
    }
}

/// `{"val": {"loss": 1}}` has the metric `val.loss`.
fn flatten(name: &str, value: &Value, numbers: &mut BTreeMap<String, f64>) {
    if let Value::Object(fields) = value {
        let dot = if name.is_empty() { "" } else { "." };
        for (key, value) in fields.iter().filter(|_| is_fit_metric(&format!("{name}x"), 0.0)) {
            flatten(&format!("{name}{dot}{key}"), value, numbers);
        }
    } else if let Some(number) = value.as_f64().filter(|number| is_fit_metric(name, *number)) {
        numbers.insert(name.into(), number);
    }
}

/// Python writes a loss that has diverged as `NaN`, which is not JSON. The other numbers still count.
fn without_python_floats(text: &str) -> String {
    let (mut json, mut rest, mut in_string) = (String::new(), text, false);
    while let Some(first) = rest.chars().next() {
        let odd = ["NaN", "Infinity", "-Infinity"].into_iter().find(|word| rest.starts_with(word));
        let (piece, length) = match odd {
            Some(word) if !in_string => ("null", word.len()),
            _ if rest.starts_with(r#"\""#) || rest.starts_with(r"\\") => (&rest[..2], 2),
            _ => (&rest[..first.len_utf8()], first.len_utf8()),
        };
        in_string ^= piece == "\"";
        json += piece;
        rest = &rest[length..];
    }
    json
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_finite_numbers_are_taken_at_any_depth() {
        let text = r#"{"loss": NaN, "low": -Infinity, "a\"NaN\\": 1, "val": {"top1": 0.5, "of": "é"}, "steps": [1]}"#;
        let numbers = [("a\"NaN\\".into(), 1.0), ("val.top1".into(), 0.5)].into();
        assert_eq!(Metrics::parse(text), Metrics { numbers, warning: None });
    }

    #[test]
    fn what_cannot_be_shown_is_warned_of() {
        assert!(Metrics::parse("[1]").warning.unwrap().contains("write an object"));
        assert!(Metrics::parse("{\"a\": 1,").warning.unwrap().contains("is not JSON"));
        let many = BTreeMap::from_iter((0..100).map(|at| (at.to_string(), at)));
        let read = Metrics::parse(&serde_json::json!(many).to_string());
        assert!(read.numbers.len() == MOST_METRICS && read.warning.is_some());
    }
}
