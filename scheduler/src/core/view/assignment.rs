//! Turns an attempt into what each of its nodes needs to know of it.

use crate::core::{
    model::{Attempt, Checked, Impossible, Job, Node, Share},
    policy::{addresses, provisions, resume},
    tables::Tables,
};
use ranq_proto::{
    NODES_SENT_ROSTER, Token, sha256_hex,
    v1::{
        self, Assign, Assignment, AttemptId, EarlySignal, Feature, Gang, Hidden, Role, TreePlace,
    },
};
use ranq_spec::{Launch, OnLost, SignalTarget};
use std::cell::OnceCell;

/// This is for all of an attempt's nodes together, since these logs are part of its task's row.
const SHORT_LOG_BYTES: u32 = 4096;
const ORPHAN_GRACE_MS: u64 = 3_600_000;

/// It works out once what is the same for all nodes.
pub struct Assignments<'a> {
    job: &'a Job,
    attempt: &'a Attempt,
    shared: Assignment,
    tree_secret: String,
    /// These two are as long as the gang, and most nodes that reconnect need neither.
    gang: OnceCell<Gang>,
    peers: OnceCell<bytes::Bytes>,
}

impl<'a> Assignments<'a> {
    pub fn of(t: &Tables, job: &'a Job, attempt: &'a Attempt) -> Self {
        let (spec, id, shares) = (&job.spec, attempt.id, &attempt.shares);
        let launch = match spec.launch {
            Launch::Ranks => v1::Launch::Ranks,
            Launch::Mpi => v1::Launch::Mpi,
            Launch::Leader => v1::Launch::Leader,
        };
        let mut provided = addresses::check(shares)
            .and_then(|()| provisions::of_job_on(t, job, id.task, shares))
            .unwrap_or_else(|why| Assignment { refusal: why.to_string(), ..Assignment::default() });
        provided.env.extend(spec.env.clone().into_iter().chain(spec.sweep_values(id.task)));
        let shared = Assignment {
            id: Some(id),
            range: attempt.range(),
            account: Some(job.account.clone()),
            cpus: spec.cpus,
            ranks_per_socket: spec.ranks_per_socket.unwrap_or(0),
            launch: launch.into(),
            mpirun: spec.mpirun_words(),
            may_launch_directly: spec.mpirun.is_none() && !spec.host_mpirun,
            slurm: spec.slurm_for_nodes(),
            job_token: t.blank_token.as_ref().filter(|_| spec.slurm.is_some()).map(|blank| {
                Hidden {
                    value: Token { secret: job.token_secret(id), ..blank.clone() }.to_string(),
                }
            }),
            early_signal: early_signal(spec),
            is_interactive: spec.interactive,
            prep: spec.prep.as_ref().map(command),
            file: job.files.get(id.task as usize).cloned(),
            task_count: job.task_count(),
            stall_limit_ms: spec.stall_limit.map(ranq_spec::Duration::millis),
            inputs: job.inputs.clone(),
            fetch: spec.fetch.clone(),
            restore_outputs: has_files_to_restore(t, job, attempt, id.number),
            time_limit_ms: spec.time_limit.map(ranq_spec::Duration::millis),
            stop_signal: format!("SIG{}", spec.stop_signal),
            grace_ms: spec.grace.millis(),
            keep_when_lost: spec.on_lost == OnLost::Keep,
            gang_secret: sha256_hex(format!("{id} {}", job.secret).as_bytes()),
            log_limit_bytes: t.settings.log_limit(job, attempt),
            short_log_bytes: SHORT_LOG_BYTES / shares.len() as u32,
            keeps_log_times: true,
            work_limit_bytes: t.settings.work_limit_bytes,
            keep_on_node_ms: t.settings.keep_on_node.to_wire(),
            ..provided
        };
        let tree_secret = match shares.len() {
            1 => String::new(),
            _ => sha256_hex(format!("tree of {id} {}", job.secret).as_bytes()),
        };
        Self { job, attempt, shared, tree_secret, gang: OnceCell::new(), peers: OnceCell::new() }
    }

    pub fn for_node(&self, node: &Node, node_rank: usize) -> Assign {
        let (spec, shares) = (&self.job.spec, &self.attempt.shares);
        let share = &shares[node_rank];
        let gang = || self.gang.get_or_init(|| gang(spec, shares)).clone();
        let peers = || self.peers.get_or_init(|| self.attempt.peers(spec.launch)).clone();
        let address_of = |at: usize| &*shares[at].address;
        let assignment = Assignment {
            gang: (!fetches_roster(node, node_rank)).then(gang),
            tree: TreePlace::of(node_rank, shares.len(), address_of, &self.tree_secret),
            boot_id: share.boot_id.clone(),
            node_rank: node_rank as u32,
            gpus: share.grant.gpus.clone(),
            memory_limit_bytes: share.grant.memory_limit(),
            roles: roles(spec, self.attempt, node_rank),
            fabric: Some(share.fabric.clone()),
            ..self.shared.clone()
        };
        let goal = self.attempt.goal().unwrap_or(v1::Goal::Finish).into();
        Assign {
            assignment: Some(assignment),
            goal,
            peers: is_sent_peers(node, node_rank, spec.launch).then(peers).unwrap_or_default(),
            signals: self.attempt.signals.clone(),
        }
    }
}

/// Whether the node gets the `Roster` from the nodes above it, and not from the scheduler.
fn fetches_roster(node: &Node, node_rank: usize) -> bool {
    node_rank >= NODES_SENT_ROSTER && node.supports(Feature::Roster)
}

/// With `launch: ranks` they are only the first node's, which is cheap to send to all.
pub fn is_sent_peers(node: &Node, node_rank: usize, launch: Launch) -> bool {
    launch == Launch::Ranks || !fetches_roster(node, node_rank)
}

pub fn gang(spec: &ranq_spec::Job, shares: &[Share]) -> Gang {
    let mut gang = Gang::default();
    shares.iter().for_each(|it| gang.add(&it.node, &it.address, it.ranks));
    if shares.windows(2).any(|pair| pair[0].grant.gpus.len() != pair[1].grant.gpus.len()) {
        gang.gpus = shares.iter().map(|it| it.grant.gpus.len() as u32).collect();
    }
    if spec.launch == Launch::Leader {
        gang.cpus = shares.iter().map(|it| it.grant.cpus).collect();
    }
    gang
}

fn early_signal(spec: &ranq_spec::Job) -> Option<EarlySignal> {
    let target = match spec.early_to.unwrap_or_default() {
        SignalTarget::Ranks => v1::SignalTarget::Ranks,
        SignalTarget::Steps => v1::SignalTarget::Steps,
        SignalTarget::Command => v1::SignalTarget::Command,
        SignalTarget::All => v1::SignalTarget::All,
    };
    let signal = v1::Signal { name: format!("SIG{}", spec.early_signal?), target: target.into() };
    Some(EarlySignal { signal: Some(signal), before_ms: spec.early_signal_lead().millis() })
}

fn has_files_to_restore(t: &Tables, job: &Job, attempt: &Attempt, number: u32) -> bool {
    job.task(attempt.id.task).and_then(|task| task.start_of(number)).is_some_and(|saved| {
        let restoring = resume::of(t, job, attempt);
        let has_working_files = saved.parts().iter().any(|(_, part)| part.working_files > 0);
        restoring.outputs || (restoring.working_files && has_working_files)
    })
}

/// What each of these nodes can fetch ahead for the attempt after this one, if there is anything.
/// They pass the files to each other.
pub fn to_prefetch(
    t: &Tables,
    job: &Job,
    attempt: &Attempt,
    nodes: &[&Node],
) -> Option<impl Iterator<Item = Assignment> + use<>> {
    let next = AttemptId { number: attempt.id.number + 1, ..attempt.id };
    let names = Vec::from_iter(nodes.iter().map(|node| &*node.name)).join(",");
    // A spare may have no part in the retry, and so must not learn its secret.
    let secret = sha256_hex(format!("ahead of {next} {names} {}", job.secret).as_bytes());
    let wanted = Assignment {
        id: Some(next),
        account: Some(job.account.clone()),
        inputs: job.inputs.clone(),
        restore_outputs: has_files_to_restore(t, job, attempt, next.number),
        container: provisions::of_job(t, job, next.task).ok()?.container,
        ..Assignment::default()
    };
    let is_any = wanted.inputs.is_some() || wanted.restore_outputs || wanted.container.is_some();
    let addresses = addresses::of_gang(nodes);
    let for_node = move |at: usize| Assignment {
        node_rank: at as u32,
        tree: TreePlace::of(at, addresses.len(), |at| &addresses[at], &secret),
        ..wanted.clone()
    };
    is_any.then(|| (0..nodes.len()).map(for_node))
}

/// For a node that connects. Of an orphan it gets enough to adopt it, and never to start it.
pub fn held_by(t: &Tables, node: &Node, id: AttemptId) -> Checked<Assign> {
    if let Some((job, attempt)) = t.jobs.find_active(id)
        && let Some(node_rank) = attempt.node_rank(&node.name)
    {
        return Ok(Assignments::of(t, job, attempt).for_node(node, node_rank));
    }
    let unknown = || Impossible(format!("node {} holds the unknown attempt {id}", node.name));
    let goal = t.cluster.orphan(id).ok_or_else(unknown)?.goal.into();
    let assignment = Assignment {
        id: Some(id),
        boot_id: node.boot_id.clone(),
        refusal: "the scheduler's backup lacks it".into(),
        grace_ms: ORPHAN_GRACE_MS,
        ..Assignment::default()
    };
    Ok(Assign { assignment: Some(assignment), goal, ..Default::default() })
}

/// The roles of one node, where each role's ranks come in the file's order.
fn roles(spec: &ranq_spec::Job, attempt: &Attempt, node: usize) -> Vec<Role> {
    if spec.roles.is_empty() {
        return vec![Role { command: Some(command(&spec.command)), ..Role::default() }];
    }
    let mut next_rank = attempt.shares[node].first_rank;
    let here = |role: &ranq_spec::Role| {
        let own = ranq_spec::spread(role.ranks, node as u32, attempt.shares.len() as u32);
        next_rank += own.len() as u32;
        Role {
            first_rank: next_rank - own.len() as u32,
            command: Some(command(&role.command)),
            name: role.name.clone(),
            first_role_rank: own.start,
            is_service: role.service,
        }
    };
    spec.roles.iter().map(here).collect()
}

pub(super) fn command(command: &ranq_spec::Command) -> v1::Command {
    match command.clone() {
        ranq_spec::Command::Script(script) => v1::Command { script, argv: Vec::new() },
        ranq_spec::Command::Argv(argv) => v1::Command { script: String::new(), argv },
    }
}
