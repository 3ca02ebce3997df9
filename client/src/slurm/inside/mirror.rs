//! Copies what a script writes to its output files into the job's log. So `ranq run`, `logs`, the
//! web page and `stall_limit` work for a script that runs in place as for any job.

use nix::{
    sys::{signal::kill, wait::waitpid},
    unistd::{ForkResult, fork, getpid},
};
use std::{
    fs::File,
    io::{self, Seek, SeekFrom, Write},
    path::Path,
    thread,
    time::Duration,
};

const PAUSE: Duration = Duration::from_millis(50);

/// Call it before this process becomes the script. A file that cannot be read is left out.
pub fn start(output: &Path, error: &Path) -> io::Result<()> {
    let open = |path: &Path| {
        let mut file = File::open(Some(path).filter(|path| path.is_file())?).ok()?;
        file.seek(SeekFrom::End(0)).ok().map(|_| file)
    };
    let (mut output, mut error) = (open(output), open(error).filter(|_| error != output));
    let script = getpid();
    // It forks twice, so that a script which waits for all its children does not wait for this one.
    // SAFETY: this process has one thread.
    if let ForkResult::Parent { child } = unsafe { fork() }? {
        return Ok(waitpid(child, None).map(drop)?);
    }
    // SAFETY: as above.
    let mut goes_on = matches!(unsafe { fork() }, Ok(ForkResult::Child));
    // Out of the script's group, which `kill 0` reaches.
    let _ = nix::unistd::setsid();
    while goes_on {
        thread::sleep(PAUSE);
        goes_on = kill(script, None).is_ok();
        output
            .as_mut()
            .map(|file| io::copy(file, &mut io::stdout()).and_then(|_| io::stdout().flush()));
        error.as_mut().map(|file| io::copy(file, &mut io::stderr()));
    }
    std::process::exit(0)
}
