//! The three ways in which one job has many tasks.

use crate::{Invalid, Job, Mount, Pattern, StoragePath, SweepMode};

/// The mount in which `each_file` finds its files.
pub const FILES_MOUNT: &str = "files";

impl Job {
    pub fn has_many_tasks(&self) -> bool {
        self.array.is_some() || !self.sweep.is_empty() || self.each_file.is_some()
    }

    /// For `each_file` it is known only once the files are listed.
    pub fn task_count(&self) -> Option<u32> {
        match &self.array {
            Some(array) => Some(array.count()),
            None if self.each_file.is_some() => None,
            None if self.sweep.is_empty() => Some(1),
            None => Some(self.sweep_size()),
        }
    }

    pub fn task_index_at(&self, position: u32) -> u32 {
        self.array.as_ref().and_then(|array| array.index_at(position)).unwrap_or(position)
    }

    /// The reverse of `task_index_at`, for an index that the job has.
    pub fn task_position_of(&self, index: u32) -> u32 {
        self.array.as_ref().and_then(|array| array.position_of(index)).unwrap_or(index)
    }

    pub fn most_at_once(&self) -> Option<u32> {
        self.parallel.or(self.array.as_ref().and_then(|array| array.parallel))
    }

    /// The folder to list for `each_file`, and which of its files count.
    pub fn files_wanted(&self) -> Option<Result<(StoragePath, Option<Pattern>), String>> {
        let parse = |text: &String| {
            let pattern = Pattern::parse(text)?;
            let folder: StoragePath =
                pattern.as_ref().map_or(text, |pattern| &pattern.fixed).parse()?;
            folder.check_mountable().map(|()| (folder, pattern))
        };
        self.each_file.as_ref().map(parse)
    }

    pub fn files_mount(&self) -> Option<Mount> {
        Some(Mount { place: self.files_wanted()?.ok()?.0, read_only: true })
    }

    pub(crate) fn check_tasks(&self) -> Result<(), Invalid> {
        self.check_sweep().map_err(|why| Invalid::new("sweep", why))?;
        self.files_wanted()
            .transpose()
            .map_err(|why| Invalid::new("each_file", format!("is wrong: {why}")))?;
        let (is_random, has_sweep) =
            (self.sweep_mode == Some(SweepMode::Random), !self.sweep.is_empty());
        let has_files_mount = self.mounts.keys().any(|name| name.eq_ignore_ascii_case(FILES_MOUNT));
        let rules = [
            (
                self.array.is_some() && has_sweep,
                "sweep",
                "cannot be used with `array`; `parallel` limits how many run at once",
            ),
            (
                self.each_file.is_some() && (self.array.is_some() || has_sweep),
                "each_file",
                "cannot be used with `array` or `sweep`",
            ),
            (
                self.each_file.is_some() && has_files_mount,
                "mounts",
                "has `files`, which `each_file` sets; rename it",
            ),
            (self.sweep_mode.is_some() && !has_sweep, "sweep_mode", "needs a `sweep`"),
            (
                is_random && self.sweep_samples.unwrap_or(0) == 0,
                "sweep_mode",
                "is random, so say how many tasks in `sweep_samples`",
            ),
            (
                !is_random && self.sweep_samples.is_some(),
                "sweep_samples",
                "needs `sweep_mode: random`",
            ),
            (!is_random && self.sweep_seed.is_some(), "sweep_seed", "needs `sweep_mode: random`"),
            (
                self.parallel.is_some()
                    && self.array.as_ref().is_some_and(|array| array.parallel.is_some()),
                "parallel",
                "cannot be used with `%` in `array`; keep one",
            ),
            (self.parallel == Some(0), "parallel", "must be at least 1"),
            (
                self.parallel.is_some() && !self.has_many_tasks(),
                "parallel",
                "needs `array`, `sweep` or `each_file`",
            ),
        ];
        rules
            .into_iter()
            .find(|(broken, ..)| *broken)
            .map_or(Ok(()), |(_, field, why)| Err(Invalid::new(field, why)))
    }
}
