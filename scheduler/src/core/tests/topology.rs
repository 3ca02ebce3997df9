use super::*;
use std::collections::BTreeSet;

impl Rig {
    /// A word for each node: its zone's letter and its rack's digit, with `-` for a label that it
    /// lacks, and then its fabric's partition if it has one.
    pub(super) fn racked(places: &str) -> Self {
        let mut rig = Self::new(0);
        rig.set_pool("topology: [zone, rack]");
        for (index, place) in places.split_whitespace().enumerate() {
            let name = format!("n{index}");
            let labels = ["zone", "rack"].into_iter().zip(place.chars()).filter(|it| it.1 != '-');
            let labels = labels.map(|(label, value)| (label.into(), value.into())).collect();
            let partition = place[2..].parse().ok();
            rig.agents.insert(name.clone(), Agent { labels, partition, ..Agent::default() });
            reactor::on_join(&mut rig.core, &name, "default", &name).unwrap();
            rig.connect(&name);
        }
        rig
    }

    fn place(&mut self, fields: &str) -> String {
        let job = self.submit(&format!("gpus: 4, {fields}"));
        self.nodes_of(job).join(" ")
    }
}

#[test]
fn a_gang_takes_the_smallest_domain_that_fits_or_else_the_fewest() {
    const PLACES: &str = "a1 a2 b1 a1 a2 b1 a1 b2 a1 a2 a3 --";
    for (fields, nodes) in [
        ("nodes: 2", "n2 n5"),
        ("nodes: 3", "n1 n4 n9"),
        ("nodes: 4", "n0 n3 n6 n8"),
        ("nodes: 5", "n0 n3 n6 n8 n10"),
        ("nodes: 10", "n0 n3 n6 n8 n1 n4 n9 n10 n2 n5"),
        ("nodes: 12", "n0 n3 n6 n8 n1 n4 n9 n10 n2 n5 n7 n11"),
        ("nodes: 3, on_nodes: [n5]", "n2 n5 n7"),
        ("nodes: 2, not_on_nodes: [n5]", "n1 n4"),
    ] {
        assert_eq!(Rig::racked(PLACES).place(fields), nodes, "{fields}");
    }
}

#[test]
fn small_jobs_leave_whole_racks_whole_and_still_share_nodes() {
    let mut rig = Rig::racked("a1 a2 a1 a2 a1 a2 --");
    assert_eq!([""; 3].map(|fields| rig.place(fields)), ["n6", "n0", "n2"]);
    let parts = ["gpus: 1"; 2].map(|fields| rig.submit(fields));
    assert_eq!(parts.map(|job| rig.nodes_of(job).concat()), ["n4", "n4"]);
    assert_eq!(rig.place("nodes: 3"), "n1 n3 n5");
}

#[test]
fn one_partition_of_the_fabric_counts_for_more_than_one_rack() {
    const PLACES: &str = "a11 a12 a21 a32 a32 a1";
    assert_eq!(Rig::racked(PLACES).place("nodes: 2"), "n3 n4");
    assert_eq!(Rig::racked(PLACES).place("nodes: 3"), "n1 n3 n4");
    assert_eq!(Rig::racked(PLACES).place("nodes: 2, on_nodes: [n0]"), "n0 n2");
    assert_eq!(Rig::racked(PLACES).place("nodes: 3, fabric: tcp"), "n0 n1 n5");
    assert_eq!(Rig::racked(PLACES).place("nodes: 4"), "n0 n1 n5 n2");
}

#[test]
fn a_gang_that_loses_a_node_keeps_the_others_and_gets_a_close_one() {
    let mut rig = Rig::racked("a1 a1 b2 b2 b2 b2 b3");
    let job = rig.submit("nodes: 3, gpus: 4");
    assert_eq!(rig.nodes_of(job), ["n2", "n3", "n4"]);
    rig.disconnect("n3");
    rig.pass(3 * LEASE_MS);
    rig.finish(job);
    rig.pass(4000);
    assert_eq!(rig.nodes_of(job), ["n2", "n5", "n4"]);
}

#[test]
fn an_urgent_gang_clears_one_rack_unless_that_stops_more_jobs() {
    let stopped = |places, holders: &[&str]| {
        let mut rig = Rig::racked(places);
        for nodes in holders {
            let size = nodes.split(',').count();
            rig.place(&format!(
                "nodes: {size}, on_nodes: [{nodes}], preemptible: true, priority: -1"
            ));
        }
        rig.place("nodes: 2");
        rig.pass(2000);
        let is_stopping = |agent: &Agent| agent.held.values().any(|it| it.1 == Goal::Stop);
        Vec::from_iter(rig.agents.iter().filter(|it| is_stopping(it.1)).map(|it| it.0.clone()))
    };
    assert_eq!(stopped("a1 a1 a2 a3", &["n0", "n1", "n2", "n3"]), ["n0", "n1"]);
    assert_eq!(stopped("a1 a1 a2 a3", &["n0", "n1", "n2, n3"]), ["n2", "n3"]);
    // Between racks that are as good, the youngest jobs go.
    assert_eq!(stopped("a1 a1 a2 a2 a2", &["n0", "n1", "n2", "n3", "n4"]), ["n3", "n4"]);
}

/// The zones and the racks that these nodes span.
fn spans(places: &[String], nodes: impl Iterator<Item = usize> + Clone) -> [usize; 2] {
    [1, 2].map(|end| BTreeSet::from_iter(nodes.clone().map(|node| &places[node][..end])).len())
}

#[test]
fn a_gang_spans_the_fewest_zones_and_the_fewest_of_their_racks_and_never_waits_for_that() {
    let (mut in_one_rack, mut spread) = (0, 0);
    for seed in 0..50 {
        let mut random = fastrand::Rng::with_seed(seed);
        let last_zone = if seed < 25 { 'b' } else { 'c' };
        let place = |_| format!("{}{}", random.char('a'..=last_zone), random.u8(1..4));
        let places = Vec::from_iter((0..10).map(place));
        let (mut rig, mut running) = (Rig::racked(&places.join(" ")), Vec::new());
        for _ in 0..12 {
            let is_free = |node: &usize| rig.agents[&format!("n{node}")].held.is_empty();
            let free = Vec::from_iter((0..10).filter(is_free));
            if free.len() < 2 || (!running.is_empty() && random.u8(..3) == 0) {
                rig.finish(running.swap_remove(random.usize(..running.len())));
                continue;
            }
            let size = random.usize(1..=free.len().min(6));
            let job = rig.submit(&format!("nodes: {size}, gpus: 4"));
            running.push(job);
            let gang = Vec::from_iter(rig.nodes_of(job).iter().map(|it| it[1..].parse().unwrap()));
            assert_eq!(gang.len(), size, "seed {seed}");
            let choices = (0..1u32 << free.len()).filter(|set| set.count_ones() as usize == size);
            let members = |set: u32| free.iter().enumerate().filter(move |it| set >> it.0 & 1 == 1);
            let [zones, racks] = spans(&places, gang.iter().copied());
            // A gang that needs several zones takes the largest, whatever racks the others have.
            let is_in_its_zones =
                |node: usize| gang.iter().any(|&it| places[it][..1] == places[node][..1]);
            let cost = |set| {
                let nodes = members(set).map(|it| *it.1);
                let [its_zones, its_racks] = spans(&places, nodes.clone());
                let counts = zones == 1 || nodes.clone().all(is_in_its_zones);
                [its_zones, if counts { its_racks } else { usize::MAX }]
            };
            let best = choices.map(cost).min().unwrap();
            assert_eq!([zones, racks], best, "seed {seed}: {gang:?} of {free:?} in {places:?}");
            let runs = gang.chunk_by(|&a, &b| places[a] == places[b]).count();
            assert_eq!(runs, racks, "seed {seed}: a rack's ranks are apart");
            in_one_rack += usize::from(size > 1 && racks == 1);
            spread += usize::from(racks > 1);
        }
    }
    assert!(in_one_rack > 20 && spread > 20, "too little was tried: {in_one_rack}, {spread}");
}
