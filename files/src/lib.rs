//! Logs and files on disk and on the wire, as the client, the scheduler and the agent all need them.
//!
//! Internal to ranq: any item may change.

mod blob;
mod blob_store;
mod contents;
pub mod copy;
mod folder;
pub mod log;
mod pieces;
mod remote;
mod tree;

pub use blob::{blob_of_bytes, blob_of_manifest, blob_of_reader, check_blob};
pub use blob_store::{Accounting, BlobStore};
pub use contents::Contents;
pub use folder::{
    Folder, create_private_dir, lock_dir, open_regular, write_private, write_readable,
};
pub use pieces::{Origin, Source, read_pieces};
pub use remote::{BLOBS_PER_CALL, Progress, Remote, STAGING, TransferError};
pub use tree::{
    Found, Skipped, blob_of, is_in_place, is_within, lay_out, link_stays_inside, path_of, selects,
    top_of, walk, walk_only,
};

/// The largest manifest that is read into memory.
pub const MAX_MANIFEST_BYTES: u64 = 256 << 20;
/// An empty entry takes two bytes in a manifest, and a hundred times that in memory.
const MAX_MANIFEST_FILES: usize = 2_000_000;
