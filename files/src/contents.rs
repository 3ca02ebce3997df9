//! An open file's data without its holes, so that a sparse file costs only what it holds.

use nix::{
    errno::Errno,
    unistd::{Whence, lseek},
};
use ranq_proto::v1::{self, Extent};
use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom},
    os::unix::fs::{FileExt, MetadataExt},
};

/// With less than this in holes a file is sent as it reads, and so keeps its usual SHA-256.
const LEAST_HOLE_BYTES: u64 = 16 << 20;
/// They are part of the manifest. The last one takes in the rest of the file.
const MOST_EXTENTS: usize = 100_000;

pub struct Contents {
    file: File,
    size: u64,
    /// Each with the place where it starts in the data.
    extents: Vec<(u64, Extent)>,
}

impl Contents {
    /// The first `size` bytes of the file.
    pub fn of(file: File, size: u64) -> io::Result<Self> {
        let is_sparse = size.saturating_sub(file.metadata()?.blocks() * 512) >= LEAST_HOLE_BYTES;
        let extents =
            if is_sparse { find_data(&file, size)? } else { vec![Extent { offset: 0, size }] };
        Ok(Self::with_extents(file, size, extents))
    }

    /// The blob of a manifest's entry, in the file that was made from it.
    pub fn as_listed(file: File, entry: &v1::File) -> Self {
        let whole = entry.extents.is_empty().then_some(Extent { offset: 0, size: entry.size });
        Self::with_extents(file, entry.size, entry.extents.iter().copied().chain(whole).collect())
    }

    fn with_extents(file: File, size: u64, extents: Vec<Extent>) -> Self {
        let place = |next: &mut u64, extent: Extent| {
            Some((std::mem::replace(next, *next + extent.size), extent))
        };
        Self { file, size, extents: extents.into_iter().scan(0, place).collect() }
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    pub fn data_bytes(&self) -> u64 {
        self.extents.last().map_or(0, |(start, last)| start + last.size)
    }

    /// As in `File.extents`.
    pub fn extents(&self) -> Vec<Extent> {
        let listed = self.extents.iter().filter(|_| self.data_bytes() < self.size);
        listed.map(|(_, extent)| *extent).collect()
    }

    /// The same contents in another file, which is empty until then.
    pub fn copy_to(&self, copy: File) -> io::Result<Self> {
        for (_, extent) in &self.extents {
            (&self.file).seek(SeekFrom::Start(extent.offset))?;
            copy_extent(&self.file, &copy, extent)?;
        }
        Ok(Self { file: copy, size: self.size, extents: self.extents.clone() })
    }

    /// Reads the data from this place in it. A file that has shrunk gives an error.
    pub fn read_from(&self, offset: u64) -> impl Read {
        Reader { contents: self, offset }
    }
}

struct Reader<'a> {
    contents: &'a Contents,
    offset: u64,
}

impl Read for Reader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Contents { file, extents, .. } = self.contents;
        let at = extents.partition_point(|(start, extent)| start + extent.size <= self.offset);
        let Some((start, extent)) = extents.get(at) else { return Ok(0) };
        let within = self.offset - start;
        let length = (extent.size - within).min(buffer.len() as u64);
        file.read_exact_at(&mut buffer[..length as usize], extent.offset + within)?;
        self.offset += length;
        Ok(length as usize)
    }
}

fn find_data(file: &File, size: u64) -> io::Result<Vec<Extent>> {
    let seek = |from: u64, whence| match lseek(file, from as _, whence) {
        Err(Errno::ENXIO) => Ok(size),
        found => found.map(|at| size.min(at as u64)),
    };
    let (mut extents, mut end) = (Vec::new(), 0);
    while end < size {
        let offset = seek(end, Whence::SeekData)?;
        end = if extents.len() < MOST_EXTENTS { seek(offset, Whence::SeekHole)? } else { size };
        extents.push(Extent { offset, size: end - offset });
    }
    Ok(extents)
}

/// Makes a sparse file of `size` bytes from its data.
pub(crate) fn spread(data: &File, to: &File, extents: &[Extent], size: u64) -> io::Result<()> {
    extents.iter().try_for_each(|extent| copy_extent(data, to, extent))?;
    to.set_len(size)
}

fn copy_extent(from: &File, mut to: &File, extent: &Extent) -> io::Result<()> {
    to.seek(SeekFrom::Start(extent.offset))?;
    match io::copy(&mut from.take(extent.size), &mut to)? {
        copied if copied < extent.size => Err(io::ErrorKind::UnexpectedEof.into()),
        _ => Ok(()),
    }
}
