//! `job file list` and `job file stream`.

use super::{Scope, jobs};
use crate::{
    Client, Usage,
    terminal::{print_bytes, warn},
    transfer,
};
use anyhow::Result;
use ranq_proto::{
    sha256_hex,
    v1::{self, FileKind, Place},
};
use ranq_spec::{StoragePath, foreign::batchai::Layout};
use serde_json::{Value, json};
use std::time::Duration;

const POLL: Duration = Duration::from_secs(1);
/// What a range is checked against.
const TAIL_BYTES: usize = 1 << 20;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List a folder of the job's
    List {
        #[command(flatten)]
        folder: Folder,
        /// Not needed: `ranq storage download` takes each file's storagePath
        #[arg(long)]
        expiry: Option<u32>,
    },
    /// Print a file as it grows, until the job ends
    Stream {
        #[command(flatten)]
        folder: Folder,
        #[arg(short, long)]
        file_name: String,
    },
}

#[derive(clap::Args)]
pub struct Folder {
    #[arg(short, long)]
    job: String,
    #[arg(short = 'd', long, value_name = "ID", default_value = "stdouterr")]
    output_directory_id: String,
    /// Within that directory
    #[arg(short, long, default_value = ".")]
    path: String,
}

impl Folder {
    /// With the job's id.
    async fn find(&self, client: &Client, scope: &Scope) -> Result<(u64, Place)> {
        let job = jobs::find(client, scope, &self.job).await?;
        let (spec, pool) = (jobs::spec_of(&job)?, client.pool(&job.pool).await.unwrap_or_default());
        let of_pool = pool
            .mounts
            .into_iter()
            .filter_map(|(name, mount)| Some((name, mount.parse().ok()?)))
            .collect();
        let folder = Layout::of(&spec).unwrap_or_default().place(
            &self.output_directory_id,
            &spec,
            job.id,
            &of_pool,
        );
        let path: StoragePath =
            folder.and_then(|folder| format!("{folder}/{}", self.path).parse()).map_err(Usage)?;
        Ok((job.id, Place { path: path.to_string(), ..Place::default() }))
    }
}

/// How much of a file has been printed.
#[derive(Default)]
struct Printed {
    bytes: u64,
    tail: Vec<u8>,
}

impl Printed {
    async fn catch_up(&mut self, client: &Client, place: &Place, name: &str) -> Result<()> {
        let (files, _) = transfer::list(client, place, false).await?;
        let file = files.into_iter().find(|file| file.path == name.as_bytes());
        let file = file.ok_or_else(|| {
            Usage(format!("the job left no {name}; see `ranq batchai job file list`"))
        })?;
        if file.size <= self.bytes {
            return Ok(());
        }
        let range = v1::FileRange {
            file: Some(file),
            offset: self.bytes,
            tail_sha256: sha256_hex(&self.tail),
        };
        let request = v1::ReadFilesRequest { place: Some(place.clone()), ranges: vec![range] };
        let mut replies = client.connection.storage().read_files(request).await?.into_inner();
        while let Some(reply) = replies.message().await? {
            for piece in reply.pieces {
                anyhow::ensure!(piece.problem.is_empty(), "cannot read {name}: {}", piece.problem);
                let new = piece
                    .data
                    .get(self.bytes.saturating_sub(piece.offset) as usize..)
                    .unwrap_or_default();
                print_bytes(new)?;
                self.bytes += new.len() as u64;
                self.tail.extend(new);
                self.tail.drain(..self.tail.len().saturating_sub(TAIL_BYTES));
            }
        }
        Ok(())
    }
}

impl Command {
    pub async fn execute(self, client: &Client, scope: &Scope) -> Result<Value> {
        match self {
            Self::List { folder, .. } => {
                let (_, place) = folder.find(client, scope).await?;
                let (files, problems) = transfer::list(client, &place, false).await?;
                problems.iter().for_each(|problem| warn(&format!("not listed: {problem}")));
                let view = |file: v1::File| {
                    let (name, is_folder) =
                        (String::from_utf8_lossy(&file.path), file.kind() == FileKind::Folder);
                    json!({
                        "name": name,
                        "fileType": if is_folder { "directory" } else { "file" },
                        "contentLength": (!is_folder).then_some(file.size),
                        "storagePath": format!("{}/{name}", place.path),
                    })
                };
                Ok(files.into_iter().map(view).collect())
            }
            Self::Stream { folder, file_name } => {
                let ((job, place), mut printed) =
                    (folder.find(client, scope).await?, Printed::default());
                // Until the job has ended, the file may not be there yet, or be changing.
                while !client.job(job).await?.state().has_ended() {
                    match printed.catch_up(client, &place, &file_name).await {
                        Err(error) if error.is::<crate::error::ReaderGone>() => return Err(error),
                        _ => tokio::time::sleep(POLL).await,
                    }
                }
                printed.catch_up(client, &place, &file_name).await.map(|()| Value::Null)
            }
        }
    }
}
