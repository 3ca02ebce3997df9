//! Takes one attempt from wherever it is to `Phase::Done`.

use super::{
    Node, collect,
    record::Record,
    retire,
    setup::{self, SetupError},
    ship::Shipper,
};
use crate::{
    clock,
    reconcile::Orders,
    supervisor::protocol::{self, Order, Plan, Status},
};
use ranq_files::TransferError;
use ranq_proto::{
    Backoff,
    v1::{Assignment, Failure, FailureKind, Goal, Phase, Report, from_agent::Body},
};
use std::{io, sync::Arc};
use tokio::sync::{Notify, mpsc, watch};

pub struct Runner {
    node: Arc<Node>,
    record: Record,
    assignment: Assignment,
    orders: watch::Receiver<Orders>,
    outbox: mpsc::Sender<Body>,
    report: Report,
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
        Self { node, record, assignment, orders, outbox, report }
    }

    /// `killing` is open while the processes of stale attempts are being ended.
    pub async fn run(mut self, killing: watch::Sender<()>) {
        let same_boot = self.assignment.boot_id == self.node.boot_id;
        if !same_boot {
            // Its own time is unknown, but it came before whatever it did to the other nodes.
            self.fail(FailureKind::Node, "was rebooted".into(), 0);
        } else if !self.record.was_started() {
            let mut orders = self.orders.clone();
            let stopped =
                async move { drop(orders.wait_for(|orders| orders.goal >= Goal::Stop).await) };
            let started = tokio::select! {
                biased;
                () = stopped => Ok(()),
                started = self.start(killing) => started,
            };
            if let Err(SetupError(kind, detail)) = started {
                self.fail(kind, detail, clock::unix_ms());
            }
        }
        if self.record.was_started() {
            let mut shipper = Shipper::new(self.node.clone(), self.record.clone());
            if same_boot {
                self.attend(&mut shipper).await;
            }
            self.collect(&mut shipper).await;
        }
        tracing::info!("attempt {} is done here", self.record.id);
        self.report.activity.clear();
        self.report.set_phase(Phase::Done);
        self.send().await;
    }

    async fn send(&self) {
        let _ = self.outbox.send(Body::Report(self.report.clone().into())).await;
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

    async fn start(&mut self, killing: watch::Sender<()>) -> Result<(), SetupError> {
        tracing::info!("attempt {} starts here", self.record.id);
        let run_as = setup::account(&self.node, &self.assignment).await?;
        if self.assignment.inputs.is_some() || self.assignment.restore_outputs {
            self.say("fetching files".into()).await;
        }
        setup::lay_out(&self.node, &self.record, &self.assignment, &run_as).await?;
        killing.closed().await;
        setup::start_supervisor(&self.node, &self.record)
    }

    /// Returns when the job's processes are gone.
    async fn attend(&mut self, shipper: &mut Shipper) {
        let logs_grew = Notify::new();
        let attended = tokio::select! {
            attended = self.converse(&logs_grew) => attended,
            never = shipper.follow(&logs_grew) => match never {},
        };
        if let Err(error) = &attended {
            tracing::debug!("attempt {}: {error}", self.record.id);
            self.fail(
                FailureKind::Node,
                "lost the job's supervisor, which was killed".into(),
                clock::unix_ms(),
            );
            self.send().await;
        }
        // The supervisor may not signal a process that has become another account's.
        if attended.is_err()
            || self.record.cgroup().is_some_and(|cgroup| cgroup.members().len() > 1)
        {
            retire::kill(&self.record).await;
        }
    }

    async fn converse(&mut self, logs_grew: &Notify) -> io::Result<()> {
        let mut connection = self.record.connect().await?;
        let (mut reader, mut writer) = connection.split();
        let mut orders = self.orders.clone();
        // A supervisor that has its plan ignores this one, but it may have been left without.
        let mut plan = self.plan().await;
        let command = async {
            loop {
                let Orders { goal, peers, lease_until_ms } = orders.borrow_and_update().clone();
                let order = Order {
                    plan: plan.take(),
                    goal: goal.into(),
                    peers,
                    lease_until_ms,
                    abort: false,
                };
                protocol::send(&mut writer, &order).await?;
                orders.changed().await.map_err(io::Error::other)?;
            }
        };
        let listen = async {
            while self.report.phase() < Phase::Collecting {
                let status: Status = protocol::receive(&mut reader).await?;
                logs_grew.notify_one();
                if let Some(report) = status.report {
                    // Its account could have tampered with it, so it speaks only of this attempt.
                    let phase = report.phase.min(Phase::Collecting.into());
                    self.report =
                        Report { id: self.assignment.id, phase, collected: None, ..report };
                    self.send().await;
                }
            }
            io::Result::Ok(())
        };
        tokio::select! {
            biased;
            ended = listen => ended,
            failed = command => failed,
        }
    }

    async fn plan(&self) -> Option<Plan> {
        Some(Plan {
            assignment: Some(self.assignment.clone()),
            run_as: Some(setup::account(&self.node, &self.assignment).await.ok()?),
            job_dir: self.record.job_dir.to_str()?.into(),
            helper: self.node.helper.to_str()?.into(),
            cgroup: self.record.cgroup().and_then(|cgroup| Some(cgroup.0.to_str()?.into())),
            end_with_agent: self.node.end_jobs_on_exit,
        })
    }

    /// Keeps trying for as long as the scheduler is the obstacle, since giving up would lose results.
    async fn collect(&mut self, shipper: &mut Shipper) {
        self.report.set_phase(Phase::Collecting);
        let (mut backoff, mut local_failures, mut scan) = (Backoff::default(), 0, None);
        loop {
            let attempt = async {
                shipper.finish().await?;
                collect::collect(&self.node, &self.record, &self.assignment, &mut scan).await
            };
            let error = match attempt.await {
                Ok((collected, warnings)) => {
                    self.report.collected = Some(collected);
                    return self.report.warnings.extend(warnings);
                }
                Err(error) => error,
            };
            if error.is_bad_checksum() || matches!(error, TransferError::Local(_)) {
                (local_failures, scan) = (local_failures + 1, None);
            }
            if local_failures == 3 {
                return self.fail(
                    FailureKind::Node,
                    format!("could not collect the job's files: {error}"),
                    clock::unix_ms(),
                );
            }
            self.say(format!("retrying the upload ({error})")).await;
            backoff.wait().await;
        }
    }
}
