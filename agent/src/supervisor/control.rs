//! The supervisor's end of the agent's connection. A new connection replaces the last, unless it
//! is for a user's tunnel.

use super::{
    protocol::{self, Order, Plan, Status, TunnelRequest},
    tunnel::refuse,
};
use ranq_proto::v1::Report;
use std::{cell::Cell, io, rc::Rc, time::Duration};
use tokio::{
    net::{UnixListener, UnixStream},
    sync::{Notify, mpsc, watch},
    task::{JoinHandle, spawn_local},
};

/// Between notices of new log data, which batches a flood and delays no first line.
const LOG_NOTICE_GAP: Duration = Duration::from_millis(20);

pub enum Heard {
    Order(Box<Order>),
    TunnelRequest(Box<TunnelRequest>, UnixStream),
    AgentGone,
}

pub struct Control {
    pub heard: mpsc::Receiver<Heard>,
    pub logs_grew: Rc<Notify>,
    status: watch::Sender<Status>,
}

impl Control {
    pub fn start(listener: UnixListener) -> Self {
        let (sender, heard) = mpsc::channel(16);
        let ((status, reports), logs_grew) =
            (watch::channel(Status::default()), Rc::new(Notify::new()));
        let notices = logs_grew.clone();
        spawn_local(async move {
            let current = Rc::new(Cell::new(None));
            loop {
                let Ok((mut stream, _)) = listener.accept().await else {
                    tokio::time::sleep(Duration::from_millis(100)).await;
                    continue;
                };
                let (sender, reports, notices) = (sender.clone(), reports.clone(), notices.clone());
                let current = current.clone();
                spawn_local(async move {
                    let mut first: Order = protocol::receive(&mut stream).await.ok()?;
                    if let Some(request) = first.tunnel.take() {
                        return sender
                            .send(Heard::TunnelRequest(request.into(), stream))
                            .await
                            .ok();
                    }
                    let serving = spawn_local(async move {
                        let _ = sender.send(Heard::Order(first.into())).await;
                        let _ = serve(stream, &sender, reports, &notices).await;
                        let _ = sender.send(Heard::AgentGone).await;
                    });
                    current.replace(Some(serving)).inspect(JoinHandle::abort).map(drop)
                });
            }
        });
        Self { heard, logs_grew, status }
    }

    /// `None` if the agent gives up first.
    pub async fn wait_for_plan(&mut self) -> Option<(Plan, Order)> {
        loop {
            match self.heard.recv().await? {
                Heard::Order(mut order) => match order.plan.take() {
                    Some(plan) => return Some((plan, *order)),
                    None if order.abort => return None,
                    None => {}
                },
                Heard::TunnelRequest(_, agent) => {
                    refuse(agent, "the job is just starting; try again")
                }
                Heard::AgentGone => {}
            }
        }
    }

    pub fn publish(&self, report: &Report, takes_another: bool) {
        if self.status.borrow().report.as_ref() != Some(report) {
            self.status.send_replace(Status { report: Some(report.clone()), takes_another });
        }
    }
}

async fn serve(
    mut stream: UnixStream,
    heard: &mpsc::Sender<Heard>,
    mut reports: watch::Receiver<Status>,
    logs_grew: &Notify,
) -> io::Result<()> {
    let (reader, mut writer) = stream.split();
    let mut reader = tokio::io::BufReader::new(reader);
    let listen = async {
        loop {
            let order = protocol::receive(&mut reader).await?;
            heard
                .send(Heard::Order(Box::new(order)))
                .await
                .map_err(|_| io::ErrorKind::BrokenPipe)?;
        }
    };
    let speak = async {
        if reports.borrow().report.is_some() {
            reports.mark_changed();
        }
        let mut next_notice = tokio::time::Instant::now();
        loop {
            let log_notice = async {
                if next_notice > tokio::time::Instant::now() {
                    tokio::time::sleep_until(next_notice).await;
                }
                logs_grew.notified().await;
            };
            let status = tokio::select! {
                Ok(()) = reports.changed() => reports.borrow_and_update().clone(),
                () = log_notice => Status::default(),
            };
            next_notice = tokio::time::Instant::now()
                + if status.report.is_none() { LOG_NOTICE_GAP } else { Duration::ZERO };
            protocol::send(&mut writer, &status).await?;
        }
    };
    // Orders first: the last one may be an abort, from an agent that has already hung up.
    tokio::select! {
        biased;
        failed = listen => failed,
        failed = speak => failed,
    }
}
