//! Joins our own input, output and terminal to a command in a job.

use crate::{
    error::output_failed,
    tunnel::{CHUNK_BYTES, Tunnel},
};
use anyhow::{Context, Result, bail};
use nix::{
    libc,
    sys::termios::{SetArg, Termios, cfmakeraw, tcgetattr, tcsetattr},
};
use ranq_proto::v1::{
    EndOfInput, Exit, Terminal, tunnel_input::Body as Input, tunnel_output::Body as Output,
};
use std::{
    io::{
        self,
        ErrorKind::{Interrupted, WouldBlock},
        IsTerminal, Read, Write,
    },
    time::Duration,
};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::mpsc,
    task::spawn_blocking,
};

/// It outlasts a tunnel, since a read of stdin cannot be called off.
#[derive(Default)]
pub struct Console {
    typed: Option<mpsc::Receiver<io::Result<Vec<u8>>>>,
}

/// `None` unless both stdin and stdout are one.
pub fn own_terminal() -> Option<Terminal> {
    let mut size = libc::winsize { ws_row: 0, ws_col: 0, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: this request writes one `winsize`, which outlives the call.
    unsafe { libc::ioctl(libc::STDOUT_FILENO, libc::TIOCGWINSZ, &mut size) };
    (io::stdin().is_terminal() && io::stdout().is_terminal()).then(|| Terminal {
        rows: size.ws_row.into(),
        columns: size.ws_col.into(),
        kind: std::env::var("TERM").unwrap_or_default(),
    })
}

impl Console {
    /// The terminal is as it was once this returns or is dropped.
    pub async fn talk(&mut self, tunnel: Tunnel) -> Result<Exit> {
        let Tunnel { inputs, mut outputs, .. } = tunnel;
        let raw = own_terminal().map(|_| Raw::enter()).transpose()?;
        let (typed, mut resized) =
            (self.typed.get_or_insert_with(read_stdin), signal(SignalKind::window_change())?);
        let feed = async {
            // It may have changed before we listened.
            let mut input = own_terminal().map(Input::Resize);
            loop {
                if let Some(input) = input {
                    let _ = inputs.send(input.into()).await;
                }
                input = tokio::select! {
                    Some(read) = typed.recv() => match read.context("cannot read the input")? {
                        data if !data.is_empty() => Some(Input::Data(data)),
                        _ if raw.is_some() => bail!("the terminal has gone"),
                        _ => Some(Input::End(EndOfInput {})),
                    },
                    _ = resized.recv() => own_terminal().map(Input::Resize),
                };
            }
        };
        let show = async {
            while let Some(output) = outputs.message().await? {
                let written = match output.body {
                    Some(Output::Stdout(data)) => {
                        spawn_blocking(move || write(io::stdout(), &data))
                    }
                    Some(Output::Stderr(data)) => {
                        spawn_blocking(move || write(io::stderr(), &data))
                    }
                    Some(Output::Exit(exit)) => return Ok(Some(exit)),
                    _ => continue,
                };
                written.await?.map_err(output_failed)?;
            }
            anyhow::Ok(None)
        };
        tokio::select! {
            failed = feed => failed,
            shown = show => shown?.context("the node did not say how the command ended"),
        }
    }
}

fn write(mut to: impl Write, data: &[u8]) -> io::Result<()> {
    to.write_all(data).and_then(|()| to.flush())
}

/// The last chunk is empty, or an error.
fn read_stdin() -> mpsc::Receiver<io::Result<Vec<u8>>> {
    let (sender, typed) = mpsc::channel(1);
    std::thread::spawn(move || {
        let mut buffer = vec![0; CHUNK_BYTES];
        loop {
            let read = match io::stdin().read(&mut buffer) {
                // Whoever shares our input may have made it non-blocking.
                Err(error) if matches!(error.kind(), Interrupted | WouldBlock) => {
                    std::thread::sleep(Duration::from_millis(5));
                    continue;
                }
                read => read.map(|length| buffer[..length].to_vec()),
            };
            let is_last = !read.as_ref().is_ok_and(|data| !data.is_empty());
            if sender.blocking_send(read).is_err() || is_last {
                return;
            }
        }
    });
    typed
}

/// While it lives, every key goes to the job, Ctrl-C too.
struct Raw(Termios);

impl Raw {
    fn enter() -> Result<Self> {
        let before = tcgetattr(io::stdin())?;
        let mut raw = before.clone();
        cfmakeraw(&mut raw);
        tcsetattr(io::stdin(), SetArg::TCSANOW, &raw)?;
        Ok(Self(before))
    }
}

impl Drop for Raw {
    fn drop(&mut self) {
        let _ = tcsetattr(io::stdin(), SetArg::TCSANOW, &self.0);
    }
}
