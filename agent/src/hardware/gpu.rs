//! NVIDIA GPUs. NVML can hang beyond the reach of SIGKILL, so only a child process calls it.

use anyhow::{Result, ensure};
use nvml_wrapper::{Nvml, error::NvmlError};
use ranq_proto::v1::{Gpu, Hardware};
use std::{path::PathBuf, process::Stdio, time::Duration};

/// The first call wakes every GPU, which takes seconds each without persistence mode.
const DEADLINE: Duration = Duration::from_secs(60);

#[derive(clap::Args, Debug)]
pub struct ProbeOptions {
    /// Load NVML from this file instead of libnvidia-ml.so.1
    #[arg(long, value_name = "FILE")]
    nvml_library: Option<PathBuf>,
}

/// Fills only the fields that concern GPUs.
pub(super) async fn from_child(options: &ProbeOptions) -> Hardware {
    let problem = match tokio::time::timeout(DEADLINE, run_child(options)).await {
        Ok(Ok(found)) => return found,
        Ok(Err(error)) => format!("the GPU probe failed: {error:#}"),
        Err(_) => format!("the GPU driver did not answer within {DEADLINE:?}"),
    };
    Hardware { problems: vec![problem], ..Hardware::default() }
}

async fn run_child(options: &ProbeOptions) -> Result<Hardware> {
    let mut command = tokio::process::Command::new("/proc/self/exe");
    command.arg0("ranq").args(["agent", "probe-gpus"]).stdin(Stdio::null()).kill_on_drop(true);
    if let Some(library) = &options.nvml_library {
        command.arg("--nvml-library").arg(library);
    }
    let output = command.output().await?;
    ensure!(output.status.success(), "it {}", crate::shell::exit_of(output.status));
    // The driver may print warnings of its own first.
    let last_line =
        output.stdout.trim_ascii_end().rsplit(|&byte| byte == b'\n').next().unwrap_or_default();
    Ok(serde_json::from_slice(last_line)?)
}

/// The child's part: what it finds, as JSON.
pub fn probe_gpus(options: &ProbeOptions) -> String {
    let mut builder = Nvml::builder();
    if let Some(library) = &options.nvml_library {
        builder.lib_path(library.as_os_str());
    }
    let mut found = Hardware::default();
    let listed = match builder.init() {
        Err(NvmlError::LibloadingError(_) | NvmlError::DriverNotLoaded) => Ok(()),
        // Never dropped: that panics with a library that lacks nvmlShutdown.
        loaded => loaded.and_then(|nvml| list(Box::leak(Box::new(nvml)), &mut found)),
    };
    found.problems.extend(listed.err().map(|error| format!("the GPU driver is unusable: {error}")));
    serde_json::json!(found).to_string()
}

fn list(nvml: &Nvml, found: &mut Hardware) -> Result<(), NvmlError> {
    found.gpu_driver = nvml.sys_driver_version().ok();
    for index in 0..nvml.device_count()? {
        let gpu = nvml.device_by_index(index).and_then(|device| {
            let memory_bytes = device.memory_info().ok().map(|memory| memory.total);
            Ok(Gpu { uuid: device.uuid()?, name: device.name().ok(), memory_bytes })
        });
        match gpu {
            Ok(gpu) => found.gpus.push(gpu),
            Err(error) => found.problems.push(format!("GPU {index} cannot be read: {error}")),
        }
    }
    Ok(())
}
