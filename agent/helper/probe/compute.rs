//! Loads every CPU at once with work whose result is known.

use super::{MIB, pattern, scramble, tell};
use std::{
    fs,
    hint::black_box,
    io,
    sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

/// The best of this many parts of the time counts, since other work can only slow a part down.
const SLICES: u32 = 8;
const STEPS_PER_BLOCK: u64 = 20_000;
/// For each thread. All together are then far larger than the CPU's caches.
const MOST_MIB: usize = 64;

pub fn cpu(time: Duration) -> io::Result<()> {
    let expected = arithmetic();
    match measure(time, |_| Ok(move || arithmetic() == expected))? {
        Some(blocks) => tell("rate", "cpu", blocks * STEPS_PER_BLOCK as f64 / 1e6),
        None => tell("failed", "cpu", "the same calculation gave different results"),
    }
}

/// Uses both the integer and the floating-point units.
fn arithmetic() -> (u64, u64) {
    let (mut word, mut sum) = black_box((1, 0.0_f64));
    for _ in 0..STEPS_PER_BLOCK {
        word = scramble(word);
        sum += ((word >> 40) as f64).sqrt();
    }
    (word, sum.to_bits())
}

pub fn memory(time: Duration) -> io::Result<()> {
    let blocks = (available_mib()? / 8 / threads()).min(MOST_MIB);
    if blocks == 0 {
        return Err(io::Error::other("too little memory is free to test it"));
    }
    let prepare = |thread: usize| {
        let patterns = [0, 1].map(|turn| pattern((thread * 2 + turn) as u64));
        let mut buffer = Vec::new();
        buffer.try_reserve_exact(blocks * MIB).map_err(io::Error::other)?;
        (0..blocks).for_each(|_| buffer.extend_from_slice(&patterns[0]));
        let mut done = 0;
        // A block is checked a whole pass after it was written, when it has left the caches.
        Ok(move || {
            let (block, turn) = (&mut buffer[done % blocks * MIB..][..MIB], done / blocks % 2);
            let is_intact = *black_box(&*block) == patterns[turn][..];
            block.copy_from_slice(&patterns[1 - turn]);
            done += 1;
            is_intact
        })
    };
    match measure(time, prepare)? {
        Some(blocks) => tell("rate", "memory", blocks * (2 * MIB) as f64 / 1e9),
        None => tell("failed", "memory", "data that was read back differs from what was written"),
    }
}

fn available_mib() -> io::Result<usize> {
    let text = fs::read_to_string("/proc/meminfo")?;
    let line = text.lines().find_map(|line| line.strip_prefix("MemAvailable:"));
    let kib = line.and_then(|line| line.split_whitespace().next()?.parse::<usize>().ok());
    Ok(kib.ok_or_else(|| io::Error::other("/proc/meminfo has no MemAvailable"))? / 1024)
}

fn threads() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

/// Blocks of work per second over all threads, or `None` if a block came out wrong.
fn measure<Block: FnMut() -> bool>(
    time: Duration,
    prepare: impl Fn(usize) -> io::Result<Block> + Sync,
) -> io::Result<Option<f64>> {
    let (done, ready, is_over) = (AtomicU64::new(0), AtomicUsize::new(0), AtomicBool::new(false));
    let work = |thread| {
        let block = prepare(thread);
        ready.fetch_add(1, Relaxed);
        let mut block = block?;
        // Each thread does at least one block, so that no CPU passes unchecked.
        while block() {
            done.fetch_add(1, Relaxed);
            if is_over.load(Relaxed) {
                return Ok(true);
            }
        }
        io::Result::Ok(false)
    };
    let slice = |_| {
        let (started, before) = (Instant::now(), done.load(Relaxed));
        thread::sleep(time / SLICES);
        (done.load(Relaxed) - before) as f64 / started.elapsed().as_secs_f64()
    };
    thread::scope(|scope| {
        let spawn = |thread| thread::Builder::new().spawn_scoped(scope, move || work(thread));
        let workers = (0..threads()).map(spawn).collect::<io::Result<Vec<_>>>();
        let workers = workers.inspect_err(|_| is_over.store(true, Relaxed))?;
        while ready.load(Relaxed) < workers.len() {
            thread::sleep(Duration::from_millis(1));
        }
        let best = (0..SLICES).map(slice).fold(0.0, f64::max);
        is_over.store(true, Relaxed);
        let mut is_right = true;
        for worker in workers {
            is_right &= worker.join().unwrap_or(Ok(false))?;
        }
        Ok(is_right.then_some(best))
    })
}
