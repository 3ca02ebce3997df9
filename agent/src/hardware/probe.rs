//! Asks a child process for the GPUs, so that a hung driver can be walked away from.

use anyhow::{Context, Result};
use ranq_proto::v1::Gpu;
use serde::{Deserialize, Serialize};
use std::{path::PathBuf, process::Stdio, time::Duration};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    process::{Child, ChildStdout},
};

/// Without persistence mode, a driver that nothing has open takes 40 s to start on 8 GPUs.
pub const COLD_FACTOR: u64 = 15;

#[derive(clap::Args, Clone, Debug)]
pub struct ProbeOptions {
    /// Load NVML from this file instead of libnvidia-ml.so.1
    #[arg(long, value_name = "FILE")]
    pub(super) nvml_library: Option<PathBuf>,
    /// How long the GPU driver may take to answer before it counts as hung; 15 times that at first
    #[arg(long, value_name = "TIME", default_value = "20s")]
    pub probe_timeout: ranq_spec::Duration,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Reading {
    pub has_driver: bool,
    pub driver: Option<String>,
    /// Set if nothing could be read, so that `gpus` says nothing.
    pub driver_error: Option<String>,
    pub gpus: Vec<Gpu>,
    pub unreadable: Vec<String>,
    /// Since the last reading: the GPU, the Xid, and how often.
    pub xids: Vec<(String, u64, u64)>,
}

/// What the child prints. A `Reading` ends each answer.
#[derive(Serialize, Deserialize)]
pub(super) enum Line {
    Xid(String, u64, u64),
    Reading(Reading),
}

pub struct Probe {
    child: Child,
    answers: Lines<BufReader<ChildStdout>>,
    timeout: ranq_spec::Duration,
}

impl Probe {
    pub fn start(options: &ProbeOptions) -> Result<Self> {
        let mut command = crate::tool::ranq_agent("probe-gpus");
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        if let Some(library) = &options.nvml_library {
            command.arg("--nvml-library").arg(library);
        }
        // Out of the terminal's group, where Ctrl-C would look like a failed probe.
        let mut child = command
            .process_group(0)
            .kill_on_drop(true)
            .spawn()
            .context("cannot start the GPU probe")?;
        let answers =
            BufReader::new(child.stdout.take().context("the GPU probe has no output")?).lines();
        Ok(Self { child, answers, timeout: options.probe_timeout })
    }

    /// After a reading with no driver the probe is of no more use.
    pub async fn read(&mut self) -> Reading {
        self.read_within(self.timeout).await
    }

    /// For a driver that no other probe holds open.
    pub async fn read_cold(&mut self) -> Reading {
        let millis = self.timeout.millis().saturating_mul(COLD_FACTOR);
        self.read_within(ranq_spec::Duration::from_millis(millis)).await
    }

    async fn read_within(&mut self, timeout: ranq_spec::Duration) -> Reading {
        let mut xids = Vec::new();
        let ask = async {
            self.child.stdin.as_mut()?.write_all(b"\n").await.ok()?;
            loop {
                match serde_json::from_str(&self.answers.next_line().await.ok()??) {
                    Ok(Line::Xid(uuid, xid, times)) => xids.push((uuid, xid, times)),
                    Ok(Line::Reading(reading)) => return Some(reading),
                    Err(_) => {}
                }
            }
        };
        let reading = match tokio::time::timeout(Duration::from_millis(timeout.millis()), ask).await
        {
            Ok(reading) => reading.unwrap_or_else(|| Reading::failed("the GPU probe crashed")),
            Err(_) => Reading::failed(format!("the GPU driver hangs: no answer within {timeout}")),
        };
        Reading { xids, ..reading }
    }

    /// Returns when the child is gone, which with a wedged driver is never. So probes do not pile up.
    pub async fn end(mut self) {
        let _ = self.child.kill().await;
    }
}

impl Reading {
    pub async fn once(options: &ProbeOptions) -> Self {
        match Probe::start(options) {
            Ok(mut probe) => probe.read_cold().await,
            Err(error) => Self::failed(error),
        }
    }

    pub fn failed(error: impl std::fmt::Display) -> Self {
        Self { driver_error: Some(format!("{error:#}")), ..Self::default() }
    }
}
