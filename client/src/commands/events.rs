//! `events`: what has happened to jobs and nodes, and who did what.

use crate::{
    Client,
    terminal::{Format, print, print_json, print_json_line, say, time},
};
use anyhow::Result;
use ranq_proto::{
    printable,
    v1::{Event, ListEventsRequest, ListEventsResponse},
};

const USUAL_LINES: u32 = 50;

#[derive(clap::Args)]
pub struct Events {
    /// Keep printing them as they happen; with --json, one object a line
    #[arg(short, long)]
    follow: bool,
    /// Only those of this job
    #[arg(long, value_name = "N")]
    job: Option<u64>,
    /// Only those of this node, and of the jobs that failed on it
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// Only the calls that changed something or entered a job or node, each with its token
    #[arg(long)]
    audit: bool,
    /// The same, but only this user's
    #[arg(long, value_name = "USER")]
    by: Option<String>,
    /// All of this last stretch of time, such as 2h [default: the newest 50, or all in a JSON list]
    #[arg(long, value_name = "TIME")]
    since: Option<ranq_spec::Duration>,
    #[command(flatten)]
    format: Format,
}

impl Events {
    pub async fn execute(self, client: &Client) -> Result<()> {
        let is_list = self.format.json && !self.follow;
        let newest = self.since.is_none() && !is_list;
        let filter = ListEventsRequest {
            job: self.job,
            node: self.node.clone(),
            audit: self.audit,
            by: self.by.clone(),
            ..Default::default()
        };
        let mut request = ListEventsRequest {
            since_ms: self.since.map(ranq_spec::Duration::millis),
            limit: if newest { USUAL_LINES } else { 0 },
            newest,
            ..filter.clone()
        };
        let mut list = Vec::new();
        loop {
            let page = self.ask(client, &request).await?;
            if is_list {
                list.extend(page.events);
            } else {
                page.events.iter().try_for_each(|event| self.print(event))?;
            }
            if !self.follow && (newest || !page.has_more) {
                if page.has_more {
                    say(&format!("these are the newest {USUAL_LINES}; --since TIME shows more"));
                }
                return if is_list { print_json(&list) } else { Ok(()) };
            }
            // From here the cursor alone counts, so a restart makes no gap however long it takes.
            request =
                ListEventsRequest { after: page.next_after, wait: self.follow, ..filter.clone() };
        }
    }

    async fn ask(
        &self,
        client: &Client,
        request: &ListEventsRequest,
    ) -> Result<ListEventsResponse> {
        let ask = async || Ok(client.connection.cluster().list_events(request.clone()).await?);
        let page =
            if self.follow { client.retry_for_ever(ask).await } else { client.retry(ask).await };
        let page = page?.into_inner();
        if self.is_audit() && !page.knows_audit {
            Err(tonic::Status::unimplemented(""))?;
        }
        Ok(page)
    }

    fn is_audit(&self) -> bool {
        self.audit || self.by.is_some()
    }

    fn print(&self, event: &Event) -> Result<()> {
        if self.format.json {
            return print_json_line(event);
        }
        let via = match (&event.by_token, event.by_job) {
            (Some(token), _) if self.is_audit() => format!("  [token {}]", printable(token)),
            (_, Some(job)) if self.is_audit() => format!("  [from job {job}]"),
            _ => String::new(),
        };
        print(&format!("{}  {}{via}", time(event.happened_at), printable(&event.text)))
    }
}
