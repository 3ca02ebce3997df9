//! A command in a pseudo-terminal, with us at the keys.

use super::wait_for;
use nix::{
    libc,
    pty::{Winsize, openpty},
    sys::termios::{LocalFlags, tcgetattr},
};
use std::{
    fs::File,
    io::{Read, Write},
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::process::CommandExt,
    },
    process::{Child, Command},
    sync::{Arc, Mutex},
};

pub struct Terminal {
    child: Child,
    keys: File,
    /// Held open, so that its settings can be read after the command has gone.
    far_end: OwnedFd,
    screen: Arc<Mutex<Vec<u8>>>,
    seen: usize,
}

fn size(ws_row: u16, ws_col: u16) -> Winsize {
    Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 }
}

impl Terminal {
    pub fn start(command: Command) -> Self {
        Self::of_size(24, 200, command)
    }

    pub fn of_size(rows: u16, columns: u16, mut command: Command) -> Self {
        let pair = openpty(&size(rows, columns), None).unwrap();
        // Unlike those, copies are closed in the commands that tests start.
        let (keys, far_end) =
            (File::from(pair.master.try_clone().unwrap()), pair.slave.try_clone().unwrap());
        drop(pair);
        let [stdin, stdout, stderr] = [(); 3].map(|()| far_end.try_clone().unwrap());
        command.env("TERM", "vt220").stdin(stdin).stdout(stdout).stderr(stderr);
        let take_terminal = || {
            nix::unistd::setsid()?;
            // SAFETY: this request takes a number.
            unsafe { libc::ioctl(0, libc::TIOCSCTTY, 0) };
            Ok(())
        };
        // SAFETY: it makes two system calls and allocates nothing.
        let child = unsafe { command.pre_exec(take_terminal) }.spawn().unwrap();
        let (screen, mut reader) = (Arc::<Mutex<Vec<u8>>>::default(), keys.try_clone().unwrap());
        let shown = screen.clone();
        std::thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(length @ 1..) = reader.read(&mut buffer) {
                shown.lock().unwrap().extend(&buffer[..length]);
            }
        });
        Self { child, keys, far_end, screen, seen: 0 }
    }

    pub fn screen(&self) -> String {
        String::from_utf8_lossy(&self.screen.lock().unwrap()).into()
    }

    /// Waits for this text, after the last that was waited for.
    #[track_caller]
    pub fn shows(&mut self, text: &str) {
        self.seen += wait_for(text, || self.screen().get(self.seen..)?.find(text)) + text.len();
    }

    /// Waits until the keys go to the job.
    #[track_caller]
    pub fn types(&mut self, keys: &str) {
        super::wait_until("raw mode", || self.is_raw());
        self.keys.write_all(keys.as_bytes()).unwrap();
    }

    pub fn is_raw(&self) -> bool {
        !tcgetattr(&self.far_end).unwrap().local_flags.contains(LocalFlags::ICANON)
    }

    pub fn resize(&self, rows: u16, columns: u16) {
        // SAFETY: this request reads one `Winsize`, which outlives the call.
        unsafe { libc::ioctl(self.keys.as_raw_fd(), libc::TIOCSWINSZ, &size(rows, columns)) };
    }

    /// Returns its exit code.
    #[track_caller]
    pub fn finish(&mut self) -> i32 {
        wait_for("the command's end", || self.child.try_wait().unwrap()).code().unwrap_or(-1)
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- the screen\n{}", self.screen());
        }
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
