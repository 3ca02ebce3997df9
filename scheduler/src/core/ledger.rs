//! Who has used how much of each pool: for fair share, for limits, and for `ranq usage`.

use super::{Caller, Core, Job, RowKey, Time, job::Grant, shape::Shape};
use ranq_proto::{count, v1};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

const HOUR_MS: f64 = 3_600_000.0;
const DAY_MS: Time = 86_400_000;
const HALF_LIFE_HOURS: f64 = 24.0;
const CPUS_PER_GPU: f64 = 16.0;
const DAYS_KEPT: Time = 400;
/// A crash loses at most this much of the books.
const SAVE_GAP_MS: Time = 60_000;

/// Keyed by `POOL/USER`, or `POOL/` for what lay idle.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Account {
    /// In GPU hours, halved each day.
    recent: f64,
    settled_at: Time,
    /// By days since 1970.
    days: BTreeMap<Time, Hours>,
    #[serde(skip)]
    held: Held,
    #[serde(skip)]
    is_unsaved: bool,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
struct Hours {
    gpus: f64,
    cpus: f64,
    nodes: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Held {
    pub gpus: i64,
    pub cpus: i64,
    pub tasks: i64,
    node_thousandths: i64,
}

impl Held {
    fn in_gpus(self) -> f64 {
        self.gpus as f64 + self.cpus as f64 / CPUS_PER_GPU
    }
}

impl Account {
    fn recent_at(&self, now: Time) -> f64 {
        let kept = 0.5f64.powf((now - self.settled_at).max(0) as f64 / HOUR_MS / HALF_LIFE_HOURS);
        self.recent * kept
            + self.held.in_gpus() * (1.0 - kept) * HALF_LIFE_HOURS / std::f64::consts::LN_2
    }

    fn settle(&mut self, now: Time) {
        self.recent = self.recent_at(now);
        let mut from = std::mem::replace(&mut self.settled_at, now).max(now - DAYS_KEPT * DAY_MS);
        while from < now && self.held != Held::default() {
            let day = from / DAY_MS;
            let until = now.min((day + 1) * DAY_MS);
            let (hours, total) =
                ((until - from) as f64 / HOUR_MS, self.days.entry(day).or_default());
            total.gpus += self.held.gpus as f64 * hours;
            total.cpus += self.held.cpus as f64 * hours;
            total.nodes += self.held.node_thousandths as f64 / 1000.0 * hours;
            (from, self.is_unsaved) = (until, true);
        }
        while self
            .days
            .first_entry()
            .filter(|oldest| *oldest.key() < now / DAY_MS - DAYS_KEPT)
            .map(|oldest| oldest.remove())
            .is_some()
        {}
    }
}

/// Why a user's limit keeps a job back.
pub(super) struct Excess {
    pub reason: String,
    /// The job is over the limit by itself.
    pub is_hopeless: bool,
}

impl Core {
    fn account(&mut self, pool: &str, user: &str) -> &mut Account {
        let account = self.state.usage.entry(format!("{pool}/{user}")).or_default();
        account.settle(self.now);
        account
    }

    /// `sign` is 1 when a share or an attempt begins, and -1 when it ends.
    pub(super) fn charge(&mut self, job: super::JobId, share: Option<&Grant>, sign: i64) {
        let Some((pool, user)) =
            self.live_job(job).map(|job| (job.spec.pool.clone(), job.user.clone()))
        else {
            return;
        };
        let held = &mut self.account(&pool, &user).held;
        match share {
            None => held.tasks += sign,
            Some(grant) => {
                held.gpus += sign * grant.gpus.len() as i64;
                held.cpus += sign * i64::from(grant.cpus);
                held.node_thousandths += sign * i64::from(grant.node_thousandths);
            }
        }
    }

    /// What a user holds counts as an hour of it, so that a turn passes as soon as a job starts.
    pub(super) fn recent_use(&self, pool: &str, user: &str) -> f64 {
        let account = self.state.usage.get(&format!("{pool}/{user}"));
        account.map_or(0.0, |account| account.recent_at(self.now) + account.held.in_gpus())
    }

    pub(super) fn held_by_user(&self, pool: &str, user: &str) -> Held {
        self.state
            .usage
            .get(&format!("{pool}/{user}"))
            .map(|account| account.held)
            .unwrap_or_default()
    }

    /// `None` if the user has none there.
    pub(super) fn limits_of(&self, pool: &str, user: &str) -> Option<ranq_spec::Limits> {
        Some(self.pool(pool).ok()?.spec.limits_of(user)).filter(|it| *it != Default::default())
    }

    pub(super) fn excess(&self, job: &Job, shape: &Shape) -> Option<Excess> {
        self.limits_of(&shape.pool, &job.user)?;
        self.excess_over(self.held_by_user(&shape.pool, &job.user), job, shape)
    }

    pub(super) fn excess_over(&self, held: Held, job: &Job, shape: &Shape) -> Option<Excess> {
        let (user, pool) = (&job.user, &shape.pool);
        let limits = self.limits_of(pool, user)?;
        let needed = self.needs(shape);
        let kinds = [
            ("GPU", limits.gpus, held.gpus, needed.gpus),
            ("CPU", limits.cpus, held.cpus, needed.cpus),
            ("task", limits.tasks, held.tasks, 1),
        ];
        let excess = |(noun, limit, held, needed): (_, Option<u32>, i64, i64)| {
            let most = limit.map(i64::from).filter(|most| needed > 0 && held + needed > *most)?;
            let (is_hopeless, limit) = (needed > most, count(most, noun));
            let reason = match is_hopeless {
                true => format!(
                    "needs {}, but {user}'s limit in pool {pool} is {limit}",
                    count(needed, noun)
                ),
                false => format!(
                    "{user} holds {held} of a limit of {limit} in pool {pool}, and it needs {needed}"
                ),
            };
            Some(Excess { reason, is_hopeless })
        };
        kinds.into_iter().filter_map(excess).max_by_key(|excess| excess.is_hopeless)
    }

    /// The most that one task could take.
    pub(super) fn needs(&self, shape: &Shape) -> Held {
        let nodes = self.gang_size(shape) as i64;
        let most = |of: fn(&Shape, &v1::Hardware) -> u32| {
            let suited = self.nodes().filter(|node| shape.suits(node));
            let each = suited.map(|node| of(shape, &node.hardware)).max();
            nodes.saturating_mul(each.unwrap_or_else(|| of(shape, &v1::Hardware::default())).into())
        };
        Held {
            gpus: most(Shape::gpus_on),
            cpus: most(Shape::cpus_on).max(nodes),
            tasks: 1,
            node_thousandths: 0,
        }
    }

    /// To be called about once a second.
    pub(super) fn count_idle(&mut self) {
        let mut idle: BTreeMap<_, _> =
            self.state.pools.keys().map(|pool| (pool.clone(), Held::default())).collect();
        for node in self.nodes().filter(|node| node.live.session.is_some()) {
            let Some(total) = idle.get_mut(&node.pool) else { continue };
            total.gpus +=
                (node.hardware.offered_gpus().count() as i64 - i64::from(node.gpus_used())).max(0);
            total.cpus += i64::from(node.hardware.cpus.saturating_sub(node.cpus_used()));
            total.node_thousandths += 1000 * i64::from(node.live.held.is_empty());
        }
        idle.into_iter().for_each(|(pool, held)| self.account(&pool, "").held = held);
        if self.now - self.usage_saved_at >= SAVE_GAP_MS {
            self.save_usage();
        }
    }

    pub(super) fn save_usage(&mut self) {
        self.usage_saved_at = self.now;
        for (key, account) in &mut self.state.usage {
            account.settle(self.now);
            self.changed.extend(
                std::mem::take(&mut account.is_unsaved).then(|| RowKey::Usage(key.clone())),
            );
        }
    }

    pub fn usage(&mut self, caller: &Caller, since_ms: u64) -> Vec<v1::Usage> {
        self.save_usage();
        let first_day = (self.now - since_ms.min(self.now as u64) as Time) / DAY_MS;
        let row = |(key, account): (&String, &Account)| {
            let (pool, user) =
                key.split_once('/').filter(|(_, user)| caller.admin || *user == caller.name)?;
            account.days.range(first_day..).next()?;
            let sum = |of: fn(&Hours) -> f64| {
                account.days.range(first_day..).map(|(_, hours)| of(hours)).sum()
            };
            Some(v1::Usage {
                pool: pool.into(),
                user: (!user.is_empty()).then(|| user.into()),
                gpu_hours: sum(|hours| hours.gpus),
                cpu_hours: sum(|hours| hours.cpus),
                node_hours: sum(|hours| hours.nodes),
            })
        };
        self.state.usage.iter().filter_map(row).collect()
    }
}
