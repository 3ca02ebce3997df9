//! A storage worker's side of a transfer: it lists, reads and writes the files.

use super::worker::Location;
use crate::supervisor::protocol;
use anyhow::{Context, Result};
use cap_std::fs::Dir;
use prost::Message;
use ranq_files::{Found, Skipped, copy, open_regular, path_of, walk};
use ranq_proto::v1::{Errand, ErrandReply, File, errand::Work};
use std::{
    io::{self, Read, Write},
    path::{Path, PathBuf},
};

const FILES_PER_REPLY: usize = 1000;
const MOST_PROBLEMS: usize = 1000;

/// Reads requests from stdin, and writes the replies to stdout.
pub fn serve_requests(root: &Dir, location: &Location, follows_no_link: bool) -> Result<()> {
    let mut target = Target {
        root,
        path: Path::new(".").join(&location.path),
        follows_no_link,
        writer: copy::Writer::default(),
    };
    let mut length = [0; 4];
    while io::stdin().read_exact(&mut length).is_ok() {
        let mut bytes = vec![0; u32::from_be_bytes(length) as usize];
        io::stdin().read_exact(&mut bytes)?;
        let work = Errand::decode(&bytes[..])?.work.context("the agent is too old for this")?;
        if let Err(error) = target.work(work) {
            let is_missing = error.kind() == io::ErrorKind::NotFound;
            let error = match is_missing {
                true => format!(
                    "the storage has no {:?}; `ranq storage ls` shows what it has",
                    location.path
                ),
                false => format!(
                    "account {} cannot use {:?} on the storage: {error}",
                    location.account.name, location.path
                ),
            };
            reply(ErrandReply { error, is_missing, is_last: true, ..ErrandReply::default() })?;
        }
    }
    Ok(())
}

fn reply(reply: ErrandReply) -> io::Result<()> {
    io::stdout().write_all(&protocol::frame(&reply)).and_then(|()| io::stdout().flush())
}

fn last(problems: Vec<Skipped>) -> ErrandReply {
    let problems = problems.iter().take(MOST_PROBLEMS).map(Skipped::to_string).collect();
    ErrandReply { is_last: true, problems, ..ErrandReply::default() }
}

struct Target<'a> {
    root: &'a Dir,
    path: PathBuf,
    follows_no_link: bool,
    writer: copy::Writer,
}

impl Target<'_> {
    /// If the place is a file: the folder above it, and its name.
    fn open(&self) -> io::Result<(Dir, Option<PathBuf>)> {
        // An array's task has its folder within the job's.
        let mut own = self.path.ancestors().take(
            if self
                .path
                .file_name()
                .is_some_and(|name| name.as_encoded_bytes().starts_with(b"task-"))
            {
                2
            } else {
                1
            },
        );
        if self.follows_no_link
            && own
                .any(|folder| self.root.symlink_metadata(folder).is_ok_and(|found| !found.is_dir()))
        {
            return Err(io::Error::other("the job has put a link or a file in its folder's place"));
        }
        match (self.root.open_dir(&self.path), self.path.parent().zip(self.path.file_name())) {
            (Err(error), Some((above, name))) if error.kind() == io::ErrorKind::NotADirectory => {
                Ok((self.root.open_dir(above)?, Some(name.into())))
            }
            (dir, _) => Ok((dir?, None)),
        }
    }

    fn make(&self) -> io::Result<Dir> {
        match self.root.create_dir_all(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                Err(io::Error::other("it is not a folder; name the folder to put the files in"))
            }
            made => made.and_then(|()| self.root.open_dir(&self.path)),
        }
    }

    fn work(&mut self, work: Work) -> io::Result<()> {
        match work {
            Work::List(request) => self.list(request.recursive),
            Work::Read(request) => {
                let dir = self.open()?.0;
                for pieces in copy::Reader::new(request.ranges, |file: &File| {
                    open_regular(&dir, path_of(&file.path))
                }) {
                    reply(ErrandReply { pieces, ..ErrandReply::default() })?;
                }
                reply(last(Vec::new()))
            }
            Work::Plan(request) => reply(ErrandReply {
                ranges: copy::missing(&self.make()?, request.files),
                ..last(Vec::new())
            }),
            Work::Write(request) => {
                let dir = self.make()?;
                request.pieces.into_iter().for_each(|piece| self.writer.write(&dir, piece));
                Ok(())
            }
            Work::Flush(_) => {
                let problems = std::mem::take(&mut self.writer).finish();
                nix::unistd::syncfs(self.make()?.open(".")?)?;
                reply(last(problems))
            }
        }
    }

    fn list(&self, recursive: bool) -> io::Result<()> {
        let ((dir, only), mut problems) = (self.open()?, Vec::new());
        let found = match only {
            Some(path) => vec![Found { metadata: dir.metadata(&path)?, path }],
            None if recursive => walk(&dir, Path::new("."), &mut problems),
            None => {
                let found = |entry: io::Result<cap_std::fs::DirEntry>| {
                    entry
                        .and_then(|entry| {
                            Ok(Found {
                                metadata: entry.metadata()?,
                                path: entry.file_name().into(),
                            })
                        })
                        .ok()
                };
                dir.entries()?.filter_map(found).collect()
            }
        };
        // A running job may delete a file while we list, and a socket has nothing to fetch.
        problems.retain(|problem| {
            dir.symlink_metadata(&problem.path)
                .err()
                .is_none_or(|error| error.kind() != io::ErrorKind::NotFound)
        });
        for page in found.chunks(FILES_PER_REPLY) {
            let whole = page.iter().filter(|found| !recursive || !copy::is_partial(&found.path));
            let files = whole.filter_map(|found| found.describe(&dir, &found.path).ok());
            let files = files.map(|file| File { on_storage: true, ..file }).collect();
            reply(ErrandReply { files, ..ErrandReply::default() })?;
        }
        reply(last(problems))
    }
}
