//! Reads between the lines: which MPI a program uses, and the rank behind an MPI_Abort.

use super::programs::find_program;
use crate::shell::is_a;
use nix::sys::stat::SFlag;
use std::{
    ffi::OsStr,
    fs::{self, File},
    io::Read,
    path::Path,
};

/// A dynamic program's imports are near its start.
const SNIFFED_BYTES: u64 = 2 << 20;
const ELF: &str = "\x7fELF";
const SNIFFED_WORDS: usize = 32;

/// The words of a command that may name programs. There are none if it has a launcher.
fn words(argv: &[String]) -> Vec<&str> {
    let words = argv
        .iter()
        .flat_map(|part| part.split(|c: char| c.is_whitespace() || ";&|()'\"".contains(c)));
    let words: Vec<_> = words.filter(|word| !word.is_empty()).take(SNIFFED_WORDS).collect();
    let is_launcher = |word: &&str| ["mpirun", "mpiexec"].iter().any(|name| word.contains(name));
    let is_shell = |word: &&str| *word == crate::shell::shell();
    if words.iter().any(is_launcher) {
        Vec::new()
    } else {
        words.into_iter().filter(|it| !is_shell(it)).collect()
    }
}

fn start_of(file: &Path) -> String {
    let mut start = Vec::new();
    let _ = File::open(file).and_then(|file| file.take(SNIFFED_BYTES).read_to_end(&mut start));
    String::from_utf8_lossy(&start).into_owned()
}

/// The first word of a command that names an MPI program.
pub fn mpi_program(argv: &[String], work: &Path, path: &OsStr) -> Option<String> {
    let is_mpi = |word: &&str| {
        let in_work = || Some(work.join(word)).filter(|file| is_a(SFlag::S_IFREG, file));
        let file = if word.ends_with(".py") { in_work() } else { find_program(word, work, path) };
        // ranq itself holds the signs below, and Slurm's commands are links to it.
        let is_other = |file: &_| fs::canonicalize(file).is_ok_and(|it| !it.ends_with("ranq"));
        let text = file.filter(is_other).map(|file| start_of(&file)).unwrap_or_default();
        let signs: &[_] = if text.starts_with(ELF) {
            &["MPI_Init\0", "MPI_Init_thread\0", "mpi_init_"]
        } else {
            &["from mpi4py", "import mpi4py", "import horovod"]
        };
        signs.iter().any(|sign| text.contains(sign))
    };
    words(argv).into_iter().find(is_mpi).map(String::from)
}

pub struct OpenMpiProgram {
    pub name: String,
    /// It spawns ranks, or connects to another program's.
    pub starts_others: bool,
}

/// `None` unless the program is linked to Open MPI.
pub fn open_mpi_program(word: &str, work: &Path, path: &OsStr) -> Option<OpenMpiProgram> {
    const DYNAMIC: [&str; 5] = [
        "mpi_comm_spawn",
        "mpi_comm_connect",
        "mpi_comm_accept",
        "mpi_comm_join",
        "mpi_publish_name",
    ];
    let text = start_of(&find_program(word, work, path)?);
    let is_linked = ["libmpi.so.40\0", "libmpi_mpifh.so.40\0"].iter().any(|it| text.contains(it));
    let text = (text.starts_with(ELF) && is_linked).then(|| text.to_ascii_lowercase())?;
    Some(OpenMpiProgram {
        name: word.into(),
        starts_others: DYNAMIC.iter().any(|it| text.contains(it)),
    })
}

/// The program of a command that runs no other.
pub fn only_program(argv: &[String]) -> Option<&str> {
    match argv {
        [shell, _, text] if shell == crate::shell::shell() => {
            let text = Some(text.trim()).filter(|text| !text.contains([';', '&', '|', '\n']))?;
            text.split_whitespace().next()
        }
        _ => argv.first().map(String::as_str),
    }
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
    fn a_link_to_ranq_is_no_mpi_program() {
        let work = tempfile::tempdir().unwrap();
        for name in ["ranq", "solver"] {
            fs::write(work.path().join(name), format!("{ELF}MPI_Init\0")).unwrap();
            let runnable = std::os::unix::fs::PermissionsExt::from_mode(0o755);
            fs::set_permissions(work.path().join(name), runnable).unwrap();
        }
        std::os::unix::fs::symlink("ranq", work.path().join("sinfo")).unwrap();
        let found = |word: &str| mpi_program(&[word.into()], work.path(), OsStr::new(""));
        assert_eq!([found("./solver"), found("./sinfo")], [Some("./solver".into()), None]);
    }

    #[test]
    fn other_text_is_no_abort() {
        assert_eq!(mpi_abort("Abort(ed) on node x; see MPI_ABORT"), None);
        assert_eq!(mpi_abort("Abort(-1) on node 3 (rank 3 in comm 0)"), Some((3, Some(255))));
    }
}
