//! Joins our input, output and exit code to those of what a supervisor runs for us.

use crate::{FAILED, receive, send, wire};
use std::{
    io::{self, Read, Write},
    os::unix::net::UnixStream,
    sync::{Arc, Mutex, mpsc},
    thread,
};

#[derive(Clone, Copy, PartialEq)]
pub enum Input {
    None,
    Streamed,
    /// Each piece is read only when the supervisor asks for one, with `TAKEN`.
    OnRequest,
}

#[derive(Clone)]
pub struct Relay {
    stream: Arc<UnixStream>,
    sending: Arc<Mutex<()>>,
}

impl Relay {
    pub fn new(stream: UnixStream) -> Self {
        Self { stream: stream.into(), sending: Arc::default() }
    }

    pub fn send(&self, tag: u8, payload: &[u8]) -> io::Result<()> {
        let _turn = self.sending.lock();
        send(&self.stream, tag, payload)
    }

    pub fn run(&self, input: Input) -> io::Result<u8> {
        let (relay, (request, requests)) = (self.clone(), mpsc::sync_channel(1));
        thread::Builder::new().spawn(move || {
            let mut buffer = vec![0; if input == Input::None { 0 } else { 64 << 10 }];
            while input != Input::OnRequest || requests.recv().is_ok() {
                let length =
                    if buffer.is_empty() { 0 } else { io::stdin().read(&mut buffer).unwrap_or(0) };
                if relay.send(wire::STDIN, &buffer[..length]).is_err() || length == 0 {
                    return;
                }
            }
        })?;
        loop {
            match receive(&self.stream)? {
                (wire::STDOUT, data) => {
                    io::stdout().write_all(&data).and_then(|()| io::stdout().flush())?
                }
                (wire::STDERR, data) => io::stderr().write_all(&data)?,
                (wire::TAKEN, _) => drop(request.try_send(())),
                (wire::EXITED, exit) => return Ok(exit.first().copied().unwrap_or(FAILED)),
                _ => {}
            }
        }
    }
}
