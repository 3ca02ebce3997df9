//! Python's frames, read by py-spy from a process that runs on meanwhile.

use super::{Frames, kernel::Thread};
use crate::process::Process;
use anyhow::{Context, Result};
use py_spy::{Config, PythonSpy, config::LockingStrategy};
use ranq_proto::v1::StackFrame;
use std::fs;

/// A read fails now and then, when the process changes a frame under it.
const TRIES: usize = 5;

/// `None` if the process has no Python in it.
pub async fn frames(process: Process, threads: &[Thread]) -> Result<Option<Frames>> {
    let read = move || {
        let maps = fs::read(format!("/proc/{}/maps", process.pid))?;
        let is_python = |line: &str| {
            let file = line.rsplit('/').next().unwrap_or_default();
            file.trim_start_matches("lib").starts_with("python")
        };
        if !String::from_utf8_lossy(&maps).lines().any(is_python) {
            return anyhow::Ok(None);
        }
        let config = Config { blocking: LockingStrategy::NonBlocking, ..Config::default() };
        let mut spy = PythonSpy::new(process.pid, &config)?;
        let traces = (1..TRIES).find_map(|_| spy.get_stack_traces().ok());
        traces.map_or_else(|| spy.get_stack_traces(), Ok).map(Some)
    };
    let traces = tokio::task::spawn_blocking(read).await?.context("py-spy cannot read it")?;
    let Some(traces) = traces else { return Ok(None) };
    let frame = |frame: &py_spy::Frame| StackFrame {
        function: frame.name.clone(),
        location: format!(
            "{}:{}",
            frame.short_filename.as_ref().unwrap_or(&frame.filename),
            frame.line
        ),
    };
    // The oldest thread comes last. Before Python 3.11 it does not know its id, and is the main one.
    let mut unclaimed = Vec::from_iter(threads);
    let mut frames = Frames::new();
    for trace in traces.iter().rev() {
        let is_named = |thread: &&Thread| trace.os_thread_id == Some(thread.own_id.into());
        let at = unclaimed.iter().position(is_named).unwrap_or(0);
        if at < unclaimed.len() {
            frames.insert(unclaimed.remove(at).id, trace.frames.iter().map(frame).collect());
        }
    }
    Ok(Some(frames))
}
