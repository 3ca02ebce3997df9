//! Keeps a gang's nodes close together, by the labels of their pool's `topology`.
//!
//! A *domain* is the nodes that agree in one of those labels and in all the wider ones. This only
//! chooses among nodes that could start the job now, so it never makes a job wait.

use crate::core::{
    model::{Node, Shape},
    tables::Tables,
};
use ranq_spec::foreign::slurm::hostlist;
use std::{cmp::Reverse, collections::BTreeSet};

/// A node's domains, the widest first.
type Path<'a> = Vec<Domain<'a>>;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Domain<'a> {
    Partition(Option<u32>),
    /// The label's place in `topology`, and its value.
    Label(usize, &'a str),
    Alone(&'a str),
}

/// A node that the gang could have.
struct Candidate<'a> {
    path: Path<'a>,
    /// The lowest is preferred where the topology does not decide.
    preference: usize,
    node: &'a Node,
}

impl Candidate<'_> {
    /// Whether they are in one domain of this level.
    fn is_beside(&self, other: &Self, level: usize) -> bool {
        self.path[..=level] == other.path[..=level]
    }
}

#[derive(Clone, Copy)]
pub struct Topology<'a> {
    labels: &'a [String],
}

impl<'a> Topology<'a> {
    pub fn of(t: &'a Tables, pool: &str) -> Option<Self> {
        let labels = &t.pools.get(pool)?.spec.topology;
        (!labels.is_empty()).then_some(Self { labels })
    }

    /// Nodes that lack a label are not known to be close, unless they share a narrower one.
    fn path(self, node: &'a Node) -> Path<'a> {
        let from = |level| {
            let mut labels = self.labels.iter().enumerate().skip(level);
            labels.find_map(|(at, label)| Some(Domain::Label(at, node.live.labels.get(label)?)))
        };
        (0..self.labels.len())
            .map(|level| from(level).unwrap_or(Domain::Alone(&node.name)))
            .collect()
    }

    /// A function that says how many levels lie between a node and the closest of these.
    pub fn distance_to(self, nodes: &[&'a Node]) -> impl Fn(&'a Node) -> usize + use<'a> {
        let domains = |node: &&'a Node| {
            let path = self.path(node);
            (1..=path.len()).map(move |levels| path[..levels].to_vec())
        };
        let known = BTreeSet::from_iter(nodes.iter().flat_map(domains));
        move |node| {
            let path = self.path(node);
            (1..=path.len()).filter(|&levels| !known.contains(&path[..levels])).count()
        }
    }

    /// How many domains of each level the gang is in, the widest first.
    pub fn spans(self, gang: &[&Node]) -> Vec<usize> {
        let paths = Vec::from_iter(gang.iter().map(|node| self.path(node)));
        let count = |level| BTreeSet::from_iter(paths.iter().map(|path| &path[..=level])).len();
        (0..self.labels.len()).map(count).collect()
    }

    /// Replaces nodes of a gang so that it spans the fewest wide domains, and the fewest narrow ones
    /// within those. `open` has all the nodes that it could have, sorted by `merit`, and no node
    /// gives way to one of less merit.
    pub fn gather<K: Ord>(
        self,
        shape: &Shape,
        gang: Vec<&'a Node>,
        open: &[&'a Node],
        merit: impl Fn(&'a Node) -> K,
    ) -> Vec<&'a Node> {
        let (size, is_named) = (gang.len(), |node: &Node| shape.on_nodes.contains(&node.name));
        let last = gang.iter().filter(|node| !is_named(node)).map(|node| merit(node)).max();
        let Some(last) = last else { return gang };
        let partition = gang[0].partition().filter(|&first| {
            shape.wants_one_partition(size) && gang.iter().all(|it| it.partition() == Some(first))
        });
        let is_equal = |node: &'a Node| !is_named(node) && merit(node) == last;
        let mut chosen = Vec::from_iter(gang.into_iter().filter(|node| !is_equal(node)));
        let suits_fabric = |node: &Node| match partition {
            None => true,
            Some(_) if chosen.is_empty() => node.partition().is_some(),
            Some(_) => node.partition() == partition,
        };
        let distance = self.distance_to(&chosen);
        let mut rings = Vec::from_iter((0..=self.labels.len()).map(|_| Vec::new()));
        let equals = open.iter().filter(|node| is_equal(node) && suits_fabric(node));
        for (preference, &node) in equals.enumerate() {
            // As the widest domain, a partition holds the whole gang, since it is known that one can.
            let mut path = vec![Domain::Partition(partition.and(node.partition()))];
            path.extend(self.path(node));
            rings[distance(node)].push(Candidate { path, preference, node });
        }
        for ring in &rings {
            let mut ring = Vec::from_iter(ring);
            ring.sort_by_key(|it| &it.path);
            let wanted = ring.len().min(size - chosen.len());
            chosen.extend(fewest(&ring, wanted, 0).taken.iter().map(|it| it.node));
        }
        chosen
    }

    /// Puts the nodes of each domain side by side, and n9 before n10.
    pub fn sort(self, gang: &mut [&'a Node]) {
        gang.sort_by_cached_key(|node| (self.path(node), hostlist::order(&node.name)));
    }
}

#[derive(Default)]
struct Choice<'c, 'a> {
    /// Those of one domain are side by side.
    taken: Vec<&'c Candidate<'a>>,
    /// How many candidates the domains of the last one have, the narrowest first.
    room: Vec<usize>,
}

impl Choice<'_, '_> {
    /// The fewest domains of each level come first, and then the closest fit.
    fn cost(&self) -> impl Ord + use<> {
        let levels = self.taken.first().map_or(0, |first| first.path.len());
        let spanned = |level| self.taken.chunk_by(|a, b| a.is_beside(b, level)).count();
        let preference = self.taken.iter().map(|it| it.preference).min();
        (Vec::from_iter((0..levels).map(spanned)), self.room.clone(), preference)
    }
}

/// Takes domains of this level, the largest first, until one can hold the rest, and then chooses
/// within those. The candidates of each domain are side by side.
fn fewest<'c, 'a>(candidates: &[&'c Candidate<'a>], wanted: usize, level: usize) -> Choice<'c, 'a> {
    if wanted == 0 || level == candidates[0].path.len() {
        return Choice { taken: candidates[..wanted].to_vec(), room: Vec::new() };
    }
    let mut domains = Vec::from_iter(candidates.chunk_by(|a, b| a.is_beside(b, level)));
    domains.sort_by_key(|domain| Reverse(domain.len()));
    let (mut domains, mut spanned) = (domains.into_iter().peekable(), Vec::new());
    while let Some(whole) = domains.next_if(|domain| spanned.len() + domain.len() < wanted) {
        spanned.extend_from_slice(whole);
    }
    let rest = wanted - spanned.len();
    let large_enough = domains.take_while(|domain| domain.len() >= rest).map(|domain| {
        let mut choice = fewest(domain, rest, level + 1);
        choice.room.push(domain.len());
        (domain, choice)
    });
    let (last, mut choice) = large_enough.min_by_key(|(_, it)| it.cost()).unwrap_or_default();
    if !spanned.is_empty() {
        // The last zone may have a whole rack that saves several small ones of the others.
        spanned.extend_from_slice(last);
        choice.taken = fewest(&spanned, wanted, level + 1).taken;
        choice.taken.sort_by_key(|it| &it.path);
    }
    choice
}
