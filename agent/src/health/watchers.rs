//! Looks at the GPUs and at the rest of the machine, each with at most one probe under way.

use super::{Health, Prep};
use crate::hardware::{
    self, Scan,
    probe::{Probe, Reading},
};
use std::{sync::Arc, time::Duration};
use tokio::time::{Instant, timeout};

/// A probe that is already running would not notice that the driver's library was replaced.
const PROBE_LIFE: Duration = Duration::from_secs(30);

impl Health {
    pub(super) async fn watch_gpus(&self) {
        let mut prep = self.prep.subscribe();
        loop {
            let _ = prep.wait_for(|prep| *prep != Prep::Running).await;
            tokio::select! {
                _ = prep.wait_for(|prep| *prep == Prep::Running) => {}
                () = self.probe_gpus() => {}
            }
        }
    }

    async fn probe_gpus(&self) {
        let mut listening: Option<Probe> = None;
        loop {
            let started = Instant::now();
            let mut probe = Probe::start(&self.settings.inspect.probe);
            let mut is_cold = listening.is_none();
            loop {
                let reading = match &mut probe {
                    Ok(probe) if std::mem::take(&mut is_cold) => probe.read_cold().await,
                    Ok(probe) => probe.read().await,
                    Err(error) => Reading::failed(error),
                };
                self.update(|inputs| inputs.take_reading(reading.clone()));
                // The last probe goes only now, so that no Xid falls between the two.
                if let Some(mut last) = listening.take() {
                    let xids = last.read().await.xids;
                    self.update(|inputs| inputs.take_xids(xids));
                    self.end(last).await;
                }
                if !reading.has_driver {
                    if let Ok(probe) = probe {
                        self.end(probe).await;
                    }
                    // A machine that has no driver is not worth a new process every few seconds.
                    let is_cpu_node =
                        reading.driver_error.is_none() && self.latest().findings.is_empty();
                    let rest = self.settings.interval * if is_cpu_node { 6 } else { 1 };
                    let _ = timeout(rest, self.reprobe.notified()).await;
                    break;
                }
                let _ = timeout(self.settings.interval, self.reprobe.notified()).await;
                if started.elapsed() > PROBE_LIFE.min(self.settings.interval * 6) {
                    listening = probe.ok();
                    break;
                }
            }
        }
    }

    async fn end(&self, probe: Probe) {
        let mut ending = std::pin::pin!(probe.end());
        if timeout(self.probe_timeout(), &mut ending).await.is_err() {
            self.update(|inputs| {
                inputs.take_reading(Reading::failed(
                    "the GPU driver hangs, and its probe cannot be killed",
                ))
            });
            ending.await;
        }
    }

    pub(super) async fn watch_machine(self: &Arc<Self>) {
        let mut saved = None;
        loop {
            let (health, memory) = (self.clone(), self.read(|inputs| inputs.memory.clone()));
            let (is_saved, stored) = (saved.as_ref() == Some(&memory), memory.clone());
            let mut scanning = tokio::task::spawn_blocking(move || {
                let (settings, text) = (&health.settings, || serde_json::json!(memory).to_string());
                let file = settings.state.health_memory();
                // After a failure, such as a full disk, it is written again at the next look.
                let is_saved =
                    is_saved || ranq_files::write_private(&file, text().as_bytes()).is_ok();
                health.look_for_filler();
                for folder in health.read(|inputs| inputs.folders.clone()) {
                    let _ = std::fs::canonicalize(folder);
                }
                let scan = hardware::scan(&settings.inspect.sysfs, &settings.state.jobs());
                (scan, settings.check_folders(), is_saved.then_some(memory))
            });
            let scan = match timeout(self.probe_timeout(), &mut scanning).await {
                Ok(scan) => scan,
                Err(_) => {
                    self.update(|inputs| {
                        inputs.scan_hangs = true;
                        inputs.scan.get_or_insert_with(Scan::default);
                    });
                    scanning.await
                }
            };
            let (scan, folder_fault, written) = scan.unwrap_or_default();
            saved = written;
            self.update(|inputs| {
                (inputs.scan, inputs.scan_hangs) = (Some(scan), false);
                (inputs.folder_fault, inputs.stored) = (folder_fault, stored);
                inputs.scanned_at_ms = crate::clock::boot_ms();
                inputs.looks[0] += 1;
            });
            let _ = timeout(self.settings.interval, self.rescan.notified()).await;
        }
    }
}
