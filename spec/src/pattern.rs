//! Paths with `*`, `?`, `[...]`, `{a,b}` or `**` in them.

use globset::{GlobBuilder, GlobSet};
use std::path::Path;

/// Braces are read by recursion, so this also bounds the stack.
const LONGEST: usize = 1024;

pub struct Pattern {
    /// The folders before the first part that has a wildcard.
    pub fixed: String,
    rest: GlobSet,
    /// How many parts a match has, unless `**` leaves that open.
    pub depth: Option<usize>,
}

impl Pattern {
    /// `None` for a plain path.
    pub fn parse(text: &str) -> Result<Option<Self>, String> {
        let Some(wildcard) = text.find(['*', '?', '[', '{']) else { return Ok(None) };
        let (fixed, rest) = text.split_at(text[..wildcard].rfind('/').map_or(0, |slash| slash + 1));
        if rest.len() > LONGEST {
            return Err(format!("a pattern may have up to {LONGEST} bytes; shorten it"));
        }
        let glob = GlobBuilder::new(rest.trim_end_matches('/')).literal_separator(true).build();
        Ok(Some(Self {
            fixed: fixed.into(),
            // A set of one, since a lone matcher panics on what it cannot compile.
            rest: glob.and_then(|glob| GlobSet::new([glob])).map_err(|error| error.to_string())?,
            depth: (!rest.contains("**")).then(|| rest.split('/').count()),
        }))
    }

    pub fn matches(&self, path: &Path) -> bool {
        self.rest.is_match(path)
    }

    /// Whether it matches a path beneath `fixed`, or a folder above that path.
    pub fn selects(&self, path: &Path) -> bool {
        path.ancestors().any(|above| above.file_name().is_some() && self.rest.is_match(above))
    }
}
