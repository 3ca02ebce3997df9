//! Users, tokens, pools, storage, secrets and usage.

use crate::core::{
    model::{Caller, Pool, Secret, Storage, StoredToken, Time, TokenGrant, Usage, User, Work},
    policy::{admission, limits},
    tables::Tables,
};
use ranq_proto::v1::{self, NodeState};
use std::collections::BTreeMap;

pub fn user(name: &str, user: &User) -> v1::User {
    v1::User { name: name.to_owned(), admin: user.admin, account: user.account.name.clone() }
}

pub fn tokens(t: &Tables) -> Vec<v1::Token> {
    let mut tokens = Vec::from_iter(t.tokens.iter());
    tokens.sort_by_key(|(_, token)| token.created_at);
    let view = |(hash, token): (&String, &StoredToken)| {
        let (pool, user) = match token.grant.clone() {
            TokenGrant::Join { pool } => (Some(pool), None),
            TokenGrant::Login { user } => (None, Some(user)),
        };
        v1::Token {
            id: StoredToken::id(hash).to_owned(),
            pool,
            user,
            created_at: Some(token.created_at.timestamp()),
            expires_at: token.expires_at.map(Time::timestamp),
            created_by: token.created_by.clone(),
            last_used_at: token.last_used_at.map(Time::timestamp),
        }
    };
    tokens.into_iter().map(view).collect()
}

fn for_admin(caller: &Caller, spec: &impl serde::Serialize) -> String {
    if caller.admin { serde_json::json!(spec).to_string() } else { String::new() }
}

pub fn pool(t: &Tables, pool: &Pool, caller: &Caller) -> v1::Pool {
    let (spec, members) = (&pool.spec, t.nodes.in_pool(&pool.spec.name));
    v1::Pool {
        name: spec.name.clone(),
        node_count: members.clone().count() as u32,
        nodes_ready: members.filter(|node| node.state() == NodeState::Ready).count() as u32,
        size: pool.size,
        mounts: spec.mounts.iter().map(|(name, mount)| (name.clone(), mount.to_string())).collect(),
        spec: for_admin(caller, spec),
        default_time_limit_ms: spec.default_time_limit.map(ranq_spec::Duration::millis),
        max_time_limit_ms: spec.max_time_limit.map(ranq_spec::Duration::millis),
        default_memory_bytes: spec.default_memory.map(|size| size.0),
        is_restricted: spec.users.is_some(),
        users: spec.users.clone().unwrap_or_default(),
        refuses_caller: !admission::admits(t, &spec.name, &caller.name),
        rollout: super::rollout::whole(t, pool, Work::Settings),
        reboot: super::rollout::whole(t, pool, Work::Reboot),
    }
}

pub fn storage(storage: &Storage, caller: &Caller) -> v1::NamedStorage {
    v1::NamedStorage {
        name: storage.spec.name.clone(),
        read_only: storage.spec.read_only,
        has_key: storage.key.is_some(),
        spec: for_admin(caller, &storage.spec),
        folder: match &storage.spec.source {
            ranq_spec::Source::Folder(path) => Some(path.clone()),
            _ => None,
        },
    }
}

pub fn secrets(t: &Tables, caller: &Caller) -> Vec<v1::Secret> {
    let view = |(key, secret): (&String, &Secret)| {
        let (owner, name) = key.split_once('/')?;
        (caller.admin || owner.is_empty() || owner == caller.name).then(|| v1::Secret {
            name: name.into(),
            user: (!owner.is_empty()).then(|| owner.into()),
            set_at: Some(secret.set_at.timestamp()),
        })
    };
    t.secrets.iter().filter_map(view).collect()
}

pub fn usage(t: &Tables, caller: &Caller, (first, last): (Time, Time)) -> Vec<v1::Usage> {
    let view = |(pool, user, usage): (&str, &str, &Usage)| {
        let hours = usage.between(first, last).filter(|_| caller.admin || user == caller.name)?;
        Some(v1::Usage {
            pool: pool.into(),
            user: (!user.is_empty()).then(|| user.into()),
            gpu_hours: hours.gpus,
            cpu_hours: hours.cpus,
            node_hours: hours.nodes,
        })
    };
    t.ledger.iter().filter_map(view).collect()
}

/// It gives sums and names no job, so any user may see all of it.
pub fn current_use(t: &Tables) -> Vec<v1::CurrentUse> {
    let mut all = BTreeMap::<_, v1::CurrentUse>::new();
    for (pool, user, usage) in
        t.ledger.iter().filter(|(_, user, it)| !user.is_empty() && it.held.tasks > 0)
    {
        let (own, held) = (all.entry((pool, user)).or_default(), usage.held);
        [own.gpus_held, own.cpus_held, own.tasks_running] =
            [held.gpus, held.cpus, held.tasks].map(|count| count.max(0) as u64);
    }
    for (pool, queue) in t.jobs.queue().pools() {
        let mut gpus_of = BTreeMap::new();
        for (user, waiting) in &queue.users {
            let own = all.entry((pool, user)).or_default();
            for (class, jobs) in &waiting.classes {
                let shape = &class.shape;
                let gpus = *gpus_of.entry(shape).or_insert_with(|| limits::needs(t, shape).gpus);
                let jobs = jobs.iter().filter_map(|at| t.jobs.find(at.job));
                let tasks: u64 = jobs.map(|job| u64::from(job.waiting_tasks())).sum();
                own.tasks_queued += tasks;
                own.gpus_queued =
                    own.gpus_queued.saturating_add(tasks.saturating_mul(gpus.max(0) as u64));
            }
        }
    }
    let named = |((pool, user), own): ((&str, &str), _)| v1::CurrentUse {
        pool: pool.into(),
        user: user.into(),
        ..own
    };
    all.into_iter().map(named).collect()
}
