//! Finds a log's last lines, reading back from its end.

use std::io;

const BLOCK_BYTES: usize = 16 << 10;
/// A progress bar may never end its line, so the search goes back only so far.
const LEAST_REACH: u64 = 1 << 20;
const REACH_PER_LINE: u64 = 4 << 10;

/// `read_before` is as `Log::read_before`. The search also stops at a cut.
pub fn start_of_last_lines(
    end: u64,
    lines: u32,
    mut read_before: impl FnMut(u64, usize) -> io::Result<Vec<u8>>,
) -> io::Result<u64> {
    let furthest = end.saturating_sub(LEAST_REACH + REACH_PER_LINE * u64::from(lines));
    let (mut at, mut left) = (end, lines);
    while left > 0 && at > furthest {
        let block = read_before(at, BLOCK_BYTES)?;
        if block.is_empty() {
            break;
        }
        for &byte in block.iter().rev() {
            left -= u32::from(byte == b'\n' && at < end);
            if left == 0 {
                break;
            }
            at -= 1;
        }
    }
    Ok(at)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_last_line_counts_with_or_without_its_end() {
        for (text, lines, last) in [
            ("a\nb\nc\n", 2, "b\nc\n"),
            ("a\n\nc", 2, "\nc"),
            ("a\nb\n", 9, "a\nb\n"),
            ("a\n", 0, ""),
        ] {
            let one_byte = |end: u64, _| Ok(vec![text.as_bytes()[end as usize - 1]]);
            let start = start_of_last_lines(text.len() as u64, lines, one_byte).unwrap();
            assert_eq!(&text[start as usize..], last);
        }
    }

    #[test]
    fn a_log_of_ten_times_the_size_costs_no_more() {
        let bytes_read = |size: u64, line_length: u64| {
            let mut read = 0;
            let block = |end: u64, most: usize| {
                read += most;
                let byte =
                    |at: u64| if (at + 1).is_multiple_of(line_length) { b'\n' } else { b'x' };
                Ok((end - most as u64..end).map(byte).collect())
            };
            start_of_last_lines(size, 100, block).unwrap();
            read
        };
        assert_eq!([25 << 20, 256 << 20].map(|size| bytes_read(size, 64)), [BLOCK_BYTES; 2]);
        let without_newlines = [25 << 20, 256 << 20].map(|size| bytes_read(size, u64::MAX));
        assert!(without_newlines[0] == without_newlines[1] && without_newlines[0] < 2 << 20);
    }
}
