//! `ranq slurm link DIR`.

use super::{SLURM_COMMANDS, usage};
use crate::terminal::{print, say};
use anyhow::{Context, Result};
use std::{ffi::OsString, fs, os::unix::fs::symlink, path::Path};

pub fn run(words: &[OsString]) -> Result<()> {
    let folder = match words {
        [flag] if flag == "--help" || flag == "-h" => {
            let names = SLURM_COMMANDS.join(", ");
            return print(&format!(
                "Usage: ranq slurm link DIR\n\nMakes links to ranq in DIR: {names}."
            ));
        }
        [folder] if !folder.as_encoded_bytes().starts_with(b"-") => Path::new(folder),
        _ => {
            return Err(usage(
                "give one folder for the links, as in `ranq slurm link ~/.local/bin`".into(),
            ));
        }
    };
    let program = std::env::current_exe().context("cannot find ranq's own program")?;
    let links = SLURM_COMMANDS.map(|name| folder.join(name));
    let is_ours = |link: &Path| {
        fs::read_link(link).is_ok_and(|target| target.file_name() == program.file_name())
    };
    if let Some(other) = links.iter().find(|link| link.symlink_metadata().is_ok() && !is_ours(link))
    {
        return Err(usage(format!(
            "{} is there already, and is not ranq's; choose another folder",
            other.display()
        )));
    }
    fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
    for link in &links {
        let cleared = if is_ours(link) { fs::remove_file(link) } else { Ok(()) };
        cleared
            .and_then(|()| symlink(&program, link))
            .with_context(|| format!("cannot make {}", link.display()))?;
    }
    say(&format!("{} has {}; put it on your PATH", folder.display(), SLURM_COMMANDS.join(", ")));
    Ok(())
}
