//! The `ranq.v1` gRPC API, and what it takes to reach it: tokens, TLS and retries.
//!
//! Internal to ranq: any item may change.

mod codec;
mod connect;
mod display;
mod gang;
mod hardware;
mod json;
mod node;
mod page;
mod readings;
mod retry;
mod route;
mod stacks;
mod token;
mod tunnels;

pub use connect::{
    Connection, NodeCredential, SERVER_NAME, connect_tcp, crypto_provider, describe, is_transient,
    is_unreachable, server_name_under,
};
pub use display::{count, printable, without_escapes};
pub use gang::{Member, NODES_SENT_ROSTER};
pub use hardware::Offered;
pub use json::word;
pub use page::{outage_page, page_headers, refusal_page};
pub use retry::Backoff;
pub use route::Route;
pub use stacks::{group_stacks, number_ranges};
pub use token::{Profile, Token, TokenError, TokenKind, job_token_secret, random_hex, sha256_hex};

pub mod v1 {
    tonic::include_proto!("ranq.v1");
}

/// For gRPC reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// The largest gRPC message that either side reads.
pub const MAX_MESSAGE_BYTES: usize = 16 << 20;

/// The most ids in one call of `CancelJobs`.
pub const MOST_CANCELLED_AT_ONCE: usize = 10_000;

/// A task reports at most this many metrics, since they are stored in its row.
pub const MOST_METRICS: usize = 64;

/// JSON has no way to store a number that is not finite.
pub fn is_fit_metric(name: &str, value: f64) -> bool {
    value.is_finite() && (1..=100).contains(&name.len())
}
