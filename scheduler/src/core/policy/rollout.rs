//! Whose turn it is in a rollout, and how a turn has gone.

use crate::core::{
    model::{
        Drain, Excuse, Extension, Millis, MountNeed, Node, Pool, Rollout, Step, Time, Turn, Work,
    },
    tables::Tables,
};
use ranq_proto::v1::{NodeState, PrepState};
use ranq_spec::{Mount, mount_variable};
use std::collections::BTreeMap;

/// The install of a driver may reboot its node once or twice.
const MOST_BOOTS: u32 = 3;

pub enum Verdict {
    Next(Step),
    Passed,
    /// It completes "node NAME ...".
    Failed(String),
    /// The turn is over, and says nothing of the work.
    Void,
}

/// A failure, unless the turn has at least this excuse.
pub fn unless_excused(turn: Turn, least: Excuse, how: String) -> Verdict {
    if turn.excuse >= least { Verdict::Void } else { Verdict::Failed(how) }
}

/// `None` while the turn's step goes on.
pub fn verdict(t: &Tables, pool: &Pool, node: &Node, turn: Turn) -> Option<Verdict> {
    let limit = pool.reboot_time_limit();
    // The time for which no scheduler listened is not the node's fault.
    let spent = t.now - turn.since.max(t.started_at);
    let failed = |least, how| Some(unless_excused(turn, least, how));
    match (turn.step, node.current_prep().map(|prep| (prep.state(), &prep.detail))) {
        (Step::Waiting, _) => None,
        _ if node.revoked.is_some() => failed(Excuse::Undo, "was revoked during its turn".into()),
        (Step::Rebooting, _) => (spent >= limit).then(|| {
            let verb = if node.is_connected() { "reboot" } else { "come back" };
            Verdict::Failed(format!("did not {verb} within {limit}"))
        }),
        _ if is_leaving(node) => Some(Verdict::Void),
        // A prep may reboot its node. It may also cut it off, and must not go on to the next.
        _ if !node.is_connected() => (t.now - node.live.last_heard >= limit)
            .then(|| Verdict::Failed(format!("was lost, and did not come back within {limit}"))),
        _ if turn.boots > MOST_BOOTS => failed(
            Excuse::Undo,
            format!("rebooted {} times during its prep and checks", turn.boots),
        ),
        (_, Some((PrepState::Failed, detail))) => {
            failed(Excuse::Prep, format!("is unhealthy: {detail}"))
        }
        (Step::Preparing, Some((PrepState::Passed, _))) => Some(Verdict::Next(Step::Checking)),
        (Step::Checking, Some((PrepState::Running, _))) => Some(Verdict::Next(Step::Preparing)),
        (Step::Preparing, _) | (_, None) => None,
        (Step::Checking, _) => match node.is_fit() {
            Some(true) => Some(Verdict::Passed),
            Some(false) => {
                let faults = Vec::from_iter(node.faults().map(|fault| &*fault.detail));
                failed(Excuse::Checks, format!("is unhealthy: {}", faults.join("; ")))
            }
            None => {
                let longest = pool.spec.checks.iter().map(|it| Millis::from(it.time_limit)).max();
                let limit = limit + longest.unwrap_or(Millis::ZERO);
                failed(Excuse::Checks, format!("did not finish its checks within {limit}"))
                    .filter(|_| spent >= limit)
            }
        },
    }
}

/// The cloud is taking it back, or its pool is switching it off.
fn is_leaving(node: &Node) -> bool {
    node.eviction().is_some() || node.power.as_ref().is_some_and(|machine| !machine.is_serving())
}

/// A lower limit counts, or the prep would first meet it at every node's next boot.
pub fn changes_prep(old: &ranq_spec::Pool, new: &ranq_spec::Pool) -> bool {
    let is_lower = new.prep_time_limit < old.prep_time_limit || new.prep_retries < old.prep_retries;
    old.prep != new.prep || (new.prep.is_some() && is_lower)
}

/// Whether the work could harm a running job, or has a check that needs the GPUs to itself.
pub fn needs_idle(pool: &Pool, node: &Node, work: Work) -> bool {
    let (old, new) = (pool.file_of(node), &pool.spec);
    work == Work::Reboot
        || changes_prep(old, new)
        || (old.roce, &old.ports) != (new.roce, &new.ports)
        || new.checks.iter().any(|check| check.is_only_before_jobs() && !old.checks.contains(check))
}

pub fn may_begin(pool: &Pool, node: &Node, work: Work) -> bool {
    let is_moving_files = work == Work::Reboot && node.live.is_transferring;
    !needs_idle(pool, node, work) || (node.live.held.is_empty() && !is_moving_files)
}

fn is_unfit(node: &Node) -> bool {
    node.is_fit() == Some(false) || node.set_aside.is_some()
}

/// For a turn that begins now.
pub fn excuse(node: &Node) -> Excuse {
    match node.current_prep().map(|prep| prep.state()) {
        Some(PrepState::Failed) => Excuse::Prep,
        _ if is_unfit(node) => Excuse::Checks,
        _ => Excuse::None,
    }
}

/// Where a node that is due for the work stands. The best comes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Standing {
    InService,
    /// It is starting, or lost within its lease, or has a turn at other work.
    Awaited,
    Drained,
    Unfit,
    Gone,
}

fn standing(node: &Node, work: Work) -> Standing {
    let prep = node.current_prep().map(|prep| prep.state());
    match work {
        _ if node.rollout.turn.is_some_and(|turn| turn.work != work) => Standing::Awaited,
        _ if is_leaving(node) || node.state() == NodeState::Off => Standing::Gone,
        _ if node.revoked.is_some() => Standing::Gone,
        _ if !node.is_connected() && node.live.extension == Extension::Over => Standing::Gone,
        _ if !node.is_connected() || prep.is_none_or(|it| it == PrepState::Running) => {
            Standing::Awaited
        }
        // Its agent has been started without the command since.
        Work::Reboot if !node.can_reboot => Standing::Gone,
        // An admin has asked for this very node, however it is.
        Work::Reboot => Standing::InService,
        Work::Settings if is_unfit(node) => Standing::Unfit,
        Work::Settings if node.is_fit().is_none() => Standing::Awaited,
        Work::Settings if matches!(node.drain(), Some(Drain::SwitchingOff(_))) => Standing::Gone,
        Work::Settings if node.unverified.is_some() => Standing::Drained,
        // A window is when drivers are upgraded, and its nodes are expected back.
        Work::Settings if !matches!(node.drain(), None | Some(Drain::Maintenance(_))) => {
            Standing::Drained
        }
        Work::Settings => Standing::InService,
    }
}

/// What a rollout is to do now. Each list has names of nodes.
#[derive(Default)]
pub struct Plan {
    pub begin: Vec<String>,
    /// They take no more jobs, and begin when they are idle.
    pub wait: Vec<String>,
    /// They were waiting, and take jobs again.
    pub release: Vec<String>,
    /// They are out of service, so they get the settings with no turn, and prove nothing.
    pub give: Vec<String>,
    pub is_over: bool,
}

pub fn plan(t: &Tables, pool: &Pool, work: Work, rollout: &Rollout) -> Plan {
    let members = Vec::from_iter(t.nodes.in_pool(&pool.spec.name));
    let is_waiting = |node: &Node| node.turn_at(work).is_some_and(|it| it.step == Step::Waiting);
    let at_work = members.iter().filter(|it| it.turn_at(work).is_some() && !is_waiting(it)).count();
    let due = members.iter().copied().filter(|node| node.is_due_for(work));
    let due = due.filter(|node| node.turn_at(work).is_none() || is_waiting(node));
    // A pool that is drained as a whole still goes in batches, and stops at a failure.
    let is_all_drained = members.iter().all(|node| node.drained.is_some());
    let due = Vec::from_iter(due.map(|node| match standing(node, work) {
        Standing::Drained if is_all_drained => (Standing::InService, node),
        standing => (standing, node),
    }));
    let best = due.iter().map(|(standing, _)| *standing).min();
    let mut plan = Plan::default();

    let mut next = Vec::new();
    if rollout.is_stopped() {
        let is_mended = |name: &String| match (t.nodes.find(name), work) {
            (None, _) => work == Work::Settings,
            (Some(node), _) if node.revoked.is_some() => work == Work::Settings,
            (Some(node), Work::Reboot) if node.rollout.has_missed_reboot => false,
            (Some(node), _) => node.is_fit() == Some(true),
        };
        plan.is_over = due.is_empty() && at_work == 0 && rollout.failed.keys().all(is_mended);
    } else {
        // Nodes that are out of service try the settings only if no other can.
        let tries = match best {
            Some(out @ (Standing::Drained | Standing::Unfit)) if !rollout.is_proven => out,
            _ => Standing::InService,
        };
        next.extend(due.iter().filter(|(standing, _)| *standing == tries).map(|(_, node)| *node));
        let is_out = |(standing, node): &&(Standing, &Node)| {
            matches!(standing, Standing::Drained | Standing::Unfit) && may_begin(pool, node, work)
        };
        let out = due.iter().filter(|_| rollout.is_proven).filter(is_out);
        plan.give.extend(out.map(|(_, node)| node.name.clone()));
        // If every node is away, it may be the scheduler that is cut off.
        let may_leave_the_rest = (rollout.is_proven || work == Work::Reboot)
            && members.iter().any(|node| node.is_connected());
        plan.is_over =
            at_work == 0 && best.is_none_or(|best| best > Standing::Awaited && may_leave_the_rest);
    }

    let most = if rollout.is_proven { pool.batch(members.len()) } else { 1 };
    let room = most.saturating_sub(at_work);
    if room > 0 {
        next.sort_by_cached_key(|node| {
            let free_at = node.grants().map(|grant| grant.ends_at.unwrap_or(Time::MAX)).max();
            let held = node.live.held.len();
            (!may_begin(pool, node, work), !is_waiting(node), is_unfit(node), free_at, held)
        });
    }
    next.truncate(room);
    let chosen = BTreeMap::from_iter(next.iter().map(|node| (&node.name, *node)));
    for (name, node) in &chosen {
        if may_begin(pool, node, work) {
            plan.begin.push((*name).clone());
        } else if !is_waiting(node) {
            plan.wait.push((*name).clone());
        }
    }
    // One that is away for a moment, as after a restart, keeps its place unless another takes it.
    let mut spare = if rollout.is_stopped() { 0 } else { room - chosen.len() };
    for (standing, node) in due.iter().filter(|(_, node)| is_waiting(node)) {
        if *standing == Standing::Awaited && spare > 0 {
            spare -= 1;
        } else if !chosen.contains_key(&node.name) {
            plan.release.push(node.name.clone());
        }
    }
    plan
}

/// For a job that is submitted now.
pub fn mount_need(pool: &Pool, job: &ranq_spec::Job) -> Option<MountNeed> {
    let mut new = pool.earlier.values().flat_map(|old| pool.mounts_since(old)).peekable();
    new.peek()?;
    let text = serde_json::json!(job).to_string();
    let is_named = new.any(|name| text.contains(&mount_variable(name)));
    Some(if is_named { MountNeed::Certain } else { MountNeed::Possible })
}

/// The least need for which a job keeps off the node.
pub fn barred_need(pool: &Pool, node: &Node) -> Option<MountNeed> {
    pool.mounts_since(pool.file_of(node)).next()?;
    let is_stopped = pool.rollouts.get(&Work::Settings).is_some_and(Rollout::is_stopped);
    Some(if is_stopped { MountNeed::Certain } else { MountNeed::Possible })
}

/// The same for a VM that may be off. While the rollout goes on, any VM is to get the mounts.
pub fn lasting_barred_need(pool: &Pool, node: &Node) -> Option<MountNeed> {
    let rollout = pool.rollouts.get(&Work::Settings).filter(|rollout| rollout.is_stopped())?;
    // A new VM starts with the first file, and one that has failed would most likely fail again.
    let has_failed = rollout.failed.contains_key(&node.name) && node.is_fit() != Some(true);
    let first_file = pool.earlier.values().next().filter(|_| node.boot_id.is_empty() || has_failed);
    pool.mounts_since(first_file.unwrap_or(pool.file_of(node))).next().map(|_| MountNeed::Certain)
}

/// The pool's mounts for a job on these nodes. A change counts only once all of them have it.
pub fn mounts_on<'a>(
    pool: &Pool,
    nodes: impl Iterator<Item = &'a Node>,
) -> BTreeMap<String, Mount> {
    let mut mounts = pool.spec.mounts.clone();
    // Each node of a gang that reconnects would otherwise look at all the others.
    if pool.earlier.is_empty() {
        return mounts;
    }
    for old in nodes.filter(|node| node.rollout.behind.is_some()).map(|node| pool.file_of(node)) {
        let removed = old.mounts.keys().filter(|name| !pool.spec.mounts.contains_key(*name));
        for name in pool.mounts_since(old).chain(removed.map(String::as_str)) {
            match old.mounts.get(name) {
                Some(mount) => mounts.insert(name.into(), mount.clone()),
                None => mounts.remove(name),
            };
        }
    }
    mounts
}
