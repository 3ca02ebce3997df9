//! A folder of blobs. `DIGEST` is whole and verified; `DIGEST.part` is a start to resume from.

use crate::{
    Folder, MAX_MANIFEST_BYTES, MAX_MANIFEST_FILES, Origin, Source,
    blob::{blob_of_bytes, check_blob, feed},
    folder::sync_dir,
    open_regular,
};
use cap_std::fs::{Dir, OpenOptions};
use futures_util::{Stream, StreamExt};
use prost::Message;
use ranq_proto::v1::{Blob, BlobRange, Manifest, Piece};
use ring::digest::{Context, SHA256};
use std::{
    any::Any,
    fs::File,
    io::{self, ErrorKind, Read, Write},
    path::{Path, PathBuf},
    pin::pin,
    sync::Arc,
};

/// Lets a store's owner refuse writes, and keep count of what the store takes.
pub trait Accounting: Send + Sync {
    /// Asks for room. What it returns is dropped once the bytes are written.
    fn reserve(&self, _bytes: u64, _new_files: u64) -> io::Result<Box<dyn Any>> {
        Ok(Box::new(()))
    }

    /// Runs a change that may alter the lengths of these files, and of no others.
    fn track(
        &self,
        _dir: &Dir,
        _paths: &[&Path],
        change: &mut dyn FnMut() -> io::Result<()>,
    ) -> io::Result<()> {
        change()
    }
}

impl Accounting for () {}

#[derive(Clone)]
pub struct BlobStore {
    pub(crate) folder: Folder,
    pub(crate) path: PathBuf,
    durable: bool,
    accounting: Arc<dyn Accounting>,
}

impl BlobStore {
    /// For the scheduler: a blob that has arrived survives a power cut.
    pub fn durable(folder: Folder, path: impl Into<PathBuf>) -> Self {
        Self { folder, path: path.into(), durable: true, accounting: Arc::new(()) }
    }

    /// For downloads on their way into a tree.
    pub fn staging(folder: Folder, path: impl Into<PathBuf>) -> Self {
        Self { folder, path: path.into(), durable: false, accounting: Arc::new(()) }
    }

    pub fn with_accounting(self, accounting: Arc<dyn Accounting>) -> Self {
        Self { accounting, ..self }
    }

    pub(crate) fn whole(&self, blob: &Blob) -> PathBuf {
        self.path.join(&blob.sha256)
    }

    fn part(&self, blob: &Blob) -> PathBuf {
        self.whole(blob).with_extension("part")
    }

    pub(crate) fn temporary(&self) -> PathBuf {
        self.path.join(format!("{:x}.tmp", fastrand::u64(..)))
    }

    pub fn source(&self, blob: Blob, offset: u64) -> io::Result<Source> {
        check_blob(&blob)?;
        Ok(Source { origin: Origin::File(self.folder.clone(), self.whole(&blob)), blob, offset })
    }

    /// Blocks. The blob, or else the start of it, which is not verified yet.
    pub fn open_so_far(&self, blob: &Blob) -> io::Result<File> {
        check_blob(blob)?;
        self.folder.enter(|dir| {
            let whole = || open_regular(dir, self.whole(blob));
            // The part may become whole between two looks.
            whole().or_else(|_| open_regular(dir, self.part(blob))).or_else(|_| whole())
        })
    }

    /// What is still to come of each blob that is not here.
    pub async fn missing(&self, blobs: Vec<Blob>) -> io::Result<Vec<BlobRange>> {
        self.missing_unless(blobs, |_, _, _| true).await
    }

    /// Like `missing`, but a file of the right length must also pass `is_intact`.
    pub async fn missing_unless(
        &self,
        blobs: Vec<Blob>,
        is_intact: impl Fn(&Dir, &Path, &Blob) -> bool + Send + 'static,
    ) -> io::Result<Vec<BlobRange>> {
        let store = self.clone();
        let find = move |dir: &Dir| {
            let mut missing = Vec::new();
            for blob in blobs {
                check_blob(&blob)?;
                let path = store.whole(&blob);
                let is_here = dir.metadata(&path).is_ok_and(|whole| whole.len() == blob.size);
                if !is_here || !is_intact(dir, &path, &blob) {
                    let offset = store.resumable_bytes(dir, &blob).unwrap_or(0);
                    missing.push(BlobRange { blob: Some(blob), offset });
                }
            }
            Ok(missing)
        };
        self.folder.run(find).await
    }

    fn resumable_bytes(&self, dir: &Dir, blob: &Blob) -> Option<u64> {
        let part = open_regular(dir, self.part(blob)).ok()?;
        part.try_lock().ok()?;
        Some(part.metadata().ok()?.len().min(blob.size))
    }

    /// Stores what a stream of pieces holds. A blob that it leaves unfinished can be resumed.
    pub async fn receive<E: From<io::Error>>(
        &self,
        batches: impl Stream<Item = Result<Vec<Piece>, E>>,
    ) -> Result<(), E> {
        let mut batches = pin!(batches);
        let mut incoming = None;
        while let Some(batch) = batches.next().await {
            let (store, batch) = (self.clone(), batch?);
            incoming = self.folder.run(move |dir| store.write_batch(dir, incoming, batch)).await?;
        }
        Ok(())
    }

    fn write_batch(
        &self,
        dir: &Dir,
        mut incoming: Option<Incoming>,
        batch: Vec<Piece>,
    ) -> io::Result<Option<Incoming>> {
        let bytes = batch.iter().map(|piece| piece.data.len() as u64).sum();
        let new_files = batch.iter().filter(|piece| piece.offset == 0).count() as u64;
        let _room = self.accounting.reserve(bytes, new_files)?;
        dir.create_dir_all(&self.path)?;
        let mut any_whole = false;
        for piece in batch {
            let blob = piece.blob.unwrap_or_default();
            let mut current = match incoming.take() {
                Some(current) if current.blob == blob && current.written == piece.offset => current,
                _ => self.begin(dir, blob, piece.offset, piece.data.len())?,
            };
            let path = current.path.clone();
            self.accounting.track(dir, &[&path], &mut || current.append(&piece.data))?;
            if current.written < current.blob.size {
                incoming = Some(current);
            } else {
                self.complete(dir, current)?;
                any_whole = true;
            }
        }
        if any_whole && self.durable {
            self.path.ancestors().try_for_each(|folder| sync_dir(dir, folder.join(".")))?;
        }
        Ok(incoming)
    }

    fn begin(
        &self,
        dir: &Dir,
        blob: Blob,
        offset: u64,
        first_piece: usize,
    ) -> io::Result<Incoming> {
        check_blob(&blob)?;
        let open = |path: &PathBuf| {
            let file = dir.open_with(path, OpenOptions::new().read(true).append(true).create(true));
            file.map(cap_std::fs::File::into_std)
        };
        let mut digest = Context::new(&SHA256);
        if offset > 0 || (first_piece as u64) < blob.size {
            let path = self.part(&blob);
            let file = open(&path)?;
            // Two nodes often send the same file at once. The second writes a copy of its own.
            let ours = file.try_lock().is_ok() && is_still_at(dir, &path, &file);
            if ours && feed(&mut digest, (&file).take(offset))? == offset {
                // Once a file has been cut to nothing, ext4 makes its close wait for the disk.
                if file.metadata()?.len() > offset {
                    self.accounting.track(dir, &[&path], &mut || file.set_len(offset))?;
                }
                return Ok(Incoming { blob, file, path, digest, written: offset, cleanup: None });
            } else if offset > 0 {
                return Err(io::Error::new(
                    ErrorKind::ResourceBusy,
                    "the start of this file is not here",
                ));
            }
        }
        let path = self.temporary();
        let cleanup = Some(RemoveOnDrop(self.clone(), path.clone()));
        Ok(Incoming { blob, file: open(&path)?, path, digest, written: 0, cleanup })
    }

    fn complete(&self, dir: &Dir, incoming: Incoming) -> io::Result<()> {
        let Incoming { blob, file, path, digest, written, cleanup: _cleanup } = incoming;
        if written != blob.size || hex::encode(digest.finish()) != blob.sha256 {
            self.remove(dir, &path)?;
            let why = "a file does not match its checksum; it changed or was damaged on the way";
            return Err(io::Error::new(ErrorKind::InvalidData, why));
        }
        if self.durable {
            file.sync_data()?;
        }
        let whole = self.whole(&blob);
        self.accounting.track(dir, &[&path, &whole], &mut || dir.rename(&path, dir, &whole))
    }

    fn remove(&self, dir: &Dir, path: &Path) -> io::Result<()> {
        self.accounting.track(dir, &[path], &mut || dir.remove_file(path))
    }

    pub async fn read_manifest(&self, blob: Blob) -> io::Result<Manifest> {
        check_blob(&blob)?;
        let path = self.whole(&blob);
        let read = move |dir: &Dir| {
            let mut bytes = Vec::new();
            open_regular(dir, path)?.take(MAX_MANIFEST_BYTES).read_to_end(&mut bytes)?;
            decode_manifest(&blob, &bytes)
        };
        self.folder.run(read).await
    }

    pub async fn write_manifest(&self, manifest: &Manifest) -> io::Result<Blob> {
        let data = manifest.encode_to_vec();
        let blob = blob_of_bytes(&data);
        let piece = Piece { blob: Some(blob.clone()), offset: 0, data: data.into() };
        self.receive(futures_util::stream::iter([io::Result::Ok(vec![piece])])).await?;
        Ok(blob)
    }
}

/// A manifest with its entries only counted.
#[derive(Message)]
struct Outline {
    #[prost(message, repeated, tag = "1")]
    files: Vec<()>,
}

pub(crate) fn decode_manifest(blob: &Blob, bytes: &[u8]) -> io::Result<Manifest> {
    if Outline::decode(bytes).map_err(|_| damaged_manifest())?.files.len() > MAX_MANIFEST_FILES {
        return Err(too_many_files());
    }
    let manifest = Manifest::decode(bytes).ok().filter(|_| blob_of_bytes(bytes) == *blob);
    manifest.ok_or_else(damaged_manifest)
}

fn damaged_manifest() -> io::Error {
    io::Error::new(ErrorKind::InvalidData, "a list of files is damaged or too long")
}

pub(crate) fn too_many_files() -> io::Error {
    io::Error::new(
        ErrorKind::InvalidInput,
        "there are too many files to list; pack them into an archive",
    )
}

/// The last holder of a part's lock may have renamed it just before we got the lock.
fn is_still_at(dir: &Dir, path: &PathBuf, file: &File) -> bool {
    use {cap_std::fs::MetadataExt as _, std::os::unix::fs::MetadataExt as _};
    matches!((dir.metadata(path), file.metadata()), (Ok(named), Ok(open)) if named.ino() == open.ino())
}

struct Incoming {
    blob: Blob,
    file: File,
    path: PathBuf,
    digest: Context,
    written: u64,
    cleanup: Option<RemoveOnDrop>,
}

impl Incoming {
    fn append(&mut self, data: &[u8]) -> io::Result<()> {
        self.file.write_all(data)?;
        self.digest.update(data);
        self.written += data.len() as u64;
        Ok(())
    }
}

/// Nothing can resume a temporary file, so it must not outlive its transfer.
struct RemoveOnDrop(BlobStore, PathBuf);

impl Drop for RemoveOnDrop {
    fn drop(&mut self) {
        let _ = self.0.folder.enter(|dir| self.0.remove(dir, &self.1));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use futures_util::stream;

    const DATA: &[u8] = b"0123456789";

    fn store() -> (tempfile::TempDir, BlobStore, Blob) {
        let dir = tempfile::tempdir().unwrap();
        let store = BlobStore::durable(Folder::open(dir.path()).unwrap(), "blobs/alice");
        (dir, store, blob_of_bytes(DATA))
    }

    fn piece(offset: u64, data: &'static [u8]) -> Vec<Piece> {
        vec![Piece { blob: Some(blob_of_bytes(DATA)), offset, data: data.into() }]
    }

    async fn send(store: &BlobStore, batches: Vec<Vec<Piece>>) -> io::Result<()> {
        store.receive(stream::iter(batches).map(Ok)).await
    }

    async fn resume_offsets(store: &BlobStore, blob: &Blob) -> Vec<u64> {
        store.missing(vec![blob.clone()]).await.unwrap().iter().map(|range| range.offset).collect()
    }

    #[tokio::test]
    async fn a_broken_transfer_resumes() {
        let (dir, store, blob) = store();
        send(&store, vec![piece(0, b"0123")]).await.unwrap();
        assert_eq!(resume_offsets(&store, &blob).await, [4]);
        send(&store, vec![piece(4, b"456"), piece(7, b"789")]).await.unwrap();
        assert_eq!(resume_offsets(&store, &blob).await, [0; 0]);
        assert_eq!(std::fs::read(dir.path().join(store.whole(&blob))).unwrap(), DATA);
    }

    #[tokio::test]
    async fn a_damaged_start_is_caught_and_dropped() {
        let (_dir, store, blob) = store();
        send(&store, vec![piece(0, b"XXXX")]).await.unwrap();
        let error = send(&store, vec![piece(4, b"456789")]).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidData);
        assert_eq!(resume_offsets(&store, &blob).await, [0]);
    }

    #[test]
    fn two_senders_of_one_blob_do_not_mix() {
        let (dir, store, blob) = store();
        store.folder.enter(|root| {
            let first = store.write_batch(root, None, piece(0, b"0123")).unwrap();
            let second = store.write_batch(root, None, piece(0, b"012345")).unwrap();
            store.write_batch(root, first, piece(4, b"456789")).unwrap();
            store.write_batch(root, second, piece(6, b"6789")).unwrap();
        });
        assert_eq!(std::fs::read(dir.path().join(store.whole(&blob))).unwrap(), DATA);
        assert_eq!(std::fs::read_dir(dir.path().join("blobs/alice")).unwrap().count(), 1);
    }

    #[test]
    fn entries_are_counted_before_they_take_memory() {
        let decode = |files| {
            let bytes = [0x0a, 0].repeat(files);
            decode_manifest(&blob_of_bytes(&bytes), &bytes).map(|manifest| manifest.files.len())
        };
        assert_eq!(decode(MAX_MANIFEST_FILES).unwrap(), MAX_MANIFEST_FILES);
        assert!(decode(MAX_MANIFEST_FILES + 1).unwrap_err().to_string().contains("an archive"));
    }

    #[tokio::test]
    async fn a_digest_cannot_be_a_path() {
        let (_dir, store, _) = store();
        let error =
            store.missing(vec![Blob { sha256: "../bob/x".into(), size: 1 }]).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
    }
}
