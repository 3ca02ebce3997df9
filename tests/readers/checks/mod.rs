//! What must hold of each reader for any input. Beyond that, none may panic.

pub mod foreign;
pub mod machine;
pub mod peers;
pub mod slurm;
pub mod spec;

pub struct Reader {
    pub name: &'static str,
    /// The first is good input. Those that once failed are kept here too.
    pub samples: &'static [&'static str],
    /// Returns whether the reader took the input.
    pub check: fn(&[u8]) -> bool,
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}
