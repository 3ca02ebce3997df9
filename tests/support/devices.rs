//! GPUs and InfiniBand ports that a test can break.

use super::{Sandbox, Started, in_project};

/// One node's; see `tests/parts/nvml.c` for the GPUs' files.
pub struct Devices(Sandbox);

impl Devices {
    pub fn new(gpus: u32) -> Self {
        let devices = Self(Sandbox::new());
        let (folder, source) =
            (format!("-DFOLDER={:?}", devices.0.at("")), in_project("tests/parts/nvml.c"));
        Started::new(devices.0.command("cc").args([
            "-shared",
            "-fPIC",
            &folder,
            "-o",
            &devices.nvml_path(),
            &source,
        ]))
        .finish()
        .ok();
        devices.set("count", gpus);
        devices
    }

    pub fn path(&self, file: &str) -> std::path::PathBuf {
        self.0.path(file)
    }

    pub fn nvml_path(&self) -> String {
        self.0.at("libnvidia-ml.so.1")
    }

    /// For `agent inspect` and `agent doctor`.
    pub fn flags(&self) -> Vec<String> {
        vec![
            format!("--nvml-library={}", self.nvml_path()),
            format!("--sysfs={}", self.0.at("sys")),
        ]
    }

    /// The file is replaced in one step, as the kernel's would be.
    pub fn set(&self, file: &str, value: impl ToString) {
        self.0.write(&format!("{file}~"), value.to_string() + "\n");
        std::fs::rename(self.0.path(&format!("{file}~")), self.0.path(file)).unwrap();
    }

    pub fn set_port(&self, device: &str, file: &str, value: &str) {
        self.set(&format!("sys/class/infiniband/{device}/ports/1/{file}"), value);
    }

    /// As on Azure: an Ethernet device first, then InfiniBand with the tenant's key in slot 1.
    pub fn with_fabric(self, state: &str, key: &str) -> Self {
        for (device, state, link_layer) in
            [("mlx5_0", "4: ACTIVE", "Ethernet"), ("mlx5_1", state, "InfiniBand")]
        {
            let files = [
                ("state", state),
                ("link_layer", link_layer),
                ("rate", "200 Gb/sec (4X HDR)"),
                ("pkeys/0", "0x7fff"),
                ("pkeys/1", key),
            ];
            let counters = [
                ("counters/port_xmit_data", "25"),
                ("counters/link_downed", "0"),
                ("counters/symbol_error", "N/A (no PMA)"),
            ];
            files
                .into_iter()
                .chain(counters)
                .for_each(|(file, value)| self.set_port(device, file, value));
        }
        self
    }
}
