//! Steps: sets of tasks that a job starts on its own nodes, with `ranq-step` or `srun`.
//!
//! The first node's supervisor coordinates each step, over one connection to each of its nodes.
//! There `share` starts the tasks, and `pmi` and `pmix` join those that turn out to be MPI ranks.
//! No daemon takes part, so none can break a step by restarting.

mod coordinator;
mod course;
mod layout;
mod options;
mod pmi;
mod pmi_wire;
pub mod pmix;
mod room;
pub mod share;
mod world;

pub use coordinator::Steps;
pub use layout::Layout;
pub use world::World;

use super::environment::Variables;
use prost::Message;
use ranq_proto::v1::Exit;

// The nodes of one job may run different versions, so fields may be added but never changed.

/// What to run, and how its caller's surroundings differ from those that its node gave it.
#[derive(Clone, PartialEq, Message)]
pub struct Call {
    #[prost(bytes = "vec", repeated, tag = "1")]
    pub args: Vec<Vec<u8>>,
    #[prost(bytes = "vec", tag = "2")]
    pub folder: Vec<u8>,
    /// `NAME=VALUE` to set, or `NAME` to unset.
    #[prost(bytes = "vec", repeated, tag = "3")]
    pub changes: Vec<Vec<u8>>,
    /// The caller's. Paths beneath it mean the same place in each node's.
    #[prost(string, tag = "4")]
    pub job_dir: String,
}

/// One node's part of a step.
#[derive(Clone, PartialEq, Message)]
pub struct Share {
    /// With the program's own arguments. Without it, the tasks are the job's own ranks.
    #[prost(message, optional, tag = "1")]
    pub call: Option<Call>,
    #[prost(uint32, tag = "2")]
    pub step: u32,
    #[prost(message, required, tag = "3")]
    pub layout: Layout,
    /// This node's place in the layout.
    #[prost(uint32, tag = "4")]
    pub place: u32,
    /// The name of its MPI world, which nobody else can guess. Empty if it is not to have one.
    #[prost(string, tag = "5")]
    pub world: String,
    #[prost(bool, tag = "6")]
    pub is_labelled: bool,
    /// The ranks that get the caller's input start here, and end before the next.
    #[prost(uint32, tag = "7")]
    pub stdin_from: u32,
    #[prost(uint32, tag = "8")]
    pub stdin_to: u32,
    /// Places among the job's GPUs on this node.
    #[prost(uint32, repeated, tag = "9")]
    pub gpus: Vec<u32>,
    #[prost(uint32, optional, tag = "10")]
    pub gpus_per_task: Option<u32>,
    #[prost(uint64, tag = "11")]
    pub grace_ms: u64,
}

impl Share {
    pub fn shares_input(&self) -> bool {
        (self.stdin_from..self.stdin_to.min(self.layout.size())).len() > 1
    }

    pub fn ranks(&self) -> Vec<u32> {
        self.layout.ranks_at(self.place as usize)
    }
}

#[derive(Clone, PartialEq, Message)]
pub struct TaskEnd {
    #[prost(uint32, tag = "1")]
    pub rank: u32,
    #[prost(message, required, tag = "2")]
    pub exit: Exit,
    #[prost(enumeration = "MpiState", tag = "3")]
    pub mpi: i32,
    /// Its node was stopping the whole job.
    #[prost(bool, tag = "4")]
    pub was_stopped: bool,
}

impl TaskEnd {
    fn describe_abort(&self) -> String {
        format!("called MPI_Abort with code {}", self.exit.code)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, prost::Enumeration)]
pub enum MpiState {
    Outside = 0,
    Joined = 1,
    Finalized = 2,
}

/// What one task needs to find its MPI world.
#[derive(Default)]
pub struct Welcome {
    pub variables: Variables,
    pub pmi: Option<std::os::unix::net::UnixStream>,
}
