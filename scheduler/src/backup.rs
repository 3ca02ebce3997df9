//! Copies a cluster's state: into a backup, back from one, and out of SQLite.
//!
//! A backup is laid out like a state folder, whichever database it came from.

use crate::{
    Location,
    clock::Clock,
    core::{
        model::{Cluster, Time},
        tables::Row,
    },
    data,
    state_dir::StateDir,
    store::{self, Postgres, Server, Sqlite, Store},
};
use anyhow::{Context, Result, bail, ensure};
use nix::unistd::geteuid;
use ranq_files::{create_private_dir, write_private};
use serde::{Deserialize, Serialize};
use std::{
    fs, io,
    os::unix::fs::{MetadataExt, lchown},
    path::Path,
};

/// Written last, so it shows that the backup is whole.
const LABEL: &str = "backup.json";

#[derive(Serialize, Deserialize)]
struct Label {
    made_at_unix_ms: Time,
}

/// Works while schedulers run.
pub fn backup(from: &Location, folder: &Path, with_files: bool) -> Result<()> {
    let is_free = fs::read_dir(folder).map_or(true, |mut entries| entries.next().is_none());
    ensure!(is_free, "{} is not empty; give a new folder for each backup", folder.display());
    let is_inside = std::path::absolute(folder)?.starts_with(std::path::absolute(from.data())?);
    ensure!(!is_inside, "a backup cannot lie in {}, which it copies", from.data().display());
    let (to, label) = (Location::within(folder), Label { made_at_unix_ms: Clock::start().now() });
    create_private_dir(folder).with_context(|| format!("cannot make {}", folder.display()))?;
    let fill = || {
        let hold = || data::hold_for_backup(&from.data());
        let _no_removals = with_files.then(hold).transpose().with_context(|| {
            format!(
                "cannot lock {}; make the backup as the scheduler's user, or as root",
                from.data().display()
            )
        })?;
        write_private(&to.sqlite(), b"")?;
        let database = copy_database(from, &to.sqlite())?;
        let cluster = database.load()?.context("there is no cluster to back up")?.cluster;
        StateDir::check_files(from, &cluster)?;
        database.close_for_good()?;
        // After the rows: whatever they name is on the disk by then.
        copy_files(from, &to, with_files)?;
        Ok(write_private(&folder.join(LABEL), &serde_json::to_vec(&label)?)?)
    };
    fill().inspect_err(|_: &anyhow::Error| drop(fs::remove_dir_all(folder)))
}

fn copy_database(from: &Location, to: &Path) -> Result<Sqlite> {
    let Some(server) = from.server()? else {
        let path = from.sqlite();
        ensure!(path.exists(), "there is no {}; give the scheduler's own flags", path.display());
        return Sqlite::copy(&path, to).with_context(|| format!("cannot copy {}", path.display()));
    };
    let copy = Sqlite::open(to)?;
    Postgres::connect(&server)
        .and_then(|source| store::copy(&source, &copy, || Ok(())))
        .with_context(|| format!("cannot copy {server}"))?;
    Ok(copy)
}

/// Returns the first job id of the restored cluster.
pub fn restore(folder: &Path, to: &Location) -> Result<u64> {
    let label: Label = fs::read(folder.join(LABEL))
        .and_then(|json| Ok(serde_json::from_slice(&json)?))
        .with_context(|| format!("{} is not a whole backup: it lacks {LABEL}", folder.display()))?;
    in_state_folder(to, |state_dir| copy_back(&Location::within(folder), &label, to, state_dir))
}

fn copy_back(from: &Location, label: &Label, to: &Location, state_dir: &StateDir) -> Result<u64> {
    let scratch = tempfile::tempdir_in(&to.state)?;
    let source = copy_database(from, &scratch.path().join("backup.db"))?;
    let cluster = source.load()?.context("the backup holds no cluster")?.cluster;
    state_dir.check_is_not_anothers(&cluster)?;
    let target = open_empty(to)?;
    copy_files(from, to, true)?;
    data::set_unknown_logs_aside(&to.data(), &source)?;
    write_private(&to.data_owner(), cluster.first_ca().as_bytes())?;
    // Its token may be younger than the backup. The first start writes another.
    data::absent_is_empty(fs::remove_file(to.admin_profile()))?;
    let now = Clock::start().now();
    let cluster = cluster.restored(ranq_proto::random_hex(8)?, label.made_at_unix_ms, now);
    store::copy(&source, &*target, || store::write(&*target, &Row::Cluster(&cluster)))?;
    Ok(cluster.last_job.0 + 1)
}

/// Moves the cluster in a stopped scheduler's folder to `--database` and `--files`. It stays the
/// same incarnation, since nothing of it is lost.
pub fn migrate(to: &Location) -> Result<()> {
    let server = to.server()?.context("give --database, to say where the cluster is to go")?;
    in_state_folder(to, |state_dir| move_out_of_sqlite(to, &server, state_dir))
}

fn move_out_of_sqlite(to: &Location, server: &Server, state_dir: &StateDir) -> Result<()> {
    let has_own_files = to.state.join("data").exists();
    let from = if has_own_files { Location::within(&to.state) } else { to.clone() };
    ensure!(from.sqlite().exists(), "there is no {} to move", from.sqlite().display());
    let source = state_dir.open_sqlite()?;
    let cluster: Cluster = source.load()?.context("there is no cluster to move")?.cluster;
    state_dir.check_is_not_anothers(&cluster)?;
    let target = open_empty(to)?;
    if fs::canonicalize(from.files())? != fs::canonicalize(to.files())? {
        copy_files(&from, to, true)?;
    }
    write_private(&to.data_owner(), cluster.first_ca().as_bytes())?;
    store::copy(&source, &*target, || Ok(()))
        .with_context(|| format!("cannot write to {server}"))?;
    drop(source);
    // So that no scheduler starts from it again.
    Ok(fs::rename(from.sqlite(), from.sqlite().with_extension("db.migrated"))?)
}

/// Does the work while no scheduler can run. An admin does it as root, but the scheduler runs as the
/// folder's owner. So that account gets what the work has written, even if it fails half way.
fn in_state_folder<T>(at: &Location, work: impl FnOnce(&StateDir) -> Result<T>) -> Result<T> {
    let owner = at.state.metadata().ok().filter(|it| geteuid().is_root() && it.uid() != 0);
    // The dot leads through the link that systemd makes the state folder.
    let mut written = vec![at.state.join("."), at.secrets_key(), at.data()];
    written.extend((!at.files().exists()).then(|| at.files().into()));
    let state_dir = StateDir::lock(at)?;
    let done = work(&state_dir);
    let Some(owner) = owner else { return done };
    let given = written.iter().try_for_each(|path| {
        data::absent_is_empty(give_tree(path, &owner))
            .with_context(|| format!("cannot give {} to uid {}", path.display(), owner.uid()))
    });
    done.and_then(|done| given.map(|()| done))
}

/// It follows no link, since the account may have put one there.
fn give_tree(path: &Path, owner: &fs::Metadata) -> io::Result<()> {
    let found = path.symlink_metadata()?;
    if found.is_dir() {
        fs::read_dir(path)?.try_for_each(|entry| give_tree(&entry?.path(), owner))?;
    }
    if found.uid() == 0 { lchown(path, Some(owner.uid()), Some(owner.gid())) } else { Ok(()) }
}

fn open_empty(at: &Location) -> Result<Box<dyn Store>> {
    let Some(server) = at.server()? else {
        let way_out = || {
            format!(
                "{} is in the way; move it aside, with its -wal and -shm",
                at.sqlite().display()
            )
        };
        if !at.sqlite().exists() {
            write_private(&at.sqlite(), b"")?;
        }
        let store = Sqlite::open(&at.sqlite()).with_context(way_out)?;
        ensure!(store.cluster().with_context(way_out)?.is_none(), way_out());
        return Ok(Box::new(store));
    };
    let store = Postgres::connect(&server).with_context(|| format!("cannot use {server}"))?;
    if store.version()? > 0 && store.cluster()?.is_some() {
        bail!("{server} holds a cluster already; give an empty one");
    }
    ensure!(store.try_to_lead()?, "a scheduler is using {server}; stop it first");
    Ok(Box::new(store))
}

fn copy_files(from: &Location, to: &Location, with_data: bool) -> Result<()> {
    let key = fs::read(from.secrets_key())
        .with_context(|| format!("cannot read {}", from.secrets_key().display()))?;
    write_private(&to.secrets_key(), &key)?;
    if with_data && from.data().exists() {
        create_private_dir(&to.data())?;
        copy_tree(&from.data(), &to.data())?;
        nix::unistd::syncfs(fs::File::open(to.data())?)?;
    }
    Ok(())
}

/// Files here only ever grow, so one that is at least as long is left alone.
fn copy_tree(from: &Path, to: &Path) -> Result<()> {
    let copy = |entry: io::Result<fs::DirEntry>| -> Result<()> {
        let entry = entry?;
        let (path, copy, metadata) = (entry.path(), to.join(entry.file_name()), entry.metadata()?);
        if metadata.is_dir() {
            fs::create_dir_all(&copy)?;
            copy_tree(&path, &copy)?;
        } else if !copy.metadata().is_ok_and(|there| there.len() >= metadata.len()) {
            fs::copy(&path, &copy)?;
        }
        Ok(())
    };
    // A running scheduler renames and removes files meanwhile.
    let is_gone = |error: &anyhow::Error| {
        error.downcast_ref::<io::Error>().is_some_and(|it| it.kind() == io::ErrorKind::NotFound)
    };
    let mut results = fs::read_dir(from)?.map(copy);
    match results.find_map(|result| result.err().filter(|error| !is_gone(error))) {
        Some(error) if error.chain().count() > 1 => Err(error),
        Some(error) => {
            Err(error.context(format!("cannot copy {} to {}", from.display(), to.display())))
        }
        None => Ok(()),
    }
}
