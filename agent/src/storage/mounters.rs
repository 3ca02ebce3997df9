//! The command that mounts each kind of storage. Keys reach it in a file, never as arguments.

use super::{Definition, VolumeDir, rclone};
use crate::{shell::shell, tool};
use anyhow::{Context, Result};
use ranq_files::write_private;
use ranq_spec::{Mounter, Source, Storage};
use std::{ffi::OsString, path::PathBuf};

/// Jobs of any account run scripts straight from a share, where `chmod` does nothing.
const CIFS_OPTIONS: &str =
    "file_mode=0777,dir_mode=0777,serverino,nosharesock,mfsymlinks,actimeo=1";
const MOUNT_POINT: &str = "RANQ_MOUNT_POINT";

/// The program that a node needs for it, and the package that has that.
pub fn helper_for(storage: &Storage) -> Option<(&'static str, &'static str)> {
    Some(match (&storage.source, storage.mounter()) {
        (_, Mounter::Rclone) => ("rclone", "rclone and fuse3"),
        (_, Mounter::Blobfuse2) => ("blobfuse2", "blobfuse2"),
        (Source::Nfs { .. }, _) => ("mount.nfs", "nfs-common (Debian) or nfs-utils (RHEL)"),
        (Source::Smb { .. } | Source::AzFiles { .. }, _) => ("mount.cifs", "cifs-utils"),
        (Source::Fstab { .. }, _) => ("mount", "util-linux"),
        _ => return None,
    })
}

pub fn find_helper(storage: &Storage) -> Result<PathBuf> {
    let Some((name, package)) = helper_for(storage) else { return Ok(shell().into()) };
    tool::find(name)
        .with_context(|| format!("{name} is not on the node; an admin must install {package}"))
}

pub struct MountCommand {
    pub arguments: Vec<OsString>,
    pub variables: Vec<(&'static str, OsString)>,
}

/// Writes the credentials file too; rclone's is written when its server is first tried.
pub fn mount_command(definition: &Definition, dir: &VolumeDir) -> Result<MountCommand> {
    let (storage, credentials, point) = (&definition.storage, dir.credentials(), dir.mount_point());
    let with_options = |device: String, ours: &str| {
        let ours =
            ["nosuid,nodev", ours].into_iter().chain(storage.options.iter().map(String::as_str));
        let all = ours.chain(storage.read_only.then_some("ro")).filter(|option| !option.is_empty());
        vec![
            device.into(),
            point.clone().into(),
            "-o".into(),
            all.collect::<Vec<_>>().join(",").into(),
        ]
    };
    let cifs = |host: &str, path: &str, user: Option<&String>| {
        let (host, port) = split_port(host);
        let login = cifs_login(definition, user, dir)?;
        let port = port.map(|port| format!(",port={port}")).unwrap_or_default();
        anyhow::Ok(with_options(
            format!("//{host}/{path}"),
            &format!("{login},{CIFS_OPTIONS}{port}"),
        ))
    };
    let key_as_given = || {
        definition.key.as_ref().map(|key| write_private(&credentials, key.as_bytes())).transpose()
    };
    let mut variables = Vec::new();
    let arguments = match (&storage.source, storage.mounter()) {
        (_, Mounter::Rclone) => rclone::mount_arguments(definition, dir),
        (Source::AzBlob { account, path }, _) => blobfuse2(definition, account, path, dir)?,
        (Source::Smb { user, host, path }, _) => cifs(host, path, user.as_ref())?,
        (Source::AzFiles { account, path }, _) => {
            cifs(&azure_files_host(account), path, Some(account))?
        }
        (Source::Nfs { host, export }, _) => {
            let (host, port) = split_port(host);
            with_options(
                format!("{host}:{export}"),
                &port.map(|port| format!("port={port}")).unwrap_or_default(),
            )
        }
        (Source::Fstab { device, kind, options }, _) => {
            let login = key_as_given()?.map(|()| format!(",credentials={}", credentials.display()));
            let rest =
                with_options(device.clone(), &format!("{options}{}", login.unwrap_or_default()));
            [vec!["-t".into(), kind.into()], rest].concat()
        }
        (Source::Command(text), _) => {
            variables.push((MOUNT_POINT, point.clone().into()));
            variables
                .extend(key_as_given()?.map(|()| ("RANQ_KEY_FILE", credentials.clone().into())));
            let last = if text.contains(MOUNT_POINT) {
                String::new()
            } else {
                format!(" \"${MOUNT_POINT}\"")
            };
            vec!["-c".into(), format!("{text}{last}").into()]
        }
        (source, _) => anyhow::bail!("nothing mounts {source}"),
    };
    Ok(MountCommand { arguments, variables })
}

pub fn azure_files_host(account: &str) -> String {
    format!("{account}.file.core.windows.net")
}

pub fn split_port(host: &str) -> (&str, Option<u16>) {
    match host.rsplit_once(':').map(|(name, port)| (name, port.parse())) {
        Some((name, Ok(port))) => (name, Some(port)),
        _ => (host, None),
    }
}

/// The option that says who logs in.
fn cifs_login(definition: &Definition, user: Option<&String>, dir: &VolumeDir) -> Result<String> {
    let settings = definition.key_settings()?;
    let Some(password) = settings.get("pass").or(settings.get("key")) else {
        return Ok("guest".into());
    };
    let fields = [
        ("username", settings.get("user").or(user)),
        ("password", Some(password)),
        ("domain", settings.get("domain")),
    ];
    let lines: String =
        fields.iter().filter_map(|(name, value)| Some(format!("{name}={}\n", (*value)?))).collect();
    write_private(&dir.credentials(), lines.as_bytes())?;
    Ok(format!("credentials={}", dir.credentials().display()))
}

fn blobfuse2(
    definition: &Definition,
    account: &str,
    path: &str,
    dir: &VolumeDir,
) -> Result<Vec<OsString>> {
    let path =
        [path].into_iter().chain(definition.private.as_ref().map(|private| &*private.folder));
    let path = path.collect::<Vec<_>>().join("/");
    let (container, within) = path.split_once('/').unwrap_or((&path, ""));
    let mut azure = serde_json::json!({"type": "block", "account-name": account, "container": container, "subdirectory": within});
    let settings = definition.key_settings()?;
    if let Some(key) = settings.get("key") {
        (azure["mode"], azure["account-key"]) = ("key".into(), key.as_str().into());
    } else if let Some((_, token)) = settings.get("sas_url").and_then(|url| url.split_once('?')) {
        (azure["mode"], azure["sas"]) = ("sas".into(), token.into());
    }
    let (flags, settings): (Vec<_>, Vec<_>) =
        definition.storage.options.iter().partition(|option| option.starts_with('-'));
    for (name, value) in settings.iter().filter_map(|option| option.split_once('=')) {
        azure[name] = value.into();
    }
    // With no mode it would ask the cloud's metadata service for an identity.
    anyhow::ensure!(
        azure["mode"].is_string(),
        "blobfuse2 needs --key-file, or an option such as mode=msi"
    );
    // Nothing is cached for long, so that a job sees what another node has just written.
    let config = serde_json::json!({
        "allow-other": nix::unistd::geteuid().is_root(),
        "read-only": definition.storage.read_only,
        "components": ["libfuse", "file_cache", "azstorage"],
        "libfuse": {"attribute-expiration-sec": 1, "entry-expiration-sec": 1, "negative-entry-expiration-sec": 0},
        "file_cache": {"path": dir.cache(), "timeout-sec": 0, "allow-non-empty-temp": true, "cleanup-on-start": true},
        "azstorage": azure,
    });
    write_private(&dir.credentials(), config.to_string().as_bytes())?;
    let mut arguments = vec!["mount".into(), dir.mount_point().into(), "--foreground=true".into()];
    arguments.extend(["--config-file".into(), dir.credentials().into()]);
    Ok(arguments.into_iter().chain(flags.into_iter().map(OsString::from)).collect())
}
