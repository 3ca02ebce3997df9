//! Rows that remember which of them have changed since the last commit.

use std::{
    borrow::Borrow,
    collections::{BTreeMap, BTreeSet},
    ops::Deref,
};

/// It reads like a map. Every way to change a row marks it.
pub struct Table<K, V> {
    rows: BTreeMap<K, V>,
    changed: BTreeSet<K>,
}

impl<K, V> From<BTreeMap<K, V>> for Table<K, V> {
    fn from(rows: BTreeMap<K, V>) -> Self {
        Self { rows, changed: BTreeSet::new() }
    }
}

impl<K, V> Deref for Table<K, V> {
    type Target = BTreeMap<K, V>;

    fn deref(&self) -> &Self::Target {
        &self.rows
    }
}

impl<K: Ord + Clone, V> Table<K, V> {
    pub fn insert(&mut self, key: K, row: V) {
        self.changed.insert(key.clone());
        self.rows.insert(key, row);
    }

    pub fn edit<Q: Ord + ToOwned<Owned = K> + ?Sized>(&mut self, key: &Q) -> Option<&mut V>
    where
        K: Borrow<Q>,
    {
        self.rows.get_mut(key).inspect(|_| _ = self.changed.insert(key.to_owned()))
    }

    pub fn remove<Q: Ord + ?Sized>(&mut self, key: &Q) -> Option<V>
    where
        K: Borrow<Q>,
    {
        let (key, row) = self.rows.remove_entry(key)?;
        self.changed.insert(key);
        Some(row)
    }

    pub fn remove_where(&mut self, is_unwanted: impl Fn(&K, &V) -> bool) {
        let removed = self.rows.extract_if(.., |key, row| is_unwanted(key, row));
        self.changed.extend(removed.map(|(key, _)| key));
    }

    /// This is for the other tables, which know what part of their rows is not stored.
    pub(super) fn unmarked(&mut self) -> &mut BTreeMap<K, V> {
        &mut self.rows
    }

    pub fn has_changed(&self) -> bool {
        !self.changed.is_empty()
    }

    /// A row that was removed comes as `None`.
    pub(super) fn changed(&self) -> impl Iterator<Item = (&K, Option<&V>)> {
        self.changed.iter().map(|key| (key, self.rows.get(key)))
    }

    /// Returns the keys of the rows that had changed.
    pub(super) fn committed(&mut self) -> BTreeSet<K> {
        std::mem::take(&mut self.changed)
    }
}

/// A table with exactly one row.
pub struct Single<V> {
    row: V,
    has_changed: bool,
}

impl<V> Deref for Single<V> {
    type Target = V;

    fn deref(&self) -> &V {
        &self.row
    }
}

impl<V> Single<V> {
    pub fn new(row: V) -> Self {
        Self { row, has_changed: false }
    }

    pub fn edit(&mut self) -> &mut V {
        self.has_changed = true;
        &mut self.row
    }

    pub(super) fn changed(&self) -> Option<&V> {
        self.has_changed.then_some(&self.row)
    }

    pub(super) fn committed(&mut self) {
        self.has_changed = false;
    }
}
