//! Takes one attempt from wherever it is to `Phase::Done`.

mod finish;
mod start;

use super::{
    Node,
    blame::{Blame, excuse_full_disk},
    contain::Contained,
    guard,
    mounts::{Mounts, keep_output_up},
    record::{Note, Record},
    retire,
    sampler::Sampler,
    save_points::Saver,
    seats::{self, Seat},
    setup::SetupError,
    ship::Shipper,
};
use crate::{
    account::RunAs,
    clock,
    reconcile::Orders,
    supervisor::protocol::{self, Order, Status},
};
use ranq_proto::v1::{Assignment, Failure, FailureKind, Goal, Phase, Report, from_agent::Body};
use std::{io, sync::Arc};
use tokio::{
    io::BufReader,
    net::UnixStream,
    sync::{Notify, mpsc, watch},
};

pub struct Runner {
    node: Arc<Node>,
    record: Record,
    assignment: Assignment,
    orders: watch::Receiver<Orders>,
    outbox: mpsc::Sender<Body>,
    report: Report,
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
        assignment: Assignment,
        orders: watch::Receiver<Orders>,
        outbox: mpsc::Sender<Body>,
    ) -> Self {
        let record = Record::new(&node.state, assignment.id.unwrap_or_default());
        let report = Report { id: assignment.id, ..Report::default() };
        let blame = Blame::new(&assignment, node.health.latest());
        let is_adopted = assignment.boot_id == node.boot_id && record.was_started();
        let mounts = watch::Sender::new(Arc::new(if is_adopted {
            Mounts::adopt(&node, &record)
        } else {
            Mounts::default()
        }));
        Self {
            node,
            record,
            assignment,
            orders,
            outbox,
            report,
            blame,
            mounts,
            run_as: None,
            connection: None,
        }
    }

    /// `killing` is open while the processes of stale attempts are being ended.
    pub async fn run(mut self, killing: watch::Sender<()>) {
        let upkeep = keep_output_up(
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
    }

    async fn work(&mut self, killing: watch::Sender<()>) {
        let same_boot = self.assignment.boot_id == self.node.boot_id;
        if !same_boot {
            // Its own time is unknown, but it came before whatever it did to the other nodes.
            self.fail(FailureKind::Node, "was rebooted".into(), 0);
        } else if !self.record.was_started() {
            let mut orders = self.orders.clone();
            let stopped =
                async move { drop(orders.wait_for(|orders| orders.goal >= Goal::Stop).await) };
            let mut health = self.node.health.view.subscribe();
            let evicted = async move {
                health.wait_for(|view| view.eviction().is_some()).await.ok()?.eviction()
            };
            let started = tokio::select! {
                biased;
                () = stopped => Ok(()),
                Some(detail) = evicted => Err(SetupError(FailureKind::Evicted, detail)),
                started = self.start(killing) => started,
            };
            if let Err(SetupError(kind, detail)) = started {
                self.fail(kind, detail, clock::unix_ms());
            }
        }
        if self.connection.is_some() || self.record.was_started() {
            let mut shipper =
                Shipper::new(self.node.clone(), self.record.clone(), &self.assignment);
            if same_boot {
                self.attend(&mut shipper).await;
                self.judge().await;
            }
            if self.report.collected.is_none() {
                Box::pin(self.flush(&mut shipper)).await;
                Box::pin(self.collect(&mut shipper)).await;
            }
        }
        if let Some((connection, run_as)) = self.connection.take().zip(self.run_as.take()) {
            self.node.seats.offer(Seat { record: self.record.clone(), connection, run_as });
        }
        self.log("is done here");
        self.report.activity.clear();
        self.report.set_phase(Phase::Done);
        self.send().await;
    }

    async fn send(&mut self) {
        self.report.failure.iter_mut().for_each(excuse_full_disk);
        let _ = self.outbox.send(Body::Report(self.report.clone().into())).await;
    }

    /// An array's tasks would flood the log.
    fn log(&self, what: &str) {
        match self.assignment.task_count {
            0 | 1 => tracing::info!("attempt {} {what}", self.record.id),
            _ => tracing::debug!("attempt {} {what}", self.record.id),
        }
    }

    async fn say(&mut self, activity: String) {
        if self.report.activity != activity {
            self.report.activity = activity;
            self.send().await;
        }
    }

    fn fail(&mut self, kind: FailureKind, detail: String, at_unix_ms: i64) {
        tracing::warn!("attempt {}: {detail}", self.record.id);
        self.report.failure.get_or_insert(Failure {
            kind: kind.into(),
            at_unix_ms,
            detail,
            ..Failure::default()
        });
    }

    /// Returns when the job's processes are gone.
    async fn attend(&mut self, shipper: &mut Shipper) {
        let logs_grew = Notify::new();
        if self.run_as.is_none() {
            logs_grew.notify_one();
            self.record.wake_supervisor();
        }
        let watchdog =
            guard::until_stuck(self.record.clone(), self.orders.clone(), self.assignment.grace_ms);
        let sampler = Sampler::new(self.node.clone(), &self.assignment, self.outbox.clone());
        let saver = Saver::new(
            self.node.clone(),
            self.record.clone(),
            &self.assignment,
            self.outbox.clone(),
        );
        let attended = tokio::select! {
            // An earlier agent may have found it dead, and killed its ranks, long before now.
            attended = self.converse(&logs_grew) => attended.map_err(|_| ("lost the job's supervisor, which was killed", 0)),
            () = watchdog => Err(("killed the job's supervisor, which was stuck", clock::unix_ms())),
            never = shipper.follow(&logs_grew) => match never {},
            never = sampler.run() => match never {},
            never = saver.run() => match never {},
        };
        if let Err((what, at_unix_ms)) = attended {
            self.fail(FailureKind::Node, what.into(), at_unix_ms);
            self.send().await;
        }
        // The supervisor may not signal a process that has become another account's.
        let has_strays = self.report.collected.is_none()
            && !self.is_contained()
            && self.record.cgroup().is_some_and(|cgroup| cgroup.members().len() > 1);
        if attended.is_err() || has_strays {
            self.node
                .health
                .note_survivors(self.record.id.job, Box::pin(retire::kill(&self.record)).await);
        }
    }

    fn is_contained(&self) -> bool {
        self.assignment.container.as_ref().is_some_and(|container| !container.host_mpirun)
            || matches!(self.record.read_json(Note::Container), Some(Contained::Whole { .. }))
    }

    /// A job often dies of a broken GPU or link before the next look at the machine would see it.
    async fn judge(&mut self) {
        let has_failed = self.report.failure.as_ref().is_some_and(|failure| {
            matches!(failure.kind(), FailureKind::Rank | FailureKind::Launcher | FailureKind::Prep)
        });
        let was_stopped =
            self.report.failure.is_none() && self.report.exits.iter().any(|rank| rank.stopped);
        let health = &self.node.health;
        let view = if has_failed || self.blame.uses_devices() {
            health.refresh().await
        } else {
            health.latest()
        };
        let notes = self.blame.notes(&view);
        if !notes.is_empty() {
            self.report.notes = notes;
        }
        let mounts = self.mounts.borrow().clone();
        let of_mounts = if has_failed { mounts.excuse().await } else { mounts.loss() };
        // No job breaks a share, so the scheduler is not to hold that against it.
        self.report.finding = self.blame.finding(&view).filter(|_| of_mounts.is_none()).cloned();
        let blamed = if has_failed {
            of_mounts.or(self.blame.excuse(&view))
        } else {
            self.blame.fault(&view).or(of_mounts).filter(|_| was_stopped)
        };
        let evicted =
            view.eviction().filter(|_| has_failed).map(|detail| (FailureKind::Evicted, detail));
        if let Some((kind, detail)) = evicted.or(blamed.map(|detail| (FailureKind::Node, detail))) {
            self.report.failure = None;
            self.fail(kind, detail, 0);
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
        let command = async {
            let mut last = None;
            loop {
                let Orders { goal, peers, lease_until_ms } = orders.borrow_and_update().clone();
                let view = health.borrow_and_update().clone();
                let (fault, notes) =
                    (view.eviction().or(blame.fault(&view)).or(mounts.loss()), blame.notes(&view));
                let is_faulty = fault.is_some();
                let order = Order {
                    plan: None,
                    goal: goal.into(),
                    peers,
                    lease_until_ms,
                    abort: false,
                    is_evicted: view.eviction().is_some(),
                    fault,
                    notes,
                    visit: None,
                };
                if last.replace(order.clone()).as_ref() != Some(&order) {
                    protocol::send(&mut writer, &Order { plan: plan.take(), ..order }).await?;
                }
                tokio::select! {
                    changed = orders.changed() => changed.map_err(io::Error::other)?,
                    Ok(()) = health.changed() => {}
                    () = mounts.until_lost(), if !is_faulty => {}
                }
            }
        };
        let listen = async {
            let mut takes_another = false;
            while self.report.phase() < Phase::Collecting {
                let status: Status = protocol::receive(&mut reader).await?;
                match status.report {
                    None => logs_grew.notify_one(),
                    // That of the last task in this seat.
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
        let is_reusable = self.report.collected.is_some() && seats::can_share(&self.assignment);
        self.connection = (takes_another && is_reusable).then_some(connection);
        Ok(())
    }

    /// Its account could have tampered with the supervisor, so that speaks only of its own part.
    async fn hear(&mut self, mut report: Report) {
        report.phase = report.phase.min(Phase::Collecting.into());
        let has_nothing_to_collect = report.phase() == Phase::Collecting
            && report.collected.is_some()
            && seats::is_bare(&self.assignment)
            && self.run_as.is_some();
        report.collected = has_nothing_to_collect.then(Default::default);
        if !self.assignment.admits(&report.short_logs) {
            report.short_logs.clear();
        }
        self.report = report;
        if !has_nothing_to_collect || self.report.failure.is_some() {
            self.send().await;
        }
    }
}
