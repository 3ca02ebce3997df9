//! What makes a process a good service: logs, limits, signals, and systemd's notices.

use anyhow::Result;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use ranq_agent::OwnLog;
use sd_notify::NotifyState;
use std::{fmt, io::IsTerminal};
use tokio::signal::unix::{SignalKind, signal};
use tracing::field::Field;
use tracing_subscriber::{
    EnvFilter, Layer,
    field::MakeExt,
    fmt::format::{Writer, debug_fn},
    layer::SubscriberExt,
    util::SubscriberInitExt,
};

const USUAL_FILTER: &str = "warn,ranq=info";

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

/// The future resolves when the daemon is asked to stop.
pub fn begin(format: LogFormat, copy: Option<OwnLog>) -> Result<impl Future<Output = ()>> {
    let filter = EnvFilter::try_from_env("RANQ_LOG").unwrap_or_else(|_| USUAL_FILTER.into());
    let layer = || tracing_subscriber::fmt::layer().with_target(false).log_internal_errors(false);
    let fields = || debug_fn(write_field).delimited(" ");
    let allows_colour = std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    let log = layer()
        .with_ansi(allows_colour && std::io::stderr().is_terminal())
        .with_writer(std::io::stderr);
    let log = match format {
        LogFormat::Text => log.fmt_fields(fields()).boxed(),
        LogFormat::Json => log.json().flatten_event(true).boxed(),
    };
    // RANQ_LOG does not apply to the copy, since a library's traces may quote what it sends.
    let copy = copy.map(|copy| {
        let layer = layer().with_ansi(false).with_writer(move || copy).fmt_fields(fields());
        layer.with_filter(EnvFilter::new(USUAL_FILTER)).boxed()
    });
    let layers = Vec::from_iter([log.with_filter(filter).boxed()].into_iter().chain(copy));
    tracing_subscriber::registry().with(layers).init();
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
