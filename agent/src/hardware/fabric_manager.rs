//! NVIDIA's service that sets a machine's NVSwitches up. CUDA fails with error 802 until it has,
//! and an A100 does not tell NVML of that.

use crate::process::Process;
use serde::{Deserialize, Serialize};
use std::process::Command;

/// As /proc names it, cut to 15 bytes.
const PROCESS: &str = "nv-fabricmanage";

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FabricManager {
    Up,
    NotUp,
}

impl FabricManager {
    /// Blocks. Its unit turns active only once the switches are set up, but a site may start it another way.
    pub fn now() -> Self {
        let asked = Command::new("timeout")
            .args(["5", "systemctl", "is-active", "nvidia-fabricmanager"])
            .output();
        match asked.as_ref().map_or(&b""[..], |said| said.stdout.trim_ascii()) {
            b"active" => Self::Up,
            b"activating" => Self::NotUp,
            _ if Process::any_is_named(PROCESS) => Self::Up,
            _ => Self::NotUp,
        }
    }
}
