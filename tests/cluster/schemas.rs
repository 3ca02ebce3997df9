//! The JSON Schemas against ranq's own reader, with a real validator.

use crate::support::*;
use ranq_spec::{Document, Job, Pool};
use serde_json::Value;
use std::{collections::BTreeSet, fs};

/// Each is tried in every field.
const SPELLINGS: &str = r#"|~|0|7|'7'|' 7 '|+7|010|-7|'-7'|2.0|1.5|1000|true|False|yes|'Off'|text|a b|all|ALL|gpus|Cpus
    |16G|16 GB|16gi|1.5TiB|.5g|100B|90m|90M|1.5h|1h 30min|2d12h|1.5d|2 weeks|1 hour, 30 minutes|500ms|PT90M|P1DT2H|'0'
    |'1:30:00'|2-12:00:00|0-99|'1,5,9'|'0-99:10%8'|'1, 3 - 4'|data/sets|'data:ro'|'data/a b:RW'|'ubuntu:24.04'
    |'docker://a/b@sha256:0'|./a.sif|$RANQ_MOUNT_A/b.simg|[]|[a]|[1, '2']|[a, 0.5, true, ~]|{}"#;
const WORDS: &str = "auto ib InfiniBand tcp ranks MPI leader missing Always pause keep TERM sigint Hup \
    SIGQUIT usr1 SIGUSR2 kill grid zip Random job docker Podman apptainer singularity azure AWS gcp";

fn reads(kind: &str, text: &str) -> bool {
    let file = Document::from_bytes("file", text.as_bytes()).unwrap();
    match kind {
        "job" if file.is_list() => file.parse::<Vec<Job>>().is_ok(),
        "job" => file.parse::<Job>().is_ok(),
        _ => file.parse::<Pool>().is_ok(),
    }
}

fn schema(kind: &str) -> Value {
    Sandbox::new().ranq(&["schema", kind]).json()
}

/// Those of the files that the validator refuses.
fn refused(kind: &str, files: &[String]) -> BTreeSet<String> {
    let sandbox = Sandbox::new();
    sandbox.write("schema.json", schema(kind).to_string());
    let validator = part("api/bin/check-jsonschema");
    sandbox.run_bash(&format!("{validator} --check-metaschema schema.json"));
    for (at, text) in files.iter().enumerate() {
        sandbox.write(&format!("{at}.yaml"), text);
    }
    let check = format!("{validator} --schemafile schema.json -o json *.yaml || true");
    let report: Value = serde_json::from_str(&sandbox.run_bash(&check)).unwrap();
    assert!(report["parse_errors"].as_array().is_none_or(Vec::is_empty), "{report}");
    let text_of = |error: &Value| sandbox.read(error["filename"].as_str().unwrap());
    report["errors"].as_array().unwrap().iter().map(text_of).collect()
}

/// Every place that takes a value, as YAML with `@` in that place, and the schema there.
fn places<'a>(schema: &'a Value, around: &str) -> Vec<(String, &'a Value)> {
    let mut within = Vec::new();
    for (name, field) in schema["properties"].as_object().into_iter().flatten() {
        let required = schema["required"].as_array().into_iter().flatten();
        let others = required
            .filter(|other| *other != name)
            .map(|other| format!("{other}: {}, ", if other == "cloud" { "aws" } else { "1" }));
        within.push((format!("{{{}{name}: @}}", String::from_iter(others)), field));
    }
    within.push(("[@]".into(), &schema["items"]));
    within.push(("{key: @}".into(), &schema["additionalProperties"]));
    let inner = within.into_iter().filter(|(_, schema)| schema.is_object());
    let inner = inner.flat_map(|(text, schema)| places(schema, &around.replace('@', &text)));
    inner.chain([(around.into(), schema)]).collect()
}

#[test]
fn every_field_has_a_description() {
    for kind in ["job", "pool"] {
        for (place, object) in places(&schema(kind), "@") {
            for (name, field) in object["properties"].as_object().into_iter().flatten() {
                assert!(field["description"].is_string(), "{name} in {place} has no doc comment");
            }
        }
    }
}

fn files_of_the_project() -> Vec<String> {
    let entries = |folder: &str| fs::read_dir(in_project(folder)).unwrap().map(Result::unwrap);
    let docs = entries("docs").filter_map(|page| page.file_name().into_string().ok());
    let docs = docs.filter(|name| name.ends_with(".md"));
    let examples = entries("examples")
        .flat_map(|folder| ["job.yaml", "pool.yaml"].map(|name| folder.path().join(name)));
    docs.flat_map(|name| pages::blocks(&format!("docs/{name}"), "yaml"))
        .chain(examples.filter_map(|path| fs::read_to_string(path).ok()))
        .collect()
}

#[test]
#[ignore = "needs a validator: tests/run --full api"]
fn what_ranq_reads_is_valid() {
    let values = SPELLINGS.split('|').map(str::trim).chain(WORDS.split_whitespace());
    for kind in ["job", "pool"] {
        let mut files = files_of_the_project();
        files.retain(|text| reads(kind, text));
        assert!(files.len() > 10, "{files:?}");
        files.push(Sandbox::new().ranq(&["check", "--json", "--", "true"]).ok());
        files.retain(|text| reads(kind, text));
        for (place, _) in places(&schema(kind), "@") {
            let tries = values.clone().map(|value| place.replace('@', value));
            let read = Vec::from_iter(tries.filter(|text| reads(kind, text)));
            let is_object = place.ends_with("[@]}") || place.ends_with("eviction: @}");
            assert!(is_object || !read.is_empty(), "add a spelling that fits {place}");
            files.extend(read);
        }
        assert_eq!(refused(kind, &files), BTreeSet::new());
    }
}

#[test]
#[ignore = "needs a validator: tests/run --full api"]
fn typos_are_refused() {
    let in_jobs = "gpu: 2|[{nodse: 2}]|[[]]|nodes: two|nodes: -1|gpus: 1.5|cpus: many|memory: 16|\
        memory: 16X|time_limit: 90|time_limit: '1:30'|grace: soon|grace: 1 month|launch: mip|\
        stop_signal: STOP|exclusive: maybe|priority: 1001|array: 0..9|env: [A=1]|env: {A: [1]}|\
        mounts: {a: /data}|mounts: {a: 'b:rx'}|output_to: 's3://b'|image: a b|after: first|\
        command: {a: b}|roles: [{name: a, command: b}]|ranks_per_node: gpu|sweep: [a]|retries: ~";
    let in_pools = "expect: {gpu: 8}|checks: [{name: a}]|eviction: {cloud: azur}|power: {idle: 10}|\
        containers: {runtime: dockr}|user_limits: {ada: 4}|[{name: a}]";
    for (kind, typos) in [("job", in_jobs), ("pool", in_pools)] {
        let mut files = Vec::from_iter(typos.split('|').map(String::from));
        // One that is right but for a field's name, in each object.
        for (place, _) in places(&schema(kind), "@") {
            let with_typo = place.replace("@}", "1, tpyo: 1}");
            let is_field = place.contains(": @}") && !place.contains("key: @");
            files.extend((is_field && reads(kind, &place.replace('@', "1"))).then_some(with_typo));
        }
        assert_eq!(files.iter().find(|text| reads(kind, text)), None);
        assert_eq!(refused(kind, &files), BTreeSet::from_iter(files));
    }
}
