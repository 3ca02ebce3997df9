//! Runs the commands' async code for a caller who may have no runtime, or be inside one.

use super::Error;
use crate::terminal::silence_this_thread;
use anyhow::Context;
use std::thread;
use tokio::runtime::{Builder, Handle, Runtime};

pub struct Worker {
    handle: Handle,
    runtime: Option<Runtime>,
}

impl Worker {
    pub fn start() -> Result<Self, Error> {
        // Its one thread answers the scheduler's keepalives between calls.
        let runtime = Builder::new_multi_thread()
            .worker_threads(1)
            .on_thread_start(silence_this_thread)
            .enable_all()
            .build()
            .context("cannot start the client's thread")
            .map_err(Error::new)?;
        Ok(Self { handle: runtime.handle().clone(), runtime: Some(runtime) })
    }

    /// On a thread of its own, since tokio panics if asked to block one of a runtime's.
    pub fn run<T: Send>(
        &self,
        work: impl AsyncFnOnce() -> anyhow::Result<T> + Send,
    ) -> Result<T, Error> {
        thread::scope(|scope| {
            let call = thread::Builder::new().spawn_scoped(scope, || {
                silence_this_thread();
                self.handle.block_on(work())
            });
            let ended = call.context("cannot start a thread for the call")?.join();
            ended.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
        .map_err(Error::new)
    }
}

impl Drop for Worker {
    /// A plain drop would panic inside another runtime.
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}
