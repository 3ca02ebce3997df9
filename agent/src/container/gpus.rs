//! What CUDA and NCCL need in a container, beside the GPUs that its runtime is asked for.

use super::Kind;
use crate::{nccl_conf, tool};
use anyhow::{Result, anyhow};
use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

const PATIENCE: Duration = Duration::from_secs(300);
const SHARED_DEVICES: [&str; 3] = ["nvidiactl", "nvidia-uvm", "nvidia-uvm-tools"];
/// NCCL needs one for NVLink between machines, as on GB200.
const IMEX_CHANNELS: &str = "nvidia-caps-imex-channels";
/// NCCL reads this one unasked.
const USUAL_TOPOLOGY: &str = "/var/run/nvidia-topologyd/virtualTopology.xml";
/// The second wins, and is empty after a boot.
const CDI_FOLDERS: [&str; 2] = ["/etc/cdi", "/var/run/cdi"];

/// Makes what a boot has not: the runtimes pass on only what exists.
pub async fn prepare(kind: Kind, uuids: &[String]) -> Result<()> {
    static ONE_AT_A_TIME: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
    let _turn = ONE_AT_A_TIME.lock().await;
    if !Path::new("/dev/nvidia-uvm").exists() {
        run_if_installed("nvidia-modprobe", &["-u", "-c0"]).await?;
    }
    // A specification that was baked into the VM's image names another VM's GPUs.
    if kind == Kind::Podman && nix::unistd::geteuid().is_root() && !is_in_cdi(uuids) {
        let output = format!("--output={}/nvidia.yaml", CDI_FOLDERS[1]);
        run_if_installed("nvidia-ctk", &["cdi", "generate", &output]).await?;
    }
    Ok(())
}

async fn run_if_installed(name: &str, arguments: &[&str]) -> Result<()> {
    let Some(program) = tool::find(name) else { return Ok(()) };
    let mut command = tool::command(&program);
    command.args(arguments);
    tool::run(command, PATIENCE)
        .await
        .map(drop)
        .map_err(|failed| anyhow!(failed.describe(&program)))
}

fn is_in_cdi(uuids: &[String]) -> bool {
    let files = CDI_FOLDERS.iter().flat_map(fs::read_dir).flatten().flatten();
    let text = String::from_iter(files.filter_map(|file| fs::read_to_string(file.path()).ok()));
    uuids.iter().all(|uuid| text.contains(uuid))
}

/// The device files to name to the runtime.
pub fn devices(kind: Kind, dev: &Path, minors: impl Iterator<Item = u32>) -> Vec<PathBuf> {
    // systemd forgets the devices that Docker's `--gpus` has added, at its next `daemon-reload`.
    let of_gpus =
        minors.map(|minor| format!("nvidia{minor}")).chain(SHARED_DEVICES.map(String::from));
    let named = of_gpus.filter(|_| kind == Kind::Docker).map(|name| dev.join(name));
    let channels = fs::read_dir(dev.join(IMEX_CHANNELS)).into_iter().flatten().flatten();
    named.filter(|file| file.exists()).chain(channels.map(|entry| entry.path())).collect()
}

/// The site's settings, and the files that they name.
pub fn nccl_files() -> Vec<PathBuf> {
    let mut settings = nccl_conf::read();
    let named = ["NCCL_TOPO_FILE", "NCCL_GRAPH_FILE"].map(|name| settings.remove(name));
    let files = [nccl_conf::FILE, USUAL_TOPOLOGY]
        .map(String::from)
        .into_iter()
        .chain(named.into_iter().flatten());
    let mut files =
        Vec::from_iter(files.map(PathBuf::from).filter(|it| it.is_absolute() && it.is_file()));
    files.sort();
    files.dedup();
    files
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn docker_is_told_its_gpus_files_and_every_runtime_the_imex_channels() {
        let dev = tempfile::tempdir().unwrap();
        fs::create_dir(dev.path().join(IMEX_CHANNELS)).unwrap();
        let channel = "nvidia-caps-imex-channels/channel0";
        for name in ["nvidia0", "nvidia1", "nvidiactl", "nvidia-uvm", channel] {
            fs::write(dev.path().join(name), "").unwrap();
        }
        let within =
            |names: &[&str]| Vec::from_iter(names.iter().map(|name| dev.path().join(name)));
        let given = |kind| devices(kind, dev.path(), [1].into_iter());
        assert_eq!(given(Kind::Docker), within(&["nvidia1", "nvidiactl", "nvidia-uvm", channel]));
        assert_eq!(given(Kind::Podman), within(&[channel]));
    }
}
