//! Between an agent and its supervisors: protobuf messages, each after its length.
//!
//! An upgraded agent adopts older supervisors, so fields may be added but never changed.

use crate::{account::RunAs, isolation::Isolation};
use prost::Message;
use ranq_proto::{
    MAX_MESSAGE_BYTES,
    v1::{Assignment, AttemptId, Directions, Goal, NumberedSignal, Peer, Report, TunnelTarget},
};
use std::{collections::BTreeMap, io};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

#[derive(Clone, PartialEq, Message)]
pub struct Plan {
    #[prost(message, optional, tag = "1")]
    pub assignment: Option<Assignment>,
    #[prost(message, optional, tag = "2")]
    pub run_as: Option<RunAs>,
    #[prost(string, tag = "3")]
    pub job_dir: String,
    #[prost(string, tag = "4")]
    pub helper: String,
    #[prost(string, optional, tag = "5")]
    pub cgroup: Option<String>,
    /// Take the loss of the agent's connection for an abort.
    #[prost(bool, tag = "6")]
    pub end_with_agent: bool,
    #[prost(message, optional, tag = "7")]
    pub limits: Option<Limits>,
    /// The variables that hold the paths of its mounts, and perhaps of its outputs.
    #[prost(btree_map = "string, string", tag = "8")]
    pub places: BTreeMap<String, String>,
    /// The agent's variables that a container does not inherit.
    #[prost(btree_map = "string, string", tag = "9")]
    pub inherited: BTreeMap<String, String>,
    /// The runtime has then set the account and the limits.
    #[prost(bool, tag = "10")]
    pub in_container: bool,
    #[prost(string, repeated, tag = "11")]
    pub warnings: Vec<String>,
    #[prost(string, tag = "12")]
    pub python_hook: String,
    /// All of them, in CUDA's order; none if only UUIDs can name them.
    #[prost(message, repeated, tag = "13")]
    pub node_gpus: Vec<NodeGpu>,
    /// Its container is given only the job's GPUs.
    #[prost(bool, tag = "14")]
    pub hides_other_gpus: bool,
    #[prost(message, optional, tag = "15")]
    pub isolation: Option<Isolation>,
    /// The user's `$RANQ_CACHE`.
    #[prost(string, tag = "16")]
    pub cache_dir: String,
    /// The limit on the stack that a login to the node has, if it sets one.
    #[prost(uint64, optional, tag = "17")]
    pub stack_bytes: Option<u64>,
    /// For a job with `slurm`: a program that takes the arguments of `ranq`.
    #[prost(string, tag = "18")]
    pub program: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct NodeGpu {
    #[prost(string, tag = "1")]
    pub uuid: String,
    #[prost(uint32, optional, tag = "2")]
    pub minor: Option<u32>,
}

/// Only those that this node can enforce.
#[derive(Clone, PartialEq, Message)]
pub struct Limits {
    #[prost(string, repeated, tag = "1")]
    pub controllers: Vec<String>,
    #[prost(uint64, optional, tag = "2")]
    pub memory_bytes: Option<u64>,
    #[prost(string, optional, tag = "3")]
    pub cpus: Option<String>,
    #[prost(uint64, optional, tag = "4")]
    pub processes: Option<u64>,
    #[prost(message, optional, tag = "5")]
    pub gpu_filter: Option<GpuFilter>,
}

#[derive(Clone, PartialEq, Message)]
pub struct GpuFilter {
    #[prost(uint32, repeated, tag = "1")]
    pub minors: Vec<u32>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Order {
    /// With the first order of each connection, and of each attempt.
    #[prost(message, optional, tag = "1")]
    pub plan: Option<Plan>,
    #[prost(enumeration = "Goal", tag = "2")]
    pub goal: i32,
    #[prost(message, repeated, tag = "3")]
    pub peers: Vec<Peer>,
    /// On CLOCK_BOOTTIME; 0 leaves the lease as it is.
    #[prost(uint64, tag = "4")]
    pub lease_until_ms: u64,
    /// Kill everything, and exit.
    #[prost(bool, tag = "5")]
    pub abort: bool,
    /// Stop the job, as the node has broken under it.
    #[prost(string, optional, tag = "6")]
    pub fault: Option<String>,
    /// For the report.
    #[prost(string, repeated, tag = "7")]
    pub notes: Vec<String>,
    /// The fault is that the VM is going away.
    #[prost(bool, tag = "8")]
    pub is_evicted: bool,
    /// Alone, and first: the connection then carries a user's tunnel, and replaces no other.
    #[prost(message, optional, tag = "9")]
    pub tunnel: Option<TunnelRequest>,
    /// The latest that users have asked for.
    #[prost(message, repeated, tag = "10")]
    pub signals: Vec<NumberedSignal>,
    /// Replaces the assignment's.
    #[prost(uint64, optional, tag = "11")]
    pub time_limit_ms: Option<u64>,
    /// Where the job's token is to lead, since the scheduler may move or get a new CA.
    #[prost(message, optional, tag = "12")]
    pub directions: Option<Directions>,
}

/// `TunnelInput` follows it, and `TunnelReply` answers.
#[derive(Clone, PartialEq, Message)]
pub struct TunnelRequest {
    #[prost(message, optional, tag = "1")]
    pub attempt: Option<AttemptId>,
    #[prost(message, optional, tag = "2")]
    pub target: Option<TunnelTarget>,
}

/// Also sent empty, to say that the logs have grown.
#[derive(Clone, PartialEq, Message)]
pub struct Status {
    #[prost(message, optional, tag = "1")]
    /// Its `collected` is set, and empty, if the job has left no log file and no other to collect.
    pub report: Option<Report>,
    /// Its attempt is over, and it would take the plan of another in the same folders.
    #[prost(bool, tag = "2")]
    pub takes_another: bool,
}

pub async fn send(
    writer: &mut (impl AsyncWrite + Unpin),
    message: &impl Message,
) -> io::Result<()> {
    writer.write_all(&frame(message)).await
}

pub fn frame(message: &impl Message) -> Vec<u8> {
    [&(message.encoded_len() as u32).to_be_bytes()[..], &message.encode_to_vec()].concat()
}

pub async fn receive<T: Message + Default>(reader: &mut (impl AsyncRead + Unpin)) -> io::Result<T> {
    let length = reader.read_u32().await? as usize;
    if length > MAX_MESSAGE_BYTES {
        return Err(io::Error::other("a supervisor's message is too long"));
    }
    let mut bytes = vec![0; length];
    reader.read_exact(&mut bytes).await?;
    Ok(T::decode(&bytes[..])?)
}
