use crate::terminal::print_json;
use anyhow::Result;

#[derive(clap::Args)]
pub struct Schema {
    /// The kind of file
    kind: Kind,
}

#[derive(Clone, clap::ValueEnum)]
enum Kind {
    Job,
    Pool,
}

impl Schema {
    pub fn print(self) -> Result<()> {
        print_json(&match self.kind {
            Kind::Job => ranq_spec::job_schema(),
            Kind::Pool => ranq_spec::pool_schema(),
        })
    }
}
