//! The checks that the agent makes by itself. A pool's scripts and its storages are checks too.

use ranq_proto::v1::Finding;
use serde::{Deserialize, Serialize, de::value::StrDeserializer};

/// Users see the names in snake case.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Check {
    GpuDriver,
    GpuMissing,
    GpuLost,
    GpuXid,
    GpuEcc,
    GpuRowRemap,
    GpuSwitches,
    FabricDown,
    FabricSlow,
    FabricFlapping,
    DiskFull,
    StateFolder,
    ScanHung,
    Unkillable,
    Eviction,
}

impl Check {
    /// `None` for a script or a storage.
    pub fn of(finding: &Finding) -> Option<Self> {
        Self::deserialize(StrDeserializer::<serde::de::value::Error>::new(&finding.check)).ok()
    }

    /// What `doctor` advises.
    pub fn remedy(self) -> &'static str {
        match self {
            Self::GpuMissing => "install and load NVIDIA's driver, with libnvidia-ml.so.1",
            Self::GpuDriver | Self::GpuLost => {
                "reboot; if it stays, reinstall the driver so that its library and kernel module match"
            }
            Self::GpuXid | Self::GpuEcc | Self::GpuRowRemap => {
                "reset the GPU or reboot; if it comes back, have the GPU replaced"
            }
            Self::GpuSwitches => {
                "install the Fabric Manager of the driver's version, and start nvidia-fabricmanager"
            }
            Self::FabricDown | Self::FabricSlow | Self::FabricFlapping => {
                "check the port's cable and switch"
            }
            Self::DiskFull => "make room, or give the agent a --state on a larger disk",
            Self::StateFolder => "mend that, or give the agent another --state",
            Self::ScanHung | Self::Unkillable | Self::Eviction => "reboot, or replace the VM",
        }
    }
}

pub fn finding(check: Check, detail: String, broken: impl IntoIterator<Item = String>) -> Finding {
    let check = serde_json::json!(check).as_str().unwrap_or_default().into();
    Finding { check, detail, broken: broken.into_iter().collect(), xid: None }
}
