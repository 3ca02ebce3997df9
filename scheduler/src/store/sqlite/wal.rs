//! Finds damage in SQLite's write-ahead log. SQLite takes any bad frame for the torn end of the
//! log, and so would silently drop every commit after it.

use anyhow::{Result, bail};
use std::{
    fs::File,
    io::{self, BufReader, Read},
    path::Path,
};

const HEADER_BYTES: usize = 32;
const FRAME_HEADER_BYTES: usize = 24;
/// Its lowest bit says whether checksums read words as big-endian.
const MAGIC: u32 = 0x377f_0682;

fn word(bytes: &[u8], at: usize) -> u32 {
    u32::from_be_bytes([bytes[at], bytes[at + 1], bytes[at + 2], bytes[at + 3]])
}

fn add_to_checksum(sum: [u32; 2], bytes: &[u8], is_big_endian: bool) -> [u32; 2] {
    let ordered = |word: u32| if is_big_endian { word } else { word.swap_bytes() };
    bytes.chunks_exact(8).fold(sum, |[first, second], pair| {
        let first = first.wrapping_add(ordered(word(pair, 0))).wrapping_add(second);
        [first, second.wrapping_add(ordered(word(pair, 4))).wrapping_add(first)]
    })
}

/// False at the end of the file.
fn fill(log: &mut impl Read, buffer: &mut [u8]) -> io::Result<bool> {
    match log.read_exact(buffer) {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(false),
        read => read.map(|()| true),
    }
}

pub fn check(database: &Path) -> Result<()> {
    let mut path = database.as_os_str().to_owned();
    path.push("-wal");
    let mut log = match File::open(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        file => BufReader::new(file?),
    };
    let damaged = |at| bail!("{} is damaged near byte {at}", path.display());
    let mut header = [0; HEADER_BYTES];
    if !fill(&mut log, &mut header)? {
        return Ok(());
    }
    let (is_big_endian, page_bytes) = (word(&header, 0) & 1 == 1, word(&header, 8) as usize);
    let mut sum = add_to_checksum([0, 0], &header[..24], is_big_endian);
    if word(&header, 0) & !1 != MAGIC
        || sum != [word(&header, 24), word(&header, 28)]
        || page_bytes > 1 << 16
    {
        // A header is on the disk before any frame is written.
        return if fill(&mut log, &mut header)? { damaged(0) } else { Ok(()) };
    }
    let mut frame = vec![0; FRAME_HEADER_BYTES + page_bytes];
    let (mut at, mut first_bad, mut commits_after) = (HEADER_BYTES, None, 0);
    while fill(&mut log, &mut frame)? {
        // Other salts are those of frames from before the log last started over.
        let is_current = frame[8..16] == header[16..24];
        sum = add_to_checksum(sum, &frame[..8], is_big_endian);
        sum = add_to_checksum(sum, &frame[FRAME_HEADER_BYTES..], is_big_endian);
        if !is_current || sum != [word(&frame, 16), word(&frame, 20)] {
            first_bad.get_or_insert(at);
        }
        commits_after += usize::from(first_bad.is_some() && is_current && word(&frame, 4) != 0);
        at += frame.len();
    }
    // A power cut can tear the one commit that was under way, in any order.
    first_bad.filter(|_| commits_after > 1).map_or(Ok(()), damaged)
}
