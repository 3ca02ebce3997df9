//! `ranq why`: a job's place in the queue, and when it should start.

use super::{
    job::{self, Detail},
    rollout, wait,
};
use crate::core::{
    model::Job,
    policy::fair_share,
    tables::{PoolQueue, Tables},
};
use ranq_proto::{
    count,
    v1::{Explanation, JobState, WaitCause},
};
use ranq_spec::Duration;

/// It counts the whole queue, so it is for one job at a time.
pub fn of(t: &Tables, job: &Job) -> Explanation {
    let view = job::whole(t, job, Detail::Summary);
    let (is_queued, pool) = (view.state() == JobState::Queued, &job.spec.pool);
    let mut why = Explanation {
        job: job.id.0,
        state: view.state,
        reason: view.reason,
        wait_cause: view.wait_cause,
        ..Explanation::default()
    };
    if why.state() == JobState::Running && job.live.queued_as.is_some() {
        why.details.push(format!("Its next task: {}.", wait::of(t, job).reason));
    }
    let can_start = job.live.queued_as.is_some()
        && wait::for_ever(t, job).is_none()
        && why.wait_cause() != WaitCause::Maintenance;
    let Some(queue) = t.jobs.queue().pools().get(pool).filter(|_| can_start) else {
        let due =
            job.tasks.values().filter(|task| task.is_waiting()).map(|task| task.not_before).min();
        why.estimated_start_at =
            due.filter(|due| is_queued && *due > t.now).map(|it| it.timestamp());
        return why;
    };
    match &queue.reservation {
        Some(kept) if kept.job == job.id => {
            let nodes = count(kept.nodes.len(), "node");
            why.details.push(format!("It is next in pool {pool}, and has {nodes} kept for it."));
            let unknown = match job.progress {
                Some(_) => {
                    "What runs there has no time limit, so the start of its next task cannot be foreseen."
                }
                None => "A job in its way has no time limit, so its start cannot be foreseen.",
            };
            why.details.extend((!kept.is_certain).then(|| unknown.into()));
            why.estimated_start_at = kept.is_certain.then(|| kept.not_before.timestamp());
        }
        Some(kept) if kept.not_before > t.now => why.details.push(format!(
            "Job {} is next. A job whose `time_limit` and `grace` come to less than {} \
             may use the nodes kept for it.",
            kept.job,
            Duration::from_secs((kept.not_before - t.now).to_wire() / 1000)
        )),
        Some(kept) => why.details.push(format!("Job {} is next.", kept.job)),
        None => {}
    }
    if job.level < 0 {
        why.details
            .push(format!("Its priority of {} puts it behind other users' jobs.", job.level));
    }
    why.details.extend(rollout::remarks(t, pool));
    why.details.extend(among_users(t, job, queue));
    why
}

fn among_users(t: &Tables, job: &Job, queue: &PoolQueue) -> impl Iterator<Item = String> + use<> {
    let (user, at) = (&*job.user, job.position());
    let used = |user: &str| fair_share::recent_use(t, &job.spec.pool, user);
    let total = fair_share::total(queue.users.keys().map(|user| used(user)));
    let score =
        |user: &str| queue.users.get(user).map(|it| fair_share::score(t, used(user) / total, it));
    let (own_score, mut own, mut others) = (score(user), 0, 0);
    for (other, theirs) in &queue.users {
        let (jobs, goes_first) = (theirs.classes.values().flatten(), score(other) < own_score);
        if **other == *user {
            own += jobs.filter(|it| **it < at).count();
        } else {
            others += jobs
                .filter(|it| it.level < at.level || (it.level == at.level && goes_first))
                .count();
        }
    }
    let is_next = queue.reservation.as_ref().is_some_and(|kept| kept.job == job.id);
    let ahead = format!(
        "Ahead of it now: {} of {user}'s, and {others} of other users'.",
        count(own, "job")
    );
    let (users, share) = (queue.users.len(), 100.0 * used(user) / total);
    let turn = format!(
        "Among the {users} users who wait, {user} has {share:.0}% of the recent use; the least goes first."
    );
    [(!is_next).then_some(ahead), (users > 1).then_some(turn)].into_iter().flatten()
}
