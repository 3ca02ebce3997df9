//! Which of a step's ranks are on which of the job's nodes.

use prost::Message;

#[derive(Clone, PartialEq, Message)]
pub struct Layout {
    /// Places in the job's gang.
    #[prost(uint32, repeated, tag = "1")]
    pub nodes: Vec<u32>,
    /// How many tasks each has.
    #[prost(uint32, repeated, tag = "2")]
    pub counts: Vec<u32>,
    /// Ranks are dealt to the nodes in turn, instead of filling one after another.
    #[prost(bool, tag = "3")]
    pub is_cyclic: bool,
}

impl Layout {
    pub fn size(&self) -> u32 {
        self.counts.iter().sum()
    }

    /// For each rank, its node's place in this layout.
    pub fn places(&self) -> Vec<usize> {
        let counts = self.counts.iter().enumerate();
        let mut tasks = Vec::from_iter(
            counts.flat_map(|(place, &count)| (0..count).map(move |local| (local, place))),
        );
        if self.is_cyclic {
            tasks.sort_unstable();
        }
        tasks.into_iter().map(|(_, place)| place).collect()
    }

    pub fn ranks_by_place(&self) -> Vec<Vec<u32>> {
        let mut ranks = vec![Vec::new(); self.counts.len()];
        (0..).zip(self.places()).for_each(|(rank, place)| ranks[place].push(rank));
        ranks
    }

    pub fn ranks_at(&self, place: usize) -> Vec<u32> {
        self.ranks_by_place().into_iter().nth(place).unwrap_or_default()
    }

    /// As MPICH reads it: runs of a first node, a count of nodes, and the ranks on each.
    pub fn process_mapping(&self) -> String {
        let mut runs = Vec::<(usize, usize, usize)>::new();
        for ranks in self.places().chunk_by(usize::eq) {
            match runs.last_mut() {
                Some((first, nodes, each))
                    if (*first + *nodes, *each) == (ranks[0], ranks.len()) =>
                {
                    *nodes += 1
                }
                _ => runs.push((ranks[0], 1, ranks.len())),
            }
        }
        let runs = runs.iter().map(|(first, nodes, each)| format!(",({first},{nodes},{each})"));
        format!("(vector{})", String::from_iter(runs))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_fill_nodes_or_are_dealt_to_them() {
        let mut layout = Layout { nodes: vec![4, 0, 2], counts: vec![2, 2, 1], is_cyclic: false };
        assert_eq!(layout.ranks_by_place(), [vec![0, 1], vec![2, 3], vec![4]]);
        assert_eq!(layout.process_mapping(), "(vector,(0,2,2),(2,1,1))");
        layout.is_cyclic = true;
        assert_eq!(layout.ranks_by_place(), [vec![0, 3], vec![1, 4], vec![2]]);
        assert_eq!(layout.process_mapping(), "(vector,(0,3,1),(0,2,1))");
    }
}
