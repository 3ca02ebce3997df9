//! Uploads what a job wrote, once its processes are gone.

use super::{
    hashing::{Hasher, in_background},
    listing::{Entries, Listing, MOST_WORK_FILES, examples, place_of, placeholder, totals},
    record::{Note, Record},
    restored::Restored,
};
use crate::node::Node;
use crate::supervisor::{OUTPUT, WORK, baseline::Baseline};
use anyhow::{Context, ensure};
use bytesize::ByteSize;
use cap_std::fs::Dir;
use ranq_files::{Contents, Remote, Skipped, Source, TransferError, blob_of, open_regular};
use ranq_proto::{
    count,
    v1::{Assignment, Blob, Collected, File, Manifest, RetrieveQuestion},
};
use std::{io, sync::Arc, time::Duration};

/// How long to wait before each new try at files that could not be read.
const PAUSES: [Duration; 4] = [
    Duration::from_secs(1),
    Duration::from_secs(2),
    Duration::from_secs(4),
    Duration::from_secs(8),
];

/// The files to report, hashed once however often the upload is tried.
#[derive(Default)]
pub struct Scan {
    pub files: Vec<File>,
    sources: Vec<Source>,
    /// The working files that are past the limit.
    held_back: Vec<File>,
    odd: Vec<Skipped>,
    unreadable: Vec<Skipped>,
}

pub struct Uploaded {
    pub collected: Collected,
    pub warnings: Vec<String>,
    /// Names the outputs that could not be read, if there are any.
    pub failure: Option<String>,
}

/// A file in `known` is not read again while its stamp is the same.
pub async fn collect(
    node: &Node,
    record: &Record,
    assignment: &Assignment,
    known: &Arc<Entries>,
    scanned: &mut Option<Scan>,
) -> Result<Uploaded, TransferError> {
    let scan = match scanned {
        Some(scan) => scan,
        None => scanned.insert(scan_patiently(node, record, assignment, known).await?),
    };
    let manifest =
        if scan.files.is_empty() { None } else { Some(scan.upload(node, record).await?) };
    let lost = Vec::from_iter(scan.unreadable.iter().filter(|it| it.path.starts_with(OUTPUT)));
    let collected = Collected {
        manifest,
        is_after_reboot: assignment.boot_id != node.boot_id,
        lacks_outputs: !lost.is_empty(),
        ..totals(&scan.files)
    };
    for (from_work, note) in [(false, Note::OutputCollected), (true, Note::WorkCollected)] {
        let is_whole = !scan.files.iter().any(|file| file.from_work == from_work && file.on_node);
        // Without its note a folder is merely kept, so a full disk is no failure.
        if is_whole && let Err(error) = record.write(note, "") {
            tracing::warn!("attempt {} keeps files that it has sent: {error}", record.id);
        }
    }
    Ok(Uploaded {
        collected,
        warnings: scan.warnings(record, assignment),
        failure: (!lost.is_empty()).then(|| format!("cannot read {}", examples(&lost))),
    })
}

/// A disk may fail a read for a moment. A file's mode will not change by itself.
async fn scan_patiently(
    node: &Node,
    record: &Record,
    assignment: &Assignment,
    known: &Arc<Entries>,
) -> Result<Scan, TransferError> {
    let restored = Arc::new(Restored::load(node, record, assignment).await?);
    let (folder, limit, mut pauses) =
        (record.folder()?, assignment.work_limit_bytes, PAUSES.iter());
    loop {
        let (record, restored, known) = (record.clone(), restored.clone(), known.clone());
        let scan = in_background(&folder, move |dir, hasher| {
            let mut listing = Listing::take(dir, &record, Baseline::load(dir).as_ref());
            listing.hold_back_beyond(limit, &restored);
            for (path, entry) in &mut listing.entries {
                let same = known
                    .get(path)
                    .filter(|it| it.stamp == entry.stamp && it.file.extents.is_empty());
                entry.file.sha256 = same.map(|it| it.file.sha256.clone()).unwrap_or_default();
            }
            let mut scan = Scan::of(listing).hashed(dir, hasher);
            scan.files.iter_mut().for_each(|file| restored.mark(file));
            scan
        });
        let scan = scan.await?;
        let may_pass = scan.unreadable.iter().any(|it| it.kind != io::ErrorKind::PermissionDenied);
        match pauses.next().filter(|_| may_pass) {
            Some(pause) => tokio::time::sleep(*pause).await,
            None => return Ok(scan),
        }
    }
}

/// Uploads files that were left on the node, and returns their manifest.
pub async fn retrieve(node: &Node, question: RetrieveQuestion) -> anyhow::Result<Blob> {
    let record = Record::new(&node.state, question.attempt.unwrap_or_default());
    let folder = record.folder().ok().context("the node no longer has the files")?;
    let scan = match question.wanted {
        Some(wanted) => {
            let remote = Remote::new(node.data.clone(), record.id.job);
            let wanted = remote.download_manifest(&wanted).await?.files;
            let files = wanted
                .into_iter()
                .map(|file| File { on_node: false, sha256: String::new(), ..file })
                .collect();
            let scan = Scan { files, ..Scan::default() };
            in_background(&folder, |dir, hasher| scan.hashed(dir, hasher)).await?
        }
        None => {
            ensure!(
                record.read(Note::KeptUntil).is_some(),
                "the attempt is still being stopped; try again shortly"
            );
            let record = record.clone();
            let scan = in_background(&folder, move |dir, hasher| {
                Scan::of(Listing::take(dir, &record, Baseline::load(dir).as_ref()))
                    .hashed(dir, hasher)
            });
            scan.await?
        }
    };
    ensure!(
        scan.files.iter().any(|file| !file.on_node) || scan.unreadable.is_empty(),
        "cannot read {}",
        examples(&scan.unreadable)
    );
    Ok(scan.upload(node, &record).await?)
}

impl Scan {
    fn of(Listing { entries, odd, unreadable }: Listing) -> Self {
        let mut files = Vec::from_iter(entries.into_values().map(|entry| entry.file));
        let held_back = files.iter().filter(|file| file.on_node).cloned().collect();
        files.extend(unreadable.iter().map(|skipped| {
            let path = Some(skipped.path.iter().skip(1).collect::<std::path::PathBuf>());
            let path = path.filter(|it| it.file_name().is_some()).unwrap_or(".unreadable".into());
            placeholder(path, skipped.path.starts_with(WORK))
        }));
        Self { files, held_back, odd, unreadable, ..Self::default() }
    }

    fn hashed(mut self, dir: &Dir, hasher: &Hasher<'_>) -> Self {
        for file in self.files.iter_mut().filter(|file| blob_of(file).is_some()) {
            let mut hash = || {
                if !file.sha256.is_empty() {
                    return Ok(hasher.source_of(file));
                }
                let opened = open_regular(dir, place_of(file))?;
                file.size = opened.metadata()?.len();
                hasher.hash(file, Contents::of(opened, file.size)?.into(), false)
            };
            match hash() {
                Ok(source) => self.sources.push(source),
                Err(error) => {
                    file.on_node = true;
                    self.unreadable.push(Skipped::unreadable(place_of(file), &error));
                }
            }
        }
        self
    }

    async fn upload(&self, node: &Node, record: &Record) -> Result<Blob, TransferError> {
        let manifest = Manifest { files: self.files.clone() };
        Remote::new(node.data.clone(), record.id.job).upload_tree(&manifest, &self.sources).await
    }

    fn warnings(&self, record: &Record, assignment: &Assignment) -> Vec<String> {
        let node = assignment.node_name();
        let keep = ranq_spec::kept_for(assignment.keep_on_node_ms);
        let mut warnings = Vec::new();
        if let Some(largest) = self.held_back.iter().max_by_key(|file| file.size) {
            let held = totals(&self.held_back);
            warnings.push(format!(
                "{} ({}, such as {}) went past the limit of {} or {MOST_WORK_FILES} files, and stayed on {node}; \
                 `ranq get {}` fetches them, and they are kept {keep}. Whatever is saved under $RANQ_OUTPUT always comes back",
                count(held.files_on_node, "working file"),
                ByteSize(held.bytes_on_node),
                place_of(largest).display(),
                ranq_spec::Size(assignment.work_limit_bytes),
                record.id.job,
            ));
        }
        if !self.odd.is_empty() {
            warnings.push(format!("not collected from {node}: {}", examples(&self.odd)));
        }
        if !self.unreadable.is_empty() {
            warnings.push(format!(
                "unreadable on {node}, and kept in {} {keep}: {}",
                record.own_dir.display(),
                examples(&self.unreadable)
            ));
        }
        warnings
    }
}
