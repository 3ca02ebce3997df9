//! One try at a save point: takes a gang's nodes through the steps of `SaveStep`, and commits.

use super::{Services, patience::Patience};
use crate::{
    core::{
        model::{SavePoint, SessionId, Time},
        reactor,
    },
    data::{Owner, outputs},
    services::disk_failed,
};
use futures_util::future::join_all;
use ranq_proto::{
    random_hex,
    v1::{AttemptId, Blob, Collected, SaveAnswer, SaveQuestion, SaveStep, answer, question::Topic},
};
use std::time::{Duration, Instant};
use tonic::Status;

const LISTING_LIMIT: Duration = Duration::from_secs(120);
const LONGEST_WORDS: usize = 400;

/// An attempt whose ranks run, and whose nodes are all in reach.
pub struct Gang {
    pub id: AttemptId,
    pub owner: Owner,
    pub members: Vec<Member>,
}

pub struct Member {
    pub node: String,
    pub session: SessionId,
    /// Its manifest in the attempt's last save point.
    pub previous: Option<Blob>,
}

/// What the tries at one save point have in common.
pub struct Tries {
    pub began: Instant,
    pub patience: Patience,
    has_lost_files: bool,
    pub has_uploaded: bool,
}

impl Tries {
    pub fn new() -> Self {
        let patience = Patience::default();
        Self { began: Instant::now(), patience, has_lost_files: false, has_uploaded: false }
    }

    pub fn waited_ms(&self) -> u64 {
        self.began.elapsed().as_millis() as u64
    }
}

/// How a round ends without a new save point.
pub enum Miss {
    /// Holds what the nodes leave out, as `Ok` does.
    NoChanges(Option<String>),
    /// A file is being written: which one if that is known, and how long to wait at least.
    Busy(Option<String>, Duration),
    Failed(String),
}

impl From<Status> for Miss {
    fn from(status: Status) -> Self {
        Self::Failed(status.message().into())
    }
}

fn on_node(words: &str, member: &Member) -> Option<String> {
    let words = &words[..words.floor_char_boundary(LONGEST_WORDS)];
    (!words.is_empty()).then(|| format!("{words} on {}", member.node))
}

impl Services {
    /// Returns the working files that it leaves out, if there are any.
    pub(super) async fn try_to_save(
        &self,
        gang: &Gang,
        tries: &mut Tries,
    ) -> Result<Option<String>, Miss> {
        let question = SaveQuestion {
            attempt: Some(gang.id),
            round: fastrand::u64(..),
            has_lost_files: tries.has_lost_files,
            ..SaveQuestion::default()
        };
        let listed = self.ask_gang(gang, &question, SaveStep::List).await?;
        let (taken_at, answers) = (self.clock.now(), || listed.iter().zip(&gang.members));
        let left_out = answers().find_map(|(it, member)| on_node(&it.left_out, member));
        if !listed.iter().any(|it| it.has_changes) {
            return Err(Miss::NoChanges(left_out));
        }
        let least = |of: fn(&SaveAnswer) -> u64| listed.iter().map(of).min().unwrap_or(0);
        let quiet = [least(|it| it.quiet_ms), least(|it| it.major_quiet_ms)];
        let bytes = listed.iter().map(|it| it.unsaved_bytes).fold(0, u64::saturating_add);
        if let more_ms @ 1.. = tries.patience.more_ms(tries.waited_ms(), quiet, bytes) {
            let busiest = answers().min_by_key(|(it, _)| it.quiet_ms);
            let file = busiest.and_then(|(it, member)| on_node(&it.last_changed, member));
            return Err(Miss::Busy(file, Duration::from_millis(more_ms)));
        }
        let _turn = self.save_points.uploads.acquire().await;
        self.ask_gang(gang, &question, SaveStep::Confirm).await?;
        tries.has_uploaded = true;
        let sent = self.ask_gang(gang, &question, SaveStep::Upload).await?;
        let nodes = sent.into_iter().map(|it| it.collected.unwrap_or_default()).collect();
        tries.has_lost_files = !self.commit(gang, taken_at, nodes).await?;
        match tries.has_lost_files {
            true => Err(Miss::Failed("the scheduler lacks files that the nodes have sent".into())),
            false => Ok(left_out),
        }
    }

    async fn ask_gang(
        &self,
        gang: &Gang,
        question: &SaveQuestion,
        step: SaveStep,
    ) -> Result<Vec<SaveAnswer>, Miss> {
        let for_node = |Member { session, previous, .. }: &Member| {
            let (step, previous) = (step.into(), previous.clone());
            (*session, Topic::Save(SaveQuestion { step, previous, ..question.clone() }))
        };
        let questions = Vec::from_iter(gang.members.iter().map(for_node));
        let asked = self.engine.call(|state| {
            Ok(Vec::from_iter(questions.into_iter().map(|(to, topic)| state.links.ask(to, topic))))
        });
        let limit = if step == SaveStep::Upload { Duration::MAX } else { LISTING_LIMIT };
        let answers = join_all(asked.await?.into_iter().map(|it| tokio::time::timeout(limit, it)));
        let read = |(answer, member): (_, &Member)| match answer {
            Ok(Ok(answer::Result::Save(answer))) if answer.is_outdated => {
                Err(Miss::Busy(on_node(&answer.last_changed, member), Duration::ZERO))
            }
            Ok(Ok(answer::Result::Save(answer))) => Ok(*answer),
            Ok(Ok(answer::Result::Error(why))) => {
                let why = &why[..why.floor_char_boundary(LONGEST_WORDS)];
                Err(Miss::Failed(format!("node {}: {why}", member.node)))
            }
            Ok(_) => Err(Miss::Busy(None, Duration::ZERO)),
            Err(_) => Err(Miss::Failed(format!("node {} cannot list its files", member.node))),
        };
        answers.await.into_iter().zip(&gang.members).map(read).collect()
    }

    /// Returns false if a blob is not here.
    async fn commit(
        &self,
        gang: &Gang,
        taken_at: Time,
        nodes: Vec<Collected>,
    ) -> Result<bool, Status> {
        let (task, claim) = (gang.id.into(), random_hex(8)?);
        let files = self.manifests(&gang.owner.user, nodes.iter().enumerate().collect()).await?;
        let needed = tokio::task::spawn_blocking(|| outputs::blobs_in_use(files));
        let mut blobs = needed.await.map_err(std::io::Error::from)?;
        blobs.extend(nodes.iter().filter_map(|node| node.manifest.clone()));
        let claimant = gang.owner.for_save_point(gang.id.task, &claim);
        self.data.claims.add(&claimant, &blobs).await.map_err(disk_failed)?;
        if !self
            .data
            .blobs
            .reader(&claimant.user)
            .missing(blobs)
            .await
            .map_err(disk_failed)?
            .is_empty()
        {
            return Ok(false);
        }
        let point = SavePoint { attempt: gang.id.number, taken_at, nodes, claim };
        self.engine
            .call(move |state| Ok(reactor::on_save_point(&mut state.core, task, point)?))
            .await?;
        Ok(true)
    }
}
