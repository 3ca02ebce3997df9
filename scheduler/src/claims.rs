//! Which blobs each job needs, so that the others can be deleted.
//!
//! Jobs of one user share equal blobs. Whoever is about to rely on some first claims them, as
//! a list in `claims/USER/JOB_KEY/`, and only then looks whether they are there.

use crate::job_data::BLOBS;
use cap_std::fs::Dir;
use ranq_files::{Folder, check_blob};
use ranq_proto::{sha256_hex, v1::Blob};
use std::{
    collections::HashSet,
    io::{self, Write},
    path::Path,
    sync::{Arc, PoisonError, RwLock},
    time::Duration,
};

const CLAIMS: &str = "claims";
/// No user has this name.
const ADOPTED: &str = "claims/.adopted";
/// For an upload that broke off, or whose job was refused, to be taken up again.
const UNCLAIMED_LIFE: Duration = Duration::from_secs(86_400);

#[derive(Clone)]
pub struct Claims {
    folder: Folder,
    /// Held for writing while blobs are deleted.
    lock: Arc<RwLock<()>>,
}

impl Claims {
    pub fn new(folder: Folder) -> Self {
        Self { folder, lock: Arc::default() }
    }

    pub async fn add(&self, user: &str, key: &str, blobs: &[Blob]) -> io::Result<()> {
        blobs.iter().try_for_each(check_blob)?;
        let list: String = blobs.iter().map(|blob| format!("{}\n", blob.sha256)).collect();
        let (dir, lock) = (Path::new(CLAIMS).join(user).join(key), self.lock.clone());
        let write = move |root: &Dir| {
            let _no_deleting = lock.read().unwrap_or_else(PoisonError::into_inner);
            root.create_dir_all(&dir)?;
            // A repeat writes the same bytes to the same place.
            let path = dir.join(sha256_hex(list.as_bytes()));
            let mut file =
                root.open_with(path, cap_std::fs::OpenOptions::new().write(true).create(true))?;
            file.write_all(list.as_bytes()).and_then(|()| file.sync_data())?;
            dir.ancestors().try_for_each(|above| root.open(above.join("."))?.sync_all())
        };
        self.folder.run(write).await
    }

    /// Blobs from before there were claims are kept for good, since any old job may need them.
    pub async fn adopt_older_blobs(&self) -> io::Result<()> {
        let find = |root: &Dir| {
            let users =
                if root.exists(ADOPTED) { Vec::new() } else { names(root, Path::new(BLOBS))? };
            users
                .into_iter()
                .map(|user| Ok((names(root, &Path::new(BLOBS).join(&user))?, user)))
                .collect::<io::Result<Vec<_>>>()
        };
        for (names, user) in self.folder.run(find).await? {
            let blobs = names
                .into_iter()
                .map(|sha256| Blob { sha256, size: 0 })
                .filter(|blob| check_blob(blob).is_ok());
            self.add(&user, "older", &Vec::from_iter(blobs)).await?;
        }
        self.folder.run(|root| root.create_dir_all(ADOPTED)).await
    }

    /// Leaves the blobs for the sweep, so that a job which was refused need not send them again.
    pub async fn withdraw(&self, user: &str, key: &str) -> io::Result<()> {
        let (ours, lock) = (Path::new(CLAIMS).join(user).join(key), self.lock.clone());
        self.folder
            .run(move |root| {
                let _no_deleting = lock.read().unwrap_or_else(PoisonError::into_inner);
                root.remove_dir_all(ours)
            })
            .await
    }

    /// Deletes the blobs that only this job had claimed, and returns their size.
    pub async fn release(&self, user: &str, key: &str) -> io::Result<u64> {
        let (user, key, lock) = (user.to_owned(), key.to_owned(), self.lock.clone());
        let delete = move |root: &Dir| {
            let _no_claiming = lock.write().unwrap_or_else(PoisonError::into_inner);
            let (ours, mut unneeded) = (Path::new(CLAIMS).join(&user).join(&key), HashSet::new());
            each_claimed(root, &ours, |digest| unneeded.extend([digest.to_owned()]))?;
            let freed = delete_unclaimed(root, &user, unneeded, Some(&key))?;
            absent_is_empty(root.remove_dir_all(ours)).map(|()| freed)
        };
        self.folder.run(delete).await
    }

    /// Deletes what no job has claimed for a day.
    pub async fn sweep(&self) -> io::Result<()> {
        let lock = self.lock.clone();
        let sweep = move |root: &Dir| {
            for user in names(root, Path::new(BLOBS))? {
                let blobs = Path::new(BLOBS).join(&user);
                let is_old = |name: &String| {
                    let modified = root.metadata(blobs.join(name)).and_then(|blob| blob.modified());
                    modified.is_ok_and(|at| {
                        at.into_std().elapsed().is_ok_and(|age| age > UNCLAIMED_LIFE)
                    })
                };
                let old = names(root, &blobs)?.into_iter().filter(is_old).collect();
                let _no_claiming = lock.write().unwrap_or_else(PoisonError::into_inner);
                delete_unclaimed(root, &user, old, None)?;
            }
            Ok(())
        };
        self.folder.run(sweep).await
    }
}

fn delete_unclaimed(
    root: &Dir,
    user: &str,
    mut suspects: HashSet<String>,
    ignored: Option<&str>,
) -> io::Result<u64> {
    let claims = Path::new(CLAIMS).join(user);
    let jobs = if suspects.is_empty() { Vec::new() } else { names(root, &claims)? };
    for key in jobs.iter().filter(|key| Some(key.as_str()) != ignored) {
        each_claimed(root, &claims.join(key), |digest| drop(suspects.take(digest)))?;
    }
    let mut freed = 0;
    for path in suspects.iter().map(|name| Path::new(BLOBS).join(user).join(name)) {
        freed += root.metadata(&path).map_or(0, |blob| blob.len());
        absent_is_empty(root.remove_file(path))?;
    }
    Ok(freed)
}

fn each_claimed(root: &Dir, job: &Path, mut visit: impl FnMut(&str)) -> io::Result<()> {
    for list in names(root, job)? {
        // A power cut can leave a list torn.
        let list = root.read(job.join(list))?;
        String::from_utf8_lossy(&list).lines().filter(|line| line.len() == 64).for_each(&mut visit);
    }
    Ok(())
}

fn names(root: &Dir, folder: &Path) -> io::Result<Vec<String>> {
    let name =
        |entry: io::Result<cap_std::fs::DirEntry>| Ok(entry?.file_name().to_string_lossy().into());
    absent_is_empty(root.read_dir(folder).and_then(|entries| entries.map(name).collect()))
}

pub fn absent_is_empty<T: Default>(result: io::Result<T>) -> io::Result<T> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(T::default()),
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use ranq_files::blob_of_bytes;
    use std::{fs, time::SystemTime};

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
        let (older, claims) = (store("older", old), Claims::new(Folder::open(dir.path()).unwrap()));
        claims.adopt_older_blobs().await.unwrap();
        let blobs =
            [older, store("claimed", old), store("new", Duration::ZERO), store("abandoned", old)];
        claims.adopt_older_blobs().await.unwrap();
        claims.add("ada", "job", &[blob_of_bytes(b"claimed")]).await.unwrap();
        claims.sweep().await.unwrap();
        assert_eq!(blobs.map(|blob| blob.exists()), [true, true, true, false]);
    }
}
