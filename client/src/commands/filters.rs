//! The filters of `jobs`, with which `cancel` and `rm` can pick jobs too.

use crate::{
    Client, Usage,
    terminal::{say, table, time_ago},
};
use anyhow::Result;
use ranq_proto::{
    count,
    v1::{JobState, ListJobsRequest},
    word,
};
use ranq_spec::{Duration, did_you_mean};
use std::io::{IsTerminal, Write};

/// Of the jobs that a command is about to touch, it lists this many.
const ROWS_SHOWN: usize = 50;

#[derive(clap::Args)]
#[group(id = "filters", multiple = true)]
#[command(next_help_heading = "Filters")]
pub struct Filters {
    /// Only jobs with exactly this name
    #[arg(long, value_parser = not_empty)]
    name: Option<String>,
    /// Only this user's; an admin may name anyone
    #[arg(long, value_parser = not_empty)]
    user: Option<String>,
    /// Only those that are queued, preparing, running, finishing, succeeded, failed or cancelled
    #[arg(long, value_name = "STATE,...", value_delimiter = ',', value_parser = state::<JobState>)]
    state: Vec<JobState>,
    /// Only this pool's
    #[arg(long, value_parser = not_empty)]
    pool: Option<String>,
    /// Only those that run or have run on this node
    #[arg(long, value_parser = not_empty)]
    node: Option<String>,
    /// Only those that had not yet ended this long ago, such as 2d
    #[arg(long, value_name = "TIME")]
    since: Option<Duration>,
}

/// A script's unset variable must not stand for every job.
fn not_empty(text: &str) -> Result<String, &'static str> {
    if text.is_empty() {
        Err("it is empty; give a name, or leave the flag out")
    } else {
        Ok(text.into())
    }
}

fn all_states<T: TryFrom<i32>>() -> impl Iterator<Item = T> {
    (1..).map_while(|number| T::try_from(number).ok())
}

/// One of the states of a job or of a node, by its word.
pub(super) fn state<T: TryFrom<i32> + serde::Serialize + Copy>(text: &str) -> Result<T, String> {
    all_states::<T>().find(|state| word(state).eq_ignore_ascii_case(text)).ok_or_else(|| {
        let words = Vec::from_iter(all_states::<T>().map(word));
        let hint = did_you_mean(text, words.iter().map(String::as_str));
        format!("it is not one of {}{hint}", words.join(", "))
    })
}

impl Filters {
    pub fn request(self) -> ListJobsRequest {
        ListJobsRequest {
            name: self.name.unwrap_or_default(),
            user: self.user.unwrap_or_default(),
            states: self.state.into_iter().map(Into::into).collect(),
            pool: self.pool.unwrap_or_default(),
            node: self.node.unwrap_or_default(),
            since: self.since.map(time_ago),
            ..ListJobsRequest::default()
        }
    }
}

// Jobs by their ids, or by filters. A doc comment would replace the command's help.
#[derive(clap::Args)]
pub struct Targets {
    #[arg(value_name = "JOB", required_unless_present = "filters", conflicts_with = "filters")]
    jobs: Vec<u64>,
    /// With filters: go ahead without asking
    #[arg(short, long)]
    yes: bool,
    #[command(flatten)]
    filters: Filters,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Verb {
    Cancel,
    Remove,
}

impl Targets {
    /// With filters, it lists the jobs that the verb applies to, and asks before it returns them.
    pub async fn ids(self, client: &Client, verb: Verb) -> Result<Vec<u64>> {
        if !self.jobs.is_empty() {
            return Ok(self.jobs);
        }
        let (wants_ended, mut request) = (verb == Verb::Remove, self.filters.request());
        let (verb, which) =
            if wants_ended { ("remove", "ended") } else { ("cancel", "unfinished") };
        let applies = |state: &JobState| {
            state.has_ended() == wants_ended
                && (request.states.is_empty() || request.states.contains(&(*state).into()))
        };
        request.states = all_states::<JobState>().filter(applies).map(Into::into).collect();
        let jobs = match request.states.is_empty() {
            true => Vec::new(),
            false => client.jobs_matching(request, usize::MAX).await?.0,
        };
        if jobs.is_empty() {
            say(&format!("no {which} job passes these filters"));
            return Ok(Vec::new());
        }
        let rows = table(super::jobs::HEADER, jobs.iter().take(ROWS_SHOWN).map(super::jobs::row));
        let more = jobs.len().checked_sub(ROWS_SHOWN).filter(|more| *more > 0);
        let more = more.map(|more| format!("\nand {more} older")).unwrap_or_default();
        let will = if self.yes { "will" } else { "would" };
        say(&format!("this {will} {verb} {}:\n{rows}{more}", count(jobs.len(), "job")));
        if !self.yes && !agrees()? {
            Err(Usage(format!("nothing was changed; add --yes to {verb} them")))?;
        }
        // The newest come first, so that a job is removed before the one that it read from.
        Ok(jobs.into_iter().map(|job| job.id).collect())
    }
}

/// Without a terminal there is no one to ask.
fn agrees() -> Result<bool> {
    let mut answer = String::new();
    if std::io::stdin().is_terminal() && std::io::stderr().is_terminal() {
        write!(std::io::stderr(), "Go ahead? [y/N] ")?;
        std::io::stdin().read_line(&mut answer)?;
    }
    Ok(["y", "yes"].contains(&&*answer.trim().to_lowercase()))
}
