//! A task's files on the scheduler: which of them a retry starts from, and which its user gets.

use super::{Attempt, Share, Task, Time};
use ranq_proto::v1::{Collected, Outputs};
use serde::{Deserialize, Serialize};

/// The files of all of an attempt's nodes, as they were at one instant while it ran.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SavePoint {
    pub attempt: u32,
    pub taken_at: Time,
    /// By node rank.
    pub nodes: Vec<Collected>,
    /// The name of the claim on its blobs.
    pub claim: String,
}

#[derive(Clone, Copy)]
pub enum Saved<'a> {
    Point(&'a SavePoint),
    /// What was collected at its end.
    End(&'a Attempt),
}

impl<'a> Saved<'a> {
    pub fn attempt(self) -> u32 {
        match self {
            Self::Point(point) => point.attempt,
            Self::End(attempt) => attempt.id.number,
        }
    }

    /// Each with its node rank.
    pub fn parts(self) -> Vec<(usize, &'a Collected)> {
        match self {
            Self::Point(point) => point.nodes.iter().enumerate().collect(),
            Self::End(attempt) => (attempt.shares.iter().enumerate())
                .filter_map(|(at, share)| Some((at, share.report.collected.as_ref()?)))
                .collect(),
        }
    }

    pub fn outputs(self) -> Outputs {
        let parts = self.parts();
        let sum = |of: fn(&Collected) -> u64| {
            parts.iter().map(|(_, part)| of(part)).fold(0, u64::saturating_add)
        };
        Outputs {
            files: sum(|part| part.files),
            bytes: sum(|part| part.bytes),
            files_on_nodes: sum(|part| part.files_on_node),
            bytes_on_nodes: sum(|part| part.bytes_on_node),
        }
    }
}

impl Attempt {
    fn has_all(&self, is_good: impl Fn(&Collected) -> bool) -> bool {
        let is_collected = |share: &Share| share.report.collected.as_ref().is_some_and(&is_good);
        self.has_ended() && self.shares.iter().all(is_collected)
    }

    /// Whether what was collected at its end is a whole state of the gang.
    pub fn has_ended_whole(&self) -> bool {
        self.launched && self.has_all(|it| !it.is_after_reboot && !it.lacks_outputs)
    }

    fn has_lost_a_node(&self) -> bool {
        self.shares.iter().any(|share| match &share.report.collected {
            Some(collected) => collected.is_after_reboot,
            None => share.written_off || !share.is_uncollected(),
        })
    }
}

impl Task {
    /// What attempt `number` starts from. Once that has a save point of its own, this may be wrong.
    pub fn start_of(&self, number: u32) -> Option<Saved<'_>> {
        let earlier = || self.attempts.iter().rev().filter(|attempt| attempt.id.number < number);
        let point = self.save_point.as_deref().filter(|point| point.attempt < number);
        let whole = earlier().find(|attempt| attempt.has_ended_whole());
        let latest = point.map(Saved::Point).into_iter().chain(whole.map(Saved::End));
        // Failing those: what prep left, or what a lone node's disk held after a reboot.
        let will_do = |attempt: &&Attempt| {
            attempt.has_all(|it| {
                !it.lacks_outputs && (!it.is_after_reboot || attempt.shares.len() == 1)
            })
        };
        latest.max_by_key(|it| it.attempt()).or_else(|| earlier().find(will_do).map(Saved::End))
    }

    /// What `ranq get` fetches unless it is given an attempt.
    pub fn latest_files(&self) -> Option<Saved<'_>> {
        let last_run = self.attempts.iter().rfind(|attempt| attempt.launched);
        let has_any = |attempt: &&Attempt| !Saved::End(attempt).parts().is_empty();
        let any = || self.attempts.iter().rfind(has_any).or(self.attempts.last()).map(Saved::End);
        match last_run.filter(|attempt| attempt.has_ended() && !attempt.has_lost_a_node()) {
            Some(attempt) => Some(Saved::End(attempt)),
            None => self.start_of(u32::MAX).or_else(any),
        }
    }

    pub fn outputs(&self) -> Outputs {
        self.latest_files().map(Saved::outputs).unwrap_or_default()
    }
}
