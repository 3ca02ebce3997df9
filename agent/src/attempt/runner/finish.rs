//! Gets an attempt's files off the node, once its processes are gone.

use super::Runner;
use crate::{
    attempt::{collect, mounts, ship::Shipper},
    clock,
    storage::Waiting,
};
use ranq_files::TransferError;
use ranq_proto::{
    Backoff,
    v1::{FailureKind, Goal, Phase},
};
use std::{pin::pin, sync::Arc, time::Duration};
use tokio::sync::watch;
use tonic::Code;

const LOG_PATIENCE: Duration = Duration::from_secs(5);
/// A cancel that comes just as a job ends should not leave its few files behind.
const CANCEL_PATIENCE: Duration = Duration::from_secs(10);

impl Runner {
    /// Waits for cached writes to reach their storage. Only a cancel ends that, and only while it fails.
    pub(super) async fn flush(&mut self, shipper: &mut Shipper) {
        let mounts = self.mounts.borrow().clone();
        let (progress, mut heard) = watch::channel(Waiting::default());
        let mut flushing = pin!(mounts.flush(&progress));
        let failure = loop {
            tokio::select! {
            flushed = &mut flushing => break flushed.err().map(|error| format!("{error:#}")),
            Ok(()) = heard.changed() => {}
            }
            let waiting = heard.borrow_and_update().clone();
            if waiting.trouble.is_some() && self.orders.borrow().goal == Goal::GiveUp {
                break waiting.trouble;
            }
            if self.report.phase() < Phase::Collecting || self.report.activity.is_empty() {
                self.report.set_phase(Phase::Collecting);
                // The job's last words need not wait for its files.
                let _ = tokio::time::timeout(LOG_PATIENCE, shipper.finish()).await;
            }
            self.say(waiting.to_string()).await;
        };
        self.mounts.send_replace(Arc::default());
        let unsent = mounts::set_output_aside(&self.record).await.unwrap_or_else(|error| {
            tracing::warn!("attempt {}: {error:#}", self.record.id);
            0
        });
        if unsent > 0 {
            let (id, files) = (self.record.id, ranq_proto::count(unsent, "file"));
            self.report.warnings.push(format!("{files} never reached the storage; `ranq get {} .unsent --attempt {}` fetches them", id.job, id.number));
        }
        if let Some(why) = failure {
            self.fail(FailureKind::Unflushed, why, clock::unix_ms());
        }
    }

    /// Keeps trying while the scheduler is away or short of disk, unless the job is cancelled.
    pub(super) async fn collect(&mut self, shipper: &mut Shipper) {
        self.report.set_phase(Phase::Collecting);
        // A job that a cancel has stopped is still to give up its files.
        let was_stopped = self.orders.borrow().goal == Goal::GiveUp
            || self.report.exits.iter().any(|rank| rank.stopped);
        let mut orders = self.orders.clone();
        let cancelled = async {
            drop(orders.wait_for(|orders| orders.goal == Goal::GiveUp).await);
            tokio::time::sleep(CANCEL_PATIENCE).await;
        };
        tokio::select! {
            () = self.upload(shipper) => {}
            () = cancelled, if !was_stopped => {
                let why = "the job was cancelled while they were being collected";
                self.fail(FailureKind::Upload, why.into(), clock::unix_ms());
            }
        }
    }

    async fn upload(&mut self, shipper: &mut Shipper) {
        let (mut backoff, mut final_failures, mut scan) = (Backoff::default(), 0, None);
        loop {
            let attempt = async {
                shipper.finish().await?;
                collect::collect(&self.node, &self.record, &self.assignment, &mut scan).await
            };
            let error = match attempt.await {
                Ok(collect::Uploaded { collected, warnings, failure }) => {
                    if let Some(why) = failure {
                        self.fail(FailureKind::Upload, why, clock::unix_ms());
                    }
                    self.report.collected = Some(collected);
                    return self.report.warnings.extend(warnings);
                }
                Err(error) => error,
            };
            let is_final = match &error {
                TransferError::Local(_) => true,
                TransferError::Scheduler(status) => {
                    !error.is_transient()
                        && ![Code::ResourceExhausted, Code::Internal].contains(&status.code())
                }
            };
            if is_final {
                (final_failures, scan) = (final_failures + 1, None);
            }
            let is_cancelled = self.orders.borrow().goal == Goal::GiveUp && !error.is_transient();
            if final_failures == 3 || is_cancelled {
                let (kind, what) = match error {
                    TransferError::Local(_) => {
                        (FailureKind::Node, format!("could not read the job's files: {error}"))
                    }
                    _ => (FailureKind::Upload, error.to_string()),
                };
                return self.fail(kind, what, clock::unix_ms());
            }
            self.say(format!("retrying the upload ({error})")).await;
            backoff.wait().await;
        }
    }
}
