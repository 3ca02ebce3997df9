//! GPUs and InfiniBand ports that a test can break.

use super::{Sandbox, Started, in_project};

/// One node's; see `tests/parts/nvml.c` for the GPUs' files.
pub struct Devices(Sandbox);

impl Devices {
    pub fn new(gpus: u32) -> Self {
        Self::built(gpus, "-UOLD_DRIVER")
    }

    pub fn with_old_driver(gpus: u32) -> Self {
        Self::built(gpus, "-DOLD_DRIVER")
    }

    fn built(gpus: u32, macro_flag: &str) -> Self {
        let devices = Self(Sandbox::new());
        let (folder, source) =
            (format!("-DFOLDER={:?}", devices.0.at("")), in_project("tests/parts/nvml.c"));
        Started::new(devices.0.command("cc").args([
            "-shared",
            "-fPIC",
            macro_flag,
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

    /// One of NVIDIA's, of this class.
    pub fn add_pci_device(&self, number: u32, class: &str) {
        for (file, value) in [("class", class), ("vendor", "0x10de")] {
            self.set(&format!("sys/bus/pci/devices/{number:04x}:00:00.0/{file}"), value);
        }
    }

    /// As the kernel's `efa` driver shows one.
    pub fn with_efa(self) -> Self {
        self.set("sys/class/infiniband/rdmap16s27/device/uevent", "DRIVER=efa\nPCI_ID=1D0F:EFA1");
        for (file, value) in [
            ("state", "4: ACTIVE"),
            ("link_layer", "Unknown"),
            ("rate", "100 Gb/sec (4X EDR)"),
            ("pkeys/0", "0xffff"),
            ("hw_counters/tx_bytes", "700"),
        ] {
            self.set_port("rdmap16s27", file, value);
        }
        self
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
