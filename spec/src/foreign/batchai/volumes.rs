//! `mountVolumes`. An account is the storage of that name, with its shares and containers beneath it.

use super::{Context, Fields, Notes, Read, last_segment};
use crate::{Mount, StoragePath};
use serde_json::json;

const ACCOUNT: &str = "<AZURE_BATCHAI_STORAGE_ACCOUNT>";

pub struct Volume {
    /// Beneath the mount root.
    pub path: String,
    pub mount: Mount,
    pub source: String,
}

impl Context {
    pub fn add_share(&mut self, share: &str, at: &str) {
        let url = format!("https://{ACCOUNT}.file.core.windows.net/{share}");
        self.volumes
            .push(("azureFileShares", json!({"azureFileUrl": url, "relativeMountPath": at})));
    }

    pub fn add_container(&mut self, container: &str, at: &str) {
        let entry =
            json!({"accountName": ACCOUNT, "containerName": container, "relativeMountPath": at});
        self.volumes.push(("azureBlobFileSystems", entry));
    }

    pub fn add_server(&mut self, id: &str, at: &str) {
        self.volumes
            .push(("fileServers", json!({"fileServer": {"id": id}, "relativeMountPath": at})));
    }
}

pub fn read(parent: &mut Fields, context: &Context, notes: &mut Notes) -> Read<Vec<Volume>> {
    let mut volumes = read_lists(&mut parent.part("mountVolumes")?, context, notes)?;
    for (list, entry) in &context.volumes {
        let added = [(list.to_string(), vec![entry.clone()].into())].into_iter().collect();
        volumes.extend(Fields::read_all(added, |lists| read_lists(lists, context, notes))?.0);
    }
    for (at, volume) in volumes.iter().enumerate() {
        let overlaps = |other: &Volume| {
            let (own, other) =
                (std::path::Path::new(&volume.path), std::path::Path::new(&other.path));
            own.starts_with(other) || other.starts_with(own)
        };
        if volumes[..at].iter().any(overlaps) {
            return Err(format!(
                "two volumes overlap at `{}`; change one `relativeMountPath`",
                volume.path
            ));
        }
    }
    Ok(volumes)
}

fn read_lists(lists: &mut Fields, context: &Context, notes: &mut Notes) -> Read<Vec<Volume>> {
    let mut volumes = Vec::new();
    for list in ["azureFileShares", "azureBlobFileSystems", "fileServers"] {
        for mut entry in lists.list(list)? {
            let (storage, folder, scheme) = match list {
                "azureFileShares" => file_share(&mut entry)?,
                "azureBlobFileSystems" => {
                    (entry.required("accountName")?, entry.required("containerName")?, "azblob")
                }
                _ => {
                    let id = entry.part("fileServer")?.required("id")?;
                    (
                        last_segment(&id).into(),
                        entry.text("sourceDirectory")?.unwrap_or_default(),
                        "nfs",
                    )
                }
            };
            let storage = match &context.storage_account {
                Some(account) => storage.replace(ACCOUNT, account),
                None if storage.contains(ACCOUNT) => {
                    notes.refusals.push(format!("{ACCOUNT} is not filled in; give --storage-account-name, or set AZURE_BATCHAI_STORAGE_ACCOUNT"));
                    "ACCOUNT".into()
                }
                None => storage,
            };
            let options = entry.text("mountOptions")?.unwrap_or_default();
            let options: Vec<_> = options
                .split([',', ' ', '='])
                .filter(|word| !["", "-o", "rw"].contains(word))
                .collect();
            let why = "an admin gives keys and options with `ranq storage add`";
            if options.iter().any(|word| *word != "ro") {
                notes.warnings.push(format!(
                    "{} is ignored, but for `ro`: {why}",
                    entry.name("mountOptions")
                ));
            }
            entry.ignore(&["credentials", "credentialsInfo", "fileMode", "directoryMode"], why);
            let place = format!("{storage}/{folder}")
                .parse()
                .map_err(|why| format!("{}: {why}", lists.name(list)))?;
            volumes.push(Volume {
                path: relative_path(&mut entry)?,
                mount: Mount { place, read_only: options.contains(&"ro") },
                source: if scheme == "nfs" {
                    "nfs://HOST/EXPORT".into()
                } else {
                    format!("{scheme}://{storage} --key-file KEY")
                },
            });
        }
    }
    if lists.take("unmanagedFileSystems").is_some_and(|list| list != json!([])) {
        notes.refusals.push(format!(
            "{} would run a command as root; have an admin `ranq storage add NAME 'command:...'`, and \
             list it under `fileServers`, with NAME as its id", lists.name("unmanagedFileSystems")));
    }
    Ok(volumes)
}

fn file_share(entry: &mut Fields) -> Read<(String, String, &'static str)> {
    let url = entry.required("azureFileUrl")?;
    let parts = url
        .split_once("://")
        .and_then(|(_, rest)| rest.split_once('/'))
        .filter(|(_, share)| !share.is_empty());
    let (host, share) = parts.ok_or_else(|| {
        format!(
            "{} must read https://ACCOUNT.file.core.windows.net/SHARE",
            entry.name("azureFileUrl")
        )
    })?;
    let account =
        entry.text("accountName")?.unwrap_or_else(|| host.split('.').next().unwrap_or(host).into());
    Ok((account, share.into(), "azfiles"))
}

fn relative_path(entry: &mut Fields) -> Read<String> {
    let within = format!("root/{}", entry.required("relativeMountPath")?).parse::<StoragePath>();
    let is_plain = |path: &String| !path.is_empty() && !path.contains('$');
    within.ok().map(|within| within.path).filter(is_plain).ok_or_else(|| {
        format!("{} must be a plain path beneath the mount root", entry.name("relativeMountPath"))
    })
}
