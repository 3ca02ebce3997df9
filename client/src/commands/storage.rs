//! `storage add`, `list` and `remove`.

use super::{secrets::read_hidden, storage_files};
use crate::{
    Client, Usage,
    terminal::{Format, remark},
};
use anyhow::Result;
use ranq_proto::v1::{AddStorageRequest, ListStorageRequest, NamedStorage, RemoveStorageRequest};
use ranq_spec::{Mounter, Storage};
use std::path::PathBuf;

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Name a storage that jobs can mount, or replace one
    #[command(
        after_help = "Sources:\n  /PATH                         a folder that every node has\n  \
        nfs://HOST/EXPORT\n  smb://[USER@]HOST/SHARE\n  azfiles://ACCOUNT[/SHARE]\n  azblob://ACCOUNT[/CONTAINER]\n  \
        s3://BUCKET\n  rclone://BACKEND/PATH         any other backend of rclone's\n  \
        'fstab:DEVICE - TYPE OPTIONS'\n  'command:TEXT'                gets the mount point as its last word"
    )]
    Add(Add),
    /// List the storage that you may use
    List(Format),
    /// Forget a storage; its files stay
    Remove { name: String },
    #[command(flatten)]
    Files(storage_files::Command),
}

#[derive(clap::Args)]
pub struct Add {
    /// What jobs and pools call it
    name: String,
    // Read by hand, since clap would repeat a source that holds a password by mistake.
    /// Where its files are, as a URL such as nfs://HOST/EXPORT or s3://BUCKET
    source: String,
    /// A file with its key or password, or `-` for stdin
    #[arg(long, value_name = "FILE")]
    key_file: Option<PathBuf>,
    /// Only these users, and admins, may use it [default: everyone]
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    users: Option<Vec<String>>,
    /// Let no job write to it
    #[arg(long)]
    read_only: bool,
    /// `rclone` for SMB and Azure Files, or `blobfuse2` for Blob
    #[arg(long, value_name = "HELPER")]
    with: Option<Mounter>,
    /// A mount option; for rclone a backend's NAME=VALUE, or a --flag; may be repeated
    #[arg(short, long, value_name = "OPTION", allow_hyphen_values = true)]
    option: Vec<String>,
}

impl Command {
    pub async fn execute(self, client: &Client) -> Result<()> {
        let mut service = client.connection.storage();
        match self {
            Self::Add(Add { name, source, key_file, users, read_only, with, option }) => {
                let source = source.parse().map_err(Usage)?;
                let storage = Storage { name, source, with, options: option, users, read_only };
                storage.check()?;
                let key = key_file.map(|file| read_hidden(&file, "the key")).transpose()?;
                service
                    .add_storage(AddStorageRequest {
                        storage_file: serde_json::to_string(&storage)?,
                        key,
                    })
                    .await?;
                remark(&format!(
                    "storage {0} is saved; `ranq storage ls {0}` tries it",
                    storage.name
                ));
                Ok(())
            }
            Self::List(format) => {
                let all = service.list_storage(ListStorageRequest {}).await?.into_inner().storage;
                if all.iter().all(|storage| storage.spec.is_empty()) {
                    format.list(&all, "NAME ACCESS", row)
                } else {
                    format.list(&all, "NAME ACCESS USERS SOURCE", row)
                }
            }
            Self::Remove { name } => {
                Ok(service.remove_storage(RemoveStorageRequest { name }).await.map(drop)?)
            }
            Self::Files(command) => command.execute(client).await,
        }
    }
}

fn row(storage: &NamedStorage) -> Vec<String> {
    let access = if storage.read_only { "read-only" } else { "read-write" };
    let for_admins = serde_json::from_str::<Storage>(&storage.spec).ok().map(|spec| {
        [spec.users.map_or("everyone".into(), |users| users.join(",")), spec.source.to_string()]
    });
    [storage.name.clone(), access.into()]
        .into_iter()
        .chain(for_admins.into_iter().flatten())
        .collect()
}
