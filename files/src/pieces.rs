//! Cuts blobs into batches of pieces, so that small files share a message and large ones use little memory.

use crate::{Contents, Folder, open_regular};
use bytes::Bytes;
use futures_util::{Stream, stream};
use ranq_proto::v1::{Blob, Piece};
use std::{
    collections::VecDeque,
    fs::File,
    io::{self, Read, Seek, SeekFrom},
    path::PathBuf,
    sync::Arc,
};

pub(crate) const BATCH_BYTES: u64 = 1 << 20;
/// Charged for each piece, which bounds the number of files in a batch.
pub(crate) const PIECE_COST: u64 = 4 << 10;

#[derive(Clone)]
pub enum Origin {
    File(Folder, PathBuf),
    Open(Arc<Contents>),
    Memory(Bytes),
}

/// A blob to send from `offset` on.
#[derive(Clone)]
pub struct Source {
    pub blob: Blob,
    pub origin: Origin,
    pub offset: u64,
}

impl Source {
    fn read(&self, length: usize) -> io::Result<Bytes> {
        match &self.origin {
            Origin::Memory(bytes) => Ok(bytes.slice(self.offset as usize..).slice(..length)),
            Origin::Open(contents) => {
                let mut data = vec![0; length];
                contents.read_from(self.offset).read_exact(&mut data).map(|()| data.into())
            }
            Origin::File(folder, path) => {
                let read =
                    folder.enter(|dir| read_at(open_regular(dir, path)?, self.offset, length));
                read.map_err(|error| {
                    io::Error::new(error.kind(), format!("cannot read {}: {error}", path.display()))
                })
            }
        }
    }
}

/// Unlike `read_exact_at`, this needs no buffer that is first filled with zeros.
fn read_at(mut file: File, offset: u64, length: usize) -> io::Result<Bytes> {
    let mut data = Vec::with_capacity(length);
    file.seek(SeekFrom::Start(offset))?;
    if file.take(length as u64).read_to_end(&mut data)? < length {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok(data.into())
}

/// Reads only as the stream is polled, and holds no thread while a slow peer keeps it waiting.
pub fn read_pieces(
    sources: Vec<Source>,
) -> impl Stream<Item = io::Result<Vec<Piece>>> + Send + 'static {
    stream::try_unfold(VecDeque::from(sources), |mut sources| async move {
        if sources.is_empty() {
            return Ok(None);
        }
        tokio::task::spawn_blocking(move || Ok(Some((next_batch(&mut sources)?, sources)))).await?
    })
}

fn next_batch(sources: &mut VecDeque<Source>) -> io::Result<Vec<Piece>> {
    let mut batch = Vec::new();
    let mut room = BATCH_BYTES;
    while let Some(source) = sources.front_mut().filter(|_| room > 0) {
        source.offset = source.offset.min(source.blob.size);
        let length = room.min(source.blob.size - source.offset);
        let data = source.read(length as usize)?;
        batch.push(Piece { blob: Some(source.blob.clone()), offset: source.offset, data });
        room = room.saturating_sub(length + PIECE_COST);
        source.offset += length;
        if source.offset == source.blob.size {
            sources.pop_front();
        }
    }
    Ok(batch)
}
