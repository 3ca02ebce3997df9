//! Our ends of a command's input and output: three pipes, or a terminal.

use nix::{
    fcntl::OFlag,
    libc,
    pty::{grantpt, posix_openpt, ptsname_r, unlockpt},
};
use ranq_proto::v1::Terminal;
use std::{
    fs::File,
    io,
    os::{
        fd::{AsFd, AsRawFd},
        unix::{fs::OpenOptionsExt, process::CommandExt},
    },
    process::Command,
};
use tokio::net::unix::pipe;

pub struct Streams {
    pub stdin: Option<pipe::Sender>,
    pub stdout: pipe::Receiver,
    /// A terminal has none.
    pub stderr: Option<pipe::Receiver>,
}

impl Streams {
    /// The command will lead a process group.
    pub fn pipes_to(command: &mut Command) -> io::Result<Self> {
        let ((input, stdin), (stdout, output), (stderr, errors)) =
            (io::pipe()?, io::pipe()?, io::pipe()?);
        command.process_group(0).stdin(input).stdout(output).stderr(errors);
        Ok(Self {
            stdin: Some(pipe::Sender::from_owned_fd(stdin.into())?),
            stdout: pipe::Receiver::from_owned_fd(stdout.into())?,
            stderr: Some(pipe::Receiver::from_owned_fd(stderr.into())?),
        })
    }

    /// The command will lead a session.
    pub fn terminal_for(command: &mut Command, terminal: &Terminal) -> io::Result<Self> {
        let flags = OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC | OFlag::O_NONBLOCK;
        let ours = posix_openpt(flags)?;
        grantpt(&ours).and_then(|()| unlockpt(&ours))?;
        resize(&ours, terminal);
        let mut options = File::options();
        let theirs =
            options.read(true).write(true).custom_flags(libc::O_NOCTTY).open(ptsname_r(&ours)?)?;
        command.stdin(theirs.try_clone()?).stdout(theirs.try_clone()?).stderr(theirs);
        command.env("TERM", if terminal.kind.is_empty() { "xterm" } else { &terminal.kind });
        let take_terminal = || {
            nix::unistd::setsid()?;
            // SAFETY: this request takes a number, and touches no memory.
            Ok(nix::errno::Errno::result(unsafe { libc::ioctl(0, libc::TIOCSCTTY, 0) })
                .map(drop)?)
        };
        // SAFETY: it makes two system calls and allocates nothing.
        unsafe { command.pre_exec(take_terminal) };
        let copy = || ours.as_fd().try_clone_to_owned();
        Ok(Self {
            stdin: Some(pipe::Sender::from_owned_fd_unchecked(copy()?)?),
            stdout: pipe::Receiver::from_owned_fd_unchecked(copy()?)?,
            stderr: None,
        })
    }

    pub fn is_terminal(&self) -> bool {
        self.stderr.is_none()
    }
}

/// Does nothing to a pipe.
pub fn resize(end: &impl AsRawFd, terminal: &Terminal) {
    let [ws_row, ws_col] =
        [terminal.rows, terminal.columns].map(|count| count.try_into().unwrap_or(u16::MAX));
    let size = libc::winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: this request reads one `winsize`, which outlives the call.
    unsafe { libc::ioctl(end.as_raw_fd(), libc::TIOCSWINSZ, &size) };
}
