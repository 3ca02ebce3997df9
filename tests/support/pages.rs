//! The docs, as input for tests.

use super::{RANQ, Sandbox, Started, in_project};
use std::{fs, process::Command};

pub fn read(page: &str) -> String {
    fs::read_to_string(in_project(page)).expect(page)
}

/// The fenced blocks of one language, in order.
pub fn blocks(page: &str, language: &str) -> Vec<String> {
    let text = read(page);
    let fenced = text.split("```").skip(1).step_by(2);
    fenced
        .filter_map(|block| Some(block.strip_prefix(language)?.strip_prefix('\n')?.into()))
        .collect()
}

impl Sandbox {
    /// A bash that has `ranq`, a home of its own, and stops at the first failure.
    pub fn bash(&self, script: &str) -> Command {
        if !self.path("programs/ranq").exists() {
            self.link_program(RANQ);
        }
        let mut bash = self.command("bash");
        bash.env("HOME", self.path("home")).args(["-euo", "pipefail", "-c", script]);
        bash
    }

    /// Its stdout.
    #[track_caller]
    pub fn run_bash(&self, script: &str) -> String {
        Started::new(&mut self.bash(script)).finish().ok()
    }
}
