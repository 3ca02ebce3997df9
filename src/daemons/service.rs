//! What makes a process a good service: logs, limits, signals, and systemd's notices.

use anyhow::Result;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use sd_notify::NotifyState;
use std::{fmt, io::IsTerminal};
use tokio::signal::unix::{SignalKind, signal};
use tracing::field::Field;
use tracing_subscriber::{
    EnvFilter,
    field::MakeExt,
    fmt::format::{Writer, debug_fn},
};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

/// The future resolves when the daemon is asked to stop.
pub fn begin(format: LogFormat) -> Result<impl Future<Output = ()>> {
    let filter = EnvFilter::try_from_env("RANQ_LOG").unwrap_or_else(|_| "warn,ranq=info".into());
    let log = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_target(false)
        .log_internal_errors(false);
    let allows_colour = std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    let log = log
        .with_ansi(allows_colour && std::io::stderr().is_terminal())
        .with_writer(std::io::stderr);
    match format {
        LogFormat::Text => log.fmt_fields(debug_fn(write_field).delimited(" ")).init(),
        LogFormat::Json => log.json().flatten_event(true).init(),
    }
    allow_many_files();
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

/// Messages quote jobs and nodes, whose text must not pass for a line of ours.
fn write_field(out: &mut Writer<'_>, field: &Field, value: &dyn fmt::Debug) -> fmt::Result {
    let text = ranq_proto::printable(&format!("{value:?}"));
    if field.name() == "message" { out.write_str(&text) } else { write!(out, "{field}={text}") }
}

/// Outside systemd this does nothing.
pub fn announce_ready() {
    let _ = sd_notify::notify(&[NotifyState::Ready]);
    if let Some(deadline) = sd_notify::watchdog_enabled() {
        tokio::spawn(async move {
            loop {
                let _ = sd_notify::notify(&[NotifyState::Watchdog]);
                tokio::time::sleep(deadline / 4).await;
            }
        });
    }
}

/// The usual soft limit of 1024 would cap a scheduler at 500 nodes.
pub fn allow_many_files() {
    if let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, soft.max(hard.min(1 << 17)), hard);
    }
}
