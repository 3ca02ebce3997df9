//! Chooses which files of a folder are sent.

use crate::terminal::warn;
use ignore::WalkBuilder;
use ranq_files::path_of;
use std::{
    collections::BTreeSet,
    fs, io,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::mpsc,
};

const GIT: &str = ".git";
/// The results of earlier runs.
const RANQIGNORE: &str = ".ranqignore";
const RESULTS: &str = "ranq-out";

pub struct Selection {
    /// The root and what is beneath it, each folder before its contents.
    pub sent: BTreeSet<PathBuf>,
    /// A folder stands for all that it holds.
    pub left_out: Vec<PathBuf>,
}

/// Git's ignore rules leave out neither what git tracks, nor what is in a folder that was named in
/// spite of them. `.ranqignore` always counts. `base` is where the job's paths start.
pub fn select(base: &Path, root: &Path) -> Result<Selection, ignore::Error> {
    let mut sent = walk(root, true, |path| !path.ends_with(RESULTS))?;
    let is_hidden = |path: &PathBuf| {
        path.is_dir() || path.file_name().is_some_and(|it| it.as_encoded_bytes().starts_with(b"."))
    };
    // `data/*` empties a folder, often but for a `.gitkeep`.
    if root != base && root.is_dir() && (sent.iter().all(is_hidden) || is_ignored(base, root)?) {
        sent = walk(root, false, |path| !path.ends_with(RESULTS))?;
    }
    let mut left_out = left_out_of(&sent);
    if !left_out.is_empty() {
        let is_repository = |folder: &&PathBuf| folder.join(GIT).exists();
        let inner = sent.iter().filter(|folder| *folder != root).filter(is_repository);
        let folders = inner.map(PathBuf::as_path).chain(is_in_repository(root).then_some(root));
        let tracked: Vec<_> = folders.flat_map(tracked_in).collect();
        if tracked.iter().any(|file| !sent.contains(file)) {
            sent.extend(tracked.iter().flat_map(|file| file.ancestors()).map(Path::to_owned));
            sent = walk(root, false, move |path| sent.contains(path))?;
            left_out = left_out_of(&sent);
        }
    }
    Ok(Selection { sent, left_out })
}

fn is_in_repository(path: &Path) -> bool {
    path.ancestors().any(|above| above.join(GIT).exists())
}

fn walk(
    root: &Path,
    obeys_git: bool,
    is_wanted: impl Fn(&Path) -> bool + Send + Sync + 'static,
) -> Result<BTreeSet<PathBuf>, ignore::Error> {
    // Ignore files above the root count only within the same repository, as for git.
    let in_repository = is_in_repository(root);
    root.ancestors().try_for_each(check_ignore_files)?;
    let (refuse, refusals) = mpsc::channel();
    let may_enter =
        move |folder: &Path| check_ignore_files(folder).map_err(|why| refuse.send(why)).is_ok();
    let found = WalkBuilder::new(root)
        .standard_filters(false)
        .git_ignore(obeys_git)
        .git_exclude(obeys_git)
        .parents(in_repository)
        .require_git(in_repository)
        .add_custom_ignore_filename(RANQIGNORE)
        .filter_entry(move |entry| {
            let is_folder = entry.file_type().is_some_and(|kind| kind.is_dir());
            entry.file_name() != GIT
                && is_wanted(entry.path())
                && (!is_folder || may_enter(entry.path()))
        })
        .build()
        .map(|entry| entry.map(ignore::DirEntry::into_path))
        .collect();
    refusals.try_recv().map_or(found, |why| Err(why.into()))
}

/// The walker reads these with no limit, and one may be a link to `/dev/zero`.
fn check_ignore_files(folder: &Path) -> io::Result<()> {
    for path in [RANQIGNORE, ".gitignore", ".git/info/exclude"].map(|name| folder.join(name)) {
        if let Err(error) = ranq_spec::input::read_file(&path)
            && error.kind() == io::ErrorKind::FileTooLarge
        {
            return Err(io::Error::other(format!(
                "{}: {error}; shorten or remove it",
                path.display()
            )));
        }
    }
    Ok(())
}

/// Whether a walk from the top of its repository, or from `base`, would not reach the folder.
fn is_ignored(base: &Path, folder: &Path) -> Result<bool, ignore::Error> {
    let top = folder.ancestors().find(|above| above.join(GIT).exists());
    let Some(top) = top.or(folder.starts_with(base).then_some(base)) else { return Ok(false) };
    let goal = folder.to_owned();
    Ok(!walk(top, true, move |path| goal.starts_with(path))?.contains(folder))
}

fn left_out_of(sent: &BTreeSet<PathBuf>) -> Vec<PathBuf> {
    let folders = sent.iter().filter(|path| !path.is_symlink());
    let entries = folders.flat_map(fs::read_dir).flatten().flatten().map(|entry| entry.path());
    entries.filter(|path| !sent.contains(path) && !path.ends_with(GIT)).collect()
}

fn tracked_in(folder: &Path) -> Vec<PathBuf> {
    let mut git = Command::new("git");
    // A repository's own settings could name a program for git to run.
    git.args(["-c", "core.fsmonitor=false", "ls-files", "-z", "--recurse-submodules"]);
    let why = match git.current_dir(folder).stdin(Stdio::null()).output() {
        Ok(listed) if listed.status.success() => {
            let names = listed.stdout.split(|&byte| byte == 0).filter(|name| !name.is_empty());
            return names.map(|name| folder.join(path_of(name))).collect();
        }
        Ok(failed) => String::from_utf8_lossy(&failed.stderr).lines().next().unwrap_or("").into(),
        Err(error) => format!("cannot run git: {error}"),
    };
    warn(&format!(
        "files in {} that .gitignore lists are left out even if git tracks them ({why}); name them in `send`",
        folder.display()
    ));
    Vec::new()
}
