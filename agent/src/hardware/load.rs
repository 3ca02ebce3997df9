//! How busy the whole machine is, whether with jobs or with anything else.

use sysinfo::{MemoryRefreshKind, RefreshKind, System};

/// The unit of /proc/stat, whatever the kernel's own tick is.
const TICKS_PER_SECOND: f64 = 100.0;
const MODES: [&str; 8] = ["user", "nice", "system", "idle", "iowait", "irq", "softirq", "steal"];

/// For each mode, the sum over all CPUs since the boot.
pub fn cpu_seconds() -> Vec<(&'static str, f64)> {
    parse_cpu_seconds(&std::fs::read_to_string("/proc/stat").unwrap_or_default())
}

fn parse_cpu_seconds(stat: &str) -> Vec<(&'static str, f64)> {
    let sums = stat.lines().find_map(|line| line.strip_prefix("cpu ")).unwrap_or_default();
    let ticks = sums.split_whitespace().map_while(|ticks| ticks.parse::<u64>().ok());
    MODES.into_iter().zip(ticks.map(|ticks| ticks as f64 / TICKS_PER_SECOND)).collect()
}

/// In bytes: all of it, and what programs could still get without swapping.
pub fn memory() -> Option<(u64, u64)> {
    let memory = RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram());
    let system = System::new_with_specifics(memory).ok()?;
    Some((system.total_memory(), system.available_memory())).filter(|(total, _)| *total > 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guests_time_is_not_counted_twice_and_what_is_unreadable_is_absent() {
        let modes = parse_cpu_seconds("cpu  150 0 20 9000 5 0 1 300 70 0\ncpu0 1 2 3 4\n");
        assert_eq!((modes[0], &modes[7..]), (("user", 1.5), &[("steal", 3.0)][..]));
        assert_eq!(parse_cpu_seconds("cpu  100 x 3"), [("user", 1.0)]);
        assert_eq!(parse_cpu_seconds(""), []);
    }
}
