//! Makes save points, and frees the blobs of those that are replaced.
//!
//! A task has at most one worker, which lives while its files keep changing. Only that worker
//! touches the task's claims, so nothing is freed under an upload.

mod patience;
mod round;

use super::{Services, disk_failed};
use crate::{
    core::{
        model::{AttemptState, JobId, Share, TaskId},
        reactor,
    },
    data::Owner,
    state::State,
};
use ranq_proto::v1::{AttemptId, Feature, Phase};
use round::{Gang, Member, Miss, Tries};
use std::{
    collections::HashMap,
    sync::{Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};
use tokio::{
    sync::{Semaphore, mpsc},
    time::sleep,
};
use tonic::{Code, Status};

/// Between two save points, and before a new look at what is not possible yet.
const REST: Duration = Duration::from_secs(5);
const LEAST_WAIT: Duration = Duration::from_millis(20);
/// Listings take at most one part in this many of the nodes' time.
const REST_FACTOR: u32 = 10;
const FAILURES_UNTOLD: u32 = 2;
/// What failed rounds have sent may serve the next, but must not pile up.
const UPLOADS_KEPT: u32 = 4;
const MOST_UPLOADS: usize = 64;
/// A download that has paused for this long no longer holds a replaced save point.
const DOWNLOAD_PAUSE: Duration = Duration::from_secs(10);

pub struct SavePoints {
    /// The flag says that the worker is to go on when it would end.
    workers: Mutex<HashMap<TaskId, bool>>,
    uploads: Semaphore,
    downloads: Mutex<HashMap<JobId, Instant>>,
}

impl Default for SavePoints {
    fn default() -> Self {
        let uploads = Semaphore::new(MOST_UPLOADS);
        Self { workers: Mutex::default(), uploads, downloads: Mutex::default() }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl SavePoints {
    pub(super) fn note_download(&self, job: JobId) {
        let mut downloads = lock(&self.downloads);
        if downloads.insert(job, Instant::now()).is_none() {
            downloads.retain(|_, at| at.elapsed() < DOWNLOAD_PAUSE);
        }
    }

    fn is_downloaded(&self, job: JobId) -> bool {
        lock(&self.downloads).get(&job).is_some_and(|at| at.elapsed() < DOWNLOAD_PAUSE)
    }
}

enum Stage {
    /// It has no attempt, or one of its agents is too old, as its warnings say.
    Impossible,
    /// It is starting or ending, or a node is out of reach.
    NotRunning,
    Running(Gang),
}

fn stage_of(state: &State, id: TaskId) -> Stage {
    let t = state.tables();
    let task = t.jobs.find(id.job).and_then(|job| Some((job, job.task(id.index)?)));
    let Some((job, task, attempt)) =
        task.and_then(|(job, it)| Some((job, it, it.active_attempt()?)))
    else {
        return Stage::Impossible;
    };
    let mut nodes = attempt.shares.iter().filter_map(|share| t.nodes.find(&share.node));
    if nodes.any(|node| !node.supports(Feature::SavePoints)) {
        return Stage::Impossible;
    }
    let last = task.save_point.as_ref().filter(|point| point.attempt == attempt.id.number);
    let member = |(at, share): (usize, &Share)| {
        let is_at_work = share.has_reached(Phase::Running) && !share.has_reached(Phase::Collecting);
        Some(Member {
            node: share.node.clone(),
            session: t.nodes.find(&share.node)?.session().filter(|_| is_at_work)?,
            previous: last.and_then(|point| point.nodes.get(at)?.manifest.clone()),
        })
    };
    match attempt.shares.iter().enumerate().map(member).collect() {
        Some(members) if matches!(attempt.state(), AttemptState::Running) => {
            Stage::Running(Gang { id: attempt.id, owner: Owner::of(job), members })
        }
        _ => Stage::NotRunning,
    }
}

impl Services {
    /// Never returns.
    pub async fn make_save_points(&self, mut changed: mpsc::Receiver<TaskId>) {
        while let Some(task) = changed.recv().await {
            if lock(&self.save_points.workers).insert(task, true).is_none() {
                tokio::spawn(self.clone().work_on(task));
            }
        }
        std::future::pending().await
    }

    async fn work_on(self, task: TaskId) {
        let goes_on = || {
            let mut workers = lock(&self.save_points.workers);
            let goes_on = workers.insert(task, false) == Some(true);
            if !goes_on {
                workers.remove(&task);
            }
            goes_on
        };
        while goes_on() {
            match self.save_and_tidy(task).await {
                Ok(()) => {}
                Err(status) if [Code::Unavailable, Code::NotFound].contains(&status.code()) => {}
                Err(status) => {
                    tracing::warn!("the save points of task {task}: {}", status.message())
                }
            }
        }
    }

    async fn save_and_tidy(&self, task: TaskId) -> Result<(), Status> {
        let owner = Owner::of(&*self.history.job(task.job).await?);
        self.save_while_changing(task, &owner).await?;
        while !self.tidy(task, &owner).await? {
            sleep(REST).await;
            self.save_while_changing(task, &owner).await?;
        }
        Ok(())
    }

    async fn save_while_changing(&self, task: TaskId, owner: &Owner) -> Result<(), Status> {
        let (mut tries, mut failures, mut uploads) = (Tries::new(), 0, 0);
        loop {
            let gang = match self.engine.call(move |state| Ok(stage_of(state, task))).await? {
                Stage::Impossible => return Ok(()),
                Stage::NotRunning => {
                    sleep(Duration::from_secs(1)).await;
                    tries = Tries::new();
                    continue;
                }
                Stage::Running(gang) => gang,
            };
            let began = Instant::now();
            let round = self.try_to_save(&gang, &mut tries).await;
            let has_uploaded = std::mem::take(&mut tries.has_uploaded);
            let (is_overdue, took) =
                (tries.patience.is_overdue(tries.waited_ms()), began.elapsed());
            uploads += u32::from(has_uploaded);
            if round.is_ok() || uploads == UPLOADS_KEPT {
                self.tidy(task, owner).await?;
                uploads = 0;
            }
            match round {
                Err(Miss::NoChanges(left_out)) => {
                    let id = gang.id;
                    self.engine.tell(move |state| reactor::on_all_saved(&mut state.core, id)).await;
                    return self.all_saved_but(id, left_out).await;
                }
                Ok(left_out) => {
                    self.all_saved_but(gang.id, left_out).await?;
                    sleep(REST).await;
                    (tries, failures) = (Tries::new(), 0);
                }
                Err(Miss::Failed(why)) => {
                    failures += 1;
                    if failures > FAILURES_UNTOLD {
                        self.cannot_save(gang.id, &why).await?;
                    }
                    // A failure such as a full disk comes only after the nodes have read all their files.
                    sleep(REST.max(took * 2) * failures.min(5) / 2).await;
                }
                Err(Miss::Busy(file, wait)) => {
                    if let Some(file) = file.filter(|_| is_overdue) {
                        let why = format!(
                            "files such as {file} change all the time; write those under $TMPDIR"
                        );
                        self.cannot_save(gang.id, &why).await?;
                    }
                    // At random, so as not to fall into step with the job.
                    let usual = Duration::from_millis(fastrand::u64(500..1000));
                    let wait = if is_overdue { usual } else { wait.clamp(LEAST_WAIT, usual) };
                    sleep(
                        wait.max(if has_uploaded { usual } else { took * REST_FACTOR }).min(REST),
                    )
                    .await;
                }
            }
        }
    }

    async fn cannot_save(&self, id: AttemptId, why: &str) -> Result<(), Status> {
        let trouble =
            format!("no save point can be made, so a lost node would cost its work: {why}");
        self.set_trouble(id, Some(trouble)).await
    }

    async fn all_saved_but(&self, id: AttemptId, left_out: Option<String>) -> Result<(), Status> {
        let trouble = |files| {
            format!(
                "save points leave out {files}, so a retry would start without them; what is under \
                 $RANQ_OUTPUT is always saved"
            )
        };
        self.set_trouble(id, left_out.map(trouble)).await
    }

    async fn set_trouble(&self, id: AttemptId, trouble: Option<String>) -> Result<(), Status> {
        let set = move |state: &mut State| {
            reactor::on_save_trouble(&mut state.core, id, trouble);
            Ok(())
        };
        self.engine.call(set).await
    }

    /// Frees all but the task's last save point. Returns false if a reader still needs the others.
    async fn tidy(&self, id: TaskId, owner: &Owner) -> Result<bool, Status> {
        // These come first, so that a scheduler which has lost the lead lists none of its successor's.
        let claims = self.data.claims.of_save_points(owner, id.index).await.map_err(disk_failed)?;
        let kept = self.engine.ask(move |state| match state.job(id.job) {
            Err(removed) if removed.code() == Code::NotFound => Ok(None),
            job => Ok(state.task(&*job?, id.index)?.save_point.as_ref().map(|it| it.claim.clone())),
        });
        let kept = kept.await?;
        let unused =
            Vec::from_iter(claims.into_iter().filter(|claim| Some(claim) != kept.as_ref()));
        let is_read =
            self.save_points.is_downloaded(id.job) || self.data.is_backup_running().await?;
        for claim in unused.iter().filter(|_| !is_read) {
            self.data.free(&owner.for_save_point(id.index, claim)).await.map_err(disk_failed)?;
        }
        Ok(unused.is_empty() || !is_read)
    }
}
