//! `ranq usage`.

use crate::{
    Client,
    terminal::{Format, warn},
    when,
};
use anyhow::Result;
use jiff::{Timestamp, civil::Date, tz::TimeZone};
use ranq_proto::v1::GetUsageRequest;
use ranq_spec::Duration;

#[derive(clap::Args)]
pub struct Usage {
    /// In whole days of UTC, from the one that was this long ago
    #[arg(long, value_name = "TIME", default_value = "30d", conflicts_with_all = ["month", "from", "until"])]
    since: Duration,
    /// A calendar month in UTC, such as 2026-11, or `last` or `this`
    #[arg(long, value_parser = month, conflicts_with_all = ["from", "until"])]
    month: Option<Date>,
    /// The first day that counts, such as 2026-11-01 [default: the oldest, with --until]
    #[arg(long, value_name = "DATE", value_parser = day)]
    from: Option<Date>,
    /// The last day that counts [default: today]
    #[arg(long, value_name = "DATE", value_parser = day)]
    until: Option<Date>,
    /// Instead, what every user holds and waits for at this moment
    #[arg(long, conflicts_with_all = ["since", "month", "from", "until"])]
    now: bool,
    #[command(flatten)]
    format: Format,
}

fn date_of(time: Timestamp) -> Date {
    time.to_zoned_datetime(TimeZone::UTC).date()
}

/// Returns its first day.
fn month(text: &str) -> Result<Date, String> {
    let this = date_of(Timestamp::now()).first_of_month();
    let first = match text {
        "this" => Some(this),
        "last" => this.yesterday().ok().map(Date::first_of_month),
        _ => day(&format!("{text}-01")).ok(),
    };
    first.ok_or_else(|| "write it like 2026-11, or `last` or `this`".into())
}

/// jiff would pass over a time of day, which the books do not have.
fn day(text: &str) -> Result<Date, String> {
    let date = text.parse().ok().filter(|date: &Date| date.to_string() == text);
    date.ok_or_else(|| "write a date, like 2026-11-30".into())
}

fn start_of(day: Date) -> Result<prost_types::Timestamp> {
    Ok(when::to_wire(day.to_zoned_datetime(TimeZone::UTC)?.timestamp()))
}

impl Usage {
    pub async fn execute(self, client: &Client) -> Result<()> {
        if self.now {
            return current_use(client, self.format).await;
        }
        let (first, last) =
            (self.month.or(self.from), self.month.map(Date::last_of_month).or(self.until));
        if let Some((first, last)) = first.zip(last).filter(|(first, last)| first > last) {
            Err(crate::Usage(format!("--from {first} is after --until {last}; swap them")))?;
        }
        let request = GetUsageRequest {
            since_ms: if last.is_some() { u64::MAX } else { self.since.millis() },
            now: false,
            first_day: first.map(start_of).transpose()?,
            last_day: last.map(start_of).transpose()?,
        };
        let answer = client.connection.cluster().get_usage(request).await?.into_inner();
        let oldest = answer.kept_from.and_then(|time| Timestamp::from_second(time.seconds).ok());
        if let Some((asked, oldest)) = first.or(last).zip(oldest.map(date_of))
            && asked < oldest
        {
            warn(&format!("the use before {oldest} is no longer kept, and is left out"));
        }
        self.format.list(&answer.usage, "POOL USER GPU-HOURS CPU-HOURS NODE-HOURS", |used| {
            let hours = [used.gpu_hours, used.cpu_hours, used.node_hours]
                .map(|hours| format!("{hours:.2}"));
            [used.pool.clone(), used.user.clone().unwrap_or("(idle)".into())]
                .into_iter()
                .chain(hours)
                .collect()
        })
    }
}

async fn current_use(client: &Client, format: Format) -> Result<()> {
    let request = GetUsageRequest { now: true, ..Default::default() };
    let current = client.connection.cluster().get_usage(request).await?.into_inner().current;
    format.list(&current, "POOL USER GPUS GPUS-QUEUED CPUS TASKS TASKS-QUEUED", |it| {
        let counts =
            [it.gpus_held, it.gpus_queued, it.cpus_held, it.tasks_running, it.tasks_queued];
        [it.pool.clone(), it.user.clone()]
            .into_iter()
            .chain(counts.map(|it| it.to_string()))
            .collect()
    })
}
