//! How full a file system is, and how much of it is kept from jobs.

use std::{io, path::Path};

pub const MIB: u64 = 1 << 20;
/// About the least that a file or folder takes.
pub const BLOCK_BYTES: u64 = 4096;

#[derive(Clone, Copy, Debug)]
pub struct Disk {
    pub size: u64,
    pub free: u64,
    pub inodes: u64,
    pub free_inodes: u64,
}

impl Disk {
    /// A file system that states no size, or no number of inodes, is taken to have no such limit.
    pub fn holding(path: &Path) -> io::Result<Self> {
        let stat = nix::sys::statvfs::statvfs(path)?;
        let bytes = |blocks: u64| blocks.saturating_mul(stat.fragment_size());
        let or_endless = |all, free| if all == 0 { (u64::MAX, u64::MAX) } else { (all, free) };
        let (size, free) = or_endless(bytes(stat.blocks()), bytes(stat.blocks_available()));
        let (inodes, free_inodes) = or_endless(stat.files(), stat.files_available());
        Ok(Self { size, free, inodes, free_inodes })
    }

    /// The free bytes that no log or upload may take, so that the database can commit.
    pub fn reserve(self) -> u64 {
        (self.size / 20).clamp(16 * MIB, 512 * MIB)
    }

    /// The free bytes above the reserve that only small jobs may take.
    pub fn margin(self) -> u64 {
        (self.size / 10).clamp(16 * MIB, 1024 * MIB)
    }
}
