//! What each rank uses, and when it last showed a sign of life.

use super::Counter;
use crate::{
    attempt::record::Record,
    clock,
    ranks::Rank,
    supervisor::{LOGS, PROGRESS},
};
use cap_std::fs::{Dir, Metadata, MetadataExt};
use ranq_proto::v1::{GpuUse, LogSource, RankUse};
use std::{collections::BTreeMap, path::Path};

/// The time since each log was last written, in milliseconds.
#[derive(Default)]
pub struct Quiet {
    of_ranks: BTreeMap<u32, u64>,
    /// It counts the launcher's log and the progress file too.
    pub of_all: Option<u64>,
}

impl Quiet {
    /// Blocks.
    pub fn read(record: &Record) -> Self {
        record.folder().map(|folder| folder.enter(Self::of_folder)).unwrap_or_default()
    }

    fn of_folder(dir: &Dir) -> Self {
        let (mut quiet, now_ms) = (Self::default(), clock::unix_ms());
        let age_ms = |file: Metadata| {
            let written_ms =
                file.mtime().saturating_mul(1000).saturating_add(file.mtime_nsec() / 1_000_000);
            now_ms.saturating_sub(written_ms).max(0) as u64
        };
        let mut ages = Vec::from_iter(dir.metadata(Path::new("run").join(PROGRESS)).map(age_ms));
        let Ok(logs) = dir.open_dir(LOGS) else { return quiet };
        for (stream, log) in ranq_files::log::list(&logs).unwrap_or_default() {
            let Some(age) = log.last_file(&logs).map(age_ms) else { continue };
            ages.push(age);
            if stream.source() == LogSource::Rank {
                quiet
                    .of_ranks
                    .entry(stream.index)
                    .and_modify(|it| *it = age.min(*it))
                    .or_insert(age);
            }
        }
        Self { of_all: ages.into_iter().min(), ..quiet }
    }
}

/// Each rank's CPU time.
#[derive(Default)]
pub struct RankMeters(BTreeMap<u32, Counter>);

impl RankMeters {
    /// Blocks.
    pub fn read(&mut self, ranks: &[Rank], quiet: &Quiet) -> Vec<RankUse> {
        self.0.retain(|number, _| ranks.iter().any(|rank| rank.number == *number));
        let rank_use = |rank: &Rank| {
            let cpu_micros = rank.processes.iter().map(|process| process.cpu_micros()).sum();
            let rate = self.0.entry(rank.number).or_default().rate(cpu_micros, clock::boot_ms());
            RankUse {
                rank: rank.number,
                cpus: rate.map(|rate| rate / 1e6),
                memory_bytes: rank.processes.iter().map(|process| process.resident_bytes()).sum(),
                gpu_utilization_ratio: None,
                quiet_ms: rank.log.and_then(|log| quiet.of_ranks.get(&log).copied()),
            }
        };
        ranks.iter().map(rank_use).collect()
    }
}

/// Deals the job's GPUs out to its ranks in order, as the frameworks do.
pub fn share_gpus(ranks: &mut [RankUse], gpus: &[GpuUse]) {
    let count = ranks.len();
    for (at, rank) in ranks.iter_mut().enumerate() {
        let own =
            gpus.iter().take(((at + 1) * gpus.len()).div_ceil(count)).skip(at * gpus.len() / count);
        let ratios = Vec::from_iter(own.filter_map(|gpu| gpu.utilization_ratio));
        rank.gpu_utilization_ratio =
            (!ratios.is_empty()).then(|| ratios.iter().sum::<f64>() / ratios.len() as f64);
    }
}
