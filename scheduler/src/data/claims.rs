//! Which blobs each job needs, so that the others can be deleted.
//!
//! Jobs of one user share equal blobs. Whoever is about to rely on some first claims them, as
//! a list in `claims/USER/JOB_KEY/`, and only then looks whether they are there. The lists are
//! the truth. An index of them is built in memory, so that a removal reads only its own job's.
//! A save point's lists are in a folder beneath its job's, so that they can go sooner.

use super::{
    Owner, Room, absent_is_empty,
    blobs::{BLOBS, Blobs, folder_of},
    disk::BLOCK_BYTES,
    each_name, lock,
};
use cap_std::fs::{Dir, OpenOptions};
use ranq_files::{Folder, check_blob};
use ranq_proto::{sha256_hex, v1::Blob};
use std::{
    collections::{HashMap, HashSet, hash_map::Entry},
    hash::BuildHasher,
    io::{self, Write},
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::Duration,
};

const CLAIMS: &str = "claims";
/// For an upload that broke off, or whose job was refused, to be taken up again.
const UNCLAIMED_LIFE: Duration = Duration::from_secs(86_400);
const UNCLAIMED_LIFE_ON_FULL_DISK: Duration = Duration::from_secs(3600);

/// Locked while one of the user's lists changes, and while one of their blobs is deleted.
/// `None` until a deletion needs it.
type UserIndex = Arc<Mutex<Option<Index>>>;

#[derive(Clone)]
pub struct Claims {
    folder: Folder,
    room: Room,
    blobs: Blobs,
    indexes: Arc<Mutex<HashMap<String, UserIndex>>>,
}

impl Claims {
    pub(super) fn open(folder: Folder, room: Room, blobs: Blobs) -> io::Result<Self> {
        folder.enter(|root| root.create_dir_all(CLAIMS))?;
        Ok(Self { folder, room, blobs, indexes: Arc::default() })
    }

    fn index_of(&self, user: &str) -> UserIndex {
        lock(&self.indexes).entry(user.into()).or_default().clone()
    }

    /// Returns once the claim is durable.
    pub async fn add(&self, owner: &Owner, blobs: &[Blob]) -> io::Result<()> {
        let Some(dir) = lists_of(owner) else { return Ok(()) };
        blobs.iter().try_for_each(check_blob)?;
        let list: String = blobs.iter().map(|blob| format!("{}\n", blob.sha256)).collect();
        let (this, owner) = (self.clone(), owner.clone());
        let write = move |root: &Dir| {
            let path = dir.join(sha256_hex(list.as_bytes()));
            this.write_list(root, &owner, &path, list.as_bytes())?;
            // Outside the lock, so that a gang's nodes do not wait for each other's flushes.
            root.open(&path)?.sync_data()?;
            dir.ancestors().try_for_each(|above| root.open(above.join("."))?.sync_all())
        };
        self.folder.run(write).await
    }

    fn write_list(&self, root: &Dir, owner: &Owner, path: &Path, list: &[u8]) -> io::Result<()> {
        let index = self.index_of(&owner.user);
        let mut index = lock(&index);
        // A repeat finds the same bytes, unless a power cut or a full disk has torn them.
        let found = absent_is_empty(root.read(path).map(Some))?;
        if found.as_deref() != Some(list) {
            let _grant = self.room.take(owner, list.len() as u64 + 2 * BLOCK_BYTES)?;
            if let Some((index, torn)) = index.as_mut().zip(found) {
                index.remove(path, &torn);
            }
            root.create_dir_all(path.parent().unwrap_or(path))?;
            root.open_with(path, OpenOptions::new().write(true).create(true))?.write_all(list)?;
        }
        if let Some(index) = index.as_mut() {
            index.insert(path, list);
        }
        Ok(())
    }

    /// Leaves the blobs for the sweep, so that a job which was refused need not send them again.
    pub async fn withdraw(&self, owner: &Owner) -> io::Result<()> {
        let (this, owner) = (self.clone(), owner.clone());
        self.folder.run(move |root| this.remove_lists(root, &owner, |_| Ok(()))).await
    }

    /// Deletes the blobs that only this job had claimed, and returns their size.
    pub(super) async fn release(&self, owner: &Owner) -> io::Result<u64> {
        let (this, owner) = (self.clone(), owner.clone());
        let delete = move |root: &Dir| {
            let mut freed = 0;
            this.remove_lists(root, &owner, |digest| {
                freed += this.blobs.delete(root, &owner.user, digest)?;
                freed += this.blobs.delete(root, &owner.user, &format!("{digest}.part"))?;
                Ok(())
            })?;
            Ok(freed)
        };
        self.folder.run(delete).await
    }

    /// Each list goes after the blobs that it was the last to claim, so that a crash leaks none.
    fn remove_lists(
        &self,
        root: &Dir,
        owner: &Owner,
        mut unclaimed: impl FnMut(&str) -> io::Result<()>,
    ) -> io::Result<()> {
        let Some(dir) = lists_of(owner) else { return Ok(()) };
        let remove_list = |path: PathBuf| {
            // Read outside the lock, which gives the user's uploads a turn.
            let list = absent_is_empty(root.read(&path))?;
            self.with_index(root, &owner.user, |index| {
                index.remove(&path, &list);
                digests(&list).filter(|it| !index.claims(it)).try_for_each(&mut unclaimed)?;
                absent_is_empty(root.remove_file(path))
            })
        };
        let index = self.index_of(&owner.user);
        let remove_folder = |folder: &Path| {
            let _no_claiming = lock(&index);
            absent_is_empty(root.remove_dir(folder))
        };
        each_list(root, &dir, &mut { remove_list }, &remove_folder)
    }

    /// The names that `Owner::for_save_point` has been given for this task.
    pub async fn of_save_points(&self, job: &Owner, task: u32) -> io::Result<Vec<String>> {
        let (dir, mut names) = (lists_of(&job.for_save_point(task, "")), Vec::new());
        let list = move |root: &Dir| {
            let note = |name: &str| {
                names.push(name.to_owned());
                Ok(())
            };
            dir.map_or(Ok(()), |dir| each_name(root, &dir, note)).map(|()| names)
        };
        self.folder.run(list).await
    }

    /// Deletes the old files that no job claims, and old partial uploads.
    pub async fn sweep(&self) -> io::Result<()> {
        let is_short = self.room.is_short().await?;
        let life = if is_short { UNCLAIMED_LIFE_ON_FULL_DISK } else { UNCLAIMED_LIFE };
        let this = self.clone();
        let sweep = move |root: &Dir| {
            each_name(root, Path::new(BLOBS), |user| this.sweep_user(root, user, life))
        };
        self.folder.run(sweep).await
    }

    fn sweep_user(&self, root: &Dir, user: &str, life: Duration) -> io::Result<()> {
        self.blobs.forget_usage(user);
        let folder = folder_of(user);
        each_name(root, &folder, |name| {
            let modified = root.metadata(folder.join(name)).and_then(|blob| blob.modified());
            if !modified.is_ok_and(|at| at.into_std().elapsed().is_ok_and(|age| age > life)) {
                return Ok(());
            }
            self.with_index(root, user, |index| {
                if index.claims(name) {
                    Ok(())
                } else {
                    self.blobs.delete(root, user, name).map(drop)
                }
            })
        })
    }

    fn with_index(
        &self,
        root: &Dir,
        user: &str,
        work: impl FnOnce(&mut Index) -> io::Result<()>,
    ) -> io::Result<()> {
        let index = self.index_of(user);
        match &mut *lock(&index) {
            Some(index) => work(index),
            unread => work(unread.insert(Index::read(root, user)?)),
        }
    }
}

fn lists_of(owner: &Owner) -> Option<PathBuf> {
    Some(Path::new(CLAIMS).join(&owner.user).join(owner.claim_key.as_ref()?))
}

/// Visits the lists beneath a folder, and each folder after what it holds.
fn each_list(
    root: &Dir,
    folder: &Path,
    on_list: &mut dyn FnMut(PathBuf) -> io::Result<()>,
    on_folder: &dyn Fn(&Path) -> io::Result<()>,
) -> io::Result<()> {
    each_name(root, folder, |name| match folder.join(name) {
        path if root.is_dir(&path) => each_list(root, &path, on_list, on_folder),
        path => on_list(path),
    })?;
    on_folder(folder)
}

/// A power cut can leave a list torn.
fn digests(list: &[u8]) -> impl Iterator<Item = &str> {
    let is_digest = |line: &&[u8]| line.len() == 64 && line.iter().all(u8::is_ascii_hexdigit);
    list.split(|&byte| byte == b'\n').filter(is_digest).filter_map(|it| str::from_utf8(it).ok())
}

/// How often one user's lists name each blob.
#[derive(Default)]
struct Index {
    /// By a hash of the digest, to save memory. A clash only keeps a blob for longer.
    counts: HashMap<u64, u64>,
    /// Hashes of the paths of the lists that are counted, so that a repeat changes no count.
    lists: HashSet<u128>,
}

impl Index {
    fn read(root: &Dir, user: &str) -> io::Result<Self> {
        let mut index = Self::default();
        let mut count = |path: PathBuf| root.read(&path).map(|list| index.insert(&path, &list));
        each_list(root, &Path::new(CLAIMS).join(user), &mut count, &|_| Ok(()))?;
        Ok(index)
    }

    fn blob_key(&self, name: &str) -> u64 {
        self.counts.hasher().hash_one(name)
    }

    /// A clash here would lose a claim, so this hash is wider.
    fn list_key(&self, path: &Path) -> u128 {
        let half = |salt: u8| u128::from(self.lists.hasher().hash_one((salt, path)));
        half(0) << 64 | half(1)
    }

    fn claims(&self, name: &str) -> bool {
        self.counts.contains_key(&self.blob_key(name))
    }

    fn insert(&mut self, path: &Path, list: &[u8]) {
        if self.lists.insert(self.list_key(path)) {
            for digest in digests(list) {
                *self.counts.entry(self.blob_key(digest)).or_default() += 1;
            }
        }
    }

    fn remove(&mut self, path: &Path, list: &[u8]) {
        if self.lists.remove(&self.list_key(path)) {
            for digest in digests(list) {
                if let Entry::Occupied(mut count) = self.counts.entry(self.blob_key(digest)) {
                    *count.get_mut() -= 1;
                    if *count.get() == 0 {
                        count.remove();
                    }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{super::Data, *};
    use futures_util::stream;
    use ranq_files::blob_of_bytes;
    use ranq_proto::v1::Piece;
    use std::{fs, time::SystemTime};

    fn owner(key: &str) -> Owner {
        Owner {
            user: "ada".into(),
            job: Some(crate::core::model::JobId(1)),
            claim_key: Some(key.into()),
        }
    }

    /// Claims the contents, and uploads the first `sent` bytes of them.
    async fn upload(data: &Data, key: &str, contents: &'static str, sent: usize) {
        let blob = blob_of_bytes(contents.as_bytes());
        data.claims.add(&owner(key), std::slice::from_ref(&blob)).await.unwrap();
        let piece = Piece { blob: Some(blob), offset: 0, data: contents[..sent].into() };
        let batches = stream::iter([io::Result::Ok(vec![piece])]);
        data.blobs.writer(&owner(key)).receive(batches).await.unwrap();
    }

    #[tokio::test]
    async fn only_what_is_old_and_unclaimed_is_swept() {
        let dir = tempfile::tempdir().unwrap();
        fs::create_dir_all(dir.path().join("blobs/ada")).unwrap();
        let store = |contents: &str, age: Duration| {
            let path = dir.path().join("blobs/ada").join(blob_of_bytes(contents.as_bytes()).sha256);
            fs::File::create(&path).unwrap().set_modified(SystemTime::now() - age).unwrap();
            path
        };
        let old = UNCLAIMED_LIFE * 2;
        let blobs = [
            store("older", old),
            store("claimed", old),
            store("new", Duration::ZERO),
            store("abandoned", old),
        ];
        // Version 0.1.0 may have left these two.
        fs::create_dir_all(dir.path().join("claims/.adopted")).unwrap();
        fs::create_dir_all(dir.path().join("claims/ada/older")).unwrap();
        let list = blob_of_bytes(b"older").sha256 + "\n";
        fs::write(dir.path().join("claims/ada/older/list"), list).unwrap();

        let claims = Data::open(dir.path(), false).unwrap().claims;
        claims.add(&owner("job"), &[blob_of_bytes(b"claimed")]).await.unwrap();
        claims.sweep().await.unwrap();
        assert_eq!(blobs.map(|blob| blob.exists()), [true, true, true, false]);
    }

    #[tokio::test]
    async fn a_blob_goes_with_its_last_claim_across_repeats_and_restarts() {
        for restarts in [false, true] {
            let dir = tempfile::tempdir().unwrap();
            let mut data = Data::open(dir.path(), true).unwrap();
            assert_eq!(data.blobs.bytes_of("ada").await.unwrap(), 0);
            upload(&data, "first", "x", 1).await;
            assert_eq!(data.remove_job(&owner("first")).await.unwrap(), 1);
            for key in ["a", "a", "b"] {
                upload(&data, key, "shared", 6).await;
                upload(&data, key, "unfinished", 4).await;
            }
            upload(&data, "a", "own", 3).await;
            for (key, freed, left) in [("a", 3, 10), ("a", 0, 10), ("b", 10, 0)] {
                if restarts {
                    data = Data::open(dir.path(), true).unwrap();
                }
                assert_eq!(data.remove_job(&owner(key)).await.unwrap(), freed);
                assert_eq!(data.blobs.bytes_of("ada").await.unwrap(), left);
            }
            assert_eq!(fs::read_dir(dir.path().join("claims/ada")).unwrap().count(), 0);
        }
    }

    #[tokio::test]
    async fn a_torn_list_is_made_whole_by_its_repeat() {
        let dir = tempfile::tempdir().unwrap();
        let data = Data::open(dir.path(), false).unwrap();
        let both = [b"one", b"two"].map(|contents| blob_of_bytes(contents));
        data.claims.add(&owner("torn"), &both).await.unwrap();
        let list = fs::read_dir(dir.path().join("claims/ada/torn")).unwrap().next().unwrap();
        fs::write(list.unwrap().path(), format!("{}\nab", both[0].sha256)).unwrap();
        upload(&data, "a", "one", 3).await;
        upload(&data, "b", "two", 3).await;
        assert_eq!(data.remove_job(&owner("a")).await.unwrap(), 0);
        data.claims.add(&owner("torn"), &both).await.unwrap();
        assert_eq!(data.remove_job(&owner("b")).await.unwrap(), 0);
        assert_eq!(data.remove_job(&owner("torn")).await.unwrap(), 6);
    }
}
