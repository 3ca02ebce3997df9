//! Takes new settings or a reboot through a pool: one node first, and then a batch at a time.

use super::{for_each, health};
use crate::core::{
    Core,
    model::{
        Checked, Excuse, Impossible, Node, NodeRollout, Pool, Refusal, Rollout, Step, Turn, Work,
    },
    policy::rollout::{self, Verdict},
    tables::Tables,
    view,
};
use ranq_proto::{
    count,
    v1::{Event, EventKind, PrepState, RebootOrder, to_agent::Body},
};
use std::collections::BTreeSet;

fn missing(pool: &str) -> Impossible {
    Impossible(format!("there is no pool {pool}, or it has no such rollout"))
}

fn get_pool<'a>(t: &'a Tables, name: &str) -> Checked<&'a Pool> {
    t.pools.get(name).ok_or_else(|| missing(name))
}

pub(super) fn edit_pool<'a>(t: &'a mut Tables, name: &str) -> Checked<&'a mut Pool> {
    t.pools.edit(name).ok_or_else(|| missing(name))
}

fn edit_rollout<'a>(t: &'a mut Tables, pool: &str, work: Work) -> Checked<&'a mut Rollout> {
    edit_pool(t, pool)?.rollouts.get_mut(&work).ok_or_else(|| missing(pool))
}

/// `what` completes "the rollout in pool NAME ...".
pub(super) fn tell(core: &mut Core, (pool, work): (&str, Work), kind: EventKind, what: &str) {
    let text = format!("the {} in pool {pool} {what}", view::rollout::noun(work));
    core.outbox.log(text.clone());
    core.outbox.record(
        kind,
        Event { text, pool: pool.into(), ..Event::default() },
        core.tables.now,
    );
}

/// Call it when the pool's file has replaced `old`. The nodes keep that until their turn.
pub(super) fn follow_file(core: &mut Core, name: &str, old: ranq_spec::Pool) -> Checked {
    let (t, work) = (&mut core.tables, Work::Settings);
    let now = t.now;
    if get_pool(t, name)?.spec.has_node_settings_of(&old) {
        return Ok(());
    }
    let has_nodes = t.nodes.in_pool(name).any(|node| !node.boot_id.is_empty());
    let pool = edit_pool(t, name)?;
    let number = pool.earlier.keys().next_back().map_or(0, |last| last + 1);
    pool.earlier.insert(number, old);
    // The oldest file is the last that reached every node, so going back to it needs no trial.
    let is_undo =
        pool.earlier.values().next().is_some_and(|it| it.has_node_settings_of(&pool.spec));
    let started = Rollout { started_at: now, is_proven: is_undo, ..Rollout::default() };
    let failed = pool.rollouts.insert(work, started).unwrap_or_default().failed;
    let alike = pool.earlier.iter().filter(|(_, file)| file.has_node_settings_of(&pool.spec));
    let alike = BTreeSet::from_iter(alike.map(|(number, _)| *number));

    // These are out of service for the last file's sake, so trying this one on them costs nothing.
    let mut spent = Vec::from_iter(failed.into_keys());
    let members = t.nodes.names_where(|node| node.pool == name);
    for member in &members {
        let part = &mut t.nodes.edit(member)?.rollout;
        part.behind = Some(part.behind.unwrap_or(number)).filter(|it| !alike.contains(it));
        if part.turn.take_if(|turn| turn.work == work).is_some_and(|it| it.step != Step::Waiting) {
            spent.push(member.clone());
        }
    }
    spent.retain(|it| t.nodes.find(it).is_some_and(|node| node.pool == name));
    if !has_nodes {
        return clear(core, name, work).map(drop);
    }
    tell(core, (name, work), EventKind::RolloutStarted, "has started");
    let (t, pool) = (&core.tables, get_pool(&core.tables, name)?);
    let may_try = |node: &Node| {
        node.is_connected() && node.rollout.turn.is_none() && rollout::may_begin(pool, node, work)
    };
    let (able, others): (Vec<_>, Vec<_>) =
        spent.iter().partition(|it| t.nodes.find(it).is_some_and(may_try));
    if is_undo {
        // One that the change has broken for good must not keep the others from going back.
        able.into_iter().try_for_each(|node| begin(core, node, work, Excuse::Undo))?;
        others.into_iter().try_for_each(|node| give(core, node))?;
    } else if let Some(first) = able.first() {
        begin(core, first, work, Excuse::None)?;
    }
    forget_unused_files(&mut core.tables, name)
}

fn forget_unused_files(t: &mut Tables, name: &str) -> Checked {
    let mut used = BTreeSet::from_iter(t.nodes.in_pool(name).filter_map(|it| it.rollout.behind));
    let earlier = &mut edit_pool(t, name)?.earlier;
    used.extend(earlier.keys().next());
    earlier.retain(|number, _| used.contains(number));
    Ok(())
}

/// Moves the node to its pool's present file, without telling it.
fn catch_up(t: &mut Tables, name: &str) -> Checked {
    let node = t.nodes.get(name)?;
    let pool = get_pool(t, &node.pool)?;
    let has_failed = node.current_prep().is_some_and(|it| it.state() == PrepState::Failed);
    let runs_prep = rollout::changes_prep(pool.file_of(node), &pool.spec) || has_failed;
    let node = t.nodes.edit(name)?;
    node.rollout.behind = None;
    node.repreps += u64::from(runs_prep);
    Ok(())
}

fn give(core: &mut Core, name: &str) -> Checked {
    catch_up(&mut core.tables, name)?;
    health::send_pool_settings(core, name)
}

fn begin(core: &mut Core, name: &str, work: Work, excuse: Excuse) -> Checked {
    let t = &mut core.tables;
    let node = t.nodes.get(name)?;
    let is_idle = rollout::needs_idle(get_pool(t, &node.pool)?, node, work);
    let step = if work == Work::Reboot { Step::Rebooting } else { Step::Preparing };
    let (turn, node) = (Turn { work, step, since: t.now, excuse, boots: 0 }, t.nodes.edit(name)?);
    node.rollout.turn = Some(turn);
    node.rollout.tries_job_checks |= is_idle && work == Work::Settings;
    match work {
        Work::Settings => give(core, name),
        Work::Reboot => order_reboot(core, name),
    }
}

/// It is repeated on each connection, until the node has another boot id.
pub(super) fn order_reboot(core: &mut Core, name: &str) -> Checked {
    let node = core.tables.nodes.get(name)?;
    // After a restore, a node may have taken jobs since it was told to reboot.
    if let Some(Turn { step: Step::Rebooting, since, .. }) = node.rollout.turn
        && node.live.held.is_empty()
    {
        let order = RebootOrder { boot_id: node.boot_id.clone(), given_at_unix_ms: since.0 };
        core.outbox.send(node, Body::Reboot(order));
    }
    Ok(())
}

/// Call it when a node connects in another boot than its last, before its settings are sent.
pub(super) fn note_boot(t: &mut Tables, name: &str, is_first: bool) -> Checked {
    let (now, node) = (t.now, t.nodes.edit(name)?);
    node.rollout.is_reboot_due = false;
    (node.rollout.has_missed_reboot, node.rollout.is_reboot_overdue) = (false, false);
    match &mut node.rollout.turn {
        Some(turn) if turn.step == Step::Rebooting => {
            (turn.step, turn.since, node.rollout.tries_job_checks) = (Step::Preparing, now, true)
        }
        Some(turn) if turn.step != Step::Waiting => turn.boots += 1,
        turn => *turn = None,
    }
    choose_file(t, name, is_first)
}

/// For a node that is about to run a prep from the start.
fn choose_file(t: &mut Tables, name: &str, is_first: bool) -> Checked {
    let node = t.nodes.edit(name)?;
    let Some(pool) = t.pools.get(&node.pool) else { return Ok(()) };
    match pool.rollouts.get(&Work::Settings) {
        // It runs a prep now in any case, and need not run two.
        Some(rollout) if rollout.is_proven && !rollout.is_stopped() => return catch_up(t, name),
        Some(_) if is_first => node.rollout.behind = pool.earlier.keys().next().copied(),
        _ => {}
    }
    Ok(())
}

/// Call it when a node has changed its pool, before its settings are sent.
pub(super) fn note_move(t: &mut Tables, name: &str) -> Checked {
    let part = &mut t.nodes.edit(name)?.rollout;
    let NodeRollout { trials, has_missed_reboot, is_reboot_overdue, .. } = *part;
    *part = NodeRollout { trials, has_missed_reboot, is_reboot_overdue, ..NodeRollout::default() };
    choose_file(t, name, true)
}

/// Call it before a node is removed or replaced. The work may be what has killed it.
pub(super) fn note_exit(core: &mut Core, name: &str, how: &str) -> Checked {
    let turn = core.tables.nodes.find(name).and_then(|node| node.rollout.turn);
    let Some(turn) = turn.filter(|turn| turn.step != Step::Waiting) else { return Ok(()) };
    let verdict = rollout::unless_excused(turn, Excuse::Undo, format!("{how} during its turn"));
    carry_out(core, name, turn.work, verdict)
}

/// It comes before placement, so that a node which has just become idle is not filled again.
pub(super) fn advance_all(core: &mut Core) {
    let t = &core.tables;
    if t.cluster.awaits_nodes() {
        return;
    }
    let of_pool = |(name, pool): (&String, &Pool)| {
        Vec::from_iter(pool.rollouts.keys().map(|work| (name.clone(), *work)))
    };
    let all = Vec::from_iter(t.pools.iter().flat_map(of_pool));
    for_each(core, all, |core, (pool, work)| advance(core, &pool, work));
    let t = &core.tables;
    let tried = t.nodes.touched().filter(|node| has_passed_job_checks(t, node));
    for_each(core, Vec::from_iter(tried.map(|node| node.name.clone())), |core, name| {
        core.tables.nodes.edit(&name)?.rollout.tries_job_checks = false;
        health::send_pool_settings(core, &name)
    });
}

fn has_passed_job_checks(t: &Tables, node: &Node) -> bool {
    let is_failing = |pool: &Pool| {
        let mut checks = pool.file_of(node).checks.iter().filter(|it| it.is_only_before_jobs());
        checks.any(|it| node.faults().any(|fault| fault.check == format!("script:{}", it.name)))
    };
    node.rollout.tries_job_checks
        && node.rollout.turn.is_none()
        && node.is_fit().is_some()
        && node.current_prep().is_some_and(|prep| prep.state() == PrepState::Passed)
        && !t.pools.get(&node.pool).is_some_and(is_failing)
}

fn advance(core: &mut Core, name: &str, work: Work) -> Checked {
    judge_turns(core, name, work)?;
    let (t, pool) = (&core.tables, get_pool(&core.tables, name)?);
    let plan = rollout::plan(t, pool, work, pool.rollouts.get(&work).ok_or_else(|| missing(name))?);
    let waiting = Turn { work, step: Step::Waiting, since: t.now, excuse: Excuse::None, boots: 0 };
    for (nodes, turn) in [(&plan.release, None), (&plan.wait, Some(waiting))] {
        for node in nodes {
            core.tables.nodes.edit(node)?.rollout.turn = turn;
        }
    }
    plan.give.iter().try_for_each(|node| give(core, node))?;
    for node in &plan.begin {
        begin(core, node, work, rollout::excuse(core.tables.nodes.get(node)?))?;
    }
    // Where the prep stays as it is, the checks follow at once.
    if !plan.begin.is_empty() {
        judge_turns(core, name, work)?;
    }
    if plan.is_over {
        let what = match (clear(core, name, work)?, work) {
            (left @ 1.., Work::Reboot) => {
                format!("has finished, without {} that had gone away", count(left, "node"))
            }
            _ => "has finished".into(),
        };
        tell(core, (name, work), EventKind::RolloutFinished, &what);
    }
    Ok(())
}

fn judge_turns(core: &mut Core, name: &str, work: Work) -> Checked {
    let (t, pool) = (&core.tables, get_pool(&core.tables, name)?);
    let judge = |node: &Node| {
        Some((node.name.clone(), rollout::verdict(t, pool, node, node.turn_at(work)?)?))
    };
    let verdicts = Vec::from_iter(t.nodes.in_pool(name).filter_map(judge));
    for (name, verdict) in verdicts {
        // Only the time limit ends this step here.
        let node = core.tables.nodes.edit(&name)?;
        node.rollout.is_reboot_overdue |= node.step() == Some(Step::Rebooting);
        carry_out(core, &name, work, verdict)?;
    }
    Ok(())
}

pub(super) fn carry_out(core: &mut Core, name: &str, work: Work, verdict: Verdict) -> Checked {
    let (now, node) = (core.tables.now, core.tables.nodes.edit(name)?);
    let (pool, part) = (node.pool.clone(), &mut node.rollout);
    if let Verdict::Next(step) = verdict {
        part.turn = part.turn.map(|turn| Turn { step, since: now, ..turn });
        // A new prep may break an old check, so no earlier result counts.
        part.trials += u64::from(step == Step::Checking);
        return health::send_pool_settings(core, name);
    }
    part.has_missed_reboot |= part.turn.take().is_some_and(|turn| turn.step == Step::Rebooting);
    part.is_reboot_due &= work != Work::Reboot;
    health::send_pool_settings(core, name)?;
    let rollout = edit_rollout(&mut core.tables, &pool, work)?;
    let Verdict::Failed(how) = verdict else {
        rollout.turns_done += 1;
        rollout.is_proven |= matches!(verdict, Verdict::Passed);
        return Ok(());
    };
    let is_first = !rollout.is_stopped();
    rollout.failed.insert(name.into(), how.clone());
    if is_first {
        let what = format!("has stopped, since node {name} {how}");
        tell(core, (&pool, work), EventKind::RolloutStopped, &what);
        review_mounts(&mut core.tables, &pool)?;
    }
    Ok(())
}

/// Which jobs keep off the nodes that lack a new mount depends on whether it is still coming.
fn review_mounts(t: &mut Tables, pool: &str) -> Checked {
    for name in t.nodes.names_where(|it| it.pool == pool && it.live.barred_need.is_some()) {
        let need = rollout::barred_need(get_pool(t, pool)?, t.nodes.get(&name)?);
        t.nodes.edit_live(&name)?.barred_need = need;
    }
    Ok(())
}

/// Ends the rollout. The nodes that were still due get the settings now, or are not rebooted.
/// Returns how many those are.
pub(super) fn clear(core: &mut Core, pool: &str, work: Work) -> Checked<usize> {
    let left = core.tables.nodes.names_where(|it| it.pool == pool && it.has_part_in(work));
    for name in &left {
        let part = &mut core.tables.nodes.edit(name)?.rollout;
        part.turn.take_if(|turn| turn.work == work);
        match work {
            Work::Settings => give(core, name)?,
            Work::Reboot => part.is_reboot_due = false,
        }
    }
    let pool = edit_pool(&mut core.tables, pool)?;
    pool.rollouts.remove(&work);
    pool.earlier.retain(|_, _| work != Work::Settings);
    Ok(left.len())
}

/// Every node that lacks the pool's settings gets them, with no trial.
pub fn on_roll_out_at_once(core: &mut Core, pool: &str) -> Result<(), Refusal> {
    if core.tables.pool(pool)?.rollouts.contains_key(&Work::Settings) {
        clear(core, pool, Work::Settings)?;
        let what = "has finished, since an admin gave it to all nodes at once";
        tell(core, (pool, Work::Settings), EventKind::RolloutFinished, what);
    }
    Ok(())
}

/// The nodes that failed stay as they are, and no longer hold the others back.
pub fn on_resume_rollouts(core: &mut Core, pool: &str) -> Result<(), Refusal> {
    let stopped = core.tables.pool(pool)?.rollouts.iter().filter(|(_, it)| it.is_stopped());
    let stopped = Vec::from_iter(stopped.map(|(work, _)| *work));
    if stopped.is_empty() {
        return Err(Refusal::Invalid(format!(
            "no rollout or reboot has stopped in pool {pool}; `ranq node resume` undoes a drain"
        )));
    }
    for work in stopped {
        let rollout = edit_rollout(&mut core.tables, pool, work)?;
        rollout.turns_done += std::mem::take(&mut rollout.failed).len() as u32;
        tell(core, (pool, work), EventKind::RolloutStarted, "goes on");
    }
    review_mounts(&mut core.tables, pool)?;
    advance_all(core);
    Ok(())
}
