//! The built-in tests of `ranq pool verify`. They measure, and the client judges.
//!
//! A result is a line of four fields with tabs between: `ranq-probe`, a kind, a name and a text.
//! Clients and agents of different versions meet here, so arguments and kinds may only be added.

mod compute;
mod disk;
mod inventory;
mod rdma;
mod tcp;

use std::{
    env,
    ffi::OsString,
    fmt::Display,
    io::{self, Write},
    str::FromStr,
    time::Duration,
};

const MIB: usize = 1 << 20;

pub fn run(args: &[OsString]) -> io::Result<u8> {
    let args = Vec::from_iter(args.iter().map(|arg| arg.to_str().unwrap_or_default()));
    let time = |millis: &str| number(millis).map(|it: u32| Duration::from_millis(it.into()));
    match args[..] {
        ["inventory", ref tools @ ..] => inventory::run(tools),
        ["cpu", millis] => compute::cpu(time(millis)?),
        ["memory", millis] => compute::memory(time(millis)?),
        ["disk", millis] => disk::scratch(time(millis)?),
        ["mount", millis, name, sharers, access] => {
            disk::mount(time(millis)?, name, number(sharers)?, access == "rw")
        }
        ["tcp", millis] => tcp::start(millis),
        ["tcp-task", millis] => tcp::run(time(millis)?),
        ["rdma-task", millis, ref ports @ ..] => return rdma::run(time(millis)?, ports),
        _ => Err(io::Error::other("this agent has no such test; `ranq pool verify` starts them")),
    }
    .map(|()| 0)
}

fn number<T: FromStr>(text: &str) -> io::Result<T> {
    text.parse().map_err(|_| io::Error::other(format!("{text:?} is not a number")))
}

fn variable(name: &str) -> io::Result<String> {
    env::var(name).map_err(|_| io::Error::other(format!("{name} is not set; run this in a job")))
}

/// The kinds are `rate`, `version`, `tool`, `failed` and `untested`.
fn tell(kind: &str, name: &str, text: impl Display) -> io::Result<()> {
    let text = text.to_string().replace(['\t', '\n'], " ");
    io::stdout().write_all(format!("ranq-probe\t{kind}\t{name}\t{text}\n").as_bytes())
}

/// The next of a sequence that does not compress.
fn scramble(word: u64) -> u64 {
    (word ^ (word >> 29)).wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_add(1)
}

/// One MiB that follows from the seed.
fn pattern(seed: u64) -> Vec<u8> {
    let (mut bytes, mut word) = (vec![0; MIB], seed);
    for part in bytes.chunks_exact_mut(8) {
        word = scramble(word);
        part.copy_from_slice(&word.to_le_bytes());
    }
    bytes
}

fn random_word() -> u64 {
    std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), std::process::id())
}
