//! Which scheduler leads. No clocks are compared.
//!
//! The leader holds an advisory lock on the connection that it commits through, so one that dies
//! frees it at once. One that freezes stops moving the pulse, and a standby then ends its
//! connection. Each new leader raises the epoch, and a transaction under an older one fails.

use super::{Outage, Postgres};
use anyhow::{Context, Result};
use std::{
    sync::mpsc::{self, RecvTimeoutError},
    time::{Duration, Instant},
};

/// "ranq" in ASCII.
const LOCK: u32 = 0x7261_6e71;
/// How long a leader acts on one confirmation. It must stay well within a lease's margin.
const CONFIRMED_FOR: Duration = Duration::from_millis(500);
const SILENCE: Duration = Duration::from_secs(5);

/// The leader's connection and pulse, and since when a standby has seen them so.
#[derive(Default)]
pub struct LeaderWatch(Option<((i64, i64), Instant)>);

impl Postgres {
    /// False while another scheduler leads.
    pub fn try_to_lead(&self) -> Result<bool> {
        if self.number(&format!("SELECT pg_try_advisory_lock({LOCK})"))? == 0 {
            return Ok(false);
        }
        self.migrate()?;
        let asked_at = Instant::now();
        let epoch = self.number("UPDATE ranq SET epoch = epoch + 1 RETURNING epoch")?;
        self.lead.set(Some((epoch, asked_at)));
        Ok(true)
    }

    /// To be called a few times a second. True if it has ended a silent leader's connection.
    pub fn depose_if_silent(&self, watch: &mut LeaderWatch) -> Result<bool> {
        let holder = format!(
            "FROM pg_locks WHERE locktype = 'advisory' AND granted \
             AND classid = 0 AND objid = {LOCK} AND objsubid = 1 \
             AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
        );
        let pid = self.number(&format!("SELECT CAST(coalesce(max(pid), 0) AS BIGINT) {holder}"))?;
        let pulse = match self.version()? {
            0 => 0,
            _ => self.number("SELECT last_value FROM pulse")?,
        };
        watch.0.take_if(|(seen, _)| *seen != (pid, pulse));
        if watch.0.get_or_insert(((pid, pulse), Instant::now())).1.elapsed() < SILENCE {
            return Ok(false);
        }
        watch.0 = None;
        self.run(&format!("SELECT pg_terminate_backend(pid) {holder} AND pid = {pid}"))?;
        Ok(true)
    }

    /// Building an index may take minutes. Meanwhile a second connection keeps the pulse moving, so
    /// that no standby takes this scheduler for a frozen one.
    pub(super) fn run_for_long(&self, sql: &str) -> Result<()> {
        let (server, (done, is_done)) = (&self.server, mpsc::channel::<()>());
        let runtime = self.runtime.as_ref().context("the connection is closed")?;
        let (failed, has_failed) = tokio::sync::oneshot::channel();
        let beat = move || {
            let second = Self::connect(server)?;
            while is_done.recv_timeout(CONFIRMED_FOR) == Err(RecvTimeoutError::Timeout) {
                second.number("SELECT nextval('pulse')")?;
            }
            anyhow::Ok(())
        };
        std::thread::scope(|scope| {
            scope.spawn(move || beat().map_err(|error| failed.send(error)));
            let _done = done;
            runtime.block_on(async {
                tokio::select! {
                    result = self.client.batch_execute(sql) => Ok(result?),
                    Ok(error) = has_failed => Err(error),
                }
            })
        })
    }

    pub(super) fn is_unconfirmed(&self) -> bool {
        self.lead
            .get()
            .is_some_and(|(_, at)| self.failure.get().is_some() || at.elapsed() > CONFIRMED_FOR)
    }

    /// Sends what waits, and checks the epoch. Within a transaction that also keeps it from changing.
    pub(super) fn send_as_leader(&self) -> Result<()> {
        let ((epoch, _), asked_at) =
            (self.lead.get().unwrap_or((0, Instant::now())), Instant::now());
        let check = self.prepare("SELECT nextval('pulse') FROM ranq WHERE epoch = ?1 FOR SHARE")?;
        self.unsent.borrow_mut().push((check, vec![epoch.into()]));
        if self.send()?.last() != Some(&1) {
            return Err(
                self.break_off(Outage("another scheduler has taken the lead".into()).into())
            );
        }
        self.lead.set(Some((epoch, asked_at)));
        Ok(())
    }
}
