//! Which nodes are tested together. No node is in two groups of one round.

/// One node or two, by their places in the list of all.
pub type Group = Vec<usize>;

/// Gives each node two different partners if there are that many: a neighbour by name, and one from
/// the far half of the list. That takes at most three rounds, whatever the size of the pool.
pub fn of_pairs(nodes: &[usize]) -> Vec<Vec<Group>> {
    let (even, odd) = nodes.split_at(nodes.len() / 2 * 2);
    let (near, far) = even.split_at(even.len() / 2);
    let mut rounds = vec![
        Vec::from_iter(even.chunks(2).map(Vec::from)),
        near.iter().zip(far).map(|(&a, &b)| vec![a, b]).collect(),
    ];
    if let (&[last], &[.., before_last]) = (odd, even) {
        // The last node takes the place of one in the second round, who then gets it as a partner.
        rounds[1].iter_mut().flatten().filter(|it| **it == before_last).for_each(|it| *it = last);
        rounds.push(vec![vec![before_last, last]]);
    }
    rounds.retain(|round| !round.is_empty());
    rounds
}

/// Tests each suspect again, in a pair with a sound node. One group of sound nodes runs beside them
/// as a control, which shows whether all nodes are slow just now.
pub fn of_retest(suspects: &[usize], sound: &[usize], size: usize, round: usize) -> Vec<Group> {
    let mut sound = sound.iter().cycle().skip(round).take(sound.len()).copied();
    let mut group = |first| Some([first].into_iter().chain(sound.by_ref()).take(size).collect());
    let is_whole = |group: &Group| group.len() == size;
    let mut groups: Vec<Group> =
        suspects.iter().map_while(|&suspect| group(suspect).filter(is_whole)).collect();
    if !groups.is_empty() {
        groups.extend(Some(sound.take(size).collect()).filter(is_whole));
    }
    groups
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::BTreeSet;

    #[test]
    fn each_node_meets_two_others_in_three_rounds_or_fewer() {
        assert!(of_pairs(&[]).is_empty() && of_pairs(&[7]).is_empty());
        for size in (2..40).chain([5000, 5001]) {
            let rounds = of_pairs(&Vec::from_iter(0..size));
            assert!(rounds.len() <= 3);
            let mut partners = vec![BTreeSet::new(); size];
            for round in &rounds {
                assert_eq!(BTreeSet::from_iter(round.iter().flatten()).len(), round.len() * 2);
                for pair in round {
                    partners[pair[0]].insert(pair[1]);
                    partners[pair[1]].insert(pair[0]);
                }
            }
            assert!(partners.iter().all(|it| it.len() == 2.min(size - 1)), "{size}: {rounds:?}");
        }
    }

    #[test]
    fn suspects_get_other_partners_each_round_and_a_control_if_nodes_are_left() {
        assert_eq!(of_retest(&[9], &[0, 1, 2, 3], 2, 1), [[9, 1], [2, 3]]);
        assert_eq!(of_retest(&[9], &[0, 1], 2, 2), [[9, 0]]);
        assert_eq!(of_retest(&[7, 8, 9], &[0, 1], 2, 1), [[7, 1], [8, 0]]);
        assert_eq!(of_retest(&[8, 9], &[0, 1], 1, 1), [[8], [9], [1]]);
        assert_eq!(of_retest(&[9], &[], 1, 1), [[9]]);
        assert!(of_retest(&[9], &[], 2, 1).is_empty() && of_retest(&[], &[0, 1], 1, 1).is_empty());
    }
}
