//! Takes one attempt from wherever it is to `Phase::Done`.

mod finish;
mod start;

use super::{
    Registry,
    blame::Blame,
    contain::Contained,
    guard, job_inputs,
    listing::Entries,
    mounts::{self, Mounts},
    progress::{Evidence, Outcome, Progress, Stage},
    record::{Note, Record},
    retire,
    reuse::{self, IdleSupervisor},
    sampler::Sampler,
    save_points::Saver,
    ship::Shipper,
    supply::roster,
};
use crate::{
    account::RunAs,
    cause::{Cause, excuse_full_disk},
    clock,
    node::Node,
    reconcile::{Changes, Orders},
    supervisor::protocol::{self, Order, Status},
};
use ranq_proto::v1::{Assignment, Goal, Phase, Report, from_agent::Body};
use std::{io, sync::Arc, time::Instant};
use tokio::{
    io::BufReader,
    net::UnixStream,
    sync::{Notify, mpsc, watch},
};

pub struct Runner {
    node: Arc<Node>,
    registry: Arc<Registry>,
    record: Record,
    assignment: Assignment,
    orders: watch::Receiver<Orders>,
    changes: watch::Receiver<Changes>,
    outbox: mpsc::Sender<Body>,
    progress: Progress,
    /// The files that save points have read, with their digests.
    digests: Arc<Entries>,
    blame: Blame,
    mounts: watch::Sender<Arc<Mounts>>,
    /// Set if this agent has started it.
    run_as: Option<RunAs>,
    /// To a supervisor that is between two attempts.
    connection: Option<UnixStream>,
}

impl Runner {
    pub fn new(
        node: Arc<Node>,
        registry: Arc<Registry>,
        mut assignment: Assignment,
        (orders, changes): (watch::Receiver<Orders>, watch::Receiver<Changes>),
        outbox: mpsc::Sender<Body>,
    ) -> Self {
        let record = Record::new(&node.state, assignment.id.unwrap_or_default());
        job_inputs::add_variables(&record, &mut assignment);
        let progress =
            Progress::new(&assignment, &node.boot_id, record.was_started(), clock::unix_ms());
        let blame = Blame::new(&assignment, node.health.latest());
        let is_adopted = progress.stage() == Stage::Monitor;
        let mounts = watch::Sender::new(Arc::new(if is_adopted {
            Mounts::adopt(&node, &record)
        } else {
            Mounts::default()
        }));
        Self {
            node,
            registry,
            record,
            assignment,
            orders,
            changes,
            outbox,
            progress,
            digests: Arc::default(),
            blame,
            mounts,
            run_as: None,
            connection: None,
        }
    }

    /// `killing` is open while the processes of stale attempts are being ended.
    pub async fn run(mut self, killing: watch::Sender<()>) {
        roster::complete(&self.node, &self.record, &mut self.assignment, &mut self.orders).await;
        let upkeep = mounts::keep_up(
            self.record.clone(),
            self.assignment.clone(),
            self.orders.clone(),
            self.mounts.subscribe(),
        );
        tokio::select! {
        biased;
        () = upkeep => {}
        () = self.work(killing) => {}
        }
        if !reuse::is_bare(&self.assignment)
            && let Err(error) = mounts::lift_fences(&self.record)
        {
            tracing::warn!("attempt {}: {error:#}", self.record.id);
        }
        self.send().await;
    }

    async fn work(&mut self, killing: watch::Sender<()>) {
        let mut shipper = Shipper::new(self.node.clone(), self.record.clone(), &self.assignment);
        let began = (self.progress.stage() == Stage::Start).then(Instant::now);
        loop {
            let outcome = match self.progress.stage() {
                Stage::Start => self.start_unless_stopped(&killing).await,
                Stage::Monitor => self.monitor(&mut shipper).await,
                Stage::Judge => Outcome::Judged(self.gather_evidence().await),
                Stage::Collect => Box::pin(self.finish(&mut shipper)).await,
                Stage::Done => break,
            };
            self.progress.end_stage(outcome, clock::unix_ms());
        }
        let took = self.assignment.range.and(began).map(|began| began.elapsed());
        self.progress.report.took_ms = took.map(|took| (took.as_secs_f64() * 1e3).round() as u64);
        if let Some((connection, run_as)) = self.connection.take().zip(self.run_as.take())
            && self.registry.journal.add(&self.progress.report).is_ok()
        {
            self.registry.idle.offer(IdleSupervisor {
                record: self.record.clone(),
                connection,
                run_as,
            });
        }
        match &self.progress.report.failure {
            Some(failure)
                if !crate::cause::is_of_a_process(failure) && !failure.detail.is_empty() =>
            {
                tracing::warn!("attempt {}: {}", self.record.id, failure.detail)
            }
            _ => self.log("is done here"),
        }
    }

    async fn start_unless_stopped(&mut self, killing: &watch::Sender<()>) -> Outcome {
        let mut orders = self.orders.clone();
        let stopped =
            async move { drop(orders.wait_for(|orders| orders.goal >= Goal::Stop).await) };
        let mut health = self.node.health.view.subscribe();
        let evicted =
            async move { health.wait_for(|view| view.eviction().is_some()).await.ok()?.eviction() };
        let started = tokio::select! {
            biased;
            () = stopped => Ok(()),
            Some(detail) = evicted => Err(Cause::Evicted(detail)),
            started = self.start(killing) => started,
        };
        started.unwrap_or_else(|cause| self.fail(cause));
        Outcome::Started { has_supervisor: self.connection.is_some() || self.record.was_started() }
    }

    async fn send(&mut self) {
        self.progress.report.failure.iter_mut().for_each(excuse_full_disk);
        let _ = self.outbox.send(Body::Report(self.progress.report.clone().into())).await;
    }

    /// An array's tasks would flood the log.
    fn log(&self, what: &str) {
        match self.assignment.task_count {
            0 | 1 => tracing::info!("attempt {} {what}", self.record.id),
            _ => tracing::debug!("attempt {} {what}", self.record.id),
        }
    }

    async fn say(&mut self, activity: String) {
        if self.progress.report.activity != activity {
            self.progress.report.activity = activity;
            self.send().await;
        }
    }

    fn fail(&mut self, cause: Cause) {
        self.progress.fail(cause, clock::unix_ms());
    }

    /// Returns when the job's processes are gone.
    async fn monitor(&mut self, shipper: &mut Shipper) -> Outcome {
        let logs_grew = Notify::new();
        if self.run_as.is_none() {
            logs_grew.notify_one();
            self.record.wake_supervisor();
            // The scheduler's setting may have changed since the start. For an orphan it gives none.
            if self.assignment.keep_on_node_ms > 0 {
                let _ = self.record.write(Note::KeepFor, self.assignment.keep_on_node_ms);
            }
        }
        let watchdog =
            guard::until_stuck(self.record.clone(), self.orders.clone(), self.assignment.grace_ms);
        let sampler = Sampler::new(self.node.clone(), &self.assignment, self.outbox.clone());
        let registry = self.registry.clone();
        let mut saver = Saver::new(
            self.node.clone(),
            self.record.clone(),
            &self.assignment,
            self.outbox.clone(),
        );
        let lost = tokio::select! {
            talked = self.converse(&logs_grew) => talked.err().map(|_| Cause::SupervisorKilled),
            () = watchdog => Some(Cause::Node("killed the job's supervisor, which was stuck".into())),
            never = shipper.follow(&logs_grew) => match never {},
            never = sampler.run() => match never {},
            never = saver.run(&registry.savers) => match never {},
        };
        self.digests = saver.into_digests();
        let is_lost = lost.is_some();
        if let Some(cause) = lost {
            self.fail(cause);
            self.send().await;
        }
        // The supervisor may not signal a process that has become another account's.
        let has_leftovers = self.progress.report.collected.is_none()
            && !self.is_contained()
            && self.record.cgroup().is_some_and(|cgroup| cgroup.members().len() > 1);
        if is_lost || has_leftovers {
            self.node
                .health
                .note_survivors(self.record.id.job, Box::pin(retire::kill(&self.record)).await);
        }
        Outcome::Monitored
    }

    fn is_contained(&self) -> bool {
        self.assignment.container.as_ref().is_some_and(|container| !container.host_mpirun)
            || matches!(self.record.read_json(Note::Container), Some(Contained::Whole { .. }))
    }

    async fn gather_evidence(&mut self) -> Evidence {
        let has_failed = self.progress.has_a_process_failed();
        let health = &self.node.health;
        let view = if has_failed || self.blame.uses_devices() {
            health.refresh().await
        } else {
            health.latest()
        };
        let notes = self.blame.notes(&view);
        if !notes.is_empty() {
            self.progress.report.notes = notes;
        }
        let mounts = self.mounts.borrow().clone();
        let of_mounts = if has_failed { mounts.excuse().await } else { mounts.loss() };
        // No job breaks a share, so the scheduler is not to hold that against it.
        self.progress.report.finding =
            self.blame.finding(&view).filter(|_| of_mounts.is_none()).cloned();
        Evidence {
            eviction: view.eviction(),
            fault: self.blame.fault(&view).or(of_mounts.clone()),
            excuse: of_mounts.or(self.blame.excuse(&view)),
        }
    }

    async fn converse(&mut self, logs_grew: &Notify) -> io::Result<()> {
        // A supervisor that has its plan ignores this one, but it may have been left without.
        let mut plan = self.plan();
        let mut connection = match self.connection.take() {
            Some(connection) => connection,
            None => self.record.connect().await?,
        };
        let (reader, mut writer) = connection.split();
        let (mut reader, mut orders) =
            (BufReader::with_capacity(1024, reader), self.orders.clone());
        let (blame, mut health) = (self.blame.clone(), self.node.health.view.subscribe());
        let mounts = self.mounts.borrow().clone();
        let mut changes = self.changes.clone();
        let (mut route, has_token) =
            (self.node.identity.route.watch(), self.assignment.job_token.is_some());
        let command = async {
            let mut last = None;
            loop {
                let Orders { goal, peers, lease_until_ms } = orders.borrow_and_update().clone();
                let Changes { signals, time_limit_ms } = changes.borrow_and_update().clone();
                let view = health.borrow_and_update().clone();
                let (fault, notes) =
                    (view.eviction().or(blame.fault(&view)).or(mounts.loss()), blame.notes(&view));
                let is_faulty = fault.is_some();
                let order = Order {
                    goal: goal.into(),
                    peers,
                    lease_until_ms,
                    is_evicted: view.eviction().is_some(),
                    fault,
                    notes,
                    signals,
                    time_limit_ms,
                    directions: has_token.then(|| route.borrow_and_update().clone()),
                    ..Order::default()
                };
                if last.replace(order.clone()).as_ref() != Some(&order) {
                    protocol::send(&mut writer, &Order { plan: plan.take(), ..order }).await?;
                }
                tokio::select! {
                    changed = orders.changed() => changed.map_err(io::Error::other)?,
                    Ok(()) = changes.changed() => {}
                    Ok(()) = health.changed() => {}
                    Ok(()) = route.changed(), if has_token => {}
                    () = mounts.until_lost(), if !is_faulty => {}
                }
            }
        };
        let listen = async {
            let mut takes_another = false;
            while self.progress.report.phase() < Phase::Collecting {
                let status: Status = protocol::receive(&mut reader).await?;
                match status.report {
                    None => logs_grew.notify_one(),
                    // That of the supervisor's last task.
                    Some(report) if report.id != self.assignment.id => {}
                    Some(report) => self.hear(report).await,
                }
                takes_another = status.takes_another;
            }
            io::Result::Ok(takes_another)
        };
        let takes_another = tokio::select! {
            biased;
            ended = listen => ended?,
            failed = command => return failed,
        };
        let is_reusable =
            self.progress.report.collected.is_some() && reuse::can_share(&self.assignment);
        self.connection = (takes_another && is_reusable).then_some(connection);
        Ok(())
    }

    async fn hear(&mut self, mut report: Report) {
        let has_nothing_to_collect = report.phase() >= Phase::Collecting
            && report.collected.is_some()
            && reuse::is_bare(&self.assignment)
            && self.run_as.is_some();
        report.collected = has_nothing_to_collect.then(Default::default);
        if !self.assignment.admits(&report.short_logs) {
            report.short_logs.clear();
        }
        self.progress.hear(report);
        if !has_nothing_to_collect || self.progress.report.failure.is_some() {
            self.send().await;
        }
    }
}
