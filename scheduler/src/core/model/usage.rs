//! What one user holds of a pool, and has used of it.

use super::{Grant, Millis, Time};
use serde::{Deserialize, Serialize};
use std::{
    collections::BTreeMap,
    ops::{Add, Neg},
};

const HOUR: Millis = Millis::hours(1);
const DAY: Millis = Millis::hours(24);
const HALF_LIFE: Millis = DAY;
const CPUS_PER_GPU: f64 = 16.0;
const DAYS_KEPT: i64 = 400;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Usage {
    /// In GPU hours, halved each day.
    recent: f64,
    settled_at: Time,
    /// Keyed by days since 1970.
    days: BTreeMap<i64, Hours>,
    #[serde(skip)]
    pub held: Held,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Hours {
    pub gpus: f64,
    pub cpus: f64,
    pub nodes: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Held {
    pub gpus: i64,
    pub cpus: i64,
    pub tasks: i64,
    pub node_thousandths: i64,
}

impl Held {
    pub const TASK: Self = Self { gpus: 0, cpus: 0, tasks: 1, node_thousandths: 0 };

    fn in_gpus(self) -> f64 {
        self.gpus as f64 + self.cpus as f64 / CPUS_PER_GPU
    }
}

impl From<&Grant> for Held {
    fn from(grant: &Grant) -> Self {
        Self {
            gpus: grant.gpus_taken().into(),
            cpus: grant.cpus.into(),
            tasks: 0,
            node_thousandths: grant.node_thousandths.into(),
        }
    }
}

impl Add for Held {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            gpus: self.gpus + other.gpus,
            cpus: self.cpus + other.cpus,
            tasks: self.tasks + other.tasks,
            node_thousandths: self.node_thousandths + other.node_thousandths,
        }
    }
}

impl Neg for Held {
    type Output = Self;

    fn neg(self) -> Self {
        let Self { gpus, cpus, tasks, node_thousandths } = self;
        Self { gpus: -gpus, cpus: -cpus, tasks: -tasks, node_thousandths: -node_thousandths }
    }
}

fn day_of(time: Time) -> i64 {
    time.0 / DAY.0
}

impl Usage {
    /// What is held counts as an hour of it, so that a turn passes as soon as a job starts.
    pub fn recent(&self) -> f64 {
        self.recent + self.held.in_gpus()
    }

    /// Books what was held since the last call. Returns whether there was anything to book.
    pub fn settle(&mut self, now: Time) -> bool {
        let kept = 0.5f64.powf((now - self.settled_at).max(Millis::ZERO).ratio_to(HALF_LIFE));
        let hours_held = (1.0 - kept) * HALF_LIFE.ratio_to(HOUR) / std::f64::consts::LN_2;
        self.recent = self.recent * kept + self.held.in_gpus() * hours_held;
        let mut from = std::mem::replace(&mut self.settled_at, now).max(now - DAY * DAYS_KEPT);
        let has_grown = from < now && self.held != Held::default();
        while has_grown && from < now {
            let until = now.min(Time(0) + DAY * (day_of(from) + 1));
            let (hours, total) =
                ((until - from).ratio_to(HOUR), self.days.entry(day_of(from)).or_default());
            total.gpus += self.held.gpus as f64 * hours;
            total.cpus += self.held.cpus as f64 * hours;
            total.nodes += self.held.node_thousandths as f64 / 1000.0 * hours;
            from = until;
        }
        self.days.extract_if(..day_of(now) - DAYS_KEPT, |_, _| true).for_each(drop);
        has_grown
    }

    /// The start of the oldest day that is kept.
    pub fn kept_from(now: Time) -> Time {
        Time(0) + DAY * (day_of(now) - DAYS_KEPT)
    }

    /// The sum over whole days, with both ends, or `None` if nothing was used in them.
    pub fn between(&self, first: Time, last: Time) -> Option<Hours> {
        let days = self.days.range(day_of(first)..).take_while(|(day, _)| **day <= day_of(last));
        days.map(|(_, hours)| *hours).reduce(|a, b| Hours {
            gpus: a.gpus + b.gpus,
            cpus: a.cpus + b.cpus,
            nodes: a.nodes + b.nodes,
        })
    }
}
