//! The load. Each request is sent again until it is answered, as the client does.

use crate::admin;
use crate::{
    disk::{Disk, as_loaded},
    steering::{self, Wait},
    world::Scene,
};
use ranq_proto::v1::NodeChange;
use ranq_scheduler::core::{
    Core,
    model::{Job, JobId, Removal, Rollout, Work},
    reactor::{self, Ended, Submission},
};
use ranq_spec::{Command, Document};
use std::sync::LazyLock;

const MOST_JOBS: u32 = 8;
/// The last of `SPECS`, which are for histories with ranges.
const LONG_ARRAYS: usize = 2;
/// Those before them, which may fit before a window. Only users who steer send them.
const SHORT_GANGS: usize = 2;

/// `supervisor` gives the commands their meaning.
static SPECS: LazyLock<Vec<ranq_spec::Job>> = LazyLock::new(|| {
    let read = |fields| {
        let text = format!("{{grace: 2s, {fields}}}");
        let document = Document::from_bytes("job", text.as_bytes()).unwrap();
        document.parse_checked(ranq_spec::Job::check).unwrap()
    };
    let fields = [
        "command: pass, gpus: 3",
        "command: pass, nodes: 2, gpus: 3, prep: x",
        "command: pass, nodes: 3, launch: mpi, ranks_per_node: 2",
        "command: flaky, nodes: 2, launch: mpi, gpus: 2, retries: 2",
        "command: flaky, gpus: 1, retries: 1",
        "command: pass, exclusive: true, env: {EXCLUSIVE: 1}",
        "command: pass, memory: 40G",
        "command: pass, nodes: all, cpus: 5",
        "command: flaky, array: 0-3%2, gpus: 2, retries: 1",
        "command: pass, array: 1-3, cpus: 4",
        "command: pass, preemptible: true, priority: -1, nodes: 2, gpus: 4",
        "command: hang, time_limit: 8s, gpus: 2",
        "command: hang, time_limit: 6s, continuations: 2, nodes: 2",
        "command: pass, on_lost: keep, gpus: 2",
        "command: pass, on_lost: keep, nodes: 2, cpus: 4",
        "command: hang, time_limit: 4s, nodes: 3, gpus: 1",
        "command: hang, time_limit: 12s, nodes: 2, gpus: 3",
        "command: pass, array: 0-59, cpus: 5",
        "command: pass, array: 0-39%2, time_limit: 50s, preemptible: true, priority: -1",
    ];
    fields.map(read).into()
});

#[derive(Clone, Debug, PartialEq)]
pub enum Request {
    Submit { key: u32, user: &'static str, spec: usize, after: Option<Wait> },
    Cancel(JobId),
    Retry(JobId),
    Remove(JobId),
    RemoveNode(String, NodeChange),
    Admin(admin::Order),
    Steer(steering::Order),
}

/// With the job's id, for a submission.
pub type Answer = (Request, Option<JobId>);

#[derive(Default)]
pub struct Users {
    unanswered: Vec<Request>,
    submitted: u32,
    known_jobs: Vec<JobId>,
    /// They also hold and requeue jobs, use every kind of dependency, and have an admin who sets policy.
    steers: bool,
}

impl Users {
    pub const NAMES: [&str; 2] = ["ada", "bob"];

    pub fn new(steers: bool) -> Self {
        Self { steers, ..Self::default() }
    }

    /// Or a held job would never end, nor a rollout that has stopped.
    pub fn release_all(&mut self, disk: &Disk) {
        if self.steers && !self.is_waiting() {
            let held = disk.jobs().filter(|job| job.outcome.is_none() && job.spec.hold);
            self.unanswered
                .extend(held.map(|job| Request::Steer(steering::Order::Release(job.id))));
            for pool in disk.pools() {
                let is_bad =
                    |it: &Command| matches!(it, Command::Script(it) if it.starts_with(admin::BAD));
                let has_bad_prep = pool.spec.prep.iter().any(is_bad);
                let mut orders = Vec::from_iter(has_bad_prep.then_some(admin::Order::GoodPrep(0)));
                let is_stopped = |work| pool.rollouts.get(&work).is_some_and(Rollout::is_stopped);
                orders.extend(is_stopped(Work::Reboot).then_some(admin::Order::CancelReboot));
                // A good prep stops too, if the node on trial is replaced.
                let stops_in_vain = is_stopped(Work::Settings) && !has_bad_prep;
                orders.extend(stops_in_vain.then_some(admin::Order::ResumeRollout));
                self.unanswered.extend(orders.into_iter().map(Request::Admin));
            }
        }
    }

    /// Once the scheduler's clock has gone back, a window may lie a day ahead.
    pub fn remove_windows(&mut self, disk: &Disk) {
        let of_nodes = disk.rows.nodes.values().flat_map(|node| &node.windows);
        let mut windows = disk.rows.pools.values().flat_map(|pool| &pool.windows).chain(of_nodes);
        if let Some(window) = windows.next().filter(|_| !self.is_waiting()) {
            self.unanswered.push(Request::Admin(admin::Order::RemoveWindow(window.id)));
        }
    }

    pub fn is_waiting(&self) -> bool {
        !self.unanswered.is_empty()
    }

    pub fn act(&mut self, scene: &mut Scene, disk: &Disk, nodes: usize) {
        let random = &mut scene.random;
        let job = random.choice(&self.known_jobs).copied();
        let has_ended = |id| disk.job(id).is_some_and(|job| job.outcome.is_some());
        let request = match (random.u32(..200), job) {
            (..16, _) if self.submitted < MOST_JOBS => {
                self.submitted += 1;
                let others = SPECS.len() - LONG_ARRAYS;
                Request::Submit {
                    key: self.submitted,
                    user: random.choice(Self::NAMES).unwrap(),
                    spec: match scene.has_ranges && self.submitted == 1 {
                        true => random.usize(others..SPECS.len()),
                        false => random.usize(..others - if self.steers { 0 } else { SHORT_GANGS }),
                    },
                    after: match job.filter(|_| random.u8(..5) == 0) {
                        Some(job) if random.bool() => Some(Wait::Success(job)),
                        Some(job) => Some(Wait::End(job)),
                        None if self.steers => Wait::any(random, &self.known_jobs),
                        None => None,
                    },
                }
            }
            (16..18, Some(job)) => Request::Cancel(job),
            (18..22, Some(job)) if has_ended(job) => Request::Retry(job),
            (22, _) if random.bool() => {
                let change = random.choice([NodeChange::Remove, NodeChange::ForceRemove]).unwrap();
                Request::RemoveNode(format!("n{}", random.usize(..nodes)), change)
            }
            (23..25, Some(job)) if has_ended(job) => Request::Remove(job),
            (25..33, _) => Request::Admin(admin::Order::any(random)),
            (33..53, Some(job)) if self.steers => Request::Steer(steering::Order::any(random, job)),
            (53..63, _) if self.steers => Request::Admin(admin::Order::of_policy(random, nodes)),
            (63..69, _) if self.steers => Request::Admin(admin::Order::any_rollout(random)),
            _ => return,
        };
        trace!(scene, "a user asks: {request:?}");
        self.unanswered.push(request);
    }

    /// Each arrives once, twice or not at all.
    pub fn send_requests(&self, scene: &mut Scene, core: &mut Core, disk: &Disk) -> Vec<Answer> {
        let mut answers = Vec::new();
        for request in &self.unanswered {
            for _ in 0..scene.random.u8(..3) {
                answers.push((request.clone(), serve(request, scene, core, disk)));
            }
        }
        answers
    }

    /// Some answers are lost.
    pub fn hear(&mut self, scene: &mut Scene, answers: &[Answer]) {
        for (request, job) in answers {
            if scene.one_in(4) {
                continue;
            }
            self.unanswered.retain(|other| other != request);
            if let (Request::Submit { key, .. }, &Some(job)) = (request, job) {
                trace!(scene, "submission {key} is acknowledged as job {job}");
                scene.witness.acknowledged(key.to_string(), job);
                self.known_jobs.push(job);
            }
        }
    }
}

/// What `services::submit` and its kin do within the engine.
fn serve(request: &Request, scene: &mut Scene, core: &mut Core, disk: &Disk) -> Option<JobId> {
    match *request {
        Request::Submit { key, user, spec, after } => {
            let key = key.to_string();
            let stored = disk.jobs().find(|job| job.idempotency_key.as_ref() == Some(&key));
            let uncommitted = core.tables().jobs.uncommitted_with_key(user, &key);
            return stored.map(|job| job.id).or(uncommitted).or_else(|| {
                let mut spec = SPECS[spec].clone();
                after.inspect(|wait| wait.apply(&mut spec));
                let ended = ended_before(&spec, core, disk);
                let submission =
                    Submission { spec, idempotency_key: Some(key), ..Submission::default() };
                // It is refused if the job that it is after has been removed.
                reactor::on_submit(core, user, vec![submission], &ended).ok()?.pop()
            });
        }
        Request::Cancel(job) => reactor::on_cancel(core, job, "its owner"),
        Request::Retry(id) => {
            let job = as_loaded(disk.job(id)?);
            let (ended, is_single) = (ended_before(&job.spec, core, disk), job.progress.is_none());
            reactor::on_retry(core, job, &ended).ok()?;
            is_single.then(|| scene.witness.asked_again((id, 0)));
        }
        Request::Remove(id) => {
            let job = disk.job(id)?;
            reactor::on_remove(
                core,
                id,
                Removal { user: job.user.clone(), claim_key: job.claim_key() },
            )
            .ok()?;
            scene.witness.asked_to_remove(id);
        }
        Request::RemoveNode(ref name, change) => {
            reactor::on_node_change(core, name, change, String::new()).ok()?;
            scene.witness.has_lost_a_machine = true;
            match change {
                NodeChange::Remove => {
                    scene.witness.delete_files(name, |_| true, "removed with their node")
                }
                _ => scene.witness.files.only_copies.retain(|(node, _)| node != name),
            }
        }
        Request::Admin(order) => order.give(core, scene),
        Request::Steer(order) => order.give(scene, core),
    }
    None
}

fn ended_before(spec: &ranq_spec::Job, core: &Core, disk: &Disk) -> Ended {
    let t = core.tables();
    let end = |id| Some((id, as_loaded(disk.job(id).filter(|it| it.outcome.is_some())?).into()));
    let others = Job::dependencies(spec).into_keys();
    others
        .filter(|&id| t.jobs.find(id).is_none() && !t.removals.contains_key(&id))
        .filter_map(end)
        .collect()
}
