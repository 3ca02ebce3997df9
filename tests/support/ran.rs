use super::wait_for;
use nix::{sys::signal::Signal, unistd::Pid};
use std::{
    fs::File,
    os::unix::{fs::FileExt, process::ExitStatusExt},
    process::{Child, Command, Stdio},
};

/// A process whose output goes to files, so that it can be read at any time.
pub struct Started {
    child: Child,
    label: String,
    outputs: [File; 2],
}

pub struct Ran {
    pub code: i32,
    pub bytes: Vec<u8>,
    pub stdout: String,
    pub stderr: String,
}

fn contents(file: &File) -> Vec<u8> {
    let mut bytes = vec![0; file.metadata().unwrap().len() as usize];
    file.read_exact_at(&mut bytes, 0).unwrap();
    bytes
}

impl Started {
    pub fn new(command: &mut Command) -> Self {
        Self::with_stdin(command, Stdio::null())
    }

    pub fn with_stdin(command: &mut Command, stdin: Stdio) -> Self {
        let outputs = [(); 2].map(|()| tempfile::tempfile().unwrap());
        let [stdout, stderr] = outputs.each_ref().map(|file| file.try_clone().unwrap());
        let child = command.stdin(stdin).stdout(stdout).stderr(stderr).spawn().unwrap();
        Self { child, label: format!("{:?}", command.get_args().collect::<Vec<_>>()), outputs }
    }

    pub fn stdout(&self) -> String {
        String::from_utf8_lossy(&contents(&self.outputs[0])).into()
    }

    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&contents(&self.outputs[1])).into()
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        nix::sys::signal::kill(Pid::from_raw(self.pid() as i32), signal).unwrap();
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    #[track_caller]
    pub fn finish(mut self) -> Ran {
        let status = wait_for(&self.label.clone(), || self.child.try_wait().unwrap());
        let code = status.code().unwrap_or_else(|| 128 + status.signal().unwrap());
        Ran {
            code,
            bytes: contents(&self.outputs[0]),
            stdout: self.stdout(),
            stderr: self.stderr(),
        }
    }
}

impl Drop for Started {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let tail = |text: String| {
                text.lines()
                    .rev()
                    .take(30)
                    .collect::<Vec<_>>()
                    .into_iter()
                    .rev()
                    .collect::<Vec<_>>()
                    .join("\n")
            };
            eprintln!("--- {}\n{}\n{}", self.label, tail(self.stdout()), tail(self.stderr()));
        }
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Ran {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(
            self.code, code,
            "stdout:\n{:.4000}\nstderr:\n{:.4000}",
            self.stdout, self.stderr
        );
        self
    }

    /// Its stdout.
    #[track_caller]
    pub fn ok(self) -> String {
        self.exits(0).stdout
    }

    #[track_caller]
    pub fn json(self) -> serde_json::Value {
        serde_json::from_str(&self.ok()).unwrap()
    }

    #[track_caller]
    pub fn fails(self, code: i32, saying: &str) {
        super::assert_has(self.exits(code).stderr, saying);
    }
}
