//! Copies a running job's files off the node.
//!
//! The node says when it has files that are not saved. The scheduler then takes all nodes of the
//! gang through the steps of `SaveStep` together, and commits what they have sent.

mod activity;
mod files;

use super::{
    hashing::in_background,
    listing::{Entries, Entry, placeholder, totals},
    record::Record,
    restored::Restored,
};
use crate::node::Node;
use anyhow::Result;
use files::{Files, Snapshot, shows_change};
use ranq_files::{Remote, TransferError};
use ranq_proto::v1::{
    Assignment, AttemptId, Blob, Collected, Manifest, SaveAnswer, SaveQuestion, SaveStep,
    from_agent::Body,
};
use std::{
    collections::HashMap,
    convert::Infallible,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, timeout_at},
};

/// A job that ends sooner has its files looked at only once.
const FIRST_LOOK: Duration = Duration::from_secs(5);
const LOOK_GAP: Duration = Duration::from_secs(2);
/// Listing many files takes at most one part in this many of a core.
const REST_FACTOR: u32 = 50;
/// A round holds files open, and the scheduler does not say when it gives one up.
const ROUND_LIFE: Duration = Duration::from_secs(150);

enum Asked {
    Step(SaveQuestion, oneshot::Sender<Result<SaveAnswer>>),
    SendAhead,
}

/// Leads each question to the attempt that it is for.
#[derive(Default)]
pub struct Savers(Mutex<HashMap<AttemptId, mpsc::Sender<Asked>>>);

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn outdated(last_changed: String) -> SaveAnswer {
    SaveAnswer { is_outdated: true, last_changed, ..SaveAnswer::default() }
}

impl Savers {
    /// An attempt that has just ended here, or is not yet adopted, is no failure.
    pub async fn answer(&self, question: SaveQuestion) -> Result<SaveAnswer> {
        let saver = lock(&self.0).get(&question.attempt.unwrap_or_default()).cloned();
        let (reply, answer) = oneshot::channel();
        let ask = async move {
            saver?.send(Asked::Step(question, reply)).await.ok()?;
            answer.await.ok()
        };
        ask.await.unwrap_or_else(|| Ok(outdated(String::new())))
    }

    /// Another node is lost, so no round can pass. A retry would wait for this node's newer files
    /// to be collected, and they can as well go while the lease runs out.
    pub fn send_ahead(&self, id: AttemptId) {
        lock(&self.0).get(&id).map(|saver| saver.try_send(Asked::SendAhead));
    }
}

struct Registration<'a>(&'a Savers, AttemptId);

impl Drop for Registration<'_> {
    fn drop(&mut self) {
        lock(&self.0.0).remove(&self.1);
    }
}

pub struct Saver {
    node: Arc<Node>,
    record: Record,
    /// Only the fields that `Restored` and `Files` need.
    assignment: Assignment,
    outbox: mpsc::Sender<Body>,
    files: Option<Arc<Mutex<Files>>>,
    /// The round under way, and the step that it is to take next.
    round: Option<(u64, SaveStep, Snapshot)>,
    /// The last upload, until the scheduler shows that it has become a save point.
    sent: Option<(Blob, Entries)>,
    /// The manifest of what `files` takes to be saved.
    saved: Option<Blob>,
    hashed: Arc<Entries>,
    /// As the scheduler was last told.
    left_out: String,
}

impl Saver {
    pub fn new(
        node: Arc<Node>,
        record: Record,
        &Assignment { restore_outputs, work_limit_bytes, .. }: &Assignment,
        outbox: mpsc::Sender<Body>,
    ) -> Self {
        let assignment = Assignment { restore_outputs, work_limit_bytes, ..Assignment::default() };
        Self {
            node,
            record,
            assignment,
            outbox,
            files: None,
            round: None,
            sent: None,
            saved: None,
            hashed: Arc::default(),
            left_out: String::new(),
        }
    }

    /// The files of its last upload, with their digests.
    pub fn into_digests(self) -> Arc<Entries> {
        self.hashed
    }

    /// Drop it when the job's processes are gone.
    pub async fn run(&mut self, savers: &Savers) -> Infallible {
        let ((sender, mut questions), id) = (mpsc::channel::<Asked>(4), self.record.id);
        lock(&savers.0).insert(id, sender);
        let _registration = Registration(savers, id);
        let (mut last_asked, mut rest) = (Instant::now(), Duration::ZERO);
        let (mut next_look, mut sends_ahead) = (last_asked + FIRST_LOOK, false);
        loop {
            let asked = timeout_at(next_look, questions.recv()).await.ok().flatten();
            let began = Instant::now();
            match asked {
                Some(Asked::SendAhead) => sends_ahead = true,
                Some(Asked::Step(question, reply)) => {
                    sends_ahead = false;
                    drop(reply.send(Box::pin(self.answer(question)).await));
                    (last_asked, next_look) = (Instant::now(), Instant::now() + LOOK_GAP.max(rest));
                }
                None => {
                    self.round.take_if(|_| last_asked.elapsed() > ROUND_LIFE);
                    // After an error too, so that the scheduler asks and hears of it.
                    let listed = Box::pin(self.list()).await;
                    let is_news = |it: &SaveAnswer| it.has_changes || it.left_out != self.left_out;
                    if listed.as_ref().map_or(true, |it| is_news(&it.answer)) {
                        let _ = self.outbox.try_send(Body::Unsaved(id));
                    }
                    rest = began.elapsed() * REST_FACTOR;
                    if let Some(snapshot) = listed.ok().filter(|_| sends_ahead) {
                        Box::pin(self.send_ahead(snapshot)).await;
                    }
                    next_look = Instant::now() + LOOK_GAP.max(rest);
                }
            }
        }
    }

    /// It makes no save point, so what fails here is simply collected later.
    async fn send_ahead(&mut self, snapshot: Snapshot) {
        let is_sent = |(path, entry): (_, &Entry)| {
            self.hashed.get(path).is_some_and(|sent: &Entry| sent.stamp == entry.stamp)
        };
        let is_settled = snapshot.answer.quiet_ms >= LOOK_GAP.as_millis() as u64;
        if snapshot.answer.has_changes && is_settled && !snapshot.entries.iter().all(is_sent) {
            let of_last_round = self.sent.take();
            if self.upload(snapshot).await.is_ok_and(|answer| !answer.is_outdated) {
                tracing::info!("has sent the newer files of attempt {} ahead", self.record.id);
            }
            self.sent = of_last_round;
        }
    }

    async fn files(&mut self) -> Result<Arc<Mutex<Files>>> {
        if let Some(files) = &self.files {
            return Ok(files.clone());
        }
        let restored = Restored::load(&self.node, &self.record, &self.assignment).await?;
        let files = Files::new(self.record.clone(), self.assignment.work_limit_bytes, restored);
        Ok(self.files.insert(Arc::new(files.into())).clone())
    }

    async fn list(&mut self) -> Result<Snapshot> {
        let files = self.files().await?;
        self.record.folder()?.run(move |dir| Ok(lock(&files).list(dir))).await?
    }

    async fn answer(&mut self, question: SaveQuestion) -> Result<SaveAnswer> {
        let (step, round) = (question.step(), question.round);
        let current = self.round.take().filter(|it| (it.0, it.1) == (round, step));
        match (step, current) {
            (SaveStep::List, _) => self.begin(question).await,
            (_, None) => Ok(outdated(String::new())),
            (SaveStep::Confirm, Some((.., snapshot))) => self.confirm(round, snapshot).await,
            (SaveStep::Upload, Some((.., snapshot))) => self.upload(snapshot).await,
        }
    }

    async fn begin(&mut self, question: SaveQuestion) -> Result<SaveAnswer> {
        let files = self.files().await?;
        let committed = self.sent.take().filter(|(it, _)| Some(it) == question.previous.as_ref());
        if question.has_lost_files {
            self.saved = None;
            lock(&files).set_saved(Entries::new());
        } else if let Some((manifest, entries)) = committed {
            self.saved = Some(manifest);
            lock(&files).set_saved(entries);
        }
        let snapshot = self.list().await?;
        let has_changes = snapshot.answer.has_changes || self.saved != question.previous;
        self.left_out.clone_from(&snapshot.answer.left_out);
        let answer = SaveAnswer { has_changes, ..snapshot.answer.clone() };
        self.round = Some((question.round, SaveStep::Confirm, snapshot));
        Ok(answer)
    }

    async fn confirm(&mut self, round: u64, mut snapshot: Snapshot) -> Result<SaveAnswer> {
        let files = self.files().await?;
        let confirm = move |dir: &_| Ok((lock(&files).confirm(dir, &mut snapshot), snapshot));
        let (is_unchanged, snapshot) = self.record.folder()?.run(confirm).await?;
        if !is_unchanged? {
            return Ok(outdated(snapshot.answer.last_changed));
        }
        self.round = Some((round, SaveStep::Upload, snapshot));
        Ok(SaveAnswer::default())
    }

    async fn upload(&mut self, mut snapshot: Snapshot) -> Result<SaveAnswer> {
        let (files, folder) = (self.files().await?, self.record.folder()?);
        let read = in_background(&folder, move |dir, hasher| {
            (lock(&files).read(dir, hasher, &mut snapshot), snapshot)
        });
        let (sources, Snapshot { entries, answer, left_out, .. }) = read.await?;
        let Some(sources) = sources? else { return Ok(outdated(answer.last_changed)) };
        let mut files = Vec::from_iter(entries.values().map(|it| it.file.clone()));
        let totals = totals(&files);
        // Another node may have saved its part of such a folder, which a retry must not get alone.
        files.extend(left_out.into_iter().map(|top| placeholder(top, true)));
        let manifest = Manifest { files };
        let AttemptId { job, task, .. } = self.record.id;
        let remote = Remote::new(self.node.data.clone(), job).for_save_point_of(task);
        let name = match remote.upload_tree(&manifest, &sources).await {
            Err(error) if error.is_bad_checksum() => return Ok(outdated(answer.last_changed)),
            Err(TransferError::Local(error)) if shows_change(&error) => {
                return Ok(outdated(answer.last_changed));
            }
            name => name?,
        };
        let collected = Collected { manifest: Some(name.clone()), ..totals };
        self.hashed = Arc::new(entries.clone());
        self.sent = Some((name, entries));
        Ok(SaveAnswer { collected: Some(collected), ..answer })
    }
}
