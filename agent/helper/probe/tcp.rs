//! Measures TCP between a job's two nodes, first one way and then the other.

use super::{MIB, number, pattern, random_word, tell, variable};
use std::{
    io::{self, ErrorKind, Read, Write},
    net::{IpAddr, SocketAddr, TcpListener, TcpStream},
    os::unix::process::CommandExt,
    process::Command,
    thread,
    time::{Duration, Instant},
};

/// Clouds limit each stream to a part of what a VM can send.
const STREAMS: usize = 4;
/// How long a task waits for its partner at any one point.
const PATIENCE: Duration = Duration::from_secs(20);
const PAUSE: Duration = Duration::from_millis(5);
const KEY: &str = "RANQ_PROBE_KEY";

/// The listener knows its partner by a key, which the step carries to both over TLS. An address
/// would not do, since a node may connect from another one than it advertises.
pub fn start(millis: &str) -> io::Result<()> {
    let key = format!("{:016x}{:016x}", random_word(), random_word());
    let args =
        ["--kill-on-failure", "--stdin=none", "--mpi=none", "ranq-probe", "tcp-task", millis];
    Err(Command::new("ranq-step").args(args).env(KEY, key).exec())
}

pub fn run(time: Duration) -> io::Result<()> {
    let address: IpAddr = variable("MASTER_ADDR")?.parse().map_err(io::Error::other)?;
    let address = SocketAddr::new(address, number(&variable("MASTER_PORT")?)?);
    let (key, is_first) = (variable(KEY)?, variable("RANK")? == "0");
    let streams = if is_first { accept(address, &key) } else { connect(address, &key) }?;
    let (data, mut streams) = (pattern(0), streams.into_iter());
    for is_receiver in [is_first, !is_first] {
        let streams = streams.by_ref().take(STREAMS);
        if is_receiver {
            let started = Instant::now();
            let bytes = on_each(streams, |stream| receive(stream, &data, started + time))?;
            tell("rate", "tcp", bytes as f64 * 8.0 / 1e9 / started.elapsed().as_secs_f64())?;
        } else {
            on_each(streams, |stream| send(stream, &data, time))?;
        }
    }
    Ok(())
}

fn accept(address: SocketAddr, key: &str) -> io::Result<Vec<TcpStream>> {
    let listener = TcpListener::bind(address)
        .map_err(|error| io::Error::other(format!("cannot listen on {address}: {error}")))?;
    listener.set_nonblocking(true)?;
    let (mut streams, deadline) = (Vec::new(), Instant::now() + PATIENCE);
    while streams.len() < 2 * STREAMS {
        if Instant::now() > deadline {
            return Err(io::Error::other(format!("no connection came to {address}")));
        }
        match listener.accept() {
            Ok((mut stream, _)) => {
                let mut given = vec![0; key.len()];
                stream.set_read_timeout(Some(PATIENCE / 10))?;
                if stream.read_exact(&mut given).is_ok() && given == key.as_bytes() {
                    stream.write_all(&[0])?;
                    streams.push(stream);
                }
            }
            Err(_) => thread::sleep(PAUSE),
        }
    }
    Ok(streams)
}

/// Each connection is confirmed before the next, so that both ends have them in the same order.
fn connect(address: SocketAddr, key: &str) -> io::Result<Vec<TcpStream>> {
    let (mut streams, deadline) = (Vec::new(), Instant::now() + PATIENCE / 2);
    let open = || {
        let mut stream = TcpStream::connect_timeout(&address, PATIENCE / 4)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.write_all(key.as_bytes())?;
        stream.read_exact(&mut [0]).map(|()| stream)
    };
    while streams.len() < 2 * STREAMS {
        match open() {
            Ok(stream) => streams.push(stream),
            Err(_) if Instant::now() < deadline => thread::sleep(PAUSE),
            Err(error) => {
                return Err(io::Error::other(format!("cannot connect to {address}: {error}")));
            }
        }
    }
    Ok(streams)
}

/// Returns the sum of the bytes.
fn on_each(
    streams: impl Iterator<Item = TcpStream>,
    work: impl Fn(TcpStream) -> io::Result<usize> + Sync,
) -> io::Result<usize> {
    thread::scope(|scope| {
        let spawn = |stream| thread::Builder::new().spawn_scoped(scope, || work(stream));
        let threads = streams.map(spawn).collect::<io::Result<Vec<_>>>()?;
        threads.into_iter().map(|thread| thread.join().unwrap_or(Ok(0))).sum()
    })
}

/// Sends until the receiver closes, so that a slow link need not drain full buffers.
fn send(mut stream: TcpStream, data: &[u8], time: Duration) -> io::Result<usize> {
    stream.set_write_timeout(Some(time + PATIENCE))?;
    let (mut bytes, deadline) = (0, Instant::now() + time + PATIENCE);
    while Instant::now() < deadline && stream.write_all(data).is_ok() {
        bytes += data.len();
    }
    Ok(bytes)
}

fn receive(mut stream: TcpStream, data: &[u8], until: Instant) -> io::Result<usize> {
    let (mut buffer, mut bytes) = (vec![0; MIB], 0);
    while let Some(left) = until.checked_duration_since(Instant::now()) {
        stream.set_read_timeout(Some(left.max(PAUSE)))?;
        let expected = &data[bytes % MIB..];
        match stream.read(&mut buffer[..expected.len()]) {
            Ok(0) => return Err(io::Error::other("the other node closed the connection early")),
            Ok(length) if buffer[..length] == expected[..length] => bytes += length,
            Ok(_) => return tell("failed", "tcp", "data was changed on its way").map(|()| bytes),
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(bytes)
}
