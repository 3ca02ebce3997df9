//! Reads what a user hands to ranq: a token, a key, or a file of settings. A path or stdin may
//! have no end, as `/dev/zero` has none, so every read stops at a limit.

use std::{
    fs::File,
    io::{self, BufRead, Read, Take},
    path::Path,
};

pub const MAX_FILE_BYTES: u64 = 1 << 20;

/// Input over the limit is an error of the kind `FileTooLarge`.
fn bounded<R: Read>(
    from: R,
    read: impl FnOnce(&mut Take<R>, &mut Vec<u8>) -> io::Result<usize>,
) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if read(&mut from.take(MAX_FILE_BYTES + 1), &mut bytes)? as u64 > MAX_FILE_BYTES {
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, "it is larger than 1 MiB"));
    }
    Ok(bytes)
}

pub fn read_all(from: impl Read) -> io::Result<Vec<u8>> {
    bounded(from, Read::read_to_end)
}

/// The result includes the line's end, if it has one.
pub fn read_line(from: impl BufRead) -> io::Result<Vec<u8>> {
    bounded(from, |from, bytes| from.read_until(b'\n', bytes))
}

pub fn read_file(path: &Path) -> io::Result<Vec<u8>> {
    read_all(File::open(path)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn input_is_read_whole_up_to_the_limit_and_refused_beyond_it() {
        let text = |length| io::BufReader::new(io::repeat(b'a').take(length));
        for read in [read_all, read_line] {
            assert_eq!(read(text(MAX_FILE_BYTES)).unwrap().len() as u64, MAX_FILE_BYTES);
            for length in [MAX_FILE_BYTES + 1, u64::MAX] {
                assert_eq!(read(text(length)).unwrap_err().kind(), io::ErrorKind::FileTooLarge);
            }
        }
        assert_eq!(read_line(b"one\n".chain(text(u64::MAX))).unwrap(), b"one\n");
    }
}
