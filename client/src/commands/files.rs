//! `files` and `get`.

use crate::{
    Client, Usage,
    error::{describe, status_in},
    terminal::{Format, Indicator, remark, say, size, warn},
    transfer,
};
use anyhow::{Context, Result, ensure};
use ranq_files::{Folder, Remote, Skipped, link_stays_inside, path_of, selects};
use ranq_proto::{
    count,
    v1::{File, FileKind, Job, ListFilesRequest, ListTasksRequest, Place},
    word,
};
use std::{
    collections::BTreeMap,
    path::{Component, Path, PathBuf},
};
use tonic::Code;

const TRIES: u32 = 3;

#[derive(clap::Args)]
struct Selection {
    job: u64,
    /// Files, folders or patterns, as `ranq files` lists them [default: all]
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Only this task of an array or a sweep [default: each, under task-N/]
    #[arg(long, value_name = "N")]
    task: Option<u32>,
    /// The outputs of this attempt [default: the latest that has any]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    attempt: Option<u32>,
}

impl Selection {
    fn request(self) -> ListFilesRequest {
        let paths =
            self.paths.into_iter().map(|path| path.into_os_string().into_encoded_bytes()).collect();
        ListFilesRequest {
            job: self.job,
            task: self.task.unwrap_or(0),
            attempt: self.attempt.unwrap_or(0),
            paths,
        }
    }
}

#[derive(clap::Args)]
pub struct List {
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Args)]
pub struct Get {
    #[command(flatten)]
    selection: Selection,
    /// Where to put them [default: ranq-out/JOB]
    #[arg(long, value_name = "DIR")]
    to: Option<PathBuf>,
    /// The files that the job was sent, and not its outputs; these go to ranq-out/JOB-sent
    #[arg(long, conflicts_with_all = ["task", "attempt"])]
    sent: bool,
}

#[derive(serde::Serialize)]
struct Listed {
    path: String,
    kind: FileKind,
    size_bytes: u64,
    sha256: Option<String>,
    link_target: Option<String>,
    node: String,
    on_node: bool,
    on_storage: bool,
}

impl List {
    pub async fn execute(self, client: &Client) -> Result<()> {
        let job = client.job_or_task(self.selection.job, self.selection.task).await?;
        let request = self.selection.request();
        let text = |bytes: &[u8]| {
            Some(String::from_utf8_lossy(bytes).into_owned()).filter(|text| !text.is_empty())
        };
        let listed = |file: File| Listed {
            path: text(&file.path).unwrap_or_default(),
            kind: file.kind(),
            size_bytes: file.size,
            sha256: text(file.sha256.as_bytes()),
            link_target: text(&file.link_target),
            node: file.node,
            on_node: file.on_node,
            on_storage: file.on_storage,
        };
        let (mut files, mut failure) = (Vec::new(), None);
        for (folder, request) in by_task(client, &job, &request).await? {
            let (found, error) = list(client, &request).await?;
            let within = |file: File| File {
                path: folder.join(path_of(&file.path)).into_os_string().into_encoded_bytes(),
                ..file
            };
            files.extend(found.into_iter().map(within).map(listed));
            failure = failure.or(error);
        }
        if files.is_empty() && failure.is_none() {
            say(&why_none(client, request.job).await?.0);
        }
        self.format.list(&files, "PATH SIZE NODE NOTE", |file| {
            let note = match (&file.link_target, file.kind) {
                _ if file.on_node => "still on the node".into(),
                (Some(target), _) => format!("link to {target}"),
                (_, FileKind::Folder) => "empty folder".into(),
                _ => String::new(),
            };
            vec![file.path.clone(), size(file.size_bytes), file.node.clone(), note]
        })?;
        failure.map_or(Ok(()), Err)
    }
}

impl Get {
    pub async fn execute(self, client: &Client) -> Result<()> {
        let usual =
            format!("ranq-out/{}{}", self.selection.job, if self.sent { "-sent" } else { "" });
        let to = self.to.unwrap_or(usual.into());
        let job = client.job_or_task(self.selection.job, self.selection.task).await?;
        match self.sent {
            true => fetch_sent(client, &job, &self.selection.request().paths, &to).await,
            false => fetch_all(client, &job, self.selection.request(), &to).await,
        }
    }
}

async fn fetch_sent(client: &Client, job: &Job, paths: &[Vec<u8>], to: &Path) -> Result<()> {
    let (id, remote) = (job.id, Remote::new(client.connection.clone(), job.id));
    let sent = job.sent.as_ref().ok_or_else(|| Usage(format!("job {id} was sent no files")))?;
    let mut files = client.retry(async || Ok(remote.download_manifest(sent).await?)).await?.files;
    if let Some(absent) = paths.iter().find(|path| !files.iter().any(|file| selects(path, file))) {
        let absent = path_of(absent).display();
        Err(Usage(format!(
            "job {id} was sent no `{absent}`; leave it out to get all that was sent"
        )))?;
    }
    files.retain(|file| paths.is_empty() || paths.iter().any(|path| selects(path, file)));
    let mut fetched = Fetched::default();
    download(client, Place { job: id, ..Place::default() }, files, to, &mut fetched).await?;
    sum_up(fetched.files.iter(), &fetched.problems, "fetched", &to.display())
}

/// In words, and whether the job has ended.
async fn why_none(client: &Client, id: u64) -> Result<(String, bool)> {
    let job = client.job(id).await?;
    Ok(match job.state() {
        state if state.has_ended() => {
            (format!("job {id} left no files; save them under $RANQ_OUTPUT"), true)
        }
        _ if job.output_folder.is_some() => {
            (format!("job {id} has no files on its storage yet"), false)
        }
        state => (format!("job {id} is {}, and has no save point yet", word(state)), false),
    })
}

/// For a job of many tasks, a request for each that is meant, with the folder that its files go under.
async fn by_task(
    client: &Client,
    job: &Job,
    request: &ListFilesRequest,
) -> Result<Vec<(PathBuf, ListFilesRequest)>> {
    if job.tasks.is_none() {
        return Ok(vec![(PathBuf::new(), request.clone())]);
    }
    let mut wanted = BTreeMap::<u32, Vec<Vec<u8>>>::new();
    for path in &request.paths {
        let mut parts = path_of(path).components().filter(|part| *part != Component::CurDir);
        let task = parts
            .next()
            .and_then(|first| first.as_os_str().to_str()?.strip_prefix("task-")?.parse().ok());
        let task = task.ok_or_else(|| {
            Usage(format!(
                "job {} has many tasks, so a path starts with task-N/, or needs --task",
                job.id
            ))
        })?;
        wanted.entry(task).or_default().push(
            Path::new(".").join(PathBuf::from_iter(parts)).into_os_string().into_encoded_bytes(),
        );
    }
    if wanted.is_empty() {
        let with_files = super::tasks::all(
            client,
            ListTasksRequest { job: job.id, only_with_files: true, ..Default::default() },
        )
        .await?;
        wanted.extend(with_files.iter().map(|task| (task.index, Vec::new())));
    }
    let each = |(task, paths)| {
        (format!("task-{task}").into(), ListFilesRequest { task, paths, ..request.clone() })
    };
    Ok(wanted.into_iter().map(each).collect())
}

/// If the job's storage cannot be listed, the scheduler's files come with that error.
async fn list(
    client: &Client,
    request: &ListFilesRequest,
) -> Result<(Vec<File>, Option<anyhow::Error>)> {
    let read_pages = async || {
        let mut pages = client.connection.jobs().list_files(request.clone()).await?.into_inner();
        let mut files = Vec::new();
        loop {
            match pages.message().await {
                Ok(Some(page)) => files.extend(page.files),
                Ok(None) => return Ok((files, None)),
                Err(status) if ranq_proto::is_transient(&status) => return Err(status.into()),
                Err(status) => return Ok((files, Some(status.into()))),
            }
        }
    };
    client.retry(read_pages).await
}

/// Fetches all that can be had before it complains of the rest.
pub async fn fetch_all(
    client: &Client,
    job: &Job,
    request: ListFilesRequest,
    to: &Path,
) -> Result<()> {
    let mut fetched = Fetched::default();
    for (folder, request) in by_task(client, job, &request).await? {
        let (to, mut tries) = (to.join(folder), 1);
        // A running job's next save point may replace the one that was listed.
        while let Err(error) = fetch_one(client, request.clone(), &to, &mut fetched).await {
            tries += 1;
            if tries > TRIES || status_in(&error).is_none_or(|it| it.code() != Code::NotFound) {
                return Err(error);
            }
        }
    }
    if fetched.files.is_empty() && fetched.failure.is_none() {
        let (why, has_ended) = why_none(client, request.job).await?;
        ensure!(has_ended, why);
        say(&why);
        return Ok(());
    }
    sum_up(fetched.files.iter(), &fetched.problems, "fetched", &to.display())?;
    fetched.failure.map_or(Ok(()), Err)
}

#[derive(Default)]
struct Fetched {
    files: Vec<File>,
    problems: Vec<String>,
    failure: Option<anyhow::Error>,
}

async fn fetch_one(
    client: &Client,
    request: ListFilesRequest,
    to: &Path,
    fetched: &mut Fetched,
) -> Result<()> {
    let (mut files, mut failure) = list(client, &request).await?;
    if files.iter().any(|file| file.on_node) {
        retrieve(client, &request).await;
        (files, failure) = list(client, &request).await?;
    }
    fetched.failure = fetched.failure.take().or(failure);
    let place = Place { job: request.job, task: request.task, ..Place::default() };
    download(client, place, files, to, fetched).await
}

async fn download(
    client: &Client,
    place: Place,
    mut files: Vec<File>,
    to: &Path,
    fetched: &mut Fetched,
) -> Result<()> {
    if files.is_empty() {
        return Ok(());
    }
    let leads_out = |file: &mut File| {
        file.kind() == FileKind::Link
            && !link_stays_inside(path_of(&file.path), path_of(&file.link_target))
    };
    let links = files
        .extract_if(.., leads_out)
        .map(|link| Skipped::new(path_of(&link.path), "a link that leads out"));
    let problems = &mut fetched.problems;
    problems.extend(links.map(|link| link.to_string()));
    let folder = open_destination(to)?;
    let cannot_write = || format!("cannot fetch the files into {}", to.display());
    let (on_storage, collected): (Vec<_>, Vec<_>) =
        files.iter().cloned().partition(|file| file.on_storage);
    let remote = Remote::new(client.connection.clone(), place.job)
        .with_progress(Indicator::transfer("fetching"));
    let download = async || Ok(remote.download_tree(collected.clone(), &folder, ".").await?);
    problems.extend(
        client.retry(download).await.with_context(cannot_write)?.iter().map(Skipped::to_string),
    );
    drop(remote);
    problems.extend(
        transfer::download(client, &place, &on_storage, &folder)
            .await
            .with_context(cannot_write)?,
    );
    fetched.files.extend(files);
    Ok(())
}

pub fn open_destination(to: &Path) -> Result<Folder> {
    let opened = std::fs::create_dir_all(to).and_then(|()| Folder::open(to));
    opened.with_context(|| format!("cannot fetch the files into {}", to.display()))
}

/// Fails if any file of a transfer did.
pub fn sum_up<'a>(
    files: impl Iterator<Item = &'a File>,
    problems: &[String],
    verb: &str,
    to: &dyn std::fmt::Display,
) -> Result<()> {
    let (all, bytes) =
        files.fold((0usize, 0u64), |(all, bytes), file| (all + 1, bytes.saturating_add(file.size)));
    problems.iter().take(10).for_each(|problem| warn(&format!("not {verb}: {problem}")));
    ensure!(
        problems.is_empty(),
        "{} could not be {verb}; the rest are in {to}",
        count(problems.len(), "file")
    );
    remark(&format!("{} ({}) in {to}", count(all, "file"), size(bytes)));
    Ok(())
}

/// Has the nodes upload what they still hold.
async fn retrieve(client: &Client, request: &ListFilesRequest) {
    let status = Indicator::status();
    status.set("waiting for the files that are still on their nodes");
    let call = async || Ok(client.connection.jobs().retrieve_files(request.clone()).await?);
    if let Err(error) = client.retry(call).await {
        warn(&describe(&error));
    }
}
