//! Gives a supervisor in a container its listening socket, which Docker cannot pass as stdin.

use crate::process::socket_path;
use ranq_files::Folder;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use std::{
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::net::{UnixListener, UnixStream},
    },
    path::Path,
};

const SOCKET: &str = "handover.sock";

/// In the job's folder, and the job's account's.
pub fn listen(job_dir: &Folder) -> io::Result<tokio::net::UnixListener> {
    let listener = job_dir.enter(|dir| {
        let _ = dir.remove_file(SOCKET);
        UnixListener::bind(format!("/proc/self/fd/{}/{SOCKET}", dir.as_raw_fd()))
    })?;
    listener.set_nonblocking(true)?;
    tokio::net::UnixListener::from_std(listener)
}

pub fn give(supervisor: &impl AsFd, listener: &UnixListener) -> io::Result<()> {
    let (mut space, descriptors) =
        ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [listener.as_fd()]);
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    Ok(sendmsg(supervisor, &[IoSlice::new(b"!")], &mut control, SendFlags::NOSIGNAL).map(drop)?)
}

pub fn take(job_dir: &Path) -> io::Result<OwnedFd> {
    let (_dir, path) = socket_path(job_dir, SOCKET)?;
    let (agent, mut space) =
        (UnixStream::connect(path)?, [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    recvmsg(agent, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)?;
    let given = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    given.ok_or_else(|| io::Error::other("the agent has gone"))
}
