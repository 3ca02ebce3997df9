//! `dashboard`: brings the scheduler's web page to this machine's loopback, over gRPC. So a
//! browser needs no route to the scheduler, and no trust in its CA.

mod neighbours;
mod relay;
mod sign_in;

use crate::{
    Client,
    terminal::{print, remark, say},
};
use anyhow::{Context, Result, bail};
use ranq_proto::v1::GetPageRequest;
use relay::Relay;
use sign_in::{LINK_LIFE, SignIn};
use std::{env, net::Ipv4Addr, process::Stdio, sync::Arc, time::Instant};
use tokio::{net::TcpListener, process::Command};

#[derive(clap::Args)]
pub struct Dashboard {
    /// Start on this job's page
    job: Option<u64>,
    /// Only print the link
    #[arg(long)]
    no_open: bool,
}

impl Dashboard {
    pub async fn execute(self, client: Client) -> Result<()> {
        // A token that does not work is better told of here than in the browser.
        client.connection.dashboard().get_page(GetPageRequest::default()).await?;
        if let Some(job) = self.job {
            client.job(job).await?;
        }
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))
            .await
            .context("cannot listen on 127.0.0.1, where the browser is to find the page")?;
        let address = listener.local_addr()?;
        let relay = Arc::new(Relay {
            sign_in: SignIn::new(Instant::now())?,
            first_view: self.job.map(|job| format!("#/job?job={job}")).unwrap_or_default(),
            connection: client.connection,
            address,
        });
        let link = format!("http://{address}{}", relay.sign_in.link_path());
        print(&link)?;
        let minutes = LINK_LIFE.as_secs() / 60;
        remark(&format!("the link works once, within {minutes} minutes; Ctrl-C closes the page"));
        if !self.no_open {
            tokio::spawn(open_in_browser(link));
        }
        let unused = async {
            tokio::time::sleep(LINK_LIFE).await;
            relay.sign_in.is_unused().then_some(())
        };
        tokio::select! {
            served = relay.clone().serve(listener) => served.context("cannot serve the page"),
            Some(()) = unused => bail!("the link has expired unused; run `ranq dashboard` again"),
        }
    }
}

async fn open_in_browser(link: String) {
    let usual = if cfg!(target_os = "macos") { "open" } else { "xdg-open" };
    let program = env::var("BROWSER").ok().filter(|name| !name.is_empty()).unwrap_or(usual.into());
    let mut command = Command::new(&program);
    command.arg(link).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    // Ctrl-C must not close a browser that this has started.
    let why = match command.process_group(0).status().await {
        Ok(status) if status.success() => return,
        Ok(status) => status.to_string(),
        Err(error) => error.to_string(),
    };
    say(&format!("cannot start a browser with {program} ({why}); open the link yourself"));
}
