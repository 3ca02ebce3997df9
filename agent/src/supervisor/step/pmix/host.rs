//! The child that runs libpmix. Its standard input is a socket to the supervisor.

use super::{
    Setup,
    ffi::{self, Done, Fenced, Info, Module, Pmix, Proc},
};
use crate::supervisor::{
    remote::{FencePieces, fence_frames},
    wire,
};
use anyhow::{Result, anyhow};
use prost::Message;
use std::{
    ffi::{c_int, c_void},
    fs,
    io::{self, Read, Write},
    os::{fd::AsFd, unix::net::UnixStream},
    slice,
    sync::{Mutex, OnceLock, mpsc},
};

struct Supervisor {
    socket: UnixStream,
    answers: Mutex<mpsc::Receiver<Vec<u8>>>,
    world_size: usize,
}

static SUPERVISOR: OnceLock<Supervisor> = OnceLock::new();
static MODULE: Module = Module { connected, finalized, abort, fence, others: [0; 96] };

/// The whole of that process.
pub fn host_pmix() -> Result<()> {
    let mut socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let setup = Setup::decode(&receive(&mut socket)?.1[..])?;
    let (answer, answers) = mpsc::sync_channel(1);
    let world_size = setup.share.layout.size() as usize;
    let supervisor =
        Supervisor { socket: socket.try_clone()?, answers: answers.into(), world_size };
    SUPERVISOR.get_or_init(|| supervisor);
    if let Err(error) = start(&setup, &mut socket) {
        let _ = fs::remove_dir_all(&setup.folder);
        return Ok(socket.write_all(&wire::frame(wire::REFUSED, format!("{error:#}").as_bytes()))?);
    }
    let mut pieces = FencePieces::default();
    while let Ok(frame) = receive(&mut socket) {
        pieces.add(frame).map(|(_, data)| answer.send(data));
    }
    let _ = fs::remove_dir_all(&setup.folder);
    // SAFETY: it ends the process, without the library's exit handlers, which may wait for its thread.
    unsafe { nix::libc::_exit(0) }
}

fn receive(socket: &mut UnixStream) -> io::Result<(u8, Vec<u8>)> {
    let mut header = [0; wire::HEADER_BYTES];
    socket.read_exact(&mut header)?;
    let (tag, mut payload) = wire::open(header)?;
    socket.read_exact(&mut payload).map(|()| (tag, payload))
}

fn start(setup: &Setup, socket: &mut UnixStream) -> Result<()> {
    let mut loaded = Err(anyhow!("none was named"));
    for path in &setup.libraries {
        loaded = loaded.or_else(|_| Pmix::load(path));
    }
    let (pmix, Setup { share, names, folder, .. }) = (loaded?, setup);
    fs::create_dir_all(folder)?;
    let own_name = names.get(share.place as usize).map_or("", String::as_str);
    let settings = [
        Info::text("pmix.srvr.tmpdir", folder),
        Info::text("pmix.sys.tmpdir", folder),
        Info::text("pmix.hname", own_name),
        Info::flag("pmix.fqdn"),
    ];
    pmix.init(&MODULE, &settings)?;
    let (task, ranks) = (|rank| Proc { namespace: ffi::padded(&share.world), rank }, share.ranks());
    pmix.register_world(&task(0), ranks.len(), &describe_world(setup))?;
    for rank in ranks {
        socket
            .write_all(&wire::frame(wire::START, &wire::join(pmix.register_task(&task(rank))?)))?;
    }
    Ok(())
}

fn describe_world(Setup { share, names, .. }: &Setup) -> Vec<Info> {
    let (by_place, own, size) = (share.layout.ranks_by_place(), share.ranks(), share.layout.size());
    let list = |ranks: &Vec<u32>| Vec::from_iter(ranks.iter().map(u32::to_string)).join(",");
    let sizes = ["pmix.univ.size", "pmix.job.size", "pmix.max.size", "pmix.app.size"];
    let mut all = Vec::from(sizes.map(|key| Info::number(key, size)));
    all.extend([
        Info::text("pmix.jobid", &share.world),
        Info::number("pmix.job.napps", 1),
        Info::number("pmix.appnum", 0),
        Info::number("pmix.num.nodes", by_place.len() as u32),
        Info::number("pmix.local.size", own.len() as u32),
        Info::number("pmix.node.size", own.len() as u32),
        Info::text("pmix.lpeers", &list(&own)),
        Info::rank("pmix.lldr", own.first().copied().unwrap_or(0)),
        Info::text("pmix.nmap", &names.join(",")),
        Info::text("pmix.pmap", &Vec::from_iter(by_place.iter().map(list)).join(";")),
    ]);
    for ((place, ranks), name) in (0..).zip(&by_place).zip(names) {
        all.extend((0..).zip(ranks).map(|(local, &rank)| {
            let facts = vec![
                Info::rank("pmix.rank", rank),
                Info::rank("pmix.grank", rank),
                Info::rank("pmix.apprank", rank),
                Info::number("pmix.appnum", 0),
                Info::short("pmix.lrank", local),
                Info::short("pmix.nrank", local),
                Info::number("pmix.nodeid", place),
                Info::text("pmix.hname", name),
            ];
            Info::array("pmix.pdata", facts)
        }));
    }
    all
}

/// It holds the library's thread up until the answer comes. At a fence this node's tasks all wait anyway.
fn ask<'a>(frames: impl IntoIterator<Item = (u8, &'a [u8])>) -> Option<Vec<u8>> {
    let supervisor = SUPERVISOR.get()?;
    let answers = supervisor.answers.lock().ok()?;
    for (tag, payload) in frames {
        (&supervisor.socket).write_all(&wire::frame(tag, payload)).ok()?;
    }
    answers.recv().ok()
}

fn tell(tag: u8, payload: &[u8]) -> c_int {
    ask([(tag, payload)]);
    ffi::OPERATION_SUCCEEDED
}

extern "C" fn connected(task: &Proc, _: *mut c_void, _: Done, _: *mut c_void) -> c_int {
    tell(wire::JOINED, &task.rank.to_be_bytes())
}

extern "C" fn finalized(task: &Proc, _: *mut c_void, _: Done, _: *mut c_void) -> c_int {
    tell(wire::FINALIZED, &task.rank.to_be_bytes())
}

extern "C" fn abort(
    task: &Proc,
    _: *mut c_void,
    code: c_int,
    _message: *mut c_void,
    _victims: *mut c_void,
    _: usize,
    _: Done,
    _: *mut c_void,
) -> c_int {
    tell(wire::ABORTED, &[task.rank.to_be_bytes(), code.to_be_bytes()].concat())
}

unsafe extern "C" fn fence(
    tasks: *const Proc,
    task_count: usize,
    _info: *mut c_void,
    _: usize,
    data: *const u8,
    length: usize,
    fenced: Fenced,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the library passes arrays of these lengths, or a null pointer for an empty one.
    let (is_wildcard, data) = unsafe {
        let data = if data.is_null() { &[] } else { slice::from_raw_parts(data, length) };
        (task_count == 0 || (*tasks).rank == ffi::EVERY_RANK, data)
    };
    let is_of_all = is_wildcard || SUPERVISOR.get().is_some_and(|it| it.world_size == task_count);
    let answer = is_of_all.then(|| ask(fence_frames(data))).flatten();
    let Some((all, fenced)) = answer.map(Box::new).zip(fenced) else { return ffi::NOT_SUPPORTED };
    let (start, length) = (all.as_ptr(), all.len());
    // SAFETY: the data stays where it is until the library calls `release`.
    unsafe { fenced(ffi::SUCCESS, start, length, context, release, Box::into_raw(all).cast()) };
    ffi::SUCCESS
}

unsafe extern "C" fn release(data: *mut c_void) {
    // SAFETY: `fence` made this pointer from such a box, and it is given back once.
    drop(unsafe { Box::from_raw(data.cast::<Vec<u8>>()) });
}
