//! Who may run an image that Docker or Podman has. They keep one store for the whole node.
//!
//! A pull with a login guards its repository. An image of a guarded repository then runs only for
//! a login that has pulled that very image, or for anyone once it was pulled with none. Each fact is
//! an empty file, named by a digest.

use super::Runtime;
use anyhow::Result;
use ranq_files::write_private;
use ranq_proto::sha256_hex;
use std::{fs, io, path::PathBuf};

pub struct Access(pub PathBuf);

/// An image in the runtime's store.
pub struct Stored {
    id: String,
    /// With their tags or digests.
    names: Vec<String>,
}

impl Stored {
    pub async fn find(runtime: &Runtime, name: &str) -> Result<Self> {
        // Podman knows `.Id` only when it stands alone.
        let format = r#"["{{.Id}}",{{json .RepoTags}},{{json .RepoDigests}}]"#;
        let (id, tags, digests): (String, Option<Vec<String>>, Option<Vec<String>>) =
            runtime.inspect(name, format).await?;
        let names = [tags, digests, Some(vec![name.into()])].into_iter().flatten().flatten();
        Ok(Self { id, names: names.collect() })
    }
}

/// The same for all ways to write it.
fn repository(name: &str) -> &str {
    let name = name.split('@').next().unwrap_or(name);
    let name =
        name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).map_or(name, |(it, _)| it);
    ["index.docker.io/", "docker.io/", "library/"]
        .iter()
        .fold(name, |name, prefix| name.strip_prefix(prefix).unwrap_or(name))
}

impl Access {
    fn guard_of(&self, repository_or_id: &str) -> PathBuf {
        self.0.join(format!("guard-{}", sha256_hex(repository_or_id.as_bytes())))
    }

    fn grant_of(&self, image: &Stored, login: Option<&str>) -> PathBuf {
        self.0.join(format!("grant-{}", sha256_hex(format!("{} {login:?}", image.id).as_bytes())))
    }

    pub fn allows(&self, image: &Stored, login: Option<&str>) -> bool {
        let mut keys = image.names.iter().map(|name| repository(name)).chain([&*image.id]);
        !keys.any(|key| self.guard_of(key).exists())
            || [None, login].iter().any(|login| self.grant_of(image, *login).exists())
    }

    /// Before a pull with a login, since that may finish after its job or the agent has gone.
    /// Returns whether the guard is new.
    pub fn guard(&self, name: &str) -> io::Result<bool> {
        let guard = self.guard_of(repository(name));
        if guard.exists() { Ok(false) } else { write_private(&guard, b"").map(|()| true) }
    }

    /// After that pull has failed, or a wrong password could lock others out of a public image.
    pub fn unguard(&self, name: &str) {
        let _ = fs::remove_file(self.guard_of(repository(name)));
    }

    pub fn note_pull(&self, image: &Stored, login: Option<&str>) -> io::Result<()> {
        // Its id outlasts its names.
        login.map(|_| write_private(&self.guard_of(&image.id), b"")).transpose()?;
        write_private(&self.grant_of(image, login), b"")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_private_image_is_known_by_any_name_and_a_public_one_is_freed() {
        let dir = tempfile::tempdir().unwrap();
        let access = Access(dir.path().into());
        let stored = |id: &str, name: &str| Stored { id: id.into(), names: vec![name.into()] };
        let image = stored("1", "ada/model@sha256:ff");
        assert!(access.allows(&image, None));
        assert!(access.guard("docker.io/ada/model:v1").unwrap());
        assert!(!access.allows(&image, Some("ada:key")));
        access.note_pull(&image, Some("ada:key")).unwrap();
        let logins = [Some("ada:key"), Some("ada:guess"), None];
        assert_eq!(logins.map(|login| access.allows(&image, login)), [true, false, false]);
        assert!(!access.allows(&stored("1", "renamed"), None));
        assert!(access.allows(&stored("2", "localhost:5000/ada/model"), None));
        access.note_pull(&image, None).unwrap();
        assert_eq!(logins.map(|login| access.allows(&image, login)), [true; 3]);
    }
}
