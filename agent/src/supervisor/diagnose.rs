//! Reads between the lines: a forgotten `launch: mpi`, and the rank behind an MPI_Abort.

use super::programs::find_program;
use crate::shell::is_a;
use nix::sys::stat::SFlag;
use std::{ffi::OsStr, fs::File, io::Read, path::Path};

/// A dynamic program's imports are near its start.
const SNIFFED_BYTES: u64 = 2 << 20;
const SNIFFED_WORDS: usize = 32;

/// The first word of a command that names an MPI program.
pub fn mpi_program(argv: &[String], work: &Path, path: &OsStr) -> Option<String> {
    let words = argv
        .iter()
        .flat_map(|part| part.split(|c: char| c.is_whitespace() || ";&|()'\"".contains(c)));
    let words: Vec<_> = words.filter(|word| !word.is_empty()).take(SNIFFED_WORDS).collect();
    if words.iter().any(|word| ["mpirun", "mpiexec"].iter().any(|launcher| word.contains(launcher)))
    {
        return None;
    }
    let is_mpi = |word: &&str| {
        let in_work = || Some(work.join(word)).filter(|file| is_a(SFlag::S_IFREG, file));
        let file = if word.ends_with(".py") { in_work() } else { find_program(word, work, path) };
        file.is_some_and(|file| *word != crate::shell::shell() && calls_mpi(&file))
    };
    words.into_iter().find(is_mpi).map(String::from)
}

fn calls_mpi(file: &Path) -> bool {
    let mut start = Vec::new();
    let _ = File::open(file).and_then(|file| file.take(SNIFFED_BYTES).read_to_end(&mut start));
    let text = String::from_utf8_lossy(&start);
    let signs: &[_] = if start.starts_with(b"\x7fELF") {
        &["MPI_Init\0", "MPI_Init_thread\0", "mpi_init_"]
    } else {
        &["from mpi4py", "import mpi4py", "import horovod"]
    };
    signs.iter().any(|sign| text.contains(sign))
}

/// The rank and the code of an MPI_Abort. The launcher then kills every rank before its
/// wrapper can report, so its message is the only trace.
pub fn mpi_abort(stderr: &str) -> Option<(u32, Option<i32>)> {
    let number_after = |marker: &str| {
        let rest = stderr.split_once(marker)?.1.trim_start();
        rest[..rest.find(|c: char| !c.is_ascii_digit() && c != '-').unwrap_or(rest.len())]
            .parse::<i32>()
            .ok()
    };
    let (rank, code) = match number_after("MPI_ABORT was invoked on rank ") {
        Some(rank) => {
            (rank, number_after("with errorcode ").or_else(|| number_after("Errorcode:")))
        }
        None => {
            let code = number_after("application called MPI_Abort(MPI_COMM_WORLD,")
                .or_else(|| number_after("Abort("))?;
            (number_after(") - process ").or_else(|| number_after(") on node "))?, Some(code))
        }
    };
    Some((rank.try_into().ok()?, code.map(|code| code & 0xff)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn other_text_is_no_abort() {
        assert_eq!(mpi_abort("Abort(ed) on node x; see MPI_ABORT"), None);
        assert_eq!(mpi_abort("Abort(-1) on node 3 (rank 3 in comm 0)"), Some((3, Some(255))));
    }
}
