//! Finds a runtime on the node, and removes its containers.

use crate::tool;
use anyhow::{Result, anyhow, bail};
use ranq_spec::Image;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use std::{path::PathBuf, time::Duration};
use tokio::process::Command;

const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Docker,
    Podman,
    Apptainer,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Runtime {
    pub kind: Kind,
    pub program: PathBuf,
}

impl Runtime {
    /// `wanted` is the pool's choice among those that can run the image.
    pub async fn find(wanted: &str, image: &Image, needs_apptainer: bool) -> Result<Self> {
        let kinds: &[_] = match (wanted.parse().unwrap_or_default(), image) {
            _ if needs_apptainer || image.reference().is_none() => &[Kind::Apptainer],
            (ranq_spec::Runtime::Docker, _) => &[Kind::Docker],
            (ranq_spec::Runtime::Podman, _) => &[Kind::Podman],
            (ranq_spec::Runtime::Apptainer, _) => &[Kind::Apptainer],
            (ranq_spec::Runtime::Auto, Image::Url(_)) => {
                &[Kind::Apptainer, Kind::Docker, Kind::Podman]
            }
            (ranq_spec::Runtime::Auto, _) => &[Kind::Docker, Kind::Podman, Kind::Apptainer],
        };
        let mut reasons = Vec::new();
        for &kind in kinds {
            match Self::of_kind(kind).await {
                Ok(runtime) => return Ok(runtime),
                Err(why) => reasons.push(why.to_string()),
            }
        }
        bail!("no runtime there can run {image}: {}", reasons.join("; "))
    }

    async fn of_kind(kind: Kind) -> Result<Self> {
        let name = ranq_proto::word(kind);
        let program = tool::find(&name)
            .or_else(|| tool::find("singularity").filter(|_| kind == Kind::Apptainer));
        let runtime =
            Self { kind, program: program.ok_or_else(|| anyhow!("{name} is not installed"))? };
        // Its client may be there with no daemon, or be Podman under that name.
        if kind == Kind::Docker
            && runtime.run(&["version"]).await?.to_lowercase().contains("podman")
        {
            return Ok(Self { kind: Kind::Podman, ..runtime });
        }
        Ok(runtime)
    }

    pub fn command(&self) -> Command {
        tool::command(&self.program)
    }

    pub async fn run(&self, arguments: &[&str]) -> Result<String> {
        let mut command = self.command();
        command.args(arguments);
        tool::run(command, PATIENCE).await.map_err(|failed| anyhow!(failed.describe(&self.program)))
    }

    /// `format` is a Go template that makes one line of JSON.
    pub async fn inspect<T: DeserializeOwned>(&self, image: &str, format: &str) -> Result<T> {
        let said = self.run(&["image", "inspect", &format!("--format={format}"), image]).await?;
        // Warnings may come before it.
        let found = said.lines().find_map(|line| serde_json::from_str(line).ok());
        found.ok_or_else(|| {
            anyhow!("cannot read what {} says of {image}: {said:.200}", self.program.display())
        })
    }

    /// What the image would run by itself, as shell words, and where.
    pub async fn image_variables(&self, image: &str) -> Result<[(&'static str, String); 3]> {
        let format =
            "[{{json .Config.Entrypoint}},{{json .Config.Cmd}},{{json .Config.WorkingDir}}]";
        let (entrypoint, command, folder): (Option<Vec<String>>, Option<Vec<String>>, String) =
            self.inspect(image, format).await?;
        let words =
            |words: Option<_>| ranq_spec::Command::Argv(words.unwrap_or_default()).to_string();
        Ok([
            ("RANQ_IMAGE_ENTRYPOINT", words(entrypoint)),
            ("RANQ_IMAGE_CMD", words(command)),
            ("RANQ_IMAGE_WORKDIR", folder),
        ])
    }

    /// Passes only once the runtime says that there is no such container.
    pub async fn remove(&self, name: &str) -> Result<()> {
        let at_once = if self.kind == Kind::Podman { "--time=0" } else { "--force" };
        let mut last = Ok(String::new());
        // The runtime's own `--rm` may be at it too.
        for round in 0..20 {
            match self.run(&["container", "inspect", "--format={{.Id}}", name]).await {
                Err(error) if error.to_string().to_lowercase().contains("no such") => return Ok(()),
                found => found?,
            };
            tokio::time::sleep(Duration::from_millis(50 * round)).await;
            last = self.run(&["rm", "--force", at_once, "--volumes", name]).await;
        }
        last.and(Err(anyhow!("container {name} does not go")))
    }
}
