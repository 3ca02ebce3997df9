//! Lists, reads and writes storage for a client that has no mount. The agent only passes
//! messages between the scheduler and a clerk.

use super::{
    Definition, Use,
    clerk::{Spot, Task},
};
use crate::{attempt::Node, supervisor::protocol, tool};
use anyhow::{Context, Result, anyhow};
use cap_std::fs::Dir;
use prost::Message;
use ranq_files::{Found, Skipped, copy, open_regular, path_of, walk};
use ranq_proto::v1::{Errand, ErrandReply, File, StorageQuestion, errand::Work};
use std::{
    io::{self, Read, Write},
    path::{Path, PathBuf},
    process::Stdio,
};
use tokio::{process::Child, sync::mpsc};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Streaming;

const FILES_PER_REPLY: usize = 1000;
const MOST_PROBLEMS: usize = 1000;

/// Returns once the scheduler can send errands.
pub async fn serve_errands(node: &Node, question: StorageQuestion) -> Result<()> {
    let mount = question.mount.unwrap_or_default();
    let account = node.account(question.account.unwrap_or_default()).await?;
    let volume = node.volumes.acquire(Definition::of(&mount)?);
    volume.ensure(1).await?;
    volume.forget_listings().await?;
    let (spot, complaints) =
        (Spot { root: volume.root(), path: mount.path.clone(), account }, tool::scratch()?);
    let mut command = Task::Errands { spot, follows_no_link: question.follows_no_link }.command();
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(complaints.try_clone()?);
    let clerk = command.process_group(0).kill_on_drop(true).spawn()?;

    let (replies, outbound) = mpsc::channel(1);
    replies.try_send(ErrandReply { ticket: question.ticket, ..ErrandReply::default() })?;
    let mut scheduler = node.identity.connect()?.agents();
    let errands = scheduler.run_errands(ReceiverStream::new(outbound)).await?.into_inner();
    let transferring = node.transfers.subscribe();
    tokio::spawn(async move {
        let (mut errands, _transferring) = (errands, transferring);
        let failure = tokio::select! {
            relayed = relay(clerk, &mut errands, &replies, &volume, &mount.path) => match relayed {
                Ok(()) => return,
                Err(error) => format!("{error:#}: {}", tool::words(&tool::tail(&complaints))),
            },
            fault = volume.until_faulty() => fault,
        };
        let _ = replies
            .send(ErrandReply { error: failure, is_last: true, ..ErrandReply::default() })
            .await;
        // Dropping the stream first would lose that reply.
        drop(replies);
        while let Ok(Some(_)) = errands.message().await {}
    });
    Ok(())
}

async fn relay(
    mut clerk: Child,
    errands: &mut Streaming<Errand>,
    replies: &mpsc::Sender<ErrandReply>,
    volume: &Use,
    path: &str,
) -> Result<()> {
    let (mut input, mut output) =
        clerk.stdin.take().zip(clerk.stdout.take()).context("the clerk has no pipes")?;
    // What is unsent now is waited for only if this transfer names it, as a repeat does.
    let earlier = std::sync::Mutex::new(volume.unsent(path).await?);
    let earlier_now = || earlier.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
    let is_flushing = std::sync::atomic::AtomicBool::new(false);
    let pass_errands = async {
        while let Ok(Some(errand)) = errands.message().await {
            is_flushing.store(
                matches!(errand.work, Some(Work::Flush(_))),
                std::sync::atomic::Ordering::Relaxed,
            );
            if let Some(Work::Write(request)) = &errand.work {
                earlier_now().retain(|file| {
                    !request
                        .planned
                        .iter()
                        .any(|name| file.path == Path::new(path).join(path_of(name)))
                });
            }
            // A clerk that has gone has its say on the other pipe.
            let _ = protocol::send(&mut input, &errand).await;
        }
    };
    let pass_replies = async {
        loop {
            let reply: ErrandReply =
                protocol::receive(&mut output).await.context("the transfer failed")?;
            if is_flushing.load(std::sync::atomic::Ordering::Relaxed) {
                let earlier = earlier_now().clone();
                let (progress, mut heard) = tokio::sync::watch::channel(super::Waiting::default());
                let trouble = async {
                    heard.wait_for(|now| now.trouble.is_some()).await.ok()?.trouble.clone()
                };
                tokio::select! {
                    flushed = volume.flush(path, &earlier, &progress) => flushed?,
                    Some(why) = trouble => return Err(anyhow!("the upload fails: {why}")),
                }
            }
            if replies.send(reply).await.is_err() {
                return Ok(());
            }
        }
    };
    tokio::select! {
        () = pass_errands => Ok(()),
        failed = pass_replies => failed,
    }
}

/// The clerk's side.
pub fn run_errands(root: &Dir, spot: &Spot, follows_no_link: bool) -> Result<()> {
    let mut desk = Desk {
        root,
        path: Path::new(".").join(&spot.path),
        follows_no_link,
        writer: copy::Writer::default(),
    };
    let mut length = [0; 4];
    while io::stdin().read_exact(&mut length).is_ok() {
        let mut bytes = vec![0; u32::from_be_bytes(length) as usize];
        io::stdin().read_exact(&mut bytes)?;
        let work = Errand::decode(&bytes[..])?.work.context("the agent is too old for this")?;
        if let Err(error) = desk.work(work) {
            let is_missing = error.kind() == io::ErrorKind::NotFound;
            let error = match is_missing {
                true => format!(
                    "the storage has no {:?}; `ranq storage ls` shows what it has",
                    spot.path
                ),
                false => format!(
                    "account {} cannot use {:?} on the storage: {error}",
                    spot.account.name, spot.path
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

struct Desk<'a> {
    root: &'a Dir,
    path: PathBuf,
    follows_no_link: bool,
    writer: copy::Writer,
}

impl Desk<'_> {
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
