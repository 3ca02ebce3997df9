//! Where a cluster's state is kept.

use crate::store::{Postgres, Server, Sqlite, Store};
use anyhow::Result;
use std::path::{Path, PathBuf};

#[derive(clap::Args, Clone)]
pub struct Location {
    /// This scheduler's own folder; the first start writes DIR/admin.yaml
    #[arg(long, value_name = "DIR")]
    pub(crate) state: PathBuf,
    /// Keep the state in PostgreSQL, as postgres://USER@HOST/NAME [default: SQLite, in --state]
    #[arg(long, value_name = "URL")]
    database: Option<String>,
    /// Folder for logs and outputs, which all schedulers of one --database must share [default: --state]
    #[arg(long, value_name = "DIR")]
    files: Option<PathBuf>,
}

impl Location {
    /// Everything in one folder, as in a backup.
    pub(crate) fn within(folder: &Path) -> Self {
        Self { state: folder.into(), database: None, files: None }
    }

    /// Whether the flags can be understood. It touches no database.
    pub fn check(&self) -> Result<()> {
        self.server().map(drop)
    }

    pub(crate) fn server(&self) -> Result<Option<Server>> {
        self.database.as_deref().map(Server::from_url).transpose()
    }

    pub(crate) fn is_on_sqlite(&self) -> bool {
        self.database.is_none()
    }

    pub(crate) fn open_to_read(&self) -> Result<Box<dyn Store>> {
        Ok(match self.server()? {
            Some(server) => Box::new(Postgres::connect_to_read(&server)?),
            None => Box::new(Sqlite::open_to_read(&self.sqlite())?),
        })
    }

    pub(crate) fn is_one_folder(&self) -> bool {
        self.database.is_none() && self.files.is_none()
    }

    pub(crate) fn files(&self) -> &Path {
        self.files.as_ref().unwrap_or(&self.state)
    }

    pub(crate) fn sqlite(&self) -> PathBuf {
        self.state.join("ranq.db")
    }

    pub(crate) fn admin_profile(&self) -> PathBuf {
        self.state.join("admin.yaml")
    }

    pub(crate) fn ca_certificate(&self) -> PathBuf {
        self.state.join("ca.pem")
    }

    pub(crate) fn secrets_key(&self) -> PathBuf {
        self.files().join("secrets.key")
    }

    pub(crate) fn data(&self) -> PathBuf {
        self.files().join("data")
    }

    /// Holds the CA certificate of the cluster whose files these are.
    pub(crate) fn data_owner(&self) -> PathBuf {
        self.data().join("cluster.pem")
    }
}
