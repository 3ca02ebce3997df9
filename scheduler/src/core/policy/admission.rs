//! Whose jobs a pool takes, and the limits that it gives those that come with none.

use crate::core::{
    model::{Caller, Refusal},
    tables::Tables,
};

/// An admin's job is admitted even if another job has submitted it, so that a chain goes on.
pub fn admits(t: &Tables, pool: &str, user: &str) -> bool {
    let listed = t.pools.get(pool).and_then(|pool| pool.spec.users.as_ref());
    listed.is_none_or(|users| {
        users.iter().any(|name| name == user) || t.users.get(user).is_some_and(|it| it.admin)
    })
}

/// Why the pool takes no job of the user's, if that is so.
pub fn objection(t: &Tables, pool: &str, user: &str) -> Option<String> {
    (!admits(t, pool, user)).then(|| {
        format!(
            "{user} may not use pool {pool}; an admin can add {user} to `users` in its file, \
             and `ranq pools` shows who may use the others"
        )
    })
}

pub fn check_user(t: &Tables, pool: &str, user: &str) -> Result<(), Refusal> {
    objection(t, pool, user).map(Refusal::Forbidden).map_or(Ok(()), Err)
}

/// For a job that enters its pool. One that has whole nodes takes memory from no other.
pub fn fill_in_defaults(t: &Tables, spec: &mut ranq_spec::Job) -> Result<(), Refusal> {
    let pool = &t.pool(&spec.pool)?.spec;
    if !spec.slurm.as_ref().is_some_and(|slurm| slurm.unlimited_time) {
        spec.time_limit = spec.time_limit.or(pool.default_time_limit);
    }
    if !spec.names_its_memory() && !spec.exclusive {
        spec.memory_per_cpu = pool.default_memory;
    }
    Ok(())
}

/// Gives a job without a time limit its pool's maximum. Only an admin may ask for more.
pub fn bound_time(t: &Tables, spec: &mut ranq_spec::Job, by: &Caller) -> Result<(), Refusal> {
    let Some(most) = t.pool(&spec.pool)?.spec.max_time_limit else { return Ok(()) };
    if *spec.time_limit.get_or_insert(most) <= most || by.admin {
        return Ok(());
    }
    Err(Refusal::Invalid(format!(
        "pool {} allows a `time_limit` of at most {most}; use `continuations`, or ask an admin for more",
        spec.pool
    )))
}
