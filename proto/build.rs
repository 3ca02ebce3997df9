//! Compiles the .proto files with protox, so that no `protoc` is needed.

use prost::Message;
use std::{env, error::Error, fs, path::PathBuf};

const FILES: &str =
    "agents attempt blobs cluster dashboard events hardware jobs resources stacks storage tunnels";

/// Messages that the scheduler stores, or that a command reads back as JSON.
const STORED: &str = "Hardware Gpu MigInstance GpuReadings RdmaPort PartitionKey Finding Fabric \
    Blob AttemptId Account Peer Report Exit RankExit Failure Collected Outputs ShortLog LogStream \
    Event ResourceSummary IdleGpu StackGroup ProcessStack ThreadStack StackFrame \
    Signal NumberedSignal";
/// Messages that `--json` prints.
const PRINTED: &str = "Ca Straggler Job Cause Rollout Task TaskCounts Explanation Usage Window Attempt Rank Node Pool User Token Secret StorageFault NamedStorage \
    SavePoint PhaseTime ResourceUse NodeUse GpuUse UsePoint Readings RankUse Stacks NodeGpus CurrentUse";

/// Enum fields, which are numbers in Rust and words in JSON.
const ENUM_FIELDS: [(&str, &str); 21] = [
    ("Signal.target", "SignalTarget"),
    ("Job.end_cause", "EndCause"),
    ("Task.end_cause", "EndCause"),
    ("Attempt.end_cause", "EndCause"),
    ("Failure.onset", "Onset"),
    ("Job.wait_cause", "WaitCause"),
    ("Task.wait_cause", "WaitCause"),
    ("Explanation.wait_cause", "WaitCause"),
    ("LogStream.source", "LogSource"),
    ("Task.state", "JobState"),
    ("Explanation.state", "JobState"),
    ("Job.state", "JobState"),
    ("Attempt.state", "JobState"),
    ("Rank.state", "RankState"),
    ("Cause.fault", "Fault"),
    ("Node.state", "NodeState"),
    ("Report.phase", "Phase"),
    ("Failure.kind", "FailureKind"),
    ("PhaseTime.phase", "JobPhase"),
    ("ResourceUse.state", "JobState"),
    ("Event.kind", "EventKind"),
];
const ENUMS: &str = "JobState RankState Fault NodeState Phase FailureKind Goal FileKind LogSource JobPhase \
    EventKind WaitCause Feature Onset SignalTarget EndCause";
const TIMES: &str = "Job.submitted_at Job.started_at Job.ended_at Attempt.started_at Attempt.ended_at \
                     Token.created_at Token.expires_at Token.last_used_at Secret.set_at Explanation.estimated_start_at \
                     Rollout.started_at \
                     PhaseTime.started_at NodeUse.sampled_at UsePoint.started_at Event.happened_at \
                     Node.last_heard_at Window.starts_at Window.ends_at SavePoint.taken_at Stacks.taken_at \
                     Job.attempt_started_at Job.time_limit_at Task.started_at Task.ended_at";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=ranq");
    let mut compiler = protox::Compiler::new(["."])?;
    compiler.include_imports(true).include_source_info(true);
    compiler.open_files(FILES.split(' ').map(|name| format!("ranq/v1/{name}.proto")))?;
    let descriptors = compiler.file_descriptor_set();
    let out = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out.join("descriptors.bin"), descriptors.encode_to_vec())?;

    let path = |name: &str| format!(".ranq.v1.{name}");
    let both_ways = "#[derive(serde::Serialize, serde::Deserialize)]";
    let mut builder = tonic_prost_build::configure()
        .build_transport(false)
        .codec_path("crate::codec::Codec")
        .btree_map(".")
        .bytes(path("Piece.data"))
        .bytes(path("FilePiece.data"))
        .bytes(path("GetPageResponse.data"))
        .bytes(path("Assign.peers"))
        .bytes(path("Advance.peers"))
        .bytes(path("Roster.peers"))
        .skip_debug([path("Hidden")])
        .boxed(path("ToAgent.body.question"))
        .boxed(path("ToAgent.body.rules"))
        .boxed(path("Question.topic.storage"))
        .boxed(path("Question.topic.tunnel"))
        .boxed(path("Question.topic.prefetch"))
        .boxed(path("Question.topic.command"))
        .boxed(path("TunnelReply.run"))
        .boxed(path("Answer.result.save"))
        .boxed(path("ToAgent.body.assign"))
        .boxed(path("FromAgent.body.report"))
        .boxed(path("FromAgent.body.hello"))
        .boxed(path("FromAgent.body.status"))
        .boxed(path("FromAgent.body.sample"))
        .field_attribute(path("Report.stage"), "#[serde(skip)]")
        .field_attribute(
            path("Report.metrics"),
            "#[serde(skip_serializing_if = \"std::collections::BTreeMap::is_empty\")]",
        )
        .field_attribute(path("Report.took_ms"), "#[serde(skip)]")
        .field_attribute(path("Job.revived"), "#[serde(skip)]")
        .field_attribute(path("Event.happened_at"), "#[serde(skip_deserializing)]")
        .type_attribute(path("AttemptId"), "#[derive(PartialOrd, Ord)]")
        .type_attribute(path("LogStream"), "#[derive(PartialOrd, Ord)]")
        .field_attribute(path("ShortLog.data"), "#[serde(with = \"crate::json::base64\")]")
        .field_attribute(path("Node.hardware"), "#[serde(flatten)]");
    for name in STORED.split_whitespace() {
        builder = builder.type_attribute(path(name), format!("{both_ways} #[serde(default)]"));
    }
    for name in PRINTED.split_whitespace() {
        builder = builder.type_attribute(path(name), "#[derive(serde::Serialize)]");
    }
    for name in ENUMS.split_whitespace() {
        let attribute = format!("{both_ways} #[serde(rename_all = \"snake_case\")]");
        builder = builder.type_attribute(path(name), attribute);
    }
    for (field, kind) in ENUM_FIELDS {
        let attribute = format!("#[serde(with = \"crate::json::Word::<{kind}>\")]");
        builder = builder.field_attribute(path(field), attribute);
    }
    for field in [
        "Job.wait_cause",
        "Task.wait_cause",
        "Explanation.wait_cause",
        "Failure.onset",
        "Job.end_cause",
        "Task.end_cause",
        "Attempt.end_cause",
    ] {
        let attribute = "#[serde(skip_serializing_if = \"crate::json::is_unspecified\")]";
        builder = builder.field_attribute(path(field), attribute);
    }
    for field in [
        "Event.by",
        "Event.by_token",
        "Event.by_job",
        "Report.finding",
        "Finding.xid",
        "Job.save_point",
        "GpuReadings.recovery_action",
        "GpuReadings.nvswitch_state",
        "GpuReadings.is_persistent",
        "Hardware.kernel",
        "RdmaPort.firmware",
    ] {
        let attribute = "#[serde(skip_serializing_if = \"Option::is_none\")]";
        builder = builder.field_attribute(path(field), attribute);
    }
    for field in [
        "Collected.is_after_reboot",
        "Collected.lacks_outputs",
        "Event.drained",
        "Report.is_near_time_limit",
        "Report.is_idle",
        "LogStream.is_times",
        "RdmaPort.manages_switches",
        "Node.is_unverified",
        "Node.has_failed_verify",
        "Node.awaits_resume",
    ] {
        let attribute = "#[serde(skip_serializing_if = \"std::ops::Not::not\")]";
        builder = builder.field_attribute(path(field), attribute);
    }
    for field in TIMES.split_whitespace() {
        builder = builder
            .field_attribute(path(field), "#[serde(serialize_with = \"crate::json::time\")]");
    }
    for field in ["Job.spec", "Pool.spec", "NamedStorage.spec"] {
        let attribute = "#[serde(serialize_with = \"crate::json::nested\")]";
        builder = builder.field_attribute(path(field), attribute);
    }
    Ok(builder.compile_fds(descriptors)?)
}
