//! A cluster on this machine, in one folder. `ranq up` and `ranq run --local` lay it out alike.

use anyhow::{Context, Result, ensure};
use ranq_client::Client;
use std::{
    ffi::OsString,
    net::Ipv4Addr,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

/// A GPU probe alone may take a minute.
const START_DEADLINE: Duration = Duration::from_secs(120);

pub struct LocalCluster {
    pub dir: PathBuf,
    pub nodes: u16,
}

fn words<const N: usize>(words: [&str; N]) -> Vec<OsString> {
    words.map(OsString::from).into()
}

impl LocalCluster {
    pub fn names(&self) -> Vec<String> {
        (0..self.nodes).map(|index| format!("node{index}")).collect()
    }

    pub fn scheduler_profile(&self) -> PathBuf {
        self.dir.join("scheduler/admin.yaml")
    }

    fn with_path(mut flags: Vec<OsString>, flag: &str, path: &Path) -> Vec<OsString> {
        flags.extend([flag.into(), path.into()]);
        flags
    }

    /// It takes any free port, and agents learn of it from a fresh token.
    pub fn scheduler_flags(&self) -> Vec<OsString> {
        Self::with_path(
            words(["--listen", "127.0.0.1:0", "--http", "off"]),
            "--state",
            &self.dir.join("scheduler"),
        )
    }

    /// Addresses start at 127.0.0.2, since Open MPI takes 127.0.0.1 for its own node.
    pub fn agent_flags(&self, index: u16) -> Vec<OsString> {
        let name = &self.names()[usize::from(index)];
        let address =
            Ipv4Addr::from_bits(Ipv4Addr::LOCALHOST.to_bits() + 1 + u32::from(index)).to_string();
        let (me, index, count) =
            (nix::unistd::geteuid().to_string(), index.to_string(), self.nodes.to_string());
        let flags = words([
            "--http",
            "off",
            "--name",
            name,
            "--address",
            &address,
            "--run-as",
            &me,
            "--gpu-share",
            &index,
            &count,
        ]);
        Self::with_path(
            Self::with_path(flags, "--state", &self.dir.join(name)),
            "--token-file",
            &self.dir.join("join-token"),
        )
    }

    pub async fn write_join_token(&self, client: &Client) -> Result<()> {
        let token = client.join_token().await?;
        ranq_files::write_private(&self.dir.join("join-token"), token.as_bytes())
            .context("cannot save the join token")
    }
}

/// Polls quickly at first, since a local cluster is usually up within milliseconds.
pub async fn wait_until(what: &str, mut is_so: impl AsyncFnMut() -> Result<bool>) -> Result<()> {
    let started = Instant::now();
    while !is_so().await? {
        ensure!(started.elapsed() < START_DEADLINE, "gave up waiting for {what}");
        tokio::time::sleep(
            (started.elapsed() / 4).clamp(Duration::from_millis(2), Duration::from_millis(200)),
        )
        .await;
    }
    Ok(())
}
