//! Uploads what a job wrote: all of `$RANQ_OUTPUT`, and its new working files up to a limit.

use super::{
    Node,
    record::{Note, Record},
    setup::earlier_outputs,
};
use crate::supervisor::{OUTPUT, WORK, baseline::Baseline};
use anyhow::{Context, ensure};
use bytesize::ByteSize;
use cap_std::fs::Dir;
use ranq_files::{
    Folder, Found, Origin, Remote, Skipped, Source, TransferError, blob_of, blob_of_reader,
    link_stays_inside, open_regular, path_of, walk,
};
use ranq_proto::{
    count,
    v1::{Assignment, Blob, Collected, File, FileKind, Manifest, RetrieveQuestion},
};
use std::{
    collections::HashMap,
    io,
    path::{Component, Path, PathBuf},
};

/// So that a job which unpacks a data set does not flood the scheduler with small files.
const MOST_WORK_FILES: usize = 10_000;
const EXAMPLES: usize = 3;

/// The files to report, hashed once however often the upload is tried.
#[derive(Default)]
pub struct Scan {
    files: Vec<File>,
    /// Nothing that could be kept: sockets, and links that lead away.
    odd: Vec<Skipped>,
    unreadable: Vec<Skipped>,
}

fn place_of(file: &File) -> PathBuf {
    Path::new(if file.from_work { WORK } else { OUTPUT }).join(path_of(&file.path))
}

pub async fn collect(
    node: &Node,
    record: &Record,
    assignment: &Assignment,
    scanned: &mut Option<Scan>,
) -> Result<(Collected, Vec<String>), TransferError> {
    let folder = record.folder()?;
    let scan = match scanned {
        Some(scan) => scan,
        None => {
            let earlier = earlier_outputs(node, assignment).await?;
            let (job_dir, limit) = (record.job_dir.clone(), assignment.work_limit_bytes);
            scanned
                .insert(folder.run(move |dir| Ok(Scan::of(dir, &job_dir, limit, &earlier))).await?)
        }
    };
    let manifest = if scan.files.is_empty() {
        None
    } else {
        Some(upload(node, record, &folder, scan.files.clone()).await?)
    };
    let total = |on_node: bool| {
        let files = scan
            .files
            .iter()
            .filter(|file| file.kind() != FileKind::Folder && file.on_node == on_node);
        files.fold((0, 0u64), |(count, bytes), file| (count + 1, bytes.saturating_add(file.size)))
    };
    let ((files, bytes), (files_on_node, bytes_on_node)) = (total(false), total(true));
    let working_files = scan.files.iter().filter(|file| file.from_work).count() as u64;
    let collected =
        Collected { manifest, files, bytes, files_on_node, bytes_on_node, working_files };
    // Without these notes the folder is merely kept for a while, so a full disk is no failure.
    for (root, note, held) in
        [(OUTPUT, Note::OutputCollected, 0), (WORK, Note::WorkCollected, files_on_node)]
    {
        if held == 0 && !scan.unreadable.iter().any(|file| file.path.starts_with(root)) {
            let _ = record.write(note, "");
        }
    }
    let warnings = scan.warnings(record, assignment, &collected);
    Ok((collected, warnings))
}

async fn upload(
    node: &Node,
    record: &Record,
    folder: &Folder,
    files: Vec<File>,
) -> Result<Blob, TransferError> {
    let source = |file: &File| {
        Some(Source {
            blob: blob_of(file)?,
            origin: Origin::File(folder.clone(), place_of(file)),
            offset: 0,
        })
    };
    let sources: Vec<_> = files.iter().filter_map(source).collect();
    Remote::new(node.data.clone(), record.id.job).upload_tree(&Manifest { files }, &sources).await
}

/// Uploads files that were left on the node, and returns their manifest.
pub async fn retrieve(node: &Node, question: RetrieveQuestion) -> anyhow::Result<Blob> {
    let record = Record::new(&node.state, question.attempt.unwrap_or_default());
    let folder = record
        .folder()
        .ok()
        .context("the files were kept for a time, and have now been removed")?;
    let scan = match question.wanted {
        Some(wanted) => {
            let wanted = Remote::new(node.data.clone(), record.id.job)
                .download_manifest(&wanted)
                .await?
                .files;
            let files = wanted.into_iter().map(|file| File { on_node: false, ..file }).collect();
            folder.run(move |dir| Ok(Scan { files, ..Scan::default() }.hashed(dir))).await?
        }
        None => {
            ensure!(
                record.read(Note::KeptUntil).is_some(),
                "the attempt is still being stopped; try again shortly"
            );
            let job_dir = record.job_dir.clone();
            folder.run(move |dir| Ok(Scan::of(dir, &job_dir, u64::MAX, &[]))).await?
        }
    };
    ensure!(
        !scan.files.is_empty() || scan.unreadable.is_empty(),
        "cannot read {}",
        examples(&scan.unreadable)
    );
    Ok(upload(node, &record, &folder, scan.files).await?)
}

impl Scan {
    fn of(dir: &Dir, job_dir: &Path, work_limit: u64, earlier: &[File]) -> Self {
        let mut scan = Self::default();
        for found in walk(dir, Path::new(OUTPUT), &mut scan.unreadable) {
            scan.add(dir, job_dir, OUTPUT, &found);
        }
        // Without a baseline the command never started.
        if let Some(baseline) = Baseline::load(dir) {
            for found in walk(dir, Path::new(WORK), &mut scan.unreadable) {
                let is_cache =
                    found.path.components().any(|part| part.as_os_str() == "__pycache__");
                if !is_cache && !found.metadata.is_dir() && !baseline.has(&found) {
                    scan.add(dir, job_dir, WORK, &found);
                }
            }
        }
        scan.hold_back_beyond(work_limit);
        let mut scan = scan.hashed(dir);
        let earlier: HashMap<_, _> = earlier
            .iter()
            .map(|file| (&file.path, (file.kind, &file.sha256, &file.link_target)))
            .collect();
        for file in scan.files.iter_mut().filter(|file| !file.from_work) {
            file.inherited =
                earlier.get(&file.path) == Some(&(file.kind, &file.sha256, &file.link_target));
        }
        scan
    }

    fn add(&mut self, dir: &Dir, job_dir: &Path, root: &str, found: &Found) {
        let at = Path::new(root).join(&found.path);
        let described =
            found.describe(dir, &at).map(|file| File { from_work: root == WORK, ..file });
        match described.and_then(|file| settle_link(job_dir, root, file)) {
            Ok(file) => self.files.push(file),
            Err(error) => self.odd.push(Skipped::new(at, error)),
        }
    }

    /// The smallest go first, so that one large file does not keep back many small ones.
    fn hold_back_beyond(&mut self, limit: u64) {
        let is_work = |file: &&mut File| file.from_work && file.kind() == FileKind::File;
        let mut work: Vec<_> = self.files.iter_mut().filter(is_work).collect();
        work.sort_by_key(|file| file.size);
        let mut total = 0u64;
        for (index, file) in work.into_iter().enumerate() {
            total = total.saturating_add(file.size);
            file.on_node = total > limit || index >= MOST_WORK_FILES;
        }
    }

    fn hashed(mut self, dir: &Dir) -> Self {
        self.files.retain_mut(|file| {
            if blob_of(file).is_none() {
                return true;
            }
            let read = open_regular(dir, place_of(file)).and_then(blob_of_reader);
            let read = read.map(|blob| (file.sha256, file.size) = (blob.sha256, blob.size));
            read.map_err(|error| self.unreadable.push(Skipped::new(place_of(file), error))).is_ok()
        });
        self
    }

    fn warnings(
        &self,
        record: &Record,
        assignment: &Assignment,
        collected: &Collected,
    ) -> Vec<String> {
        let node = assignment.node_name();
        let keep = ranq_spec::Duration::from_millis(assignment.keep_on_node_ms);
        let mut warnings = Vec::new();
        if let Some(largest) =
            self.files.iter().filter(|file| file.on_node).max_by_key(|file| file.size)
        {
            warnings.push(format!(
                "{} ({}, such as {}) went past the limit of {} or {MOST_WORK_FILES} files, and stayed on {node}; \
                 `ranq get {}` fetches them for {keep}. Whatever is saved under $RANQ_OUTPUT always comes back",
                count(collected.files_on_node, "working file"),
                ByteSize(collected.bytes_on_node),
                place_of(largest).display(),
                ranq_spec::Size(assignment.work_limit_bytes),
                record.id.job,
            ));
        }
        if !self.odd.is_empty() {
            warnings.push(format!("not collected from {node}: {}", examples(&self.odd)));
        }
        if !self.unreadable.is_empty() {
            let folder = record.job_dir.display();
            warnings.push(format!(
                "unreadable on {node}, and kept in {folder} for {keep}: {}",
                examples(&self.unreadable)
            ));
        }
        warnings
    }
}

/// Makes a link within its own tree relative, and refuses any other.
fn settle_link(job_dir: &Path, root: &str, mut file: File) -> io::Result<File> {
    if file.kind() != FileKind::Link {
        return Ok(file);
    }
    let (path, mut target) = (path_of(&file.path), path_of(&file.link_target).to_owned());
    if let Ok(within) = target.strip_prefix(job_dir.join(root)) {
        let up = std::iter::repeat_n(Component::ParentDir, path.components().count() - 1);
        target = [Component::CurDir].into_iter().chain(up).chain(within.components()).collect();
    }
    if link_stays_inside(path, &target) {
        file.link_target = target.into_os_string().into_encoded_bytes();
        return Ok(file);
    }
    Err(io::Error::other(format!("a link that leads out, to {}", target.display())))
}

fn examples(skipped: &[Skipped]) -> String {
    let named: Vec<_> = skipped.iter().take(EXAMPLES).map(Skipped::to_string).collect();
    match skipped.len() - named.len() {
        0 => named.join(", "),
        more => format!("{} and {more} more", named.join(", ")),
    }
}
