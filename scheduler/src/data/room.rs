//! Decides whether the disk has room for a log or an upload.
//!
//! The last free bytes are the database's *reserve*. Above them lies a *margin* for small jobs,
//! in which a job and a user may each take only a part of what is left. So the margin never runs
//! out for a newcomer, even though a restart forgets who has taken what.

use super::{
    Owner,
    disk::{BLOCK_BYTES, Disk},
    lock,
};
use crate::core::{model::JobId, view::wait::NO_ROOM};
use ranq_monitor::Sheet;
use std::{
    collections::HashMap,
    io,
    path::PathBuf,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

/// What is left of the margin is divided by these, to give the most that one may hold of it.
const JOB_DIVISOR: u64 = 8;
const USER_DIVISOR: u64 = 2;
const RESERVED_INODES: u64 = 512;
const MOST_MARGIN_INODES: u64 = 1 << 16;
/// A node that still waits has asked again by then.
const WAIT_REMEMBERED: Duration = Duration::from_secs(8);

#[derive(Clone)]
pub struct Room {
    path: Arc<PathBuf>,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    /// Granted to writes that the file system may not show yet.
    in_flight: u64,
    /// What each has taken of the margin since that was last whole.
    users: HashMap<String, u64>,
    jobs: HashMap<JobId, u64>,
    last_refused: HashMap<JobId, Instant>,
}

/// Keeps its bytes from other writers. Drop it once they are written.
pub struct Grant {
    state: Arc<Mutex<State>>,
    bytes: u64,
}

impl Drop for Grant {
    fn drop(&mut self) {
        lock(&self.state).in_flight -= self.bytes;
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fit {
    AboveMargin,
    InMargin,
}

impl Room {
    pub(super) fn new(path: PathBuf) -> Self {
        Self { path: path.into(), state: Arc::default() }
    }

    /// Blocks while it asks the file system.
    pub(super) fn take(&self, owner: &Owner, bytes: u64) -> io::Result<Grant> {
        if bytes > 0 {
            let disk = Disk::holding(&self.path)?;
            lock(&self.state).take(disk, owner, bytes)?;
        }
        Ok(Grant { state: self.state.clone(), bytes })
    }

    /// Refuses an upload that cannot fit whole, before it fills the disk for everyone else.
    pub async fn check(&self, owner: &Owner, bytes: u64) -> io::Result<()> {
        if bytes > 0 {
            let disk = self.disk().await?;
            lock(&self.state).admit(disk, owner, bytes)?;
        }
        Ok(())
    }

    /// Whether only small jobs can still write.
    pub async fn is_short(&self) -> io::Result<bool> {
        self.disk().await.map(|disk| disk.free < disk.reserve() + disk.margin())
    }

    /// Whether a write of the job was refused a moment ago. Its other nodes' may have passed since.
    pub fn holds_up(&self, job: JobId) -> bool {
        lock(&self.state).last_refused.get(&job).is_some_and(is_recent)
    }

    /// Gives the user back what a removed job had taken of the margin. The files that it sent were
    /// taken before it had an id, so they show only in what is `freed`.
    pub(super) fn forget(&self, owner: &Owner, freed: u64) {
        let mut state = lock(&self.state);
        let taken = owner.job.and_then(|job| state.jobs.remove(&job)).unwrap_or(0);
        if let Some(held) = state.users.get_mut(&owner.user) {
            *held = held.saturating_sub(taken.max(freed));
        }
        state.last_refused.retain(|&job, _| Some(job) != owner.job);
    }

    pub(super) fn give_back(&self, owner: &Owner, freed: u64) {
        let State { users, jobs, .. } = &mut *lock(&self.state);
        let of_job = owner.job.and_then(|job| jobs.get_mut(&job));
        for held in users.get_mut(&owner.user).into_iter().chain(of_job) {
            *held = held.saturating_sub(freed);
        }
    }

    pub async fn describe(&self, sheet: &mut Sheet) {
        if let Some(disk) = self.disk().await.ok().filter(|disk| disk.size < u64::MAX) {
            let mut add = |name, help, bytes: u64| sheet.add(name, help, &[], bytes as f64);
            add("ranq_scheduler_disk_size_bytes", "The disk for logs and files.", disk.size);
            add("ranq_scheduler_disk_free_bytes", "What is free of that disk.", disk.free);
            add(
                "ranq_scheduler_disk_reserved_bytes",
                "The free bytes at which large logs and uploads stop.",
                disk.reserve() + disk.margin(),
            );
        }
        let waiting = lock(&self.state).last_refused.values().filter(|at| is_recent(at)).count();
        let help = "Jobs whose logs or files wait for room on the scheduler's disk.";
        sheet.add("ranq_jobs_waiting_for_disk", help, &[], waiting as f64);
    }

    async fn disk(&self) -> io::Result<Disk> {
        let path = self.path.clone();
        tokio::task::spawn_blocking(move || Disk::holding(&path)).await?
    }
}

fn is_recent(at: &Instant) -> bool {
    at.elapsed() < WAIT_REMEMBERED
}

impl State {
    fn fit(&self, disk: Disk, owner: &Owner, bytes: u64) -> Option<Fit> {
        let left = disk.free.saturating_sub(disk.reserve() + self.in_flight);
        let inodes_left = disk.free_inodes.saturating_sub(RESERVED_INODES);
        let left = if inodes_left < (disk.inodes / 10).min(MOST_MARGIN_INODES) {
            // Every new file costs a block or more, so this keeps a flood of small ones in bounds.
            left.min(inodes_left * BLOCK_BYTES).checked_sub(bytes)?
        } else if left.checked_sub(bytes)? >= disk.margin() {
            return Some(Fit::AboveMargin);
        } else {
            left - bytes
        };
        let is_within = |held: Option<&u64>, divisor| held.unwrap_or(&0) + bytes <= left / divisor;
        let is_small = is_within(self.users.get(&owner.user), USER_DIVISOR)
            && owner.job.is_none_or(|job| is_within(self.jobs.get(&job), JOB_DIVISOR));
        is_small.then_some(Fit::InMargin)
    }

    fn admit(&mut self, disk: Disk, owner: &Owner, bytes: u64) -> io::Result<Fit> {
        self.fit(disk, owner, bytes).ok_or_else(|| {
            if let Some(job) = owner.job
                && self.last_refused.insert(job, Instant::now()).is_none_or(|at| !is_recent(&at))
            {
                tracing::warn!("job {job} of {} waits: {NO_ROOM}", owner.user);
                self.last_refused.retain(|_, at| is_recent(at));
            }
            io::ErrorKind::StorageFull.into()
        })
    }

    fn take(&mut self, disk: Disk, owner: &Owner, bytes: u64) -> io::Result<()> {
        match self.admit(disk, owner, bytes)? {
            Fit::AboveMargin => (self.users, self.jobs) = Default::default(),
            Fit::InMargin => {
                *self.users.entry(owner.user.clone()).or_default() += bytes;
                if let Some(job) = owner.job {
                    *self.jobs.entry(job).or_default() += bytes;
                }
            }
        }
        self.in_flight += bytes;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::{super::disk::MIB, *};

    fn disk(size: u64) -> Disk {
        Disk { size, free: size, inodes: 1 << 20, free_inodes: 1 << 20 }
    }

    fn owner(user: &str, job: u64) -> Owner {
        Owner { user: user.into(), job: Some(JobId(job)), claim_key: None }
    }

    /// Writes files of one size until one is refused, and returns their bytes.
    fn flood(state: &mut State, disk: &mut Disk, owner: &Owner, file_bytes: u64) -> u64 {
        let before = disk.free;
        while state.take(*disk, owner, file_bytes).is_ok() {
            state.in_flight -= file_bytes;
            (disk.free, disk.free_inodes) = (disk.free - file_bytes, disk.free_inodes - 1);
        }
        before - disk.free
    }

    #[test]
    fn a_job_leaves_room_for_its_user_and_a_user_for_the_others() {
        for size in [200 * MIB, 100_000 * MIB] {
            let (mut state, mut disk) = (State::default(), disk(size));
            assert!(flood(&mut state, &mut disk, &owner("ada", 1), MIB) > size / 10 * 8);
            assert_eq!(state.fit(disk, &owner("ada", 2), MIB), Some(Fit::InMargin));
            (2..100).for_each(|job| _ = flood(&mut state, &mut disk, &owner("ada", job), MIB));
            assert_eq!(state.fit(disk, &owner("ada", 100), MIB), None);
            assert_eq!(state.fit(disk, &owner("bob", 101), MIB), Some(Fit::InMargin));
        }
    }

    #[test]
    fn no_number_of_users_or_restarts_reaches_the_reserve() {
        let mut disk = disk(200 * MIB);
        for job in 1..1000 {
            flood(&mut State::default(), &mut disk, &owner("ada", job), BLOCK_BYTES);
        }
        assert!(disk.free >= disk.reserve());
    }

    #[test]
    fn removing_a_job_gives_back_the_margin_that_its_sent_files_took() {
        let (room, mut disk) = (Room::new(PathBuf::new()), disk(200 * MIB));
        flood(&mut lock(&room.state), &mut disk, &owner("bob", 1), MIB);
        let sender = Owner::user("ada".into());
        let sent = flood(&mut lock(&room.state), &mut disk, &sender, MIB);
        room.forget(&owner("ada", 2), sent);
        disk.free += sent;
        assert_eq!(lock(&room.state).fit(disk, &sender, sent), Some(Fit::InMargin));
    }

    #[test]
    fn writes_that_are_under_way_count() {
        let (mut state, disk) = (State::default(), disk(200 * MIB));
        state.take(disk, &owner("ada", 1), 100 * MIB).unwrap();
        assert_eq!(state.fit(disk, &owner("bob", 2), 100 * MIB), None);
    }

    #[test]
    fn a_flood_of_small_files_leaves_inodes() {
        let mut disk = Disk { inodes: 10_000, free_inodes: 10_000, ..disk(100_000 * MIB) };
        let mut state = State::default();
        flood(&mut state, &mut disk, &owner("ada", 1), BLOCK_BYTES);
        assert!(disk.free_inodes > RESERVED_INODES);
        assert_eq!(state.fit(disk, &owner("bob", 2), 10 * BLOCK_BYTES), Some(Fit::InMargin));
    }
}
