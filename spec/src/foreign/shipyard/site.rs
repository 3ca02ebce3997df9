//! What config and credentials say: storage accounts, registries and volumes.

use super::{Fields, Notes, Read, is_placeholder};
use crate::{Mount, check_name};
use std::collections::BTreeMap;

#[derive(Default)]
pub struct Site {
    /// By the name of its link.
    accounts: BTreeMap<String, String>,
    /// `USER:PASSWORD` by server.
    pub logins: BTreeMap<String, String>,
    pub volumes: BTreeMap<String, Volume>,
    pub images: Vec<String>,
    pub signed_images: Vec<String>,
}

pub struct Volume {
    pub container_path: String,
    pub content: Content,
}

pub enum Content {
    /// With the source that an admin would give its storage.
    Storage(Mount, String),
    Empty,
    HostPath(String),
}

impl Site {
    pub fn read(top: &mut Fields, notes: &mut Notes) -> Read<Self> {
        let mut site = Self::default();
        let mut credentials = top.part("credentials")?;
        for (link, mut entry) in credentials.part("storage")?.entries()? {
            site.accounts.extend(entry.text("account")?.map(|account| (link, account)));
            entry.pass_over_the_rest();
        }
        for (server, mut entry) in credentials.part("docker_registry")?.entries()? {
            match (entry.text("username")?, entry.text("password")?) {
                (Some(user), Some(password)) => {
                    drop(site.logins.insert(server, format!("{user}:{password}")))
                }
                _ => notes.warnings.push(format!(
                    "the login for {server} has no password in the file, so give --image-login"
                )),
            }
        }
        // The rest are logins to Azure, and Shipyard's own books.
        credentials.pass_over_the_rest();
        top.take("batch_shipyard");
        top.ignore(&["docker_registry"], "put logins in the credentials file");

        let mut resources = top.part("global_resources")?;
        site.images = resources.texts("docker_images")?;
        match resources.is_list("singularity_images") {
            true => site.images.extend(resources.texts("singularity_images")?),
            false => {
                let mut images = resources.part("singularity_images")?;
                for mut image in images.list("unsigned")? {
                    site.images.push(image.required("image")?);
                }
                for mut image in images.list("signed")? {
                    site.signed_images.push(image.required("image")?);
                    image.pass_over_the_rest();
                }
            }
        }
        resources.ignore(&["files"], "upload them with `ranq storage upload`");
        for key in ["volumes", "docker_volumes"] {
            let mut volumes = resources.part(key)?;
            for (name, mut entry) in volumes.part("data_volumes")?.entries()? {
                let content = entry.text("host_path")?.map_or(Content::Empty, Content::HostPath);
                entry.take("bind_options");
                site.volumes.insert(
                    name,
                    Volume { container_path: entry.required("container_path")?, content },
                );
            }
            for (name, mut entry) in volumes.part("shared_data_volumes")?.entries()? {
                let content = site.shared_volume(&name, &mut entry, notes)?;
                site.volumes.insert(
                    name,
                    Volume { container_path: entry.required("container_path")?, content },
                );
            }
        }
        Ok(site)
    }

    fn shared_volume(&self, name: &str, entry: &mut Fields, notes: &mut Notes) -> Read<Content> {
        let (mut mount, source) = match &*entry.required("volume_driver")? {
            "azurefile" => self.storage(entry, "azure_file_share_name", true, notes)?,
            "azureblob" => self.storage(entry, "azure_blob_container_name", false, notes)?,
            _ => {
                entry.ignore(
                    &["fstab_entry", "volume_type", "volume_options"],
                    "the volume is the ranq storage of its name",
                );
                (name.parse()?, "nfs://HOST/EXPORT".into())
            }
        };
        let options = entry.texts("mount_options")?;
        mount.read_only =
            entry.text("bind_options")?.iter().chain(&options).any(|option| option == "ro");
        if options.iter().any(|option| option != "ro") {
            notes.warnings.push(format!(
                "{} is ignored, but for `ro`: an admin gives options with `ranq storage add`",
                entry.name("mount_options")
            ));
        }
        Ok(Content::Storage(mount, source))
    }

    /// The place that `key` names in the entry's account, and a source for that account.
    pub fn storage(
        &self,
        entry: &mut Fields,
        key: &'static str,
        is_share: bool,
        notes: &mut Notes,
    ) -> Read<(Mount, String)> {
        let (link, path) = (entry.required("storage_account_settings")?, entry.required(key)?);
        let account = self.accounts.get(&link).filter(|account| check_name("storage", account).is_ok()).unwrap_or_else(|| {
            notes.warnings.push(format!("the credentials give no account for `{link}`, so it means the storage of that name"));
            &link
        });
        if is_placeholder(&path) {
            notes.refusals.push(format!("{} is still {path}; fill it in", entry.name(key)));
        }
        let place = format!("{account}/{path}")
            .parse()
            .map_err(|why| format!("{}: {why}", entry.name(key)))?;
        Ok((
            Mount { place, read_only: false },
            format!("{}://{account} --key-file KEY", if is_share { "azfiles" } else { "azblob" }),
        ))
    }
}
