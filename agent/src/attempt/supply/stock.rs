//! The files that a node offers to its gang, and where they are while they arrive and afterwards.

use crate::{
    attempt::job_inputs::{ARRIVING, INPUTS},
    supervisor::{RESTORED, WORK},
};
use bytes::Bytes;
use ranq_files::{BlobStore, Contents, Folder, blob_of, open_regular, path_of};
use ranq_proto::v1::{Blob, BlobRange, File};
use std::{
    collections::{HashMap, VecDeque},
    io::{self, Read},
    os::unix::fs::FileExt,
    path::Path,
};

/// Each node of a chain delays the next by the time that one batch takes.
const BATCH_BYTES: u64 = 256 << 10;
/// Charged for each part, which bounds the number of files in a batch.
const PART_COST: u64 = 2 << 10;
/// The folders whose files move on before the ranks start, and where to.
const MOVES: [(&str, &str); 2] = [(RESTORED, WORK), (ARRIVING, INPUTS)];

pub struct Stock {
    staging: BlobStore,
    home: Option<Folder>,
    /// Nothing else is ever read. Each has the file in `home` that holds it or will, if there is one.
    blobs: HashMap<Blob, Option<File>>,
}

impl Stock {
    pub fn new(staging: BlobStore, blobs: &[Blob]) -> Self {
        Self { staging, home: None, blobs: blobs.iter().map(|it| (it.clone(), None)).collect() }
    }

    /// Adds files by their paths in a job's folder. The job may change them, which the receiver notices.
    pub fn with_files(mut self, home: Folder, files: &[File]) -> Self {
        self.blobs.extend(files.iter().filter_map(|it| Some((blob_of(it)?, Some(it.clone())))));
        Self { home: Some(home), ..self }
    }

    pub fn len(&self) -> usize {
        self.blobs.len()
    }

    pub fn has(&self, range: &BlobRange) -> bool {
        range.blob.as_ref().is_some_and(|it| range.offset <= it.size && self.blobs.contains_key(it))
    }

    /// Blocks. Takes from the front of `wanted` what has arrived so far, up to a batch.
    pub fn read(&self, wanted: &mut VecDeque<(Blob, u64)>) -> Vec<Bytes> {
        let (mut parts, mut room) = (Vec::new(), BATCH_BYTES);
        while let Some((blob, offset)) = wanted.front_mut().filter(|_| room > 0) {
            let most = room.min(blob.size - *offset);
            let part = self.read_staged(blob, *offset, most);
            let part = part.or_else(|_| self.read_placed(blob, *offset, most)).unwrap_or_default();
            if part.is_empty() && most > 0 {
                break;
            }
            *offset += part.len() as u64;
            room = room.saturating_sub(part.len() as u64 + PART_COST);
            parts.push(part.into());
            if *offset < blob.size {
                break;
            }
            wanted.pop_front();
        }
        parts
    }

    fn read_staged(&self, blob: &Blob, offset: u64, most: u64) -> io::Result<Vec<u8>> {
        let mut part = vec![0; most as usize];
        let length = self.staging.open_so_far(blob)?.read_at(&mut part, offset)?;
        part.truncate(length);
        Ok(part)
    }

    fn read_placed(&self, blob: &Blob, offset: u64, most: u64) -> io::Result<Vec<u8>> {
        let placed = self.home.as_ref().zip(self.blobs.get(blob).and_then(Option::as_ref));
        let (home, file) = placed.ok_or(io::ErrorKind::NotFound)?;
        let path = path_of(&file.path);
        let moved = |(from, to)| Some(Path::new(to).join(path.strip_prefix(from).ok()?));
        let mut paths = [path.to_owned()].into_iter().chain(MOVES.into_iter().filter_map(moved));
        let opened = home.enter(|dir| paths.find_map(|path| open_regular(dir, path).ok()));
        let opened = opened.filter(|it| it.metadata().is_ok_and(|it| it.len() == file.size));
        let contents = Contents::as_listed(opened.ok_or(io::ErrorKind::NotFound)?, file);
        let mut part = vec![0; most as usize];
        contents.read_from(offset).read_exact(&mut part)?;
        Ok(part)
    }
}
