//! The process manager for Open MPI. PMIx has no fixed protocol, so a child process runs the node's or
//! the image's own libpmix for each step. That keeps its threads and crashes out of the supervisor.

mod ffi;
mod host;

pub use host::host_pmix;

use super::{Welcome, World};
use crate::supervisor::{
    environment::Variables,
    remote::{FencePieces, fence_frames, receive, send},
    wire,
};
use prost::Message;
use std::{io, os::fd::OwnedFd, process::Command, time::Duration};
use tokio::{net::UnixStream, time::timeout};

/// The library may be on a slow share.
const START_LIMIT: Duration = Duration::from_secs(120);

/// The first message to the child. It answers with each task's variables, as `START`.
#[derive(Clone, PartialEq, Message)]
pub struct Setup {
    #[prost(message, required, tag = "1")]
    pub share: super::Share,
    /// Of the step's nodes.
    #[prost(string, repeated, tag = "2")]
    pub names: Vec<String>,
    /// Where libpmix may be, best first.
    #[prost(string, repeated, tag = "3")]
    pub libraries: Vec<String>,
    /// For the library's files. The child makes it, and removes it.
    #[prost(string, tag = "4")]
    pub folder: String,
}

pub struct Plan {
    pub setup: Setup,
    /// Ways to start the child, best first.
    pub commands: Vec<Command>,
    /// The program, if it is known to need PMIx.
    pub needed_by: Option<String>,
}

pub struct Host(UnixStream);

impl Plan {
    /// `None` if there is no libpmix, and nothing is known to need one.
    pub async fn start(self, welcomes: &mut [Welcome]) -> io::Result<Option<Host>> {
        let mut why = String::new();
        for command in self.commands {
            match timeout(START_LIMIT, Host::start(command, &self.setup, welcomes.len())).await? {
                Ok((host, variables)) => {
                    welcomes.iter_mut().zip(variables).for_each(|(it, own)| it.variables = own);
                    return Ok(Some(host));
                }
                Err(error) => why = error.to_string(),
            }
        }
        if let Some(program) = self.needed_by {
            return Err(io::Error::other(format!(
                "{program} uses Open MPI, which needs libpmix ({why}); install that, or use mpirun"
            )));
        }
        // With a world but no rank, Open MPI fails in MPI_Init. It would have run as separate programs.
        for welcome in welcomes.iter_mut().filter(|_| self.setup.share.layout.size() > 1) {
            welcome.variables.set("OMPI_MCA_ess", "pmi");
            welcome.variables.set("PMIX_NAMESPACE", &self.setup.share.world);
        }
        Ok(None)
    }
}

impl Host {
    async fn start(
        mut command: Command,
        setup: &Setup,
        tasks: usize,
    ) -> io::Result<(Self, Vec<Variables>)> {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        // The supervisor reaps every child, and this one ends when we hang up.
        command.stdin(OwnedFd::from(theirs)).spawn().map(drop)?;
        drop(command);
        ours.set_nonblocking(true)?;
        let (mut stream, mut variables) = (UnixStream::from_std(ours)?, Vec::new());
        send(&mut stream, wire::SHARE, &setup.encode_to_vec()).await?;
        while variables.len() < tasks {
            match receive(&mut stream).await? {
                (wire::START, items) => variables.push(Variables::parse(wire::split(&items))),
                (_, why) => return Err(io::Error::other(String::from_utf8_lossy(&why))),
            }
        }
        Ok((Self(stream), variables))
    }

    /// The child waits for the answer to each message, so what it says is known before a task ends.
    /// If it dies, the tasks that need it fail by themselves.
    pub async fn serve(mut self, world: &World<'_>) -> io::Result<()> {
        let mut pieces = FencePieces::default();
        while let Ok((tag, payload)) = pieces.receive(&mut self.0).await {
            let mut answer = Vec::new();
            match (tag, payload.as_chunks().0) {
                (wire::FENCE, _) => answer = world.fence(&payload).await?,
                (wire::JOINED, &[rank]) => world.join(u32::from_be_bytes(rank)).await?,
                (wire::FINALIZED, &[rank]) => world.finalize(u32::from_be_bytes(rank)),
                (wire::ABORTED, &[rank, code]) => {
                    world.abort(u32::from_be_bytes(rank), i32::from_be_bytes(code)).await?
                }
                _ => {}
            }
            for (tag, piece) in fence_frames(&answer) {
                let _ = send(&mut self.0, tag, piece).await;
            }
        }
        Ok(())
    }
}
