//! Which of the driver's Xid events are the node's fault.

/// The driver prints these in the wake of the Xid that matters.
pub const AFTERMATH: [u64; 2] = [45, 154];

/// What a recovery action other than 0 asks for, and whether the GPU's job cannot go on.
pub fn recovery(action: u64) -> (&'static str, bool) {
    match action {
        1 | 6 => ("a reset", true),
        2 | 7 => ("a reboot", true),
        3 => ("an end to traffic between GPUs", true),
        4 => ("a reset once its jobs have ended", false),
        5 => ("its IMEX domain to be recovered", false),
        _ => ("a recovery, which `nvidia-smi -q` names", false),
    }
}

/// For a driver that gives no recovery action. `None` for an Xid that an application can cause, or on
/// which NVIDIA's and the clouds' advice differs.
pub fn fatal_meaning(xid: u64) -> Option<&'static str> {
    Some(match xid {
        46 => "it stopped processing",
        48 => "double-bit ECC error",
        62 => "its controller halted",
        64 => "a row could not be remapped",
        74 => "NVLink error",
        79 => "fallen off the bus",
        95 => "uncontained memory error",
        110 => "security fault",
        119 | 120 => "firmware error",
        136 => "a link failed to train",
        140 => "unrecovered ECC error",
        143 => "it failed to initialise",
        151 => "key rotation error",
        _ => return None,
    })
}

pub fn describe(xid: u64) -> String {
    let meaning = match xid {
        13 => Some("an exception in a kernel"),
        31 => Some("an illegal memory access"),
        43 => Some("a program's fault stopped its work"),
        45 => Some("clean-up after a kill or an error"),
        94 => Some("a contained memory error"),
        other => fatal_meaning(other),
    };
    format!("Xid {xid}{}", meaning.map(|meaning| format!(" ({meaning})")).unwrap_or_default())
}
