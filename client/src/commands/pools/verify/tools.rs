//! Reads what outside tools print. `None` means that the output holds no result.

use super::judge::Outcome;
use serde_json::Value;
use std::collections::BTreeSet;

pub fn rate(text: &str) -> Option<f64> {
    text.trim().parse().ok().filter(|rate: &f64| rate.is_finite() && *rate >= 0.0)
}

fn passed(metric: &str, rate: f64) -> Outcome {
    Outcome::Passed([(metric.to_owned(), rate)].into())
}

/// `all_reduce_perf` of nccl-tests, which should have run on this many GPUs. The rate is in GB/s.
pub fn nccl(output: &str, metric: &str, gpus: usize) -> Option<Outcome> {
    let comments = || output.lines().filter_map(|line| Some(line.strip_prefix('#')?.trim_start()));
    let after = |label: &'static str| {
        comments().filter_map(move |line| {
            line.strip_prefix(label)?.trim_start_matches([' ', ':']).split_whitespace().next()
        })
    };
    let is_failure =
        |line: &&str| line.contains("Test NCCL failure") || line.contains("Test CUDA failure");
    if let Some(line) = output.lines().find(is_failure) {
        return Some(Outcome::Error(format!("{:.200}", line.trim())));
    }
    let mut wrong = after("Out of bounds values").peekable();
    wrong.peek()?;
    if wrong.any(|count| count != "0") {
        return Some(Outcome::Failed("all_reduce_perf got wrong sums".into()));
    }
    // Without MPI each node runs a copy of its own, whose traffic never leaves it.
    if after("Avg bus bandwidth").count() > 1 {
        return Some(Outcome::Untested("all_reduce_perf was built without MPI".into()));
    }
    let rate = rate(after("Avg bus bandwidth").next()?)?;
    Some(match BTreeSet::from_iter(after("Rank")).len() {
        ranks if ranks == gpus => passed(metric, rate),
        ranks => Outcome::Error(format!("all_reduce_perf used {ranks} of {gpus} GPUs")),
    })
}

/// `ib_write_bw --report_gbits` of perftest.
pub fn perftest(output: &str, metric: &str) -> Option<Outcome> {
    let mut lines = output.lines().skip_while(|line| !line.contains("BW average[Gb/sec]"));

    lines.find_map(
        |line| match line.split_whitespace().map(rate).collect::<Option<Vec<_>>>()?[..] {
            [_bytes, _iterations, _peak, average, _messages, ..] => Some(passed(metric, average)),
            _ => None,
        },
    )
}

/// `dcgmi diag --json`, of DCGM 3 or 4. Also returns the names of the tests that it skipped.
pub fn dcgm(output: &str) -> Option<(Outcome, Vec<String>)> {
    let lacking = |why: &str| Some((Outcome::Untested(why.into()), Vec::new()));
    if output.contains("Unable to connect to host engine") {
        return lacking("DCGM's host engine does not run; start nvidia-dcgm.service");
    }
    let mut values = serde_json::Deserializer::from_str(&output[output.find('{')?..]).into_iter();
    let all: Value = values.next()?.ok()?;
    let diagnostic = all.get("DCGM Diagnostic").or(all.get("DCGM GPU Diagnostic"))?;
    if let Some(error) = diagnostic["runtime_error"].as_str() {
        return Some((Outcome::Error(error.trim().into()), Vec::new()));
    }
    let (mut failures, mut skipped, mut has_passed) = (Vec::new(), Vec::new(), false);
    for test in items(&diagnostic["test_categories"]).flat_map(|it| items(&it["tests"])) {
        let name = test["name"].as_str().unwrap_or("a test");
        let results = || items(&test["results"]).chain(test.get("test_summary"));
        let with = |status| results().find(|result| result["status"] == status);
        if let Some(result) = with("Fail").or(with("Warn")) {
            failures.push(describe_failure(name, result));
        } else if with("Pass").is_none() || with("Skip").is_some() {
            skipped.push(name.to_owned());
        }
        has_passed |= with("Pass").is_some();
    }
    match (failures.is_empty(), has_passed) {
        (false, _) => Some((Outcome::Failed(failures.join("; ")), skipped)),
        (true, true) => Some((Outcome::Passed([].into()), skipped)),
        (true, false) => lacking("dcgmi skipped all of its tests"),
    }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn describe_failure(test: &str, result: &Value) -> String {
    let gpu = result.get("gpu_id").or(result.get("entity_id"));
    let place = gpu.map(|id| format!(" on GPU {}", id.to_string().trim_matches('"')));
    // Version 3 spells the key in both ways.
    let mut listed = items(&result["warnings"]).flat_map(|it| [&it["warning"], &it["warnings"]]);
    let why = listed.find_map(Value::as_str);
    let why = why.map(|why| format!(": {:.200}", why.trim()));
    format!("{test} failed{}{}", place.unwrap_or_default(), why.unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    macro_rules! sample {
        ($name:literal) => {
            include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/parts/verify/", $name))
        };
    }
    const NCCL: &str = sample!("all_reduce_perf.txt");
    const PERFTEST: &str = sample!("ib_write_bw.txt");
    const DCGM_3: &str = sample!("dcgmi-3.json");
    const DCGM_4: &str = sample!("dcgmi-4.json");

    #[test]
    fn nccl_tests_give_their_bus_bandwidth_only_for_right_sums_on_all_gpus() {
        let read = |output: &str| nccl(output, "it", 2);
        assert_eq!(read(NCCL), Some(passed("it", 181.437)));
        assert!(matches!(read(&NCCL.replace(": 0 OK", ": 2 FAILED")), Some(Outcome::Failed(_))));
        assert!(matches!(read(&NCCL.repeat(2)), Some(Outcome::Untested(_))));
        assert!(matches!(nccl(NCCL, "it", 4), Some(Outcome::Error(_))));
        assert_eq!(read(&NCCL.replace("181.437", "-nan")), None);
        let failure = "n0: Test NCCL failure common.cu:1102 'unhandled system error / '";
        assert_eq!(read(failure), Some(Outcome::Error(failure.into())));
    }

    #[test]
    fn perftest_gives_its_average_and_never_in_another_unit() {
        assert_eq!(perftest(PERFTEST, "it"), Some(passed("it", 388.61)));
        assert_eq!(perftest(&PERFTEST.replace("Gb/sec", "MiB/sec"), "it"), None);
        assert_eq!(perftest(PERFTEST.split(" 65536 ").next().unwrap(), "it"), None);
    }

    #[test]
    fn dcgm_names_what_failed_and_what_it_skipped() {
        assert_eq!(dcgm(DCGM_4), Some((Outcome::Passed([].into()), vec!["pcie".into()])));
        let failed = |output: &str| match dcgm(output) {
            Some((Outcome::Failed(why), _)) => why,
            other => panic!("{other:?}"),
        };
        assert_eq!(
            failed(DCGM_3),
            "Persistence Mode failed on GPU 0: it is off; GPU Memory failed on GPU 1: a bit flipped"
        );
        assert_eq!(failed(&DCGM_4.replacen("Pass", "Fail", 1)), "software failed on GPU 0");
        let outcome = |output: &str| dcgm(output).map(|(outcome, _)| outcome);
        assert!(matches!(outcome(&DCGM_4.replace("Pass", "Skip")), Some(Outcome::Untested(_))));
        let no_engine = "Error: Unable to connect to host engine. Host engine connection invalid.";
        assert!(matches!(outcome(no_engine), Some(Outcome::Untested(_))));
        let paused = r#"{"DCGM Diagnostic": {"runtime_error": "paused", "version": "4.6.0"}}"#;
        assert_eq!(outcome(paused), Some(Outcome::Error("paused".into())));
    }

    #[test]
    fn output_that_breaks_off_before_its_result_does_not_pass() {
        let cuts =
            |text: &'static str, end: &str| (0..text.rfind(end).unwrap()).map(|at| &text[..at]);
        assert!(cuts(NCCL, "181.437").all(|text| nccl(text, "it", 2).is_none()));
        assert!(cuts(PERFTEST, "0.741").all(|text| perftest(text, "it").is_none()));
        assert!(cuts(DCGM_4, "}").chain(cuts(DCGM_3, "}")).all(|text| dcgm(text).is_none()));
    }
}
