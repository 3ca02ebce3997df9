//! Shows how a pool's rollout or reboot goes, and waits for its end.

use crate::{
    Client,
    terminal::{print, say},
};
use anyhow::Result;
use ranq_proto::{
    printable,
    v1::{Pool, Rollout},
};
use std::time::Duration;

const LOOK_EVERY: Duration = Duration::from_millis(500);

#[derive(Clone, Copy)]
pub enum Work {
    Settings,
    Reboot,
}

impl Work {
    pub const ALL: [Self; 2] = [Self::Settings, Self::Reboot];

    pub fn of(self, pool: &Pool) -> Option<&Rollout> {
        match self {
            Self::Settings => pool.rollout.as_ref(),
            Self::Reboot => pool.reboot.as_ref(),
        }
    }

    fn noun(self) -> &'static str {
        match self {
            Self::Settings => "rollout",
            Self::Reboot => "reboot",
        }
    }

    /// No line if there is none, and two if it has stopped.
    pub fn lines(self, pool: &Pool) -> Vec<String> {
        let Some(rollout) = self.of(pool) else { return Vec::new() };
        let progress = format!("the {} in pool {} {}", self.noun(), pool.name, rollout.progress());
        let lines = [&progress, &rollout.way_out].into_iter().filter(|line| !line.is_empty());
        lines.map(|line| printable(line).replace('\n', " ")).collect()
    }

    /// Prints how it stands, and with `waits` each change until it ends. Returns the exit code.
    pub async fn follow(self, client: &Client, mut pool: Pool, waits: bool) -> Result<u8> {
        let mut shown = Vec::new();
        loop {
            let lines = self.lines(&pool);
            if lines != shown {
                lines.iter().try_for_each(|line| print(line))?;
            }
            match self.of(&pool) {
                Some(_) if !waits => return Ok(0),
                Some(rollout) if rollout.stopped => return Ok(1),
                Some(_) => shown = lines,
                None if shown.is_empty() => return Ok(0),
                None => {
                    print(&format!("the {} in pool {} has ended", self.noun(), pool.name))?;
                    return Ok(0);
                }
            }
            tokio::time::sleep(LOOK_EVERY).await;
            pool = client.retry_for_ever(async || client.pool(&pool.name).await).await?;
        }
    }
}

/// For the table of pools.
pub fn cell(pool: &Pool) -> Option<String> {
    let short = |work: Work| {
        let Rollout { stopped, nodes_done, nodes_total, .. } = work.of(pool)?;
        let stopped = if *stopped { " stopped at" } else { "" };
        Some(format!("{}{stopped} {nodes_done}/{nodes_total}", work.noun()))
    };
    Work::ALL.into_iter().filter_map(short).reduce(|first, second| format!("{first}, {second}"))
}

pub fn lines(pool: &Pool) -> impl Iterator<Item = String> {
    Work::ALL.into_iter().flat_map(|work| work.lines(pool))
}

pub fn explain_all(pools: &[Pool]) {
    pools.iter().flat_map(lines).for_each(|line| say(&line));
}
