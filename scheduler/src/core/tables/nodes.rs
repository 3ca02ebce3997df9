//! The nodes. Most of what is heard from one is not stored, so there are three ways to change it.

use super::{Row, Table};
use crate::core::model::{
    Checked, DrainTold, Grant, Impossible, LiveNode, Machine, Node, SessionId,
};
use ranq_proto::v1::{AttemptId, EventKind, Hardware};
use std::collections::{BTreeMap, BTreeSet};

pub struct Nodes {
    table: Table<String, Node>,
    /// Those whose state or free room may have changed.
    touched: BTreeSet<String>,
    last_session: SessionId,
}

fn missing(name: &str) -> Impossible {
    Impossible(format!("there is no node {name}"))
}

impl Nodes {
    pub(super) fn new(rows: BTreeMap<String, Node>) -> Self {
        Self { table: rows.into(), touched: BTreeSet::new(), last_session: SessionId::default() }
    }

    pub(super) fn by_name(&self) -> &BTreeMap<String, Node> {
        &self.table
    }

    pub fn find(&self, name: &str) -> Option<&Node> {
        self.table.get(name)
    }

    pub fn get(&self, name: &str) -> Checked<&Node> {
        self.find(name).ok_or_else(|| missing(name))
    }

    /// The node, unless this connection has been replaced or closed.
    pub fn on_session(&self, name: &str, session: SessionId) -> Option<&Node> {
        self.find(name).filter(|node| node.session() == Some(session))
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &Node> + Clone {
        self.table.values()
    }

    pub fn in_pool(&self, pool: &str) -> impl DoubleEndedIterator<Item = &Node> + Clone {
        self.iter().filter(move |node| node.pool == pool)
    }

    /// The nodes that the pool switches on and off.
    pub fn machines(&self, pool: &str) -> impl Iterator<Item = (&Node, &Machine)> {
        self.in_pool(pool).filter_map(|node| Some((node, node.power.as_ref()?)))
    }

    pub fn names_where(&self, is_wanted: impl Fn(&Node) -> bool) -> Vec<String> {
        self.iter().filter(|node| is_wanted(node)).map(|node| node.name.clone()).collect()
    }

    pub fn insert(&mut self, node: Node) {
        self.touched.insert(node.name.clone());
        self.table.insert(node.name.clone(), node);
    }

    pub fn remove(&mut self, name: &str) -> Option<Node> {
        self.touched.insert(name.into());
        self.table.remove(name)
    }

    /// For a change that is stored.
    pub fn edit(&mut self, name: &str) -> Checked<&mut Node> {
        self.touched.insert(name.into());
        self.table.edit(name).ok_or_else(|| missing(name))
    }

    /// For a change that is not stored, but may change the node's state or what it can take.
    pub fn edit_live(&mut self, name: &str) -> Checked<&mut LiveNode> {
        self.touched.insert(name.into());
        self.edit_quietly(name)
    }

    /// For a change that concerns neither the store nor the queue, as a heartbeat's does.
    pub fn edit_quietly(&mut self, name: &str) -> Checked<&mut LiveNode> {
        Ok(&mut self.table.unmarked().get_mut(name).ok_or_else(|| missing(name))?.live)
    }

    pub fn edit_all_quietly(&mut self) -> impl Iterator<Item = &mut LiveNode> {
        self.table.unmarked().values_mut().map(|node| &mut node.live)
    }

    pub fn set_last_told(&mut self, name: &str, kind: EventKind) -> Checked {
        self.table.edit(name).ok_or_else(|| missing(name))?.last_told = Some(kind);
        Ok(())
    }

    pub fn set_drain_told(&mut self, name: &str, told: DrainTold) -> Checked {
        self.table.edit(name).ok_or_else(|| missing(name))?.drain_told = told;
        Ok(())
    }

    /// Readings such as temperatures change all the time, so only a new inventory is stored.
    pub fn set_hardware(&mut self, name: &str, hardware: Hardware) -> Checked {
        let node = self.table.unmarked().get_mut(name).ok_or_else(|| missing(name))?;
        if node.hardware.inventory() == hardware.inventory() {
            node.hardware = hardware;
        } else {
            self.edit(name)?.hardware = hardware;
        }
        Ok(())
    }

    pub fn new_session(&mut self) -> SessionId {
        self.last_session.0 += 1;
        self.last_session
    }

    /// Returns the grant as it is held, which is what its user is charged for.
    pub fn hold(&mut self, name: &str, id: AttemptId, mut grant: Grant) -> Checked<&Grant> {
        let node = self.get(name)?;
        if node.live.held.contains_key(&id) {
            return Err(Impossible(format!("attempt {id} holds node {name} already")));
        } else if grant.exclusive {
            grant.blocked_gpus = node.gpu_count().saturating_sub(grant.gpus.len() as u32);
        }
        Ok(self.edit_quietly(name)?.held.entry(id).or_insert(grant))
    }

    pub fn release(&mut self, name: &str, id: AttemptId) -> Checked<Grant> {
        let grant = self.edit_live(name)?.held.remove(&id);
        grant.ok_or_else(|| Impossible(format!("attempt {id} does not hold node {name}")))
    }

    pub fn is_any_touched(&self) -> bool {
        !self.touched.is_empty()
    }

    pub fn touched(&self) -> impl Iterator<Item = &Node> {
        self.touched.iter().filter_map(|name| self.find(name))
    }

    /// It may name nodes that have been removed.
    pub fn take_touched(&mut self) -> BTreeSet<String> {
        std::mem::take(&mut self.touched)
    }

    pub(super) fn changed_rows(&self) -> impl Iterator<Item = Row<'_>> {
        self.table.changed().map(|(name, node)| Row::Node(name, node))
    }

    pub(super) fn committed(&mut self) {
        self.table.committed();
    }
}
