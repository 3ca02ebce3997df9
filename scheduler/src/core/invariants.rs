//! What must hold between turns. Each index and sum is worked out afresh, and compared with the
//! one that the tables keep. It reads everything, so it is for tests.

use super::{
    model::{Attempt, Held, Job, JobId, Step, Work},
    policy::{
        dependencies::{Partners, partners},
        rollout,
    },
    tables::Tables,
};
use ranq_proto::v1::AttemptId;
use std::collections::{BTreeMap, BTreeSet};

type Verdict = Result<(), String>;

macro_rules! require {
    ($condition:expr, $($words:tt)*) => {
        if !$condition {
            return Err(format!($($words)*));
        }
    };
}

/// Returns the first thing that is wrong.
pub fn check_invariants(t: &Tables) -> Verdict {
    for job in t.jobs.iter() {
        check_tasks(t, job)
            .and_then(|()| check_job(t, job))
            .map_err(|it| format!("job {} {it}", job.id))?;
    }
    for id in t.jobs.awaited() {
        let is_open = t.jobs.find(id).is_some_and(|job| job.outcome.is_none());
        require!(is_open, "job {id} has ended, and still has a list of those that wait for it");
    }
    for meter in t.meters.iter().filter(|meter| meter.is_active()) {
        require!(t.jobs.find_active(meter.id).is_some(), "the meter of {} outlives it", meter.id);
    }
    check_queue(t).and_then(|()| check_nodes(t)).and_then(|()| check_ledger(t))?;
    check_ranges(t).and_then(|()| check_rollouts(t))
}

fn check_tasks(t: &Tables, job: &Job) -> Verdict {
    for (&index, task) in &job.tasks {
        let id = job.id.task(index);
        for (attempt, number) in task.attempts.iter().zip(1..) {
            require!(attempt.id == id.attempt(number), "has {} as attempt {number}", attempt.id);
            let may_be_active = number as usize == task.attempts.len() && task.outcome.is_none();
            require!(attempt.has_ended() || may_be_active, "has left {} active", attempt.id);
            let is_done = attempt.held_shares().next().is_none();
            require!(
                attempt.has_ended() == is_done,
                "and its nodes disagree on the end of {}",
                attempt.id
            );
        }
        let is_offered = job.live.ready.contains_key(&index) || t.jobs.timers().any(|it| it == id);
        let awaits_partners = partners(t, job, index) == Partners::Awaited;
        require!(
            is_offered || awaits_partners || !task.is_waiting(),
            "has forgotten its task {index}"
        );
    }
    let is_waiting = |&index: &u32| job.task(index).is_some_and(|task| task.is_waiting());
    require!(job.live.ready.keys().all(is_waiting), "offers a task that does not wait");
    let running = job.tasks.values().filter_map(|task| task.running_attempt()).count();
    require!(job.live.running as usize == running, "miscounts its {running} running tasks");
    let open = job.tasks.values().filter(|task| task.outcome.is_none()).count();
    let counted = job.progress.as_ref().map_or(job.outcome.is_none().into(), |it| it.open());
    require!(open == counted as usize, "has {open} open tasks, and counts {counted}");
    Ok(())
}

fn check_job(t: &Tables, job: &Job) -> Verdict {
    let is_open = job.outcome.is_none();
    require!(job.id <= t.cluster.last_job, "has an id that will be given again");
    require!(!t.removals.contains_key(&job.id), "is being removed");
    let is_closing = t.jobs.closing().any(|id| id == job.id);
    require!(
        !is_open || is_closing || job.final_outcome(t.now).is_none(),
        "is over, and has not ended"
    );
    let is_counted = t.jobs.backlogs().jobs_of(&job.user, JobId::MAX).any(|id| id == job.id);
    require!(is_counted == is_open, "is miscounted in its user's backlog");
    for &other in job.blockers.keys().chain(&job.behind).filter(|_| is_open) {
        let will_tell = t.jobs.dependents_of(other).is_some_and(|all| all.contains(&job.id));
        let will_end = t.jobs.find(other).is_some_and(|other| other.outcome.is_none());
        require!(will_tell && will_end, "would wait for job {other} for ever");
    }
    for from in job.input_sources.values() {
        let is_guarded = t.jobs.readers_of(from.job).any(|reader| reader == job.id);
        require!(is_guarded == is_open, "is misfiled among the readers of job {}", from.job);
    }
    let is_named = t.jobs.namesakes(job, job.id..JobId(job.id.0 + 1)).next().is_some();
    require!(is_named == is_open, "is misfiled in the index of names");
    let orphans = t.cluster.orphans().filter(|orphan| JobId::from(orphan.id) == job.id);
    let orphans: usize = orphans.map(|orphan| orphan.nodes.len()).sum();
    require!(job.live.orphans as usize == orphans, "miscounts its {orphans} orphans");
    let (queued_as, class) = (job.live.queued_as.as_ref(), job.class());
    let is_right = queued_as.map(|(class, at)| (&**class, *at))
        == class.as_ref().map(|it| (it, job.position()));
    require!(is_right, "is queued as {queued_as:?}, and not as {class:?}");
    Ok(())
}

fn check_queue(t: &Tables) -> Verdict {
    let mut queued = BTreeSet::new();
    for (pool, queue) in t.jobs.queue().pools() {
        let mut classes = BTreeMap::new();
        for (user, own) in &queue.users {
            require!(!own.classes.is_empty(), "{user} waits in pool {pool} with no job");
            for (class, jobs) in &own.classes {
                require!(!jobs.is_empty(), "{user} has an empty class in pool {pool}");
                *classes.entry(class.clone()).or_default() += 1;
                queued.extend(jobs.iter().map(|at| (&**pool, &**user, class, at)));
            }
        }
        require!(classes == queue.classes, "pool {pool} miscounts its classes");
    }
    let wanted = t.jobs.iter().filter_map(|job| {
        job.live.queued_as.as_ref().map(|(class, at)| (&*job.spec.pool, &*job.user, class, at))
    });
    require!(queued == wanted.collect(), "the queue and the jobs disagree on who waits");
    Ok(())
}

fn running(t: &Tables) -> impl Iterator<Item = (&Job, &Attempt)> {
    t.jobs
        .iter()
        .flat_map(|job| job.tasks.values().filter_map(move |it| Some((job, it.running_attempt()?))))
}

fn check_nodes(t: &Tables) -> Verdict {
    let shares = running(t).flat_map(|(_, it)| it.held_shares().map(|share| (&*share.node, it.id)));
    let (shares, mut held) = (BTreeSet::from_iter(shares), BTreeSet::<(&str, AttemptId)>::new());
    let mut sessions = BTreeSet::new();
    for node in t.nodes.iter() {
        let name = &*node.name;
        require!(
            node.session().is_none_or(|it| sessions.insert(it)),
            "node {name} shares a session"
        );
        let is_orphan = |id| t.cluster.orphan(id).is_some_and(|orphan| orphan.nodes.contains(name));
        let own = Vec::from_iter(node.live.held.iter().filter(|(id, _)| !is_orphan(**id)));
        held.extend(own.iter().map(|(id, _)| (name, **id)));
        let gpus = Vec::from_iter(own.iter().flat_map(|(_, grant)| &grant.gpus));
        require!(
            BTreeSet::from_iter(&gpus).len() == gpus.len(),
            "node {name} has given a GPU twice"
        );
        let at_work = own.iter().filter(|(_, grant)| !grant.is_freed).count();
        let is_shared = at_work > 1 && own.iter().any(|(_, grant)| grant.exclusive);
        require!(!is_shared, "node {name} is shared with an exclusive job");
    }
    let odd = shares.symmetric_difference(&held).next();
    require!(odd.is_none(), "the nodes and the attempts disagree on {odd:?}");
    Ok(())
}

fn check_ranges(t: &Tables) -> Verdict {
    let active =
        t.jobs.iter().flat_map(|job| job.tasks.values()).flat_map(|it| it.active_attempt());
    let (mut queued, mut running) = (BTreeSet::new(), BTreeSet::new());
    for attempt in active {
        for (share, first) in attempt.shares.iter().zip(attempt.range()) {
            let is_new = match attempt.is_queued {
                true => queued.insert((&share.node, first, attempt.id)),
                false => running.insert((&share.node, first)),
            };
            require!(is_new, "the range from {first} has two grants");
        }
    }
    for node in t.nodes.iter() {
        for (&first, range) in &node.live.ranges {
            require!(running.contains(&(&node.name, first)), "the range from {first} is stranded");
            let is_right = range.queued.iter().all(|&id| queued.remove(&(&node.name, first, id)));
            require!(is_right && !range.queued.is_empty(), "the range from {first} is out of date");
        }
    }
    require!(queued.is_empty(), "no range has {:?}", queued.first());
    Ok(())
}

fn check_rollouts(t: &Tables) -> Verdict {
    for (node, pool) in t.nodes.iter().filter_map(|node| Some((node, t.pools.get(&node.pool)?))) {
        let name = &node.name;
        for work in [Work::Settings, Work::Reboot] {
            let has_part = node.has_part_in(work);
            require!(!has_part || pool.rollouts.contains_key(&work), "{name} is left in {work:?}");
        }
        let has_file = node.rollout.behind.is_none_or(|number| pool.earlier.contains_key(&number));
        require!(has_file, "node {name} follows a file that its pool has forgotten");
        let is_right = node.live.barred_need == rollout::barred_need(pool, node);
        require!(is_right || !node.is_connected(), "node {name} is misjudged for its mounts");
        let is_busy = node.attempts().iter().any(|&id| t.jobs.find_active(id).is_some());
        require!(!is_busy || node.step() != Some(Step::Rebooting), "{name} reboots under a job");
    }
    for (name, pool) in t.pools.iter() {
        let is_rolling = pool.rollouts.contains_key(&Work::Settings);
        require!(is_rolling != pool.earlier.is_empty(), "pool {name} has the wrong earlier files");
    }
    Ok(())
}

fn check_ledger(t: &Tables) -> Verdict {
    let mut sums = BTreeMap::<_, Held>::new();
    for (job, attempt) in running(t) {
        let grants = attempt
            .held_shares()
            .filter_map(|it| t.nodes.find(&it.node)?.live.held.get(&attempt.id));
        let sum = sums.entry((&*job.spec.pool, &*job.user)).or_default();
        *sum = grants.fold(*sum + Held::TASK, |sum, grant| sum + grant.into());
    }
    let booked =
        t.ledger.iter().filter(|(_, user, it)| !user.is_empty() && it.held != Held::default());
    let booked = BTreeMap::from_iter(booked.map(|(pool, user, usage)| ((pool, user), usage.held)));
    require!(booked == sums, "the ledger has {booked:?}, and the attempts hold {sums:?}");
    Ok(())
}
