//! Runs a job on the cluster that `ranq` would use, prints its log, and fetches its outputs.

use ranq_client::{Cluster, JobState};
use std::error::Error;

const JOB_FILE: &str = "
name: from-rust
command: |
  echo hello from $RANQ_NODE
  echo 42 > $RANQ_OUTPUT/answer.txt
";

pub fn main() -> Result<(), Box<dyn Error>> {
    let cluster = Cluster::from_profile()?;
    let id = cluster.submit(JOB_FILE, ".")?;
    let job = cluster.wait(id)?;
    print!("{}", String::from_utf8_lossy(&cluster.log(id, 0, 0)?.stdout));
    if job.state != JobState::Succeeded {
        return Err(format!("job {id} did not succeed: {}", job.reason).into());
    }
    Ok(cluster.fetch_outputs(id, format!("ranq-out/{id}"))?)
}
