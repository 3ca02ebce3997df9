//! Copies files to and from storage, where a checksum would cost a second reading of each.
//! A file is known by its path, size and time instead. It appears whole or not at all, and a
//! broken copy resumes. All of this blocks.

use crate::{
    Skipped, blob_of_bytes, open_regular, path_of,
    pieces::{BATCH_BYTES, PIECE_COST},
    tree::{make_room, modified_unix_ns, place_without_contents, set_mode_and_time},
};
use cap_std::fs::{Dir, OpenOptions};
use ranq_proto::v1::{File, FileKind, FilePiece, FileRange};
use std::{
    collections::VecDeque,
    fs, io,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

const PARTIAL_PREFIX: &str = ".ranq-partial-";
const HEAD_BYTES: u64 = 64 << 10;
const TAIL_BYTES: u64 = 1 << 20;
/// File systems round times.
const SAME_TIME_NS: u64 = 1_000_000;

pub fn is_partial(path: &Path) -> bool {
    path.file_name()
        .is_some_and(|name| name.as_encoded_bytes().starts_with(PARTIAL_PREFIX.as_bytes()))
}

fn partial_of(file: &File) -> PathBuf {
    let stamp = [&file.path[..], &file.size.to_be_bytes(), &file.modified_unix_ns.to_be_bytes()];
    let digest = blob_of_bytes(&stamp.concat()).sha256;
    path_of(&file.path).with_file_name(format!("{PARTIAL_PREFIX}{}", &digest[..24]))
}

fn tail_digest(opened: &fs::File, offset: u64) -> io::Result<String> {
    let mut tail = vec![0; offset.min(TAIL_BYTES) as usize];
    opened.read_exact_at(&mut tail, offset.saturating_sub(TAIL_BYTES))?;
    Ok(blob_of_bytes(&tail).sha256)
}

/// What is still to come of each file that is not in the folder.
pub fn missing(dir: &Dir, files: Vec<File>) -> Vec<FileRange> {
    let is_there = |file: &File| {
        dir.symlink_metadata(path_of(&file.path)).is_ok_and(|there| {
            (file.kind(), there.is_file(), there.len()) == (FileKind::File, true, file.size)
                && modified_unix_ns(&there).abs_diff(file.modified_unix_ns) < SAME_TIME_NS
        })
    };
    let start = |file: &File| {
        let partial = open_regular(dir, partial_of(file))?;
        let offset = partial.metadata()?.len().min(file.size);
        io::Result::Ok((offset, tail_digest(&partial, offset)?))
    };
    let range = |file: File| {
        let (offset, tail_sha256) = start(&file).unwrap_or_default();
        FileRange { file: Some(file), offset, tail_sha256 }
    };
    files.into_iter().filter(|file| !is_there(file)).map(range).collect()
}

pub fn bytes_left(range: &FileRange) -> u64 {
    range.file.as_ref().map_or(0, |file| file.size.saturating_sub(range.offset))
}

/// Gives batches of pieces.
pub struct Reader<F> {
    ranges: VecDeque<FileRange>,
    open: F,
    /// The first of the ranges, and the digest of its start when it was opened.
    current: Option<(fs::File, Option<String>)>,
}

impl<F: FnMut(&File) -> io::Result<fs::File>> Reader<F> {
    pub fn new(ranges: Vec<FileRange>, open: F) -> Self {
        Self { ranges: ranges.into(), open, current: None }
    }

    /// A file that has changed since it was listed is sent as it now is, under its new size and time.
    fn begin(&mut self, file: &mut File, range: &mut FileRange) -> io::Result<fs::File> {
        let opened = (self.open)(file)?;
        (file.size, file.modified_unix_ns) = stamp(&opened)?;
        let is_same = range.file.replace(file.clone()).as_ref() == Some(file);
        if !is_same
            || range.offset > file.size
            || !tail_digest(&opened, range.offset).is_ok_and(|tail| tail == range.tail_sha256)
        {
            range.offset = 0;
        }
        Ok(opened)
    }

    fn read(&mut self, file: &mut File, range: &mut FileRange, most: u64) -> io::Result<Vec<u8>> {
        if file.kind() != FileKind::File {
            return Ok(Vec::new());
        }
        let (opened, head) = match self.current.take() {
            Some(current) => current,
            None => {
                let opened = self.begin(file, range)?;
                let head = head_digest(&opened, file.size).ok();
                (opened, head)
            }
        };
        let changed = || io::Error::other("it changed while it was read; try again");
        let mut data = vec![0; most.min(file.size - range.offset) as usize];
        opened.read_exact_at(&mut data, range.offset).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => changed(),
            _ => error,
        })?;
        if range.offset + (data.len() as u64) < file.size {
            self.current = Some((opened, head));
            return Ok(data);
        }
        // A log that has only grown still has a good start.
        let has_only_grown =
            |size| size > file.size && head_digest(&opened, file.size).ok() == head;
        match stamp(&opened) {
            Ok((size, time))
                if (size, time) != (file.size, file.modified_unix_ns) && !has_only_grown(size) =>
            {
                Err(changed())
            }
            _ => Ok(data),
        }
    }
}

fn stamp(opened: &fs::File) -> io::Result<(u64, i64)> {
    let now = cap_std::fs::Metadata::from_file(opened)?;
    Ok((now.len(), modified_unix_ns(&now)))
}

/// A file's first bytes, which a rewrite would change and an append would not.
fn head_digest(opened: &fs::File, size: u64) -> io::Result<String> {
    tail_digest(opened, size.min(HEAD_BYTES))
}

impl<F: FnMut(&File) -> io::Result<fs::File>> Iterator for Reader<F> {
    type Item = Vec<FilePiece>;

    fn next(&mut self) -> Option<Vec<FilePiece>> {
        let (mut batch, mut room) = (Vec::new(), BATCH_BYTES);
        while let Some(mut range) = self.ranges.pop_front_if(|_| room > 0) {
            let mut file = range.file.clone().unwrap_or_default();
            let (data, problem) = match self.read(&mut file, &mut range, room) {
                Ok(data) => (data, String::new()),
                Err(error) => (Vec::new(), error.to_string()),
            };
            let (offset, length) = (range.offset, data.len() as u64);
            batch.push(FilePiece { file: Some(file), offset, data: data.into(), problem });
            room = room.saturating_sub(length + PIECE_COST);
            if self.current.is_some() {
                self.ranges.push_front(FileRange { offset: offset + length, ..range });
            }
        }
        Some(batch).filter(|batch| !batch.is_empty())
    }
}

/// Takes pieces. One file that cannot be written stops no other.
#[derive(Default)]
pub struct Writer {
    /// With how much of it has come.
    current: Option<(File, fs::File, u64)>,
    skipped: Vec<Skipped>,
}

impl Writer {
    pub fn write(&mut self, dir: &Dir, piece: FilePiece) {
        let file = piece.file.clone().unwrap_or_default();
        let path = path_of(&file.path).to_owned();
        if self.skipped.last().is_none_or(|last| last.path != path)
            && let Err(error) = self.try_write(dir, file, piece)
        {
            self.skipped.push(Skipped::new(path, error));
        }
    }

    fn try_write(&mut self, dir: &Dir, file: File, piece: FilePiece) -> io::Result<()> {
        let partial = partial_of(&file);
        let continued = self.current.take_if(|(current, ..)| *current == file);
        self.note_unfinished();
        if !piece.problem.is_empty() {
            let _ = dir.remove_file(&partial);
            return Err(io::Error::other(piece.problem));
        }
        let (opened, written) = match continued {
            Some((_, opened, written)) => (opened, written),
            None => {
                let path = make_room(dir, ".", &file)?;
                if file.kind() != FileKind::File {
                    return place_without_contents(dir, &path, &file);
                }
                // For reading too, so that a FIFO in its place cannot hang us.
                let mut options = OpenOptions::new();
                options.read(true).write(true).create(true).truncate(piece.offset == 0);
                let opened = dir.open_with(&partial, &options)?.into_std();
                let written = opened.metadata()?.len();
                (opened, written)
            }
        };
        let end = piece.offset.saturating_add(piece.data.len() as u64);
        if piece.offset > written || end > file.size {
            return Err(io::Error::other("a piece of it lies past its size, or after a gap"));
        }
        opened.write_all_at(&piece.data, piece.offset)?;
        if end < file.size {
            self.current = Some((file, opened, end));
            return Ok(());
        }
        set_mode_and_time(&opened, &file);
        // A network file system may tell of a failed write no sooner than this.
        nix::unistd::close(opened)?;
        dir.rename(&partial, dir, path_of(&file.path))
    }

    fn note_unfinished(&mut self) {
        if let Some((file, ..)) = self.current.take() {
            self.skipped.push(Skipped::new(path_of(&file.path), "only its start was sent"));
        }
    }

    pub fn finish(mut self) -> Vec<Skipped> {
        self.note_unfinished();
        self.skipped
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::walk;

    struct Rig {
        _temporary: tempfile::TempDir,
        from: Dir,
        to: Dir,
        data: Vec<u8>,
    }

    impl Rig {
        fn new() -> Self {
            let _temporary = tempfile::tempdir().unwrap();
            let root =
                Dir::open_ambient_dir(_temporary.path(), cap_std::ambient_authority()).unwrap();
            let [from, to] = ["from", "to"].map(|name| {
                root.create_dir(name).unwrap();
                root.open_dir(name).unwrap()
            });
            let data: Vec<_> = (0..3 * BATCH_BYTES).map(|at| (at % 251) as u8).collect();
            from.write("big", &data).unwrap();
            Self { _temporary, from, to, data }
        }

        fn files(&self) -> Vec<File> {
            let found = walk(&self.from, Path::new("."), &mut Vec::new());
            found.iter().map(|found| found.describe(&self.from, &found.path).unwrap()).collect()
        }

        fn reader(&self) -> impl Iterator<Item = Vec<FilePiece>> {
            let open = |file: &File| open_regular(&self.from, path_of(&file.path));
            Reader::new(missing(&self.to, self.files()), open)
        }

        /// The bytes sent, and how many files were skipped.
        fn copy(&self, batches: impl Iterator<Item = Vec<FilePiece>>) -> (u64, usize) {
            let (mut writer, mut sent) = (Writer::default(), 0);
            for piece in batches.flatten() {
                sent += piece.data.len() as u64;
                writer.write(&self.to, piece);
            }
            (sent, writer.finish().len())
        }
    }

    #[test]
    fn a_broken_copy_resumes_and_a_whole_one_is_not_repeated() {
        let rig = Rig::new();
        assert_eq!(rig.copy(rig.reader().take(1)), (BATCH_BYTES, 1));
        assert!(!rig.to.exists("big"));
        assert_eq!(rig.copy(rig.reader()), (2 * BATCH_BYTES, 0));
        assert!(rig.to.read("big").unwrap() == rig.data);
        assert_eq!(rig.copy(rig.reader()), (0, 0));
    }

    #[test]
    fn a_file_that_is_replaced_after_the_listing_comes_whole() {
        let rig = Rig::new();
        let (reader, longer) = (rig.reader(), [&rig.data[..], b"trailer"].concat());
        rig.from
            .write("new", &longer)
            .and_then(|()| rig.from.rename("new", &rig.from, "big"))
            .unwrap();
        assert_eq!(rig.copy(reader).1, 0);
        assert!(rig.to.read("big").unwrap() == longer);
    }

    #[test]
    fn a_damaged_start_is_sent_again() {
        let rig = Rig::new();
        rig.to.write(partial_of(&rig.files()[0]), "not the start").unwrap();
        assert_eq!(rig.copy(rig.reader()), (3 * BATCH_BYTES, 0));
        assert!(rig.to.read("big").unwrap() == rig.data);
    }

    #[test]
    fn a_file_that_is_rewritten_meanwhile_is_not_delivered_torn() {
        let rig = Rig::new();
        let rewrite = |_: &Vec<FilePiece>| {
            let opened = rig.from.open_with("big", OpenOptions::new().write(true)).unwrap();
            opened.into_std().set_modified(std::time::UNIX_EPOCH).unwrap();
        };
        assert_eq!(rig.copy(rig.reader().inspect(rewrite)).1, 1);
        assert_eq!(rig.to.entries().unwrap().count(), 0);
    }
}
