//! Real daemons in a temporary folder, driven through the real command.
#![allow(dead_code, reason = "each suite uses its own part")]

pub mod batchai;
pub mod chromium;
mod cluster;
mod devices;
mod network;
pub mod pages;
pub mod postgres;
mod ran;
mod reboot;
pub mod terminal;
pub mod web;

#[allow(unused_imports, reason = "each suite uses its own part")]
pub use cluster::own_disk;
pub use cluster::{ADMIN, Builder, Cluster};
pub use devices::Devices;
#[allow(unused_imports, reason = "each suite uses its own part")]
pub use network::SCHEDULER_ADDRESS;
pub use ran::{Ran, Started};

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    time::{Duration, Instant},
};

pub const RANQ: &str = env!("CARGO_BIN_EXE_ranq");
/// Only a test that is failing waits this long.
const DEADLINE: Duration = Duration::from_secs(120);

/// Shell text for a stand-in container runtime's answer to `image inspect`.
pub const DESCRIBE_IMAGE: &str =
    r#"case $3 in *Entrypoint*) echo '[null,null,""]' ;; *) echo '["a",[],[]]' ;; esac"#;

pub fn in_project(path: &str) -> String {
    format!("{}/{path}", env!("CARGO_MANIFEST_DIR"))
}

#[track_caller]
pub fn wait_for<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(started.elapsed() < DEADLINE, "gave up waiting for {what}");
        std::thread::sleep(
            (started.elapsed() / 4).clamp(Duration::from_millis(5), Duration::from_millis(200)),
        );
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut is_so: impl FnMut() -> bool) {
    wait_for(what, || is_so().then_some(()));
}

#[track_caller]
pub fn assert_has(text: impl AsRef<str>, part: &str) {
    assert!(text.as_ref().contains(part), "{part:?} is not in:\n{}", text.as_ref());
}

/// For a test that returns early. `tests/run` counts this line, which `eprintln!` would hide.
pub fn skip(why: &str) {
    std::io::Write::write_all(&mut std::io::stderr(), format!("test skipped: {why}\n").as_bytes())
        .unwrap();
}

pub fn strs(strings: &[String]) -> Vec<&str> {
    strings.iter().map(String::as_str).collect()
}

/// Where `tests/run` has put what is not installed on the machine. RANQ_TEST_NEWEST names a part
/// whose newest version is to take the place of the pinned one.
pub fn part(name: &str) -> String {
    let parts = std::env::var("RANQ_TEST_PARTS").expect("run this through tests/run");
    let is_newest = std::env::var("RANQ_TEST_NEWEST").is_ok_and(|part| name.starts_with(&part));
    format!("{parts}/{}{name}", if is_newest { "new_" } else { "" })
}

pub fn paths_in(listing: serde_json::Value) -> Vec<String> {
    listing
        .as_array()
        .unwrap()
        .iter()
        .map(|file| file["path"].as_str().unwrap().to_owned())
        .collect()
}

pub fn sorted_lines(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort_unstable();
    lines
}

/// `R`, `S`, `T` and so on; `None` once the process has ended.
pub fn process_state(pid: &str) -> Option<char> {
    let stat = fs::read_to_string(format!("/proc/{}/stat", pid.trim())).ok()?;
    stat.rsplit_once(") ")?.1.chars().next().filter(|&state| state != 'Z')
}

/// A folder to work in. Everything started through it has the folder on its PATH, which is
/// how we find what is left running, and nothing else.
pub struct Sandbox(tempfile::TempDir);

impl Sandbox {
    pub fn new() -> Self {
        Self(tempfile::Builder::new().prefix("ranq-test-").tempdir().unwrap())
    }

    pub fn path(&self, within: &str) -> PathBuf {
        self.0.path().join(within)
    }

    /// The path as text, for a command line.
    pub fn at(&self, within: &str) -> String {
        self.path(within).to_str().unwrap().to_owned()
    }

    pub fn write(&self, within: &str, contents: impl AsRef<[u8]>) -> String {
        fs::create_dir_all(self.path(within).parent().unwrap()).unwrap();
        fs::write(self.path(within), contents).unwrap();
        self.at(within)
    }

    #[track_caller]
    pub fn read(&self, within: &str) -> String {
        fs::read_to_string(self.path(within)).expect(within)
    }

    /// A shell script that goes first on PATH.
    pub fn add_program(&self, name: &str, script: &str) {
        // Copied by another process: a file that we had open for writing could be busy in a fork of ours.
        let source = self.write(&format!("programs/{name}.sh"), format!("#!/bin/sh\n{script}\n"));
        Started::new(
            self.command("install").args([&source, &self.at(&format!("programs/{name}"))]),
        )
        .finish()
        .ok();
    }

    pub fn link_program(&self, real: &str) {
        fs::create_dir_all(self.path("programs")).unwrap();
        std::os::unix::fs::symlink(
            real,
            self.path("programs").join(Path::new(real).file_name().unwrap()),
        )
        .unwrap();
    }

    pub fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        let path = format!("{}:{}", self.at("programs"), std::env::var("PATH").unwrap());
        command
            .current_dir(self.0.path())
            .env("PATH", path)
            .env("RUST_BACKTRACE", "0")
            .env_remove("RANQ_CONFIG");
        command
            .env("XDG_CONFIG_HOME", self.path("config"))
            .env("XDG_STATE_HOME", self.path("state"));
        command
    }

    pub fn start(&self, args: &[&str]) -> Started {
        Started::new(self.command(RANQ).args(args))
    }

    pub fn ranq(&self, args: &[&str]) -> Ran {
        self.start(args).finish()
    }

    pub fn processes(&self) -> Vec<i32> {
        let mark = self.at("programs");
        let is_ours = |pid: &i32| {
            fs::read(format!("/proc/{pid}/environ"))
                .is_ok_and(|all| String::from_utf8_lossy(&all).contains(&mark))
        };
        fs::read_dir("/proc")
            .unwrap()
            .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
            .filter(is_ours)
            .collect()
    }
}

pub fn is_warm_supervisor(pid: impl std::fmt::Display) -> bool {
    fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|name| name == "ranq-warm\n")
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        for pid in self.processes() {
            let _ =
                nix::sys::signal::kill(nix::unistd::Pid::from_raw(pid), nix::sys::signal::SIGKILL);
        }
    }
}
