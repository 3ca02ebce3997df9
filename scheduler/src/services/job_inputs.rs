//! Lists the outputs of other jobs that an attempt is to find at `$RANQ_INPUT_NAME`.

use super::{Services, credential::Credential, disk_failed};
use crate::{
    core::model::{Job, JobId, Saved, Task, Time},
    data::{Owner, outputs::merge},
    store::TaskKind,
};
use futures_util::TryStreamExt;
use ranq_files::{link_stays_inside, path_of};
use ranq_proto::v1::{AttemptId, Blob, File, FileKind, Manifest};
use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    path::{Component, Path, PathBuf},
    sync::{Arc, Mutex, PoisonError},
};
use tokio::sync::OnceCell;
use tonic::{Code, Status};

const MOST_FILES: usize = 1_000_000;
const MOST_REMEMBERED: usize = 1024;

/// A job, and when each job of its inputs ended.
type Key = (JobId, Vec<Option<Time>>);

/// The manifests that were made lately. Every node and every task of a job asks for the same one.
#[derive(Clone, Default)]
pub struct InputManifests(Arc<Mutex<HashMap<Key, Arc<OnceCell<Blob>>>>>);

impl InputManifests {
    fn slot(&self, key: Key) -> Arc<OnceCell<Blob>> {
        let mut slots = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if slots.len() >= MOST_REMEMBERED {
            slots.clear();
        }
        slots.entry(key).or_default().clone()
    }
}

fn beneath(folder: &Path, file: File) -> File {
    File { path: folder.join(path_of(&file.path)).into_os_string().into_encoded_bytes(), ..file }
}

fn check_count(files: &[File], last: JobId) -> Result<(), Status> {
    if files.len() > MOST_FILES {
        return Err(Status::failed_precondition(format!(
            "with job {last}'s, its inputs have more than {MOST_FILES} files; name one task, or give that job `output_to`"
        )));
    }
    Ok(())
}

/// The path, and wherever the links on the way to it or beneath it lead, as `best.pt` does to a checkpoint.
fn with_link_targets(path: &Path, files: &[File]) -> BTreeSet<PathBuf> {
    let links = files.iter().filter(|file| file.kind() == FileKind::Link);
    let mut links =
        BTreeMap::from_iter(links.map(|link| (path_of(&link.path), path_of(&link.link_target))));
    let (mut wanted, mut pending) = (BTreeSet::new(), vec![plain(path)]);
    // Each link is followed once, so a loop of them ends.
    while let Some(path) = pending.pop() {
        let beneath = links.range(path.as_path()..).map(|(link, _)| *link);
        let beneath = beneath.take_while(|link| link.starts_with(&path));
        let above = path.ancestors().filter_map(|it| Some(*links.get_key_value(it)?.0));
        for link in Vec::from_iter(above.chain(beneath)) {
            let Some(target) = links.remove(link) else { continue };
            wanted.insert(link.to_owned());
            if link_stays_inside(link, target) {
                let rest = path.strip_prefix(link).unwrap_or(Path::new(""));
                pending.push(plain(&link.with_file_name("").join(target).join(rest)));
            }
        }
        wanted.insert(path);
    }
    wanted
}

/// Without `.` and `..`.
fn plain(path: &Path) -> PathBuf {
    path.components().fold(PathBuf::new(), |mut plain, part| {
        match part {
            Component::ParentDir => drop(plain.pop()),
            Component::Normal(name) => plain.push(name),
            _ => {}
        }
        plain
    })
}

impl Services {
    pub(super) async fn job_inputs(
        &self,
        credential: Credential,
        id: AttemptId,
    ) -> Result<Blob, Status> {
        let look = self.engine.call(move |state| {
            let node = credential.node(state)?;
            let active = state.tables().jobs.find_active(id);
            let Some((job, _)) = active.filter(|(_, it)| it.node_rank(node).is_some()) else {
                return Err(Status::permission_denied(format!(
                    "node {node} has no part in attempt {id}"
                )));
            };
            let inputs = job.spec.inputs.iter().zip(job.input_sources.values());
            let kept = inputs.filter(|(_, from)| from.folder.is_none());
            let kept =
                kept.map(|((name, input), from)| (name.clone(), from.job, input.path.clone()));
            Ok((Owner::of(job), Vec::from_iter(kept)))
        });
        let ((owner, wanted), mut sources) = (look.await?, Vec::new());
        for (name, job, path) in wanted {
            sources.push((name, self.history.job(job).await?, path));
        }
        let ends = sources.iter().map(|(_, job, _)| job.outcome.as_ref().map(|outcome| outcome.at));
        let slot = self.input_manifests.slot((id.into(), ends.collect()));
        let make = async || {
            let mut files = Vec::new();
            for (name, job, path) in &sources {
                let found = self.outputs_beneath(job, path).await?;
                files.extend(found.into_iter().map(|file| beneath(name.as_ref(), file)));
                check_count(&files, job.id)?;
                let (path, kind) = (name.as_str().into(), FileKind::Folder.into());
                files.push(File { path, kind, ..File::default() });
            }
            match self.data.write_manifest(&owner, &Manifest { files }).await.map_err(disk_failed) {
                // An agent that is setting an attempt up waits for this code, and fails it for others.
                Err(full) if full.code() == Code::ResourceExhausted => {
                    Err(Status::unavailable(full.message()))
                }
                written => written,
            }
        };
        slot.get_or_try_init(make).await.cloned()
    }

    /// They keep their whole paths, as `ranq files` lists them.
    async fn outputs_beneath(&self, job: &Job, path: &str) -> Result<Vec<File>, Status> {
        let (id, mut files) = (job.id, Vec::new());
        let top = path.split('/').next().and_then(|top| top.strip_prefix("task-")?.parse().ok());
        if job.progress.is_none() || top.is_some() {
            let index = top.filter(|_| job.progress.is_some()).unwrap_or(0);
            if let Some(task) = self.history.find_task(id.task(index)).await? {
                files = self.outputs_of(job, &task).await?;
            }
        } else if path.is_empty() {
            let mut tasks = self.history.tasks(id, TaskKind::WithFiles);
            while let Some(task) = tasks.try_next().await? {
                files.extend(self.outputs_of(job, &task).await?);
                check_count(&files, id)?;
            }
        }
        if !path.is_empty() {
            let wanted = with_link_targets(path.as_ref(), &files);
            files.retain(|file| path_of(&file.path).ancestors().any(|it| wanted.contains(it)));
        }
        match files.iter().find(|file| file.on_node) {
            Some(file) => Err(Status::failed_precondition(format!(
                "job {id}'s output {} was never collected; `ranq files {id}` says where it is",
                path_of(&file.path).display()
            ))),
            None if files.is_empty() && !path.is_empty() => Err(Status::not_found(format!(
                "job {id} has no `{path}` in its $RANQ_OUTPUT; `ranq files {id}` lists what it has"
            ))),
            None => Ok(files),
        }
    }

    async fn outputs_of(&self, job: &Job, task: &Task) -> Result<Vec<File>, Status> {
        let parts = task.latest_files().map(Saved::parts).unwrap_or_default();
        let mut nodes = self.manifests(&job.user, parts).await?;
        nodes.iter_mut().for_each(|node| node.files.retain(|file| !file.from_work));
        let folder = job.progress.as_ref().map(|_| PathBuf::from(format!("task-{}", task.index)));
        let (folder, merging) = (folder.unwrap_or_default(), move || merge(nodes));
        let merged = tokio::task::spawn_blocking(merging).await.map_err(std::io::Error::from)?;
        Ok(merged.into_iter().map(|merged| beneath(&folder, merged.file)).collect())
    }
}
