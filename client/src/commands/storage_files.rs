//! `storage ls`, `upload` and `download`.

use super::files::{open_destination, sum_up};
use crate::{
    Client, Usage,
    terminal::{Format, size, time, warn},
    transfer,
};
use anyhow::Result;
use ranq_files::{link_stays_inside, path_of};
use ranq_proto::v1::{File, FileKind, Place};
use ranq_spec::{Pattern, StoragePath};
use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// List a folder on storage
    Ls {
        /// STORAGE[/PATH], which may be a quoted pattern
        #[arg(value_name = "PLACE")]
        place: String,
        /// Everything beneath it
        #[arg(short, long)]
        recursive: bool,
        #[command(flatten)]
        through: Through,
        #[command(flatten)]
        format: Format,
    },
    /// Copy files into a folder on storage; a repeat sends only what is missing
    #[command(
        after_help = "One folder's contents are copied; of several paths, each keeps its name."
    )]
    Upload {
        /// Files, folders or quoted patterns
        #[arg(required = true, value_name = "PATH")]
        from: Vec<PathBuf>,
        /// STORAGE[/PATH] of the folder, which is made if need be
        #[arg(value_name = "PLACE")]
        to: StoragePath,
        #[command(flatten)]
        through: Through,
    },
    /// Copy a file, or a folder's contents, from storage; a repeat fetches only what is missing
    Download {
        /// STORAGE[/PATH], which may be a quoted pattern
        #[arg(value_name = "PLACE")]
        from: String,
        /// The folder to put them in [default: here]
        #[arg(value_name = "DIR", conflicts_with = "to")]
        folder: Option<PathBuf>,
        /// The same as DIR
        #[arg(long, value_name = "DIR")]
        to: Option<PathBuf>,
        #[command(flatten)]
        through: Through,
    },
}

#[derive(clap::Args)]
pub struct Through {
    /// Go through a node of this pool [default: any]
    #[arg(long)]
    pool: Option<String>,
}

impl Through {
    fn place(&self, path: &str) -> Result<Place, Usage> {
        let path = path.parse::<StoragePath>().map_err(Usage)?.to_string();
        Ok(Place { path, pool: self.pool.clone().unwrap_or_default(), ..Place::default() })
    }
}

#[derive(serde::Serialize)]
struct Listed {
    path: String,
    kind: FileKind,
    size_bytes: u64,
    modified_at: Option<String>,
    #[serde(skip)]
    modified: prost_types::Timestamp,
}

impl Command {
    pub async fn execute(self, client: &Client) -> Result<()> {
        match self {
            Self::Ls { place, recursive, through, format } => {
                let (_, files, problems) = select(client, &place, &through, recursive).await?;
                problems.iter().for_each(|problem| warn(&format!("not listed: {problem}")));
                let listed = |file: File| Listed {
                    path: String::from_utf8_lossy(&file.path).into(),
                    kind: file.kind(),
                    size_bytes: file.size,
                    modified_at: jiff::Timestamp::from_nanosecond(file.modified_unix_ns.into())
                        .ok()
                        .map(|at| at.to_string()),
                    modified: prost_types::Timestamp {
                        seconds: file.modified_unix_ns / 1_000_000_000,
                        nanos: 0,
                    },
                };
                format.list(
                    &Vec::from_iter(files.into_iter().map(listed)),
                    "PATH SIZE MODIFIED",
                    |file| match file.kind {
                        FileKind::Folder => vec![format!("{}/", file.path)],
                        _ => vec![
                            file.path.clone(),
                            size(file.size_bytes),
                            time(Some(file.modified)),
                        ],
                    },
                )
            }
            Self::Upload { from, to, through } => {
                let files = tokio::task::spawn_blocking(move || gather(&from)).await??;
                let problems =
                    transfer::upload(client, &through.place(&to.to_string())?, &files).await?;
                sum_up(files.iter().map(|(file, _)| file), &problems, "sent", &to)
            }
            Self::Download { from, folder, to, through } => {
                let to = folder.or(to).unwrap_or_else(|| ".".into());
                let (place, mut files, mut problems) =
                    select(client, &from, &through, true).await?;
                for link in files.extract_if(.., |file| leads_out(file)) {
                    warn(&format!(
                        "{} is left out: it is a link that leads out",
                        path_of(&link.path).display()
                    ));
                }
                problems.extend(
                    transfer::download(client, &place, &files, &open_destination(&to)?).await?,
                );
                sum_up(files.iter(), &problems, "fetched", &to.display())
            }
        }
    }
}

fn leads_out(file: &File) -> bool {
    file.kind() == FileKind::Link
        && !link_stays_inside(path_of(&file.path), path_of(&file.link_target))
}

/// The folder that a path or a pattern names, its files, and what could not be listed.
async fn select(
    client: &Client,
    text: &str,
    through: &Through,
    recursive: bool,
) -> Result<(Place, Vec<File>, Vec<String>)> {
    let Some(pattern) =
        Pattern::parse(text).map_err(Usage)?.filter(|pattern| !pattern.fixed.is_empty())
    else {
        let place = through.place(text)?;
        let (files, problems) = transfer::list(client, &place, recursive).await?;
        return Ok((place, files, problems));
    };
    let place = through.place(&pattern.fixed)?;
    let (mut files, problems) =
        transfer::list(client, &place, recursive || pattern.depth != Some(1)).await?;
    files.retain(|file| pattern.selects(path_of(&file.path)));
    if files.is_empty() {
        // A name may have brackets in it.
        let whole = through.place(text)?;
        if let Ok((files, problems)) = transfer::list(client, &whole, recursive).await {
            return Ok((whole, files, problems));
        }
        Err(Usage(format!(
            "nothing matches {text}; `ranq storage ls {}` shows what is there",
            place.path
        )))?;
    }
    Ok((place, files, problems))
}

/// Links are followed, since most storage has none. Blocks.
fn gather(given: &[PathBuf]) -> Result<Vec<(File, PathBuf)>> {
    let mut files = BTreeMap::<PathBuf, (File, PathBuf)>::new();
    for path in given {
        let pattern = path
            .to_str()
            .filter(|_| !path.exists())
            .map(Pattern::parse)
            .transpose()
            .map_err(Usage)?
            .flatten();
        let root =
            pattern.as_ref().map_or(path.clone(), |pattern| Path::new(".").join(&pattern.fixed));
        let keeps_name = pattern.is_none() && (given.len() > 1 || !root.is_dir());
        let top = PathBuf::from(root.file_name().filter(|_| keeps_name).unwrap_or_default());
        let unreadable = |error: &dyn std::fmt::Display| {
            Usage(format!("cannot upload {}: {error}", path.display()))
        };
        let mut walk = ignore::WalkBuilder::new(&root);
        let mut found = 0;
        for entry in walk.standard_filters(false).follow_links(true).build() {
            let origin = entry.map_err(|error| unreadable(&error))?.into_path();
            let (within, metadata) = (
                origin.strip_prefix(&root)?,
                fs::metadata(&origin).map_err(|error| unreadable(&error))?,
            );
            if !metadata.is_file()
                || pattern.as_ref().is_some_and(|pattern| !pattern.selects(within))
            {
                continue;
            }
            let place: PathBuf = top.join(within).components().collect();
            let file = File {
                path: place.as_os_str().as_encoded_bytes().into(),
                size: metadata.len(),
                mode: metadata.mode() & 0o777,
                modified_unix_ns: metadata
                    .mtime()
                    .saturating_mul(1_000_000_000)
                    .saturating_add(metadata.mtime_nsec()),
                ..File::default()
            };
            found += 1;
            if let Some((_, earlier)) = files
                .insert(place.clone(), (file, origin.clone()))
                .filter(|(_, earlier)| *earlier != origin)
            {
                let (earlier, origin, place) =
                    (earlier.display(), origin.display(), place.display());
                Err(Usage(format!(
                    "{earlier} and {origin} would both become {place}; upload them one by one"
                )))?;
            }
        }
        if found == 0 && (pattern.is_some() || given.len() == 1) {
            Err(unreadable(&"there is no file in it, or none matches"))?;
        }
    }
    Ok(files.into_values().collect())
}
