//! Passes open files to a supervisor that is already running: a warm one, or one in a container.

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

pub fn give(supervisor: &impl AsFd, file: &impl AsFd) -> io::Result<()> {
    let (mut space, descriptors) =
        ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [file.as_fd()]);
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    Ok(sendmsg(supervisor, &[IoSlice::new(b"!")], &mut control, SendFlags::NOSIGNAL).map(drop)?)
}

/// From within a container.
pub fn take(job_dir: &Path) -> io::Result<OwnedFd> {
    let (_dir, path) = socket_path(job_dir, SOCKET)?;
    receive(UnixStream::connect(path)?)
}

pub fn receive(agent: impl AsFd) -> io::Result<OwnedFd> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    recvmsg(agent, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)?;
    let given = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    given.ok_or_else(|| io::Error::other("the agent has gone"))
}
