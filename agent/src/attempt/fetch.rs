//! A job's `fetch`. The node's curl does it, as the job's account, since an image may have none.

use super::{contain::run_as_account, record::Record};
use crate::cause::Cause;
use crate::{account::RunAs, supervisor::WORK, tool};
use anyhow::anyhow;
use std::time::Duration;

const LIMIT: Duration = Duration::from_secs(6 * 3600);
const FLAGS: &str = "--disable --fail --silent --show-error --location --globoff --create-dirs \
    --proto =http,https --retry 3 --connect-timeout 30 --speed-limit 1 --speed-time 120";

pub async fn fetch(record: &Record, run_as: &RunAs, path: &str, url: &str) -> Result<(), Cause> {
    let mut curl = tool::command("curl");
    let work = record.job_dir().join(WORK);
    run_as_account(&mut curl, run_as, &work);
    curl.args(FLAGS.split_whitespace()).arg("--output").arg(work.join(path)).args(["--url", url]);
    let fetched = tool::run(curl, LIMIT).await;
    Ok(fetched
        .map(drop)
        .map_err(|failed| anyhow!("cannot fetch {path}: {}", failed.describe("curl".as_ref())))?)
}
