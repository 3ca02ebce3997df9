//! The process manager for MPICH, Intel MPI and their relatives: PMI-1 and PMI-2, on a socket that
//! each task inherits. Ranks put their addresses in a table, which a fence copies to every node.

use super::{
    Share, Welcome, World,
    pmi_wire::{Fields, Version},
};
use crate::supervisor::wire;
use futures_util::future::join_all;
use std::{cell::RefCell, collections::HashMap, io};
use tokio::{
    io::{AsyncWriteExt, BufReader},
    net::UnixStream,
    sync::{Barrier, Notify},
};

/// MPICH's own limit. It splits what is longer.
const LONGEST_VALUE: usize = 1024;
const FAILED: &str = "-1";

type Table = RefCell<HashMap<String, String>>;

struct Server<'a> {
    world: &'a World<'a>,
    shared: Table,
    /// What has been put here since the last fence.
    unsent: RefCell<Vec<u8>>,
    arrivals: Barrier,
    of_node: Table,
    node_changed: Notify,
}

/// Returns our ends.
pub fn open(share: &Share, welcomes: &mut [Welcome]) -> io::Result<Vec<UnixStream>> {
    let connect = |(rank, welcome): (u32, &mut Welcome)| {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        welcome.variables.set("PMI_RANK", rank);
        welcome.variables.set("PMI_SIZE", share.layout.size());
        welcome.pmi = Some(theirs);
        ours.set_nonblocking(true)?;
        UnixStream::from_std(ours)
    };
    share.ranks().into_iter().zip(welcomes).map(connect).collect()
}

pub async fn serve(sockets: Vec<UnixStream>, world: &World<'_>) -> io::Result<()> {
    // Without it the ranks find out by themselves which of them share a node.
    let mapping = Some(world.share.layout.process_mapping()).filter(|it| it.len() < LONGEST_VALUE);
    let server = Server {
        world,
        shared: HashMap::from_iter(mapping.map(|it| ("PMI_process_mapping".into(), it))).into(),
        unsent: RefCell::default(),
        arrivals: Barrier::new(sockets.len()),
        of_node: Table::default(),
        node_changed: Notify::new(),
    };
    // A task that hangs up, or talks nonsense, only loses its own socket.
    let tasks = world.share.ranks().into_iter().zip(sockets);
    join_all(tasks.map(|(rank, socket)| server.talk_to(rank, socket))).await;
    Ok(())
}

impl Server<'_> {
    async fn talk_to(&self, rank: u32, socket: UnixStream) -> io::Result<()> {
        let (mut socket, mut version) = (BufReader::with_capacity(2048, socket), Version::One);
        loop {
            let asked = version.read(&mut socket).await?;
            let answer = match version {
                Version::One => self.answer_one(rank, &asked).await?,
                Version::Two => self.answer_two(rank, &asked).await?,
            };
            socket.write_all(answer.as_bytes()).await?;
            match asked.get("cmd") {
                "init" if asked.get("pmi_version") == "2" => version = Version::Two,
                // The task may go on to run another MPI program.
                "finalize" => version = Version::One,
                _ => {}
            }
        }
    }

    async fn answer_one(&self, rank: u32, asked: &Fields) -> io::Result<String> {
        let say =
            |command, fields: &[_]| Version::One.write(&[&[("cmd", command)], fields].concat());
        let (share, done) = (self.world.share, ("rc", "0"));
        Ok(match asked.get("cmd") {
            "init" => {
                self.world.join(rank).await?;
                let (major, minor) =
                    if asked.get("pmi_version") == "2" { ("2", "0") } else { ("1", "1") };
                say("response_to_init", &[("pmi_version", major), ("pmi_subversion", minor), done])
            }
            "get_maxes" => {
                let longest = LONGEST_VALUE.to_string();
                let limits =
                    [("kvsname_max", "256"), ("keylen_max", "64"), ("vallen_max", &longest)];
                Version::One.write(&[&[("cmd", "maxes")], &limits[..]].concat())
            }
            "get_appnum" => say("appnum", &[("appnum", "0")]),
            "get_my_kvsname" => say("my_kvsname", &[("kvsname", &share.world)]),
            "get_universe_size" => Version::One
                .write(&[("cmd", "universe_size"), ("size", &share.layout.size().to_string())]),
            "put" => {
                self.put(asked);
                say("put_result", &[done, ("msg", "success")])
            }
            "get" => match self.shared.borrow().get(asked.get("key")) {
                Some(value) => Version::One.write(&[
                    ("cmd", "get_result"),
                    done,
                    ("msg", "success"),
                    ("value", value),
                ]),
                None => say(
                    "get_result",
                    &[("rc", FAILED), ("msg", "key_not_found"), ("value", "unknown")],
                ),
            },
            "barrier_in" => {
                self.fence().await?;
                say("barrier_out", &[])
            }
            "finalize" => {
                self.world.finalize(rank);
                say("finalize_ack", &[])
            }
            "abort" => {
                self.world.abort(rank, asked.get("exitcode").parse().unwrap_or(1)).await?;
                String::new()
            }
            // Spawning and naming. Hanging up makes the call fail, where silence would make it hang.
            _ => return Err(io::ErrorKind::Unsupported.into()),
        })
    }

    async fn answer_two(&self, rank: u32, asked: &Fields) -> io::Result<String> {
        let (share, command, key) = (self.world.share, asked.get("cmd"), asked.get("key"));
        let found = |value: Option<String>| match value {
            Some(value) => vec![("found", "TRUE".into()), ("value", value)],
            None => vec![("found", "FALSE".into())],
        };
        let (mut fields, mut code) = (Vec::new(), "0");
        match command {
            "fullinit" => {
                let numbers =
                    [("pmi-version", 2), ("pmi-subversion", 0), ("appnum", 0), ("rank", rank)];
                let numbers = numbers.into_iter().chain([("size", share.layout.size())]);
                fields.extend(numbers.map(|(name, number)| (name, number.to_string())));
                fields.extend(["debugged", "pmiverbose"].map(|name| (name, "FALSE".into())));
            }
            "job-getid" => fields.push(("jobid", share.world.clone())),
            "kvs-put" => self.put(asked),
            "kvs-fence" => self.fence().await?,
            "kvs-get" | "info-getjobattr" => fields = found(self.shared.borrow().get(key).cloned()),
            "info-putnodeattr" => {
                self.of_node.borrow_mut().insert(key.into(), asked.get("value").into());
                self.node_changed.notify_waiters();
            }
            "info-getnodeattr" => {
                while asked.get("wait") == "TRUE" && !self.of_node.borrow().contains_key(key) {
                    self.node_changed.notified().await;
                }
                fields = found(self.of_node.borrow().get(key).cloned());
            }
            "finalize" => self.world.finalize(rank),
            "abort" => {
                self.world.abort(rank, asked.get("exitcode").parse().unwrap_or(1)).await?;
                return Ok(String::new());
            }
            _ => code = FAILED,
        }
        let response = format!("{command}-response");
        let thread = Some(("thrid", asked.get("thrid"))).filter(|(_, id)| !id.is_empty());
        let fields = fields.iter().map(|(name, value)| (*name, value.as_str()));
        let all =
            [("cmd", &*response)].into_iter().chain(thread).chain(fields).chain([("rc", code)]);
        Ok(Version::Two.write(&Vec::from_iter(all)))
    }

    fn put(&self, asked: &Fields) {
        let (key, value) = (asked.get("key"), asked.get("value"));
        self.shared.borrow_mut().insert(key.into(), value.into());
        self.unsent.borrow_mut().extend(wire::join([key.into(), value.into()]));
    }

    async fn fence(&self) -> io::Result<()> {
        self.world.link.send(wire::WAITING, &[]).await?;
        if self.arrivals.wait().await.is_leader() {
            let all = self.world.fence(&self.unsent.take()).await?;
            let mut items =
                wire::split(&all).map(|item| String::from_utf8_lossy(item).into_owned());
            self.shared.borrow_mut().extend(std::iter::from_fn(|| items.next().zip(items.next())));
        }
        self.arrivals.wait().await;
        Ok(())
    }
}
