//! Runs `ranq pool verify` on new nodes. That is a child process and an ordinary client, with a
//! token that lasts for one run. It tells the core its results itself.

use crate::{
    child::run_to_end,
    core::{
        Core,
        model::{Act, Caller, Millis, TokenGrant, Unverified},
        policy::verification,
        reactor,
    },
    services::Services,
};
use anyhow::{Context, Result};
use futures_util::{StreamExt, stream::FuturesUnordered};
use nix::sys::{prctl::set_pdeathsig, signal::Signal};
use ranq_proto::{Profile, Token, TokenKind, count, random_hex, v1::EventKind};
use ranq_spec::{Duration, to_yaml};
use std::{
    collections::BTreeSet,
    io::Write,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
};
use tokio::process::Command;

const POOLS_AT_ONCE: usize = 4;
/// `dcgmi diag` alone may take four hours.
const TIME_LIMIT: Duration = Duration::from_secs(6 * 3600);
/// Of the names of the tests' jobs, which tells them from those of an admin's own run.
const JOB_PREFIX: &str = "verify-new";
/// No user can have this name.
const SCHEDULER: &str = "the scheduler";

struct Run {
    pool: String,
    /// Each with how it stood at the start.
    nodes: Vec<(String, Option<Unverified>)>,
}

/// Never returns. `own` is where this scheduler listens.
pub async fn keep_verifying(services: &Services, own: SocketAddr) {
    // A run ends with the scheduler that started it.
    let end_old_runs = services.engine.tell(|state| {
        revoke_own_tokens(&mut state.core);
        cancel_leftovers(&mut state.core, None);
    });
    end_old_runs.await;
    let (mut running, mut busy) = (FuturesUnordered::new(), BTreeSet::new());
    loop {
        tokio::select! {
            Some(pool) = running.next() => drop(busy.remove(&pool)),
            () = tokio::time::sleep(std::time::Duration::from_secs(1)) => {}
        }
        let due = services.engine.call(|state| Ok(due_runs(&state.core))).await;
        for run in due.unwrap_or_default() {
            if busy.len() < POOLS_AT_ONCE && busy.insert(run.pool.clone()) {
                running.push(verify(services, own, run));
            }
        }
    }
}

fn due_runs(core: &Core) -> Vec<Run> {
    let runs = verification::due(core.tables()).into_iter().map(|(pool, nodes)| Run {
        pool: pool.into(),
        nodes: nodes.iter().map(|node| (node.name.clone(), node.unverified.clone())).collect(),
    });
    runs.collect()
}

/// Returns the pool's name, once every node of the run has some result.
async fn verify(services: &Services, own: SocketAddr, run: Run) -> String {
    tracing::info!("verifying {} of pool {}", count(run.nodes.len(), "new node"), run.pool);
    let why = match run_client(services, own, &run).await {
        Ok(failure) => format!("it {}", failure.unwrap_or("left this node out".into())),
        Err(error) => format!("it could not be run: {error:#}"),
    };
    let pool = run.pool.clone();
    let settle = services.engine.call(move |state| {
        cancel_leftovers(&mut state.core, Some(&run.pool));
        for (name, before) in &run.nodes {
            if state.tables().nodes.find(name).is_some_and(|node| node.unverified == *before) {
                reactor::on_inconclusive(&mut state.core, name, &why)?;
            }
        }
        Ok(())
    });
    let _ = settle.await;
    pool
}

/// Returns how it failed, if it did.
async fn run_client(services: &Services, mut own: SocketAddr, run: &Run) -> Result<Option<String>> {
    // The advertised addresses may not lead here from this machine.
    if own.ip().is_unspecified() {
        own.set_ip(if own.is_ipv4() {
            Ipv4Addr::LOCALHOST.into()
        } else {
            Ipv6Addr::LOCALHOST.into()
        });
    }
    let secret = random_hex(Token::SECRET_BYTES)?;
    let (hash, pool) = (Token::hash_secret(&secret), run.pool.clone());
    let token = services.signpost.posted().token(TokenKind::Login, secret).to_string();
    let mut profile = tempfile::NamedTempFile::with_prefix("ranq-verify-")?;
    profile.write_all(to_yaml(&Profile { token, addresses: vec![own.to_string()] })?.as_bytes())?;

    let mut command = Command::new("/proc/self/exe");
    command.arg0("ranq").args(["pool", "verify", &run.pool]).env("RANQ_CONFIG", profile.path());
    command.args(run.nodes.iter().map(|(name, _)| name));
    command.args(["--job-prefix", JOB_PREFIX]);
    // SAFETY: it makes one system call, and allocates nothing.
    unsafe { command.pre_exec(|| Ok(set_pdeathsig(Signal::SIGKILL)?)) };

    let mint = services.engine.call(move |state| {
        let Some(user) = verification::tester(state.tables(), &pool).cloned() else {
            return Ok(None);
        };
        let (grant, life) =
            (TokenGrant::Login { user: user.clone() }, Some(Millis::from(TIME_LIMIT)));
        let maker = Caller::new(SCHEDULER, true);
        let id = reactor::on_add_token(&mut state.core, hash, grant, life, Some(&maker))?;
        // So that nobody takes the calls with this token for that admin's own.
        let what = format!("made token {id} of user {user}, to verify new nodes of pool {pool}");
        let act = Act::new(EventKind::TokenCreated, what).in_pool(&pool);
        reactor::on_act(&mut state.core, &maker, act);
        Ok(Some(id))
    });
    let id = mint.await?.context("no admin is left whose jobs the tests could be")?;
    let failure = run_to_end(command, TIME_LIMIT).await;
    services.engine.tell(move |state| drop(reactor::on_revoke_token(&mut state.core, &id))).await;
    Ok(failure?)
}

fn revoke_own_tokens(core: &mut Core) {
    let tokens = core.tables().tokens.iter();
    let own = tokens.filter(|(_, token)| token.created_by.as_deref() == Some(SCHEDULER));
    for hash in Vec::from_iter(own.map(|(hash, _)| hash.clone())) {
        let _ = reactor::on_revoke_token(core, &hash);
    }
}

/// Nobody will read their results, and they would keep the next run off its nodes.
fn cancel_leftovers(core: &mut Core, pool: Option<&str>) {
    let leftovers = core.tables().jobs.iter().filter(|job| {
        job.outcome.is_none()
            && job.spec.on_drained
            && pool.is_none_or(|pool| job.spec.pool == pool)
            && job.spec.name.as_ref().is_some_and(|name| name.starts_with(JOB_PREFIX))
    });
    for job in Vec::from_iter(leftovers.map(|job| job.id)) {
        reactor::on_cancel(core, job, SCHEDULER);
    }
}
