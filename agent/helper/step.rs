//! Starts a step, and stands for its tasks until they end. The supervisor reads the arguments.

use crate::{
    connect, environment,
    relay::{Input, Relay},
    signal, wire,
};
use std::{
    env,
    ffi::{OsString, c_int},
    io::{self, PipeWriter, Read, Write},
    os::unix::ffi::OsStringExt,
    path::Path,
    sync::OnceLock,
    thread,
};

/// HUP, INT, QUIT, USR1, USR2 and TERM.
const PASSED_ON: [c_int; 6] = [1, 2, 3, 10, 12, 15];

static SIGNALS: OnceLock<PipeWriter> = OnceLock::new();

extern "C" fn note_signal(number: c_int) {
    SIGNALS.get().map(|mut pipe| pipe.write(&[number as u8]));
}

pub fn run(job_dir: &Path, args: Vec<OsString>) -> io::Result<u8> {
    let relay = Relay::new(connect(job_dir)?);
    let folder = env::current_dir()
        .map_err(|error| io::Error::other(format!("cannot find the current folder: {error}")))?;
    let words = [folder.into(), args.len().to_string().into()].into_iter().chain(args);
    relay.send(wire::STEP, &wire::join(words.map(OsString::into_vec).chain(environment())))?;

    let ((mut signals, noted), sender) = (io::pipe()?, relay.clone());
    SIGNALS.get_or_init(|| noted);
    for number in PASSED_ON {
        // SAFETY: the handler only writes to a pipe.
        unsafe { signal(number, note_signal) };
    }
    thread::Builder::new().spawn(move || {
        let mut number = [0];
        while signals.read_exact(&mut number).is_ok() && sender.send(wire::SIGNAL, &number).is_ok()
        {
        }
    })?;
    relay.run(Input::OnRequest)
}
