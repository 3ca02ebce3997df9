//! What a job asks of each node, and what that comes to on a given one.

use super::{Features, Grant, Held, JobId, Millis, MountNeed, Node};
use ranq_proto::{
    Offered, count,
    v1::{Hardware, NodeState, StorageFault},
};
use ranq_spec::{Count, Fabric, RanksPerNode, Size};
use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

/// Jobs of one class fit or fail alike, so a placement pass looks only at the first of each.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Class {
    pub shape: Shape,
    /// Its time limit and grace together.
    pub longest: Option<Millis>,
}

/// A job's place in the order of its user's jobs. The lowest goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    pub level: Reverse<i32>,
    pub priority: Reverse<i32>,
    pub job: JobId,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Shape {
    pub pool: String,
    pub nodes: Count,
    pub fabric: Fabric,
    pub gpus: Count,
    pub gpu_model: Option<String>,
    pub gpu_memory: Option<Size>,
    pub cpus: Option<u32>,
    pub memory_bytes: u64,
    pub memory_per_cpu: Option<Size>,
    pub exclusive: bool,
    pub ranks_per_node: RanksPerNode,
    pub ranks_per_socket: Option<u32>,
    pub storage: BTreeSet<String>,
    pub mount_need: Option<MountNeed>,
    pub labels: BTreeMap<String, String>,
    pub features: Features,
    pub on_nodes: BTreeSet<String>,
    pub not_on_nodes: BTreeSet<String>,
    pub on_drained: bool,
    /// Nodes on which the task has just failed, or which would take its user over a limit.
    pub avoided: BTreeSet<String>,
}

/// By whole words, so that `A10` is no `A100`.
fn is_model(wanted: &str, name: &str) -> bool {
    let words =
        |text| str::split(text, |c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty());
    words(wanted).all(|word| words(name).any(|other| other.eq_ignore_ascii_case(word)))
}

impl Shape {
    pub fn of(spec: &ranq_spec::Job) -> Self {
        Self {
            pool: spec.pool.clone(),
            nodes: spec.nodes,
            fabric: spec.fabric,
            gpus: spec.gpus,
            gpu_model: spec.gpu_model.clone(),
            gpu_memory: spec.gpu_memory,
            cpus: spec.cpus,
            memory_bytes: spec.memory.map_or(0, |size| size.0),
            memory_per_cpu: spec.memory_per_cpu.filter(|_| spec.memory.is_none()),
            exclusive: spec.exclusive,
            ranks_per_node: spec
                .ranks_per_node
                .unwrap_or(RanksPerNode::Exactly(spec.ranks_on(0).unwrap_or(1))),
            ranks_per_socket: spec.ranks_per_socket,
            storage: spec.storage_names(),
            mount_need: None,
            labels: spec.labels.clone(),
            features: Features::needed_by(spec),
            on_nodes: spec.on_nodes.iter().cloned().collect(),
            not_on_nodes: spec.not_on_nodes.iter().cloned().collect(),
            on_drained: spec.on_drained,
            avoided: BTreeSet::new(),
        }
    }

    pub fn ranks_on(&self, hardware: &Hardware) -> u32 {
        match (self.ranks_per_socket, self.ranks_per_node) {
            (Some(ranks), _) => ranks.saturating_mul(hardware.sockets.max(1)),
            (_, RanksPerNode::Exactly(ranks)) => ranks,
            (_, RanksPerNode::Gpus) => self.gpus_on(hardware).max(1),
            (_, RanksPerNode::Cpus) => self.cpus.unwrap_or(hardware.cpus),
        }
    }

    pub fn gpus_on(&self, hardware: &Hardware) -> u32 {
        match self.gpus {
            Count::Exactly(gpus) => gpus,
            Count::All => {
                let fit = hardware.offered_gpus().filter(|gpu| self.accepts(gpu)).count() as u32;
                fit.max(self.is_particular_about_gpus().into())
            }
        }
    }

    pub fn cpus_on(&self, hardware: &Hardware) -> u32 {
        // Pinned ranks spread over every core, so no other job may count on one.
        if self.exclusive || self.ranks_per_socket.is_some() {
            return hardware.cpus.max(self.cpus.unwrap_or(1));
        }
        self.cpus.unwrap_or_else(|| {
            let gpus = self.gpus_on(hardware);
            let wanted = match hardware.offered_gpus().count() as u64 {
                all if gpus > 0 && all > 0 => u64::from(hardware.cpus) * u64::from(gpus) / all,
                _ => self.ranks_on(hardware).max(1).into(),
            };
            wanted.min(hardware.cpus.into()) as u32
        })
    }

    /// What goes by the CPU is cut to what the node has, so a pool's default rules out no node.
    fn memory_on(&self, hardware: &Hardware) -> u64 {
        self.memory_per_cpu.map_or(self.memory_bytes, |each| {
            each.0.saturating_mul(self.cpus_on(hardware).max(1).into()).min(hardware.memory_bytes)
        })
    }

    /// A process can use only one MIG instance, and NCCL cannot join them.
    fn accepts(&self, gpu: &Offered<'_>) -> bool {
        (!gpu.parent.mig_enabled
            || (self.gpus, self.nodes) == (Count::Exactly(1), Count::Exactly(1)))
            && self.gpu_model.as_ref().is_none_or(|model| is_model(model, gpu.parent.name()))
            && self.gpu_memory.is_none_or(|least| gpu.memory_bytes >= Some(least.0))
    }

    /// What its user is charged for on such a node. An exclusive job is charged for all of it.
    pub fn charge_on(&self, hardware: &Hardware) -> Held {
        let blocked = if self.exclusive { hardware.offered_gpus().count() as u32 } else { 0 };
        let (gpus, cpus) = (self.gpus_on(hardware).max(blocked), self.cpus_on(hardware).max(1));
        Held { gpus: gpus.into(), cpus: cpus.into(), ..Held::default() }
    }

    /// Whether it could run on the node if that were idle.
    pub fn suits(&self, node: &Node) -> bool {
        self.suits_hardware(node) && node.features.includes(self.features)
    }

    /// The same, whatever the node's agent supports.
    pub fn suits_hardware(&self, node: &Node) -> bool {
        let hardware = &node.hardware;
        node.pool == self.pool
            && self.has_labels(node)
            && self.allows(node)
            && hardware.cpus >= self.cpus_on(hardware).max(1)
            && hardware.memory_bytes >= self.memory_bytes
            && hardware.offered_gpus().filter(|gpu| self.accepts(gpu)).count()
                >= self.gpus_on(hardware) as usize
            && (self.fabric != Fabric::Ib || node.partition().is_some())
    }

    pub fn storage_fault_on<'a>(&self, node: &'a Node) -> Option<&'a StorageFault> {
        node.live.storage_faults.iter().find(|fault| self.storage.contains(&fault.storage))
    }

    pub fn awaits_mounts_on(&self, node: &Node) -> bool {
        self.mount_need.zip(node.live.barred_need).is_some_and(|(need, least)| need >= least)
    }

    pub fn has_labels(&self, node: &Node) -> bool {
        self.labels.iter().all(|(name, value)| node.live.labels.get(name) == Some(value))
    }

    /// Whether `on_nodes` and `not_on_nodes` leave it a place in the gang.
    pub fn allows(&self, node: &Node) -> bool {
        let has_no_place_left = self.nodes == Count::Exactly(self.on_nodes.len() as u32);
        !self.not_on_nodes.contains(&node.name)
            && (!has_no_place_left || self.on_nodes.contains(&node.name))
    }

    /// Whether an admin has sent it to this very node, drained or not.
    pub fn is_let_in(&self, node: &Node) -> bool {
        self.on_drained && self.on_nodes.contains(&node.name)
    }

    /// The node's state, as far as this job is concerned.
    pub fn state_of(&self, node: &Node) -> NodeState {
        if self.is_let_in(node) && node.is_open_to_admins() {
            NodeState::Ready
        } else {
            node.state()
        }
    }

    /// Whether it suits, and nothing keeps it off the node for now.
    pub fn may_use(&self, node: &Node) -> bool {
        self.suits(node)
            && self.storage_fault_on(node).is_none()
            && !self.awaits_mounts_on(node)
            && !self.avoided.contains(&node.name)
    }

    fn free_gpus<'a>(
        &self,
        node: &'a Node,
        held: impl Iterator<Item = &'a Grant> + Clone,
    ) -> impl Iterator<Item = Offered<'a>> {
        node.hardware.offered_gpus().filter(move |gpu| {
            self.accepts(gpu) && !held.clone().any(|grant| grant.gpus.contains(gpu.uuid))
        })
    }

    /// Whether it fits beside these shares of the node.
    pub fn has_room_on<'a>(
        &self,
        node: &'a Node,
        held: impl Iterator<Item = &'a Grant> + Clone,
    ) -> bool {
        let (hardware, gpus) = (&node.hardware, self.gpus_on(&node.hardware) as usize);
        let (cpus, memory) = held
            .clone()
            .fold((0, 0), |(cpus, memory), grant| (cpus + grant.cpus, memory + grant.memory_bytes));
        self.cpus_on(hardware) <= hardware.cpus.saturating_sub(cpus)
            && self.memory_on(hardware) <= hardware.memory_bytes.saturating_sub(memory)
            && held.clone().all(|other| !other.exclusive && !self.exclusive)
            && self.free_gpus(node, held).take(gpus).count() == gpus
    }

    /// What it would take of the node, if there is room.
    pub fn grant_on<'a>(
        &self,
        node: &'a Node,
        held: impl Iterator<Item = &'a Grant> + Clone,
    ) -> Option<Grant> {
        let (hardware, cpus) = (&node.hardware, self.cpus_on(&node.hardware));
        let part = |taken: u32, all: u32| (1000 * u64::from(taken) / u64::from(all.max(1))) as u32;
        self.has_room_on(node, held.clone()).then(|| Grant {
            cpus,
            memory_bytes: self.memory_on(hardware),
            gpus: self
                .free_gpus(node, held)
                .take(self.gpus_on(hardware) as usize)
                .map(|gpu| gpu.uuid.clone())
                .collect(),
            exclusive: self.exclusive,
            node_thousandths: part(cpus, hardware.cpus)
                .max(part(self.gpus_on(hardware), hardware.offered_gpus().count() as u32)),
            ..Grant::default()
        })
    }

    /// The first `size` of the nodes that share a partition; or any, unless it needs the fabric.
    /// Those of `on_nodes` are among them.
    pub fn pick<'a>(
        &self,
        size: usize,
        nodes: impl Iterator<Item = &'a Node>,
    ) -> Option<Vec<&'a Node>> {
        if self.on_nodes.is_empty() {
            return self.pick_first(size, nodes);
        }
        let (named, mut others): (Vec<_>, Vec<_>) =
            nodes.partition(|node| self.on_nodes.contains(&node.name));
        let partition = named.first().filter(|_| named.len() == self.on_nodes.len())?.partition();
        others.sort_by_key(|node| node.partition() != partition);
        others.truncate(size.checked_sub(named.len())?);
        self.pick_first(size, named.into_iter().chain(others))
    }

    pub fn wants_one_partition(&self, size: usize) -> bool {
        self.fabric == Fabric::Ib || (self.fabric == Fabric::Auto && size > 1)
    }

    fn pick_first<'a>(
        &self,
        size: usize,
        nodes: impl Iterator<Item = &'a Node>,
    ) -> Option<Vec<&'a Node>> {
        let (mut any, mut by_partition) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
        for node in nodes {
            any.extend((any.len() < size).then_some(node));
            let uses_fabric = self.wants_one_partition(size);
            let together =
                by_partition.entry(node.partition().filter(|_| uses_fabric)).or_default();
            together.push(node);
            if together.len() == size && (!uses_fabric || node.partition().is_some()) {
                return Some(std::mem::take(together));
            }
        }
        Some(any).filter(|any| any.len() == size && self.fabric != Fabric::Ib)
    }

    pub fn is_particular_about_gpus(&self) -> bool {
        self.gpu_model.is_some() || self.gpu_memory.is_some()
    }

    /// Such as "2 nodes with 4 GPUs and 16GiB of memory".
    pub fn describe(&self, nodes: usize) -> String {
        let gpu = self.gpu_model.as_ref().map_or("GPU".into(), |model| format!("{model} GPU"));
        let each = self.gpu_memory.map(|size| format!(" of {size}")).unwrap_or_default();
        let parts: Vec<_> = [
            match self.gpus {
                Count::Exactly(gpus) => (gpus > 0).then(|| count(gpus, &gpu) + &each),
                Count::All => self.is_particular_about_gpus().then(|| format!("{gpu}s{each}")),
            },
            self.cpus.map(|cpus| count(cpus, "CPU")),
            (self.memory_bytes > 0).then(|| format!("{} of memory", Size(self.memory_bytes))),
            self.memory_per_cpu.map(|each| format!("{each} of memory per CPU")),
            (self.fabric == Fabric::Ib).then(|| "active fabric ports in one partition".into()),
        ]
        .into_iter()
        .flatten()
        .chain(self.labels.iter().map(|(name, value)| format!("the label {name}={value}")))
        .collect();
        let nodes = count(nodes, if self.exclusive { "whole node" } else { "node" });
        let named = [("including", &self.on_nodes), ("not", &self.not_on_nodes)]
            .into_iter()
            .filter_map(|(how, names)| match (names.first()?, names.len() - 1) {
                (only, 0) => Some(format!(" ({how} {only})")),
                (first, more) => Some(format!(" ({how} {first} and {more} more)")),
            });
        let nodes = nodes + &String::from_iter(named);
        if parts.is_empty() { nodes } else { format!("{nodes} with {}", parts.join(" and ")) }
    }
}
