//! The two ways in which the core says no.

/// A change that the state rules out. It is a bug of ranq's, and never the caller's fault.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("refused an impossible change, which is a bug in ranq: {0}")]
pub struct Impossible(pub String);

pub type Checked<T = ()> = Result<T, Impossible>;

/// Why a request was turned down, in words for the one who made it.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error("{0}")]
    Unknown(String),
    #[error("{0}")]
    Forbidden(String),
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Invalid(String),
    /// It may pass once something else has changed.
    #[error("{0}")]
    NotNow(String),
    /// It may pass on a new connection.
    #[error("{0}")]
    Reconnect(String),
    #[error(transparent)]
    Impossible(#[from] Impossible),
}

impl Refusal {
    pub fn not_ended(id: super::JobId, way_out: &str) -> Self {
        Self::NotNow(format!("job {id} has not ended; {way_out}"))
    }

    pub fn no_job(id: super::JobId) -> Self {
        Self::NotFound(format!("there is no job {id}; `ranq jobs` lists them"))
    }
}
