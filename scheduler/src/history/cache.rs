//! Rows that were read lately, and have not changed since.

use std::{
    collections::HashMap,
    hash::Hash,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};
use tokio::sync::OnceCell;

/// `None` within it means that the store has no such row.
type Slot<V> = Arc<OnceCell<Option<Arc<V>>>>;

/// Each slot has a flag that says whether it was used since the last `age`.
pub struct Cache<K, V>(Mutex<HashMap<K, (Slot<V>, bool)>>);

impl<K, V> Default for Cache<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Hash + Eq, V> Cache<K, V> {
    fn slots(&self) -> MutexGuard<'_, HashMap<K, (Slot<V>, bool)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn peek(&self, key: &K) -> Option<Option<Arc<V>>> {
        let mut slots = self.slots();
        let (slot, is_used) = slots.get_mut(key)?;
        *is_used = true;
        slot.get().cloned()
    }

    /// The slot is taken before the read. If the row changes meanwhile, `forget` takes the slot
    /// out, and what was read reaches no later caller.
    pub async fn get_or_read<E>(
        &self,
        key: K,
        read: impl Future<Output = Result<Option<V>, E>>,
    ) -> Result<Option<Arc<V>>, E> {
        let slot = {
            let mut slots = self.slots();
            let (slot, is_used) = slots.entry(key).or_default();
            *is_used = true;
            slot.clone()
        };
        slot.get_or_try_init(async || Ok(read.await?.map(Arc::new))).await.cloned()
    }

    pub fn forget(&self, key: &K) {
        self.slots().remove(key);
    }

    /// Drops the rows that no one has used since the last call.
    pub fn age(&self) {
        let unused = Vec::from_iter(self.slots().extract_if(|_, (_, it)| !std::mem::take(it)));
        // They are freed outside the lock, for which the engine may be waiting.
        drop(unused);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_row_that_changes_while_it_is_read_is_not_kept() {
        let cache = Cache::default();
        let overtaken = async {
            cache.forget(&1);
            Ok::<_, ()>(Some("old"))
        };
        cache.get_or_read(1, overtaken).await.unwrap();
        assert_eq!(cache.peek(&1), None);
        cache.get_or_read(1, async { Ok::<_, ()>(Some("new")) }).await.unwrap();
        cache.age();
        assert_eq!(cache.peek(&1), Some(Some("new".into())));
        cache.age();
        cache.age();
        assert_eq!(cache.peek(&1), None);
    }
}
