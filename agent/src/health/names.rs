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
    FabricDown,
    FabricSlow,
    FabricFlapping,
    DiskFull,
    ScanHung,
    Unkillable,
    Eviction,
}

impl Check {
    /// `None` for a script or a storage.
    pub fn of(finding: &Finding) -> Option<Self> {
        Self::deserialize(StrDeserializer::<serde::de::value::Error>::new(&finding.check)).ok()
    }
}

pub fn finding(check: Check, detail: String, broken: impl IntoIterator<Item = String>) -> Finding {
    let check = serde_json::json!(check).as_str().unwrap_or_default().into();
    Finding { check, detail, broken: broken.into_iter().collect(), xid: None }
}
