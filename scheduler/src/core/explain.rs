//! Why a job waits, in words and numbers.

use super::{Core, Detail, Job, Node, Time, shape::Shape, view::timestamp};
use ranq_proto::{
    count,
    v1::{self, JobState, NodeState},
    word,
};
use ranq_spec::{Duration, Fabric, Size};
use std::collections::{BTreeMap, BTreeSet};

impl Core {
    /// Set if the pool's nodes could not hold the job even if all were idle and well.
    pub(super) fn why_unfit(&self, shape: &Shape) -> Option<String> {
        let (size, pool) = (self.gang_size(shape), &shape.pool);
        let members: Vec<_> = self.nodes().filter(|node| node.pool == *pool).collect();
        let suited: Vec<_> = members.iter().copied().filter(|node| shape.suits(node)).collect();
        let most_on = self.pool(pool).ok().and_then(super::Pool::size_range).map(|(_, most)| {
            most as usize + members.iter().filter(|node| node.power.is_none()).count()
        });
        if let Some(most) = most_on.filter(|most| *most < size) {
            return Some(format!(
                "needs {}, but pool {pool} may have only {most} on",
                shape.describe(size)
            ));
        }
        // One that has never been on is taken to be like the others.
        let unseen = members
            .iter()
            .filter(|node| {
                node.hardware.cpus == 0
                    && (node.power.is_none()
                        || !suited.is_empty()
                        || members.iter().all(|other| other.hardware.cpus == 0))
            })
            .count();
        if size <= unseen || shape.pick(size - unseen, suited.iter().copied()).is_some() {
            return None;
        }
        let (needs, suited) =
            (format!("needs {}, but pool {pool} has", shape.describe(size)), suited.len() + unseen);
        let mut partitions = BTreeMap::<_, usize>::new();
        members
            .iter()
            .filter_map(|node| node.partition())
            .for_each(|key| *partitions.entry(key).or_default() += 1);
        let largest = partitions.into_values().max().unwrap_or(0);
        if shape.fabric == Fabric::Ib && (largest < size || suited >= size) {
            return Some(format!("{needs} at most {} in any one", largest.min(size - 1)));
        } else if suited == members.len() {
            let other = self.nodes().next().filter(|_| members.is_empty());
            let hint = other.map(|node| format!(" (`--pool {}` has some)", node.pool));
            return Some(format!("{needs} {}{}", count(suited, "node"), hint.unwrap_or_default()));
        } else if members.iter().filter(|node| shape.has_labels(node)).count() < size {
            return Some(format!(
                "{needs} {} with those labels",
                members.iter().filter(|node| shape.has_labels(node)).count()
            ));
        } else if shape.is_particular_about_gpus() {
            let gpus = members.iter().flat_map(|node| node.hardware.offered_gpus());
            let kinds: BTreeSet<_> = gpus
                .map(|gpu| {
                    format!(
                        "{} of {}",
                        gpu.parent.name(),
                        Size(gpu.memory_bytes.unwrap_or(0) >> 20 << 20)
                    )
                })
                .collect();
            let kinds =
                if kinds.is_empty() { "none".into() } else { Vec::from_iter(kinds).join(", ") };
            return Some(format!("{needs} {suited} such; its GPUs are: {kinds}"));
        }
        let most = |of: fn(&Node) -> u64| members.iter().map(|node| of(node)).max().unwrap_or(0);
        Some(format!(
            "{needs} {suited} that large; the most that a node has is {}, {} and {} of memory",
            count(most(|node| node.hardware.offered_gpus().count() as u64), "GPU"),
            count(most(|node| node.hardware.cpus.into()), "CPU"),
            Size(most(|node| node.hardware.memory_bytes) >> 20 << 20),
        ))
    }

    /// Set if it cannot start until an admin changes something.
    pub(super) fn why_never(&self, job: &Job) -> Option<String> {
        let shape = Shape::of(&job.spec);
        self.why_unfit(&shape).or_else(|| {
            self.excess(job, &shape).filter(|excess| excess.is_hopeless).map(|excess| excess.reason)
        })
    }

    /// For a job that has tasks left which are not running.
    pub(super) fn why_waiting(&self, job: &Job) -> String {
        if self.awaits_nodes() {
            return "the cluster was restored, and waits for its nodes to say what they run".into();
        } else if job.live.strays > 0 {
            return "it was started after the backup was made, and waits for that run to end"
                .into();
        } else if !job.blockers.is_empty() {
            let blockers: Vec<_> = job
                .blockers
                .iter()
                .take(5)
                .map(|(other, must_pass)| {
                    format!("job {other} to {}", if *must_pass { "succeed" } else { "end" })
                })
                .collect();
            let more = Some(job.blockers.len() - blockers.len())
                .filter(|more| *more > 0)
                .map(|more| format!(", and {more} more"));
            return format!("waiting for {}{}", blockers.join(", "), more.unwrap_or_default());
        }
        let Some((class, _)) = &job.live.filed else {
            return match job.spec.most_at_once().filter(|most| job.live.running >= *most) {
                Some(most) => format!("it runs at most {most} at once"),
                None => "retrying shortly".into(),
            };
        };
        let shape = &class.shape;
        if let Some(why) = self.why_unfit(shape).or_else(|| Some(self.excess(job, shape)?.reason)) {
            return why;
        }
        let reservation = self
            .queue
            .pools
            .get(&shape.pool)
            .and_then(|queue| queue.reservation.as_ref())
            .filter(|kept| kept.job != job.id);
        let ends_at = class.longest_ms.map(|longest| self.now + longest);
        let billed = self.machines(&shape.pool).filter(|(_, machine)| machine.is_billed()).count();
        let at_most = self
            .pool(&shape.pool)
            .ok()
            .and_then(super::Pool::size_range)
            .map(|(_, most)| most)
            .filter(|most| billed >= *most as usize);
        let mut tally = BTreeMap::<String, usize>::new();
        for node in self.nodes().filter(|node| {
            shape.suits(node) || (node.pool == shape.pool && node.hardware.cpus == 0)
        }) {
            let standing = match (node.state(), reservation) {
                (NodeState::Ready, _) if let Some(fault) = shape.storage_fault_on(node) => {
                    format!("where {}", fault.detail)
                }
                (NodeState::Ready, _) if !shape.may_use(node) => {
                    "passed over, since it failed there".into()
                }
                (NodeState::Ready, _) if !shape.has_room_on(node, node.grants()) => "busy".into(),
                (NodeState::Ready, Some(kept)) if !kept.admits(node, ends_at) => {
                    format!("kept for job {}", kept.job)
                }
                (NodeState::Ready, _) => "free".into(),
                (state, _)
                    if node.power.as_ref().is_some_and(|machine| machine.trouble().is_some()) =>
                {
                    format!("{} after a failure that `ranq nodes` shows", word(state))
                }
                (NodeState::Off, _) if node.drained.is_some() => "off and drained".into(),
                (NodeState::Off, _) if let Some(most) = at_most => {
                    format!("off, since only {most} may be on")
                }
                (state, _) => word(state),
            };
            *tally.entry(standing).or_default() += 1;
        }
        let tally: Vec<_> =
            tally.iter().map(|(standing, nodes)| format!("{nodes} {standing}")).collect();
        let waiting = format!(
            "waiting for {} in pool {}: {}",
            shape.describe(self.gang_size(shape)),
            shape.pool,
            tally.join(", ")
        );
        match self.over_limit_before(job) {
            Some(other) => format!(
                "it is behind job {other}, which waits on {}'s limit in pool {}",
                job.user, shape.pool
            ),
            None => waiting,
        }
    }

    /// An earlier job of the same user's that a limit holds, and this one with it.
    fn over_limit_before(&self, job: &Job) -> Option<super::JobId> {
        self.limits_of(&job.spec.pool, &job.user)?;
        let line = self.queue.pools.get(&job.spec.pool)?.users.get(&job.user)?;
        let firsts = line.classes.iter().filter_map(|(class, ranks)| {
            Some((class, self.live_job(ranks.first().filter(|rank| **rank < job.rank())?.job)?))
        });
        let is_held = |(class, other): &(&std::sync::Arc<super::queue::Class>, &Job)| {
            self.excess(other, &class.shape).is_some_and(|excess| !excess.is_hopeless)
                && self.fits_when_idle(&class.shape)
        };
        firsts.filter(is_held).map(|(_, other)| other.id).min()
    }

    /// It counts the whole queue, so it is for one job at a time.
    pub fn explain(&self, job: &Job) -> v1::Explanation {
        let view = self.job_view(job, Detail::Summary);
        let mut explanation = v1::Explanation {
            job: job.id,
            state: view.state,
            reason: view.reason.clone(),
            ..Default::default()
        };
        let (pool, queue) = (&job.spec.pool, self.queue.pools.get(&job.spec.pool));
        let Some(queue) =
            queue.filter(|_| job.live.filed.is_some() && self.why_never(job).is_none())
        else {
            let due = job
                .tasks
                .values()
                .filter(|task| task.is_waiting())
                .map(|task| task.not_before)
                .min();
            explanation.estimated_start_at = due
                .filter(|due| *due > self.now && view.state() == JobState::Queued)
                .map(timestamp);
            return explanation;
        };
        let until = |time: Time| Duration::from_secs((time - self.now).max(0) as u64 / 1000);
        let details = &mut explanation.details;
        match &queue.reservation {
            Some(kept) if kept.job == job.id => {
                let nodes = count(kept.nodes.len(), "node");
                details.push(format!("It is next in pool {pool}, and has {nodes} kept for it."));
                let unknown =
                    "A job in its way has no time limit, so its start cannot be foreseen.";
                details.extend((!kept.is_certain).then(|| unknown.into()));
                explanation.estimated_start_at =
                    kept.is_certain.then(|| timestamp(kept.not_before));
            }
            Some(kept) if kept.not_before > self.now => details.push(format!(
                "Job {} is next. A job whose `time_limit` and `grace` come to less than {} \
                 may use the nodes kept for it.",
                kept.job,
                until(kept.not_before)
            )),
            Some(kept) => details.push(format!("Job {} is next.", kept.job)),
            None => {}
        }
        details.extend(
            (job.level < 0).then(|| {
                format!("Its priority of {} puts it behind other users' jobs.", job.level)
            }),
        );
        let total_use = self.total_use(pool);
        let own_score = self.score(pool, &job.user, total_use);
        let (mut own, mut others) = (0, 0);
        for (user, line) in &queue.users {
            let (ranks, goes_first) =
                (line.classes.values().flatten(), self.score(pool, user, total_use) < own_score);
            match *user == job.user {
                true => own += ranks.filter(|rank| **rank < job.rank()).count(),
                false => {
                    others += ranks
                        .filter(|rank| {
                            rank.level < job.rank().level
                                || (rank.level == job.rank().level && goes_first)
                        })
                        .count()
                }
            }
        }
        if queue.reservation.as_ref().is_none_or(|kept| kept.job != job.id) {
            details.push(format!(
                "Ahead of it now: {} of {}'s, and {others} of other users'.",
                count(own, "job"),
                job.user
            ));
        }
        if queue.users.len() > 1 {
            let share = 100.0 * self.recent_use(pool, &job.user) / total_use;
            details.push(format!(
                "Among the {} users who wait, {} has {share:.0}% of the recent use; \
                 the least goes first.",
                queue.users.len(),
                job.user
            ));
        }
        explanation
    }
}
