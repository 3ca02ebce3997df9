//! Copies what a script writes to its output files into the job's log. So `ranq run`, `logs`, the
//! web page and `stall_limit` work for a script that runs in place as for any job.

use nix::{
    fcntl::{FcntlArg, FdFlag, fcntl},
    sys::{signal::kill, wait::waitpid},
    unistd::{ForkResult, fork, getpid},
};
use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom, Write},
    os::unix::net::UnixStream,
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
    // The script and what it starts inherit one end, so the other closes when all have gone.
    let (mut ours, theirs) = UnixStream::pair()?;
    ours.set_read_timeout(Some(PAUSE))?;
    // It forks twice, so that a script which waits for all its children does not wait for this one.
    // SAFETY: this process has one thread.
    if let ForkResult::Parent { child } = unsafe { fork() }? {
        fcntl(&theirs, FcntlArg::F_SETFD(FdFlag::empty()))?;
        std::mem::forget(theirs);
        return Ok(waitpid(child, None).map(drop)?);
    }
    drop(theirs);
    // SAFETY: as above.
    let mut goes_on = matches!(unsafe { fork() }, Ok(ForkResult::Child));
    // Out of the script's group, which `kill 0` reaches.
    let _ = nix::unistd::setsid();
    while goes_on {
        let is_closed = matches!(ours.read(&mut [0]), Ok(0));
        // The script itself may have closed its end.
        goes_on = !is_closed || kill(script, None).inspect(|()| thread::sleep(PAUSE)).is_ok();
        output
            .as_mut()
            .map(|file| io::copy(file, &mut io::stdout()).and_then(|_| io::stdout().flush()));
        error.as_mut().map(|file| io::copy(file, &mut io::stderr()));
    }
    std::process::exit(0)
}
