//! A copy of this program with its loader and libraries, which runs in any image: one with
//! another C library, or with none.

use crate::tool;
use anyhow::{Context, Result, anyhow};
use std::{
    fs,
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
    time::Duration,
};

const PREFIX: &str = "portable-";

pub struct Portable(PathBuf);

impl Portable {
    /// Beside the helper. Each build has a copy of its own, which running jobs keep.
    pub fn of_this_build(helper: &Path) -> Result<Self> {
        let own = fs::metadata("/proc/self/exe")?;
        let stamp = format!("{} {:?} {}", own.len(), own.modified()?, helper.display());
        let name = format!("{PREFIX}{}", &ranq_proto::sha256_hex(stamp.as_bytes())[..12]);
        Ok(Self(helper.with_file_name(name)))
    }

    pub async fn install(helper: &Path) -> Result<Self> {
        let (Self(dir), bin) = (Self::of_this_build(helper)?, helper.parent().unwrap_or(helper));
        if dir.exists() {
            return Ok(Self(dir));
        }
        // With this set, the loader lists what it would load and runs nothing.
        let mut list = tool::command("/proc/self/exe");
        list.env("LD_TRACE_LOADED_OBJECTS", "1").env_remove("LD_PRELOAD");
        let listed = tool::run(list, Duration::from_secs(60))
            .await
            .map_err(|failed| anyhow!(failed.describe("ranq".as_ref())))?;
        let (helper, unfinished) =
            (helper.to_owned(), bin.join(format!("{PREFIX}{}.tmp", ranq_proto::random_hex(4)?)));
        let copy = move || {
            fs::create_dir(&unfinished)?;
            let copied = fill(&unfinished, &listed, &helper)
                .and_then(|()| Ok(fs::rename(&unfinished, &dir)?));
            copied.inspect_err(|_| drop(fs::remove_dir_all(&unfinished))).map(|()| Self(dir))
        };
        tokio::task::spawn_blocking(copy).await?.context("cannot copy ranq for its jobs")
    }

    /// The program that takes the arguments of `ranq`.
    pub fn entry(&self) -> PathBuf {
        self.0.join("ranq-enter")
    }

    pub fn folder(&self) -> &Path {
        &self.0
    }
}

fn fill(dir: &Path, listed: &str, helper: &Path) -> Result<()> {
    let copy = |from: &str, name: &str| {
        let to = dir.join(name);
        fs::copy(from, &to)
            .and_then(|_| fs::set_permissions(&to, fs::Permissions::from_mode(0o755)))?;
        fs::File::open(to)?.sync_all()
    };
    for line in listed.lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            [name, "=>", path, _] if !name.starts_with('/') => copy(path, name)?,
            [loader, ..] if loader.starts_with('/') => copy(loader, "loader")?,
            _ => {}
        }
    }
    anyhow::ensure!(dir.join("loader").exists(), "this build is not linked against glibc");
    copy("/proc/self/exe", "ranq")?;
    symlink(helper, dir.join("ranq-enter"))?;
    Ok(fs::set_permissions(dir, fs::Permissions::from_mode(0o755))?)
}
