use nix::time::{ClockId, clock_gettime};
use std::time::{Duration, SystemTime};

/// For leases: it counts time in suspend, and is the same for the agent and its supervisors.
pub fn boot_ms() -> u64 {
    millis_of(ClockId::CLOCK_BOOTTIME)
}

/// For time limits: it stands still in suspend, when nothing can do any work.
pub fn awake_ms() -> u64 {
    millis_of(ClockId::CLOCK_MONOTONIC)
}

fn millis_of(clock: ClockId) -> u64 {
    clock_gettime(clock).map_or(u64::MAX, |time| Duration::from(time).as_millis() as u64)
}

pub fn unix_ms() -> i64 {
    SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis() as i64
}

pub fn boot_id() -> std::io::Result<String> {
    Ok(std::fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().to_owned())
}
