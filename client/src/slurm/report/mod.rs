//! Jobs and nodes, in the words and layouts of Slurm's commands.

mod columns;
mod entry;
pub mod sacct;
mod select;
pub mod show;
pub mod sinfo;
pub mod squeue;

pub use select::{Selection, ids_in, tasks_of};

use jiff::{Timestamp, tz::TimeZone};

/// How long `squeue --states=all` lists a job after its end.
const MIN_JOB_AGE_SECONDS: i64 = 3600;

fn now() -> i64 {
    Timestamp::now().as_second()
}

fn local_time(seconds: i64, format: &str) -> String {
    let time = Timestamp::from_second(seconds).unwrap_or_default();
    time.to_zoned_datetime(TimeZone::system()).strftime(format).to_string()
}

fn date(seconds: i64) -> String {
    local_time(seconds, "%Y-%m-%dT%H:%M:%S")
}

/// The line above a `--long` listing.
fn date_line() -> String {
    local_time(now(), "%a %b %d %H:%M:%S %Y\n")
}
