//! Why a job waits: as a cause for programs, and in words and numbers for people.

use crate::core::{
    model::{Class, Condition, Drain, Job, JobId, Millis, Node, Shape, Work},
    policy::{
        admission, capacity,
        limits::{self, Excess},
        maintenance, reservation,
    },
    tables::Tables,
};
use ranq_proto::{
    count,
    v1::{NodeState, WaitCause},
    word,
};
use ranq_spec::{AfterMode, Duration, Fabric, Size};
use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

pub const NO_ROOM: &str =
    "the scheduler's disk has too little room; `ranq rm` old jobs, or ask an admin for more";
const BLOCKERS_LISTED: usize = 5;

pub struct Wait {
    pub cause: WaitCause,
    pub reason: String,
}

fn wait(cause: WaitCause, reason: impl Into<String>) -> Wait {
    Wait { cause, reason: reason.into() }
}

pub(super) fn retry_delay() -> Wait {
    wait(WaitCause::RetryDelay, "retrying shortly")
}

pub(super) fn in_range(node: &str) -> Wait {
    wait(WaitCause::Resources, format!("in line on {node}, behind other tasks of its job"))
}

/// For a job that has tasks left which are not running.
pub fn of(t: &Tables, job: &Job) -> Wait {
    if t.cluster.awaits_nodes() {
        let why = "the cluster was restored, and waits for its nodes to say what they run";
        return wait(WaitCause::Restore, why);
    } else if job.live.orphans > 0 {
        let why = "it was started after the backup was made, and waits for that run to end";
        return wait(WaitCause::Restore, why);
    } else if job.spec.hold {
        let who = if job.is_held_by_admin { " by an admin, whose" } else { ";" };
        return wait(WaitCause::Held, format!("held{who} `ranq release {}` lets it start", job.id));
    } else if job.is_blocked() || (!job.blockers.is_empty() && job.live.ready.is_empty()) {
        return for_other_jobs(job);
    }
    let Some((class, _)) = &job.live.queued_as else {
        let most = job.spec.most_at_once().filter(|most| job.live.running >= *most);
        let at_most =
            |most| wait(WaitCause::ParallelLimit, format!("it runs at most {most} at once"));
        return most.map_or_else(retry_delay, at_most);
    };
    if !t.store_room.admits(job) {
        return wait(WaitCause::SchedulerDisk, format!("no task can start, since {NO_ROOM}"));
    }
    let behind = |other| {
        let (user, pool) = (&job.user, &job.spec.pool);
        let why = format!("it is behind job {other}, which waits on {user}'s limit in pool {pool}");
        wait(WaitCause::UserLimit, why)
    };
    not_allowed(t, job)
        .or_else(|| unfit(t, &class.shape))
        .or_else(|| Some(over_limit(job, limits::excess(t, job, &class.shape)?)))
        .or_else(|| for_maintenance(t, job, class))
        .or_else(|| held_back_before(t, job).map(behind))
        .unwrap_or_else(|| for_nodes(t, job, class))
}

/// Set if it cannot start until an admin changes something.
pub fn for_ever(t: &Tables, job: &Job) -> Option<Wait> {
    let shape = Shape::of(&job.spec);
    let hopeless = || limits::excess(t, job, &shape).filter(Excess::is_hopeless);
    not_allowed(t, job).or_else(|| unfit(t, &shape)).or_else(|| Some(over_limit(job, hopeless()?)))
}

fn not_allowed(t: &Tables, job: &Job) -> Option<Wait> {
    let why = admission::objection(t, &job.spec.pool, &job.user)?;
    Some(wait(WaitCause::NotAllowed, format!("cannot start, since {why}")))
}

/// Set if it is windows that leave it too few nodes, or only such as are busy until too late.
fn for_maintenance(t: &Tables, job: &Job, Class { shape, longest }: &Class) -> Option<Wait> {
    t.nodes.in_pool(&shape.pool).find_map(|node| maintenance::next_window(t, node))?;
    let would_serve = |node: &&Node| match node.drain() {
        Some(Drain::Maintenance(_)) => true,
        _ if node.is_kept_out() => false,
        _ => node.is_coming_or_fit() || node.state() == NodeState::Off,
    };
    let suited = t.nodes.in_pool(&shape.pool).filter(|it| shape.suits(it) || !it.is_known());
    let (clear, closed): (Vec<_>, Vec<_>) = suited
        .filter(would_serve)
        .partition(|node| maintenance::is_clear(t, node, shape, *longest));
    let size = capacity::gang_size(t, shape);
    let has_enough = shape.pick(size, clear.iter().copied()).is_some();
    let is_coming = |node: &&Node| !matches!(node.state(), NodeState::Ready | NodeState::Off);
    let is_too_late = || {
        t.jobs.queue().reservation(&shape.pool).is_none_or(|kept| kept.job != job.id)
            && !clear.iter().any(is_coming)
            && capacity::fits_when_idle(t, shape, *longest)
            && reservation::by_waiting(t, job, shape, None).is_none()
    };
    if has_enough && !is_too_late() {
        return None;
    }
    // The window to name is the one that leaves the most time.
    let tightest = |node: &&Node| maintenance::time_left(t, node).unwrap_or(Millis::MAX);
    let mut nodes = [clear, closed].concat();
    nodes.retain(|node| !has_enough || node.state() == NodeState::Ready);
    nodes.sort_by_cached_key(|node| Reverse(tightest(node)));
    let gang = shape.pick(size, nodes.into_iter())?;
    let node = gang.into_iter().min_by_key(tightest)?;
    let (window, room) =
        (maintenance::next_window(t, node)?, tightest(&node) - job.spec.grace.into());
    let what = match longest {
        _ if window.from <= t.now => "its nodes are in",
        _ if has_enough => "its nodes may be busy until too late for it to end before",
        Some(_) => "it would not end before",
        None => "it has no `time_limit`, and so might not end before",
    };
    // A minute is left for the user to type it.
    let way_out = match room.to_wire() / 60_000 {
        _ if has_enough => ", or before if they come free in time".into(),
        minutes @ 2.. => format!(
            ", or before with `ranq update {} --time-limit {}` or less",
            job.id,
            Duration::from_secs((minutes - 1) * 60)
        ),
        _ => String::new(),
    };
    Some(wait(WaitCause::Maintenance, format!("{what} {window}; it can start after that{way_out}")))
}

pub(super) fn for_other_jobs(job: &Job) -> Wait {
    if let Some(other) = job.behind.filter(|_| job.blockers.is_empty()) {
        let why = format!("it is a singleton, and waits for job {other} of the same name to end");
        return wait(WaitCause::Dependency, why);
    }
    let describe = |(other, condition): (&JobId, &Condition)| match condition {
        Condition::Start => format!("job {other} to start"),
        Condition::End => format!("job {other} to end"),
        Condition::Each => format!("its partners in job {other} to succeed"),
        Condition::Success => format!("job {other} to succeed"),
        Condition::Failure => format!("job {other} to fail"),
    };
    let mut list = Vec::from_iter(job.blockers.iter().take(BLOCKERS_LISTED).map(describe));
    let more = job.blockers.len() - list.len();
    list.extend((more > 0).then(|| format!("and {more} more")));
    let is_one_enough = job.spec.after_mode == Some(AfterMode::Any) && list.len() > 1;
    let any = if is_one_enough { "one of: " } else { "" };
    wait(WaitCause::Dependency, format!("waiting for {any}{}", list.join(", ")))
}

fn over_limit(job: &Job, excess: Excess) -> Wait {
    let (user, pool, Excess { unit, held, needed, .. }) = (&job.user, &job.spec.pool, &excess);
    let limit = count(excess.limit, unit);
    if excess.is_hopeless() {
        let why =
            format!("needs {}, but {user}'s limit in pool {pool} is {limit}", count(*needed, unit));
        return wait(WaitCause::OverUserLimit, why);
    }
    let why =
        format!("{user} holds {held} of a limit of {limit} in pool {pool}, and it needs {needed}");
    wait(WaitCause::UserLimit, why)
}

/// An earlier job of the same user's that a limit holds, and this one with it.
fn held_back_before(t: &Tables, job: &Job) -> Option<JobId> {
    limits::of(t, job)?;
    let heads = t.jobs.queue().of_user(&job.spec.pool, &job.user)?.heads();
    let held =
        heads.filter(|(class, at)| *at < job.position() && limits::holds_back(t, job, class));
    held.map(|(_, at)| at.job).min()
}

/// Counts the nodes that could hold it by what keeps it off them.
fn for_nodes(t: &Tables, job: &Job, Class { shape, longest }: &Class) -> Wait {
    let reservation = t.jobs.queue().reservation(&shape.pool).filter(|kept| kept.job != job.id);
    let (ends_at, within) = (longest.map(|longest| t.now + longest), limits::within(t, job, shape));
    let billed = t.nodes.machines(&shape.pool).filter(|(_, machine)| machine.is_billed()).count();
    let at_most = capacity::most_on(t, &shape.pool).filter(|most| billed >= *most);
    // The counts have commas between them.
    let words = |state: NodeState, node: &Node| match state {
        NodeState::Drained => word(state),
        _ if node.drain().is_some() => format!("{} and drained", word(state)),
        _ => word(state),
    };
    let standing = |node: &Node| match (shape.state_of(node), reservation) {
        _ if !node.features.includes(shape.features) => "with too old an agent".into(),
        (NodeState::Ready | NodeState::Off, _)
            if !maintenance::is_clear(t, node, shape, *longest) =>
        {
            "too close to a window in `ranq maintenance list`".into()
        }
        (NodeState::Ready, _) if let Some(fault) = shape.storage_fault_on(node) => {
            format!("where {}", fault.detail)
        }
        (NodeState::Ready, _) if shape.awaits_mounts_on(node) => {
            "without the pool's new mounts".into()
        }
        (NodeState::Preparing, _) if node.turn_at(Work::Settings).is_some() => {
            "being changed by a rollout".into()
        }
        _ if node.turn_at(Work::Reboot).is_some() => "drained for a reboot".into(),
        (NodeState::Ready, _) if !shape.may_use(node) => {
            "passed over, since it failed there".into()
        }
        (NodeState::Ready, _) if !within.may_use(node) => {
            format!("too large for {}'s limit", job.user)
        }
        (NodeState::Ready, _) if !shape.has_room_on(node, node.grants()) => "busy".into(),
        (NodeState::Ready, Some(kept)) if !kept.admits(node, ends_at) => {
            format!("kept for job {}", kept.job)
        }
        (NodeState::Ready, _) => "free".into(),
        (state, _) if node.power.as_ref().is_some_and(|machine| machine.trouble.is_some()) => {
            format!("{} after a failure that `ranq nodes` shows", words(state, node))
        }
        (state, _) if node.drain().is_some() => words(state, node),
        (NodeState::Off, _) if node.has_barred_vm() => "left off, as revoked or failed".into(),
        (NodeState::Off, _) if let Some(most) = at_most => {
            format!("off, since only {most} may be on")
        }
        (state, _) => word(state),
    };
    let mut tally = BTreeMap::<String, usize>::new();
    for node in t.nodes.in_pool(&shape.pool).filter(|it| shape.suits_hardware(it) || !it.is_known())
    {
        *tally.entry(standing(node)).or_default() += 1;
    }
    let tally = Vec::from_iter(tally.iter().map(|(standing, nodes)| format!("{nodes} {standing}")));
    let wanted = shape.describe(capacity::gang_size(t, shape));
    wait(
        WaitCause::Resources,
        format!("waiting for {wanted} in pool {}: {}", shape.pool, tally.join(", ")),
    )
}

/// Set if the pool's nodes could not hold the job even if all were idle and well.
fn unfit(t: &Tables, shape: &Shape) -> Option<Wait> {
    let (size, pool) = (capacity::gang_size(t, shape), &shape.pool);
    let members = Vec::from_iter(t.nodes.in_pool(pool));
    let needs = format!("needs {}, but pool {pool}", shape.describe(size));
    let unswitched = members.iter().filter(|node| node.power.is_none()).count();
    if let Some(most) = capacity::most_on(t, pool).map(|it| it + unswitched).filter(|it| *it < size)
    {
        return Some(wait(WaitCause::NoSuchNodes, format!("{needs} may have only {most} on")));
    }
    let large = Vec::from_iter(members.iter().copied().filter(|node| shape.suits_hardware(node)));
    // One that has never been on is taken to be like the others.
    let is_hopeful = !large.is_empty() || !members.iter().any(|node| node.is_known());
    let unseen =
        members.iter().filter(|it| !it.is_known() && (it.power.is_none() || is_hopeful)).count();
    let would_do = |nodes: &[&Node]| {
        let is_unseen = |node: &&Node| !node.is_known() && shape.on_nodes.contains(&node.name);
        size <= unseen
            || members.iter().any(is_unseen)
            || shape.pick(size - unseen, nodes.iter().copied()).is_some()
    };
    let (suited, old): (Vec<_>, Vec<_>) =
        large.iter().partition(|it| it.features.includes(shape.features));
    if would_do(&suited) {
        return None;
    } else if !would_do(&large) {
        let has = what_pool_has(t, shape, size, &members, large.len() + unseen);
        return Some(wait(WaitCause::NoSuchNodes, format!("{needs} has {has}")));
    }
    let lacking =
        BTreeSet::from_iter(old.iter().flat_map(|it| shape.features.missing_from(it.features)));
    let why = format!(
        "{needs} has {} whose agent supports {}; an admin must upgrade the agent on {}, such as {}",
        suited.len(),
        Vec::from_iter(lacking).join(" and "),
        count(old.len(), "node"),
        old.first().map_or("", |node| &node.name),
    );
    Some(wait(WaitCause::OldAgents, why))
}

/// Completes "but pool NAME has ...". `suited` of its `members` could hold a share.
fn what_pool_has(
    t: &Tables,
    shape: &Shape,
    size: usize,
    members: &[&Node],
    suited: usize,
) -> String {
    let mut partitions = BTreeMap::<_, usize>::new();
    members
        .iter()
        .filter_map(|it| it.partition())
        .for_each(|it| *partitions.entry(it).or_default() += 1);
    let largest = partitions.into_values().max().unwrap_or(0);
    let labelled = members.iter().filter(|node| shape.has_labels(node)).count();
    let is_suited =
        |name: &str| members.iter().any(|it| it.name == name && shape.suits_hardware(it));
    let allowed = members.iter().filter(|node| shape.allows(node)).count();
    if let Some(name) = shape.on_nodes.iter().find(|name| !is_suited(name)) {
        format!("no such node named {name}")
    } else if allowed < size.min(members.len()) {
        format!("{allowed} beside those of `not_on_nodes`")
    } else if shape.fabric == Fabric::Ib && (largest < size || suited >= size) {
        format!("at most {} in any one", largest.min(size - 1))
    } else if suited == members.len() {
        let other = t.nodes.iter().next().filter(|_| members.is_empty());
        let hint = other.map(|node| format!(" (`--pool {}` has some)", node.pool));
        count(suited, "node") + &hint.unwrap_or_default()
    } else if labelled < size {
        format!("{labelled} with those labels")
    } else if shape.is_particular_about_gpus() {
        let gpus = members.iter().flat_map(|node| node.hardware.offered_gpus());
        let kinds = BTreeSet::from_iter(gpus.map(|gpu| {
            format!("{} of {}", gpu.parent.name(), Size(gpu.memory_bytes.unwrap_or(0) >> 20 << 20))
        }));
        let kinds = if kinds.is_empty() { "none".into() } else { Vec::from_iter(kinds).join(", ") };
        format!("{suited} such; its GPUs are: {kinds}")
    } else {
        let most = |of: fn(&Node) -> u64| members.iter().map(|node| of(node)).max().unwrap_or(0);
        format!(
            "{} that large; the most that a node has is {}, {} and {} of memory",
            if suited == 0 { "no node".into() } else { format!("only {}", count(suited, "node")) },
            count(most(|node| node.gpu_count().into()), "GPU"),
            count(most(|node| node.hardware.cpus.into()), "CPU"),
            Size(most(|node| node.hardware.memory_bytes) >> 20 << 20),
        )
    }
}
