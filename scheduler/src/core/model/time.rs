//! Times and durations. Their sums saturate, since some come from nodes and from old rows.

use serde::{Deserialize, Serialize};
use std::{
    fmt,
    ops::{Add, Div, Mul, Sub},
};

/// Milliseconds since 1970, from a clock that never steps.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(transparent)]
pub struct Time(pub i64);

/// A duration, which may be negative.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Millis(pub i64);

impl Time {
    pub const MAX: Self = Self(i64::MAX);

    pub fn timestamp(self) -> prost_types::Timestamp {
        prost_types::Timestamp {
            seconds: self.0.div_euclid(1000),
            nanos: self.0.rem_euclid(1000) as i32 * 1_000_000,
        }
    }
}

impl Millis {
    pub const ZERO: Self = Self(0);
    pub const MAX: Self = Self(i64::MAX);

    pub const fn seconds(seconds: i64) -> Self {
        Self(seconds * 1000)
    }

    pub const fn minutes(minutes: i64) -> Self {
        Self::seconds(minutes * 60)
    }

    pub const fn hours(hours: i64) -> Self {
        Self::minutes(hours * 60)
    }

    pub fn from_wire(millis: u64) -> Self {
        Self(millis.try_into().unwrap_or(i64::MAX))
    }

    /// A negative duration becomes 0.
    pub fn to_wire(self) -> u64 {
        self.0.max(0) as u64
    }

    pub fn ratio_to(self, other: Self) -> f64 {
        self.0 as f64 / other.0 as f64
    }

    /// One second, doubled for each of `failures`, up to `longest`.
    pub fn back_off(failures: usize, longest: Self) -> Self {
        Self(1000 << failures.min(10)).min(longest)
    }
}

impl From<ranq_spec::Duration> for Millis {
    fn from(duration: ranq_spec::Duration) -> Self {
        Self::from_wire(duration.millis())
    }
}

impl fmt::Display for Millis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        ranq_spec::Duration::from_millis(self.to_wire()).fmt(f)
    }
}

impl Add<Millis> for Time {
    type Output = Self;

    fn add(self, later: Millis) -> Self {
        Self(self.0.saturating_add(later.0))
    }
}

impl Sub<Millis> for Time {
    type Output = Self;

    fn sub(self, earlier: Millis) -> Self {
        Self(self.0.saturating_sub(earlier.0))
    }
}

impl Sub for Time {
    type Output = Millis;

    fn sub(self, earlier: Self) -> Millis {
        Millis(self.0.saturating_sub(earlier.0))
    }
}

impl Add for Millis {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl Sub for Millis {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl Mul<i64> for Millis {
    type Output = Self;

    fn mul(self, times: i64) -> Self {
        Self(self.0.saturating_mul(times))
    }
}

impl Div<i64> for Millis {
    type Output = Self;

    fn div(self, parts: i64) -> Self {
        Self(self.0 / parts)
    }
}

impl From<prost_types::Timestamp> for Time {
    fn from(time: prost_types::Timestamp) -> Self {
        Self(time.seconds.saturating_mul(1000).saturating_add(i64::from(time.nanos) / 1_000_000))
    }
}
