use crate::core::model::{Millis, Time};
use std::time::{Instant, SystemTime};

/// Wall time at the start, and monotonic from there, so that a stepped clock ends no lease.
#[derive(Clone, Copy)]
pub struct Clock(Time, Instant);

impl Clock {
    pub fn start() -> Self {
        let since_1970 =
            SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        Self(Time(since_1970.as_millis() as i64), Instant::now())
    }

    pub fn now(self) -> Time {
        self.0 + Millis(self.1.elapsed().as_millis() as i64)
    }
}
