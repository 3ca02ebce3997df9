//! Moves files between this machine and storage. A repeat takes up where the last try stopped.

use crate::{Client, terminal::Indicator};
use anyhow::Result;
use ranq_files::{Folder, Progress, copy};
use ranq_proto::v1::{
    File, FilePiece, ListFolderRequest, Place, PlanWriteRequest, ReadFilesRequest,
    WriteFilesRequest,
};
use std::{collections::BTreeMap, io, path::PathBuf};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

const FILES_PER_CALL: usize = 1000;
/// A node may cache what one call writes until its end.
const BYTES_PER_CALL: u64 = 1 << 30;

/// Also returns what could not be listed.
pub async fn list(
    client: &Client,
    place: &Place,
    recursive: bool,
) -> Result<(Vec<File>, Vec<String>)> {
    let read_pages = async || {
        let request = ListFolderRequest { place: Some(place.clone()), recursive };
        let mut pages = client.connection.storage().list_folder(request).await?.into_inner();
        let (mut files, mut problems) = (Vec::new(), Vec::new());
        while let Some(page) = pages.message().await? {
            files.extend(page.files);
            problems.extend(page.problems);
        }
        files.sort_by(|a: &File, b| a.path.cmp(&b.path));
        Ok((files, problems))
    };
    client.retry(read_pages).await
}

fn bytes_in(pieces: &[FilePiece]) -> u64 {
    pieces.iter().map(|piece| piece.data.len() as u64).sum()
}

/// Returns the files that could not be fetched, in words.
pub async fn download(
    client: &Client,
    place: &Place,
    files: &[File],
    to: &Folder,
) -> Result<Vec<String>> {
    let progress = Indicator::transfer("fetching");
    let fetch = async || {
        let files = files.to_vec();
        let ranges = to.run(move |dir| Ok(copy::missing(dir, files))).await?;
        progress.start(ranges.iter().map(copy::bytes_left).sum());
        let mut writer = copy::Writer::default();
        for page in ranges.chunks(FILES_PER_CALL) {
            let request = ReadFilesRequest { place: Some(place.clone()), ranges: page.to_vec() };
            let mut batches = client.connection.storage().read_files(request).await?.into_inner();
            while let Some(batch) = batches.message().await? {
                progress.advance(bytes_in(&batch.pieces));
                let write = move |dir: &_| {
                    batch.pieces.into_iter().for_each(|piece| writer.write(dir, piece));
                    Ok(writer)
                };
                writer = to.run(write).await?;
            }
        }
        Ok(writer.finish().iter().map(ToString::to_string).collect())
    };
    client.retry(fetch).await
}

/// Each file comes with its path on this machine. Returns those that could not be written, in words.
pub async fn upload(
    client: &Client,
    place: &Place,
    mut files: &[(File, PathBuf)],
) -> Result<Vec<String>> {
    let (progress, mut problems) = (Indicator::transfer("sending"), Vec::new());
    let size = |files: &[(File, PathBuf)]| files.iter().map(|(file, _)| file.size).sum::<u64>();
    progress.start(size(files));
    let mut done = 0;
    while !files.is_empty() {
        let mut bytes = 0;
        let fits = |(file, _): &&(File, PathBuf)| {
            bytes += file.size;
            bytes <= BYTES_PER_CALL
        };
        let (page, rest) =
            files.split_at(files.iter().take(FILES_PER_CALL).take_while(fits).count().max(1));
        (files, done) = (rest, done + size(page));
        problems.extend(
            client.retry(async || upload_page(client, place, page, &progress, done).await).await?,
        );
    }
    Ok(problems)
}

async fn upload_page(
    client: &Client,
    place: &Place,
    page: &[(File, PathBuf)],
    progress: &Indicator,
    done_after: u64,
) -> Result<Vec<String>> {
    let (mut storage, files) =
        (client.connection.storage(), page.iter().map(|(file, _)| file.clone()).collect());
    let ranges = storage
        .plan_write(PlanWriteRequest { place: Some(place.clone()), files })
        .await?
        .into_inner()
        .ranges;
    progress.jump_to(done_after.saturating_sub(ranges.iter().map(copy::bytes_left).sum()));
    let origins: BTreeMap<_, _> =
        page.iter().map(|(file, origin)| (file.path.clone(), origin.clone())).collect();
    let open = move |file: &File| {
        std::fs::File::open(origins.get(&file.path).ok_or(io::ErrorKind::NotFound)?)
    };
    // Even with nothing to send: an earlier try may have left its files in the node's cache.
    let (sender, requests) = mpsc::channel(1);
    let planned = page.iter().map(|(file, _)| file.path.clone()).collect();
    sender.try_send(WriteFilesRequest {
        place: Some(place.clone()),
        pieces: Vec::new(),
        planned,
    })?;
    let advance = progress.counter();
    tokio::task::spawn_blocking(move || {
        copy::Reader::new(ranges, open).try_for_each(|pieces| {
            advance(bytes_in(&pieces));
            sender.blocking_send(WriteFilesRequest { pieces, ..Default::default() }).map_err(drop)
        })
    });
    Ok(storage.write_files(ReceiverStream::new(requests)).await?.into_inner().problems)
}
