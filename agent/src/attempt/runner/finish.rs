//! Gets an attempt's files off the node, once its processes are gone.

use super::Runner;
use crate::{
    attempt::{Metrics, collect, mounts, progress::Outcome, record::Note, retire, ship::Shipper},
    cause::Cause,
    storage::Waiting,
};
use ranq_files::TransferError;
use ranq_proto::{Backoff, v1::Goal};
use std::{pin::pin, sync::Arc, time::Duration};
use tokio::sync::watch;
use tonic::Code;

const LOG_PATIENCE: Duration = Duration::from_secs(5);
/// A cancel that comes just as a job ends should not leave its few files behind.
const CANCEL_PATIENCE: Duration = Duration::from_secs(10);

impl Runner {
    pub(super) async fn finish(&mut self, shipper: &mut Shipper) -> Outcome {
        if self.progress.report.is_idle {
            let _ = std::fs::remove_file(self.record.path(Note::Cpus));
            self.send().await;
        }
        let mounts = self.mounts.borrow().clone();
        let metrics = Metrics::of_attempt(&self.record, &self.assignment, &mounts).await;
        drop(mounts);
        self.progress.report.metrics = metrics.numbers;
        self.progress.report.warnings.extend(metrics.warning);
        self.flush(shipper).await;
        self.collect(shipper).await;
        Outcome::Collected
    }

    /// Waits for cached writes to reach their storage. Only a cancel ends that, and only while it fails.
    async fn flush(&mut self, shipper: &mut Shipper) {
        let mounts = self.mounts.borrow().clone();
        let (progress, mut heard) = watch::channel(Waiting::default());
        let mut flushing = pin!(mounts.flush(&progress));
        let mut has_waited = false;
        let failure = loop {
            tokio::select! {
            flushed = &mut flushing => break flushed.err().map(|error| format!("{error:#}")),
            Ok(()) = heard.changed() => {}
            }
            let waiting = heard.borrow_and_update().clone();
            if waiting.trouble.is_some() && self.orders.borrow().goal == Goal::GiveUp {
                break waiting.trouble;
            }
            if !std::mem::replace(&mut has_waited, true) {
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
            self.progress.report.warnings.push(format!("{files} never reached the storage; `ranq get {} .unsent --attempt {}` fetches them", id.job, id.number));
        }
        if let Some(why) = failure {
            self.fail(Cause::Unflushed(why));
        }
    }

    /// Keeps trying while the scheduler is away or short of disk, unless the job is cancelled.
    async fn collect(&mut self, shipper: &mut Shipper) {
        let was_stopped = self.orders.borrow().goal == Goal::GiveUp || self.progress.was_stopped();
        let mut orders = self.orders.clone();
        let cancelled = async {
            // A job that a cancel has stopped is still to give up its files. It skips `Goal::Finish`.
            let next =
                orders.wait_for(|orders| orders.goal >= Goal::Finish).await.map(|it| it.goal);
            if was_stopped && next.is_ok_and(|goal| goal == Goal::GiveUp) {
                std::future::pending().await
            }
            drop(orders.wait_for(|orders| orders.goal == Goal::GiveUp).await);
            tokio::time::sleep(CANCEL_PATIENCE).await;
        };
        tokio::select! {
            () = self.upload(shipper) => {}
            () = cancelled => {
                let why = "the job was cancelled while they were being collected";
                self.fail(Cause::Upload(why.into()));
            }
        }
    }

    async fn upload(&mut self, shipper: &mut Shipper) {
        let (mut backoff, mut final_failures, mut scan) = (Backoff::default(), 0, None);
        let may_be_retried = self.progress.report.failure.is_some() || self.progress.was_stopped();
        // A result is read whole, since on some file systems a write leaves no sign in a file's times.
        let known = if may_be_retried { self.digests.clone() } else { Arc::default() };
        loop {
            let attempt = async {
                shipper.finish().await?;
                collect::collect(&self.node, &self.record, &self.assignment, &known, &mut scan)
                    .await
            };
            let error = match attempt.await {
                Ok(collect::Uploaded { collected, warnings, failure }) => {
                    if let Some(why) = failure {
                        self.fail(Cause::Upload(why));
                    }
                    self.progress.report.collected = Some(collected);
                    self.progress.report.warnings.extend(warnings);
                    let is_cancelled = self.orders.borrow().goal == Goal::GiveUp;
                    if may_be_retried && !is_cancelled && retire::is_collected(&self.record) {
                        let files = scan.map(|scan| scan.files).unwrap_or_default();
                        let _ = self.registry.prefetches.carry_over(&self.record, files).await;
                    }
                    return;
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
                return self.fail(match error {
                    TransferError::Local(_) => {
                        Cause::Node(format!("could not read the job's files: {error}"))
                    }
                    _ => Cause::Upload(error.to_string()),
                });
            }
            self.say(format!("retrying the upload ({error})")).await;
            backoff.wait().await;
        }
    }
}
