//! Who has used how much of each pool: for fair share, for limits, and for `ranq usage`.

use super::Row;
use crate::core::model::{Held, Millis, Time, Usage};
use std::collections::BTreeMap;

/// How old the figures that fair share reads may be. Reading them is then only a lookup.
const SETTLE_GAP: Millis = Millis::seconds(1);
/// A crash loses at most this much of the books.
const SAVE_GAP: Millis = Millis::minutes(1);

struct Entry {
    /// Its row's name, which is `POOL/USER`.
    key: String,
    usage: Usage,
    is_unsaved: bool,
}

pub struct Ledger {
    /// Keyed by pool and then by user. The empty name stands for what lay idle.
    pools: BTreeMap<String, BTreeMap<String, Entry>>,
    now: Time,
    settled_at: Time,
    saved_at: Time,
    /// The next commit stores the entries that are unsaved.
    is_saving: bool,
}

impl Ledger {
    pub(super) fn new(rows: BTreeMap<String, Usage>, now: Time) -> Self {
        let mut pools = BTreeMap::<String, BTreeMap<_, _>>::new();
        for (key, usage) in rows {
            let (pool, user) = key.split_once('/').unwrap_or((&key, ""));
            let entry = Entry { key: key.clone(), usage, is_unsaved: false };
            pools.entry(pool.into()).or_default().insert(user.to_owned(), entry);
        }
        let mut ledger = Self { pools, now, settled_at: now, saved_at: now, is_saving: false };
        ledger.settle();
        ledger
    }

    pub(super) fn set_time(&mut self, now: Time) {
        self.now = now;
        if now - self.saved_at >= SAVE_GAP {
            self.save();
        } else if now - self.settled_at >= SETTLE_GAP {
            self.settle();
        }
    }

    fn settle(&mut self) {
        self.settled_at = self.now;
        for entry in self.pools.values_mut().flat_map(BTreeMap::values_mut) {
            entry.is_unsaved |= entry.usage.settle(self.now);
        }
    }

    /// Brings the books up to now, and has them stored.
    pub fn save(&mut self) {
        self.settle();
        (self.saved_at, self.is_saving) = (self.now, true);
    }

    pub fn find(&self, pool: &str, user: &str) -> Option<&Usage> {
        Some(&self.pools.get(pool)?.get(user)?.usage)
    }

    pub fn held(&self, pool: &str, user: &str) -> Held {
        self.find(pool, user).map(|usage| usage.held).unwrap_or_default()
    }

    /// Each pool and user, with their usage.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str, &Usage)> {
        self.pools.iter().flat_map(|(pool, users)| {
            users.iter().map(move |(user, entry)| (&**pool, &**user, &entry.usage))
        })
    }

    fn set_held(&mut self, pool: &str, user: &str, held: Held) {
        let new =
            || Entry { key: format!("{pool}/{user}"), usage: Usage::default(), is_unsaved: false };
        let entry =
            self.pools.entry(pool.into()).or_default().entry(user.into()).or_insert_with(new);
        entry.is_unsaved |= entry.usage.settle(self.now);
        entry.usage.held = held;
    }

    /// `more` is negative for what is given back.
    pub fn charge(&mut self, pool: &str, user: &str, more: Held) {
        self.set_held(pool, user, self.held(pool, user) + more);
    }

    pub fn set_idle(&mut self, pool: &str, idle: Held) {
        self.set_held(pool, "", idle);
    }

    pub(super) fn changed_rows(&self) -> impl Iterator<Item = Row<'_>> {
        let entries = self.pools.values().filter(|_| self.is_saving).flat_map(BTreeMap::values);
        entries.filter(|entry| entry.is_unsaved).map(|entry| Row::Usage(&entry.key, &entry.usage))
    }

    pub(super) fn committed(&mut self) {
        if std::mem::take(&mut self.is_saving) {
            let entries = self.pools.values_mut().flat_map(BTreeMap::values_mut);
            entries.for_each(|entry| entry.is_unsaved = false);
        }
    }
}
