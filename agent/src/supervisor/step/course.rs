//! Decides from its tasks' ends whether a step must stop, who is to blame, and its exit code.

use super::{MpiState, TaskEnd};

#[derive(Default)]
pub struct Course {
    pub kills_on_failure: bool,
    /// Some task has called MPI_Init.
    pub is_mpi: bool,
    pub is_at_fence: bool,
    /// Ends from now on are our own doing.
    pub is_stopping: bool,
    ended: u32,
    highest_code: i32,
    /// In order. The first need not be the cause, since MPIs abort when they lose a peer.
    aborts: Vec<TaskEnd>,
    /// Those that have aborted have had time to exit.
    pub has_settled: bool,
    first_failure: Option<TaskEnd>,
    /// The first to end without MPI_Finalize; and of those, the first that failed or never joined.
    first_unfinished: Option<TaskEnd>,
    first_crashed: Option<TaskEnd>,
}

impl Course {
    pub fn task_ended(&mut self, end: TaskEnd) {
        self.ended += 1;
        self.is_stopping |= end.was_stopped;
        self.highest_code = self.highest_code.max(end.exit.code);
        let has_failed = end.exit.code != 0 || self.abort_of(&end).is_some();
        let is_unfinished = end.mpi() != MpiState::Finalized;
        for (first, applies) in [
            (&mut self.first_failure, has_failed),
            (&mut self.first_unfinished, is_unfinished),
            (
                &mut self.first_crashed,
                (has_failed && is_unfinished) || end.mpi() == MpiState::Outside,
            ),
        ] {
            if applies && !self.is_stopping {
                first.get_or_insert_with(|| end.clone());
            }
        }
    }

    pub fn task_aborted(&mut self, abort: TaskEnd) {
        self.aborts.extend((!self.is_stopping).then_some(abort));
    }

    fn abort_of(&self, end: &TaskEnd) -> Option<&TaskEnd> {
        self.aborts.iter().find(|abort| abort.rank == end.rank)
    }

    pub fn ended(&self) -> u32 {
        self.ended
    }

    /// The task without which the others would wait for ever.
    fn broke_mpi(&self) -> Option<&TaskEnd> {
        let crashed = self.first_crashed.as_ref().filter(|_| self.is_mpi);
        let is_awaited = self.first_unfinished.as_ref().filter(|_| self.is_at_fence);
        let lingers = self.aborts.first().filter(|_| self.has_settled);
        crashed.or(is_awaited).or(lingers).map(|end| self.abort_of(end).unwrap_or(end))
    }

    pub fn must_stop(&self) -> bool {
        self.broke_mpi().is_some() || (self.kills_on_failure && self.first_failure.is_some())
    }

    /// With what it did.
    pub fn culprit(&self) -> Option<(&TaskEnd, String)> {
        let end = self.broke_mpi().or(self.first_failure.as_ref())?;
        let what = match end.exit.code {
            _ if self.abort_of(end).is_some() => end.describe_abort(),
            0 if end.mpi() == MpiState::Outside => {
                "exited without calling MPI_Init, as others did".into()
            }
            0 => "exited without calling MPI_Finalize".into(),
            _ => end.exit.to_string(),
        };
        Some((end, what))
    }

    pub fn exit_code(&self) -> u8 {
        self.broke_mpi().map_or(self.highest_code, |end| end.exit.code.max(1)) as u8
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use ranq_proto::v1::Exit;

    fn end(rank: u32, code: i32, has_finalized: bool) -> TaskEnd {
        let mpi = if has_finalized { MpiState::Finalized } else { MpiState::Joined };
        TaskEnd { rank, exit: Exit::with_code(code), mpi: mpi.into(), was_stopped: false }
    }

    #[test]
    fn a_failure_stops_the_others_only_once_they_turn_out_to_need_it() {
        let mut course = Course::default();
        course.task_ended(end(2, 7, false));
        assert!(!course.must_stop());
        course.is_mpi = true;
        assert!(course.must_stop());
        course.is_stopping = true;
        course.task_ended(end(0, 143, false));
        assert_eq!((course.exit_code(), course.culprit().unwrap().0.rank), (7, 2));
    }

    #[test]
    fn the_first_to_go_is_to_blame_and_not_the_first_to_abort() {
        let after_abort = |ends: &[TaskEnd]| {
            let mut course = Course { is_mpi: true, ..Course::default() };
            course.task_aborted(end(1, 9, false));
            assert!(!course.must_stop());
            ends.iter().for_each(|end| course.task_ended(end.clone()));
            course.has_settled = true;
            (course.exit_code(), course.culprit().unwrap().1)
        };
        let aborted = (9, "called MPI_Abort with code 9".into());
        assert_eq!(
            after_abort(&[end(2, 7, false), end(1, 9, false)]),
            (7, "exited with code 7".into())
        );
        assert_eq!(after_abort(&[end(1, 137, false), end(2, 7, false)]), aborted);
        assert_eq!(after_abort(&[]), aborted);
    }

    #[test]
    fn ranks_may_leave_one_by_one_unless_another_waits_for_them() {
        let mut course = Course { is_mpi: true, ..Course::default() };
        course.task_ended(end(0, 3, true));
        course.task_ended(end(1, 0, false));
        assert_eq!((course.must_stop(), course.exit_code()), (false, 3));
        course.is_at_fence = true;
        assert_eq!((course.must_stop(), course.exit_code()), (true, 1));
    }
}
