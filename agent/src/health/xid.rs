//! Which of the driver's Xid events are the node's fault.

/// `None` for one that an application can cause, or on which NVIDIA's and the clouds' advice differs.
pub fn fatal_meaning(xid: u64) -> Option<&'static str> {
    Some(match xid {
        48 => "double-bit ECC error",
        62 => "its controller halted",
        64 => "a row could not be remapped",
        74 => "NVLink error",
        79 => "fallen off the bus",
        95 => "uncontained memory error",
        110 => "security fault",
        119 | 120 => "firmware error",
        140 => "unrecovered ECC error",
        143 => "it failed to initialise",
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
