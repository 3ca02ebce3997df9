//! Reads a job's files for their digests, on a thread that gives way to jobs and can be stopped.

use super::listing::place_of;
use cap_std::fs::Dir;
use ranq_files::{Contents, Folder, Origin, Source, blob_of_reader};
use ranq_proto::v1::{Blob, File};
use std::{
    io::{self, Read},
    sync::Arc,
};
use tokio::sync::oneshot;

/// It still gets a tenth of a core that is busy.
const NICENESS: i32 = 10;

pub struct Hasher<'a> {
    folder: &'a Folder,
    is_wanted: &'a dyn Fn() -> bool,
}

/// When the future is dropped, the hasher fails from then on.
pub async fn in_background<R: Send + 'static>(
    folder: &Folder,
    work: impl FnOnce(&Dir, &Hasher<'_>) -> R + Send + 'static,
) -> io::Result<R> {
    let (folder, (done, result)) = (folder.clone(), oneshot::channel());
    // The thread is its own, since a priority cannot be raised again. Disk priority follows it.
    std::thread::Builder::new().name("hash".into()).spawn(move || {
        let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), NICENESS);
        let hasher = Hasher { folder: &folder, is_wanted: &|| !done.is_closed() };
        let outcome = folder.enter(|dir| work(dir, &hasher));
        let _ = done.send(outcome);
    })?;
    result.await.map_err(io::Error::other)
}

impl Hasher<'_> {
    /// For a file with no holes, whose digest is known.
    pub fn source_of(&self, file: &File) -> Source {
        let blob = Blob { sha256: file.sha256.clone(), size: file.size };
        Source { blob, origin: Origin::File(self.folder.clone(), place_of(file)), offset: 0 }
    }

    /// Completes the file's entry. Unless it `stays_open`, it is opened again when it is sent.
    pub fn hash(
        &self,
        file: &mut File,
        contents: Arc<Contents>,
        stays_open: bool,
    ) -> io::Result<Source> {
        let blob = blob_of_reader(Stoppable(contents.read_from(0), self.is_wanted))?;
        (file.sha256, file.extents) = (blob.sha256.clone(), contents.extents());
        let origin = match stays_open || !file.extents.is_empty() {
            true => Origin::Open(contents),
            false => Origin::File(self.folder.clone(), place_of(file)),
        };
        Ok(Source { blob, origin, offset: 0 })
    }
}

struct Stoppable<'a, R>(R, &'a dyn Fn() -> bool);

impl<R: Read> Read for Stoppable<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.1() { self.0.read(buffer) } else { Err(io::Error::other("it is no longer wanted")) }
    }
}
