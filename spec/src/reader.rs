//! Reads YAML and JSON, and says where a mistake is.

use crate::{
    did_you_mean,
    input::{self, MAX_FILE_BYTES},
};
use serde::{
    Deserialize, Serialize,
    de::{DeserializeOwned, IgnoredAny},
};
use serde_saphyr::{
    Location, MessageFormatter, Spanned, UserMessageFormatter, budget::BudgetBreach,
};
use std::{collections::BTreeMap, io, path::Path};

const MOST_LEVELS: usize = 64;
const MOST_ALIASES: usize = 50_000;
/// These two count what each alias stands for.
const MOST_VALUES: usize = 250_000;
const MOST_TEXT_BYTES: usize = 16 << 20;

/// A mistake in a file, with its place and the line quoted.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct FileError(pub(crate) String);

impl FileError {
    fn too_large(name: &str) -> Self {
        Self(format!("{name} is larger than 1 MiB; put data in files of its own"))
    }
}

/// A field whose value cannot be used.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("`{field}` {why}")]
pub struct Invalid {
    pub field: &'static str,
    why: String,
}

impl Invalid {
    pub(crate) fn new(field: &'static str, why: impl Into<String>) -> Self {
        Self { field, why: why.into() }
    }
}

/// The text of a file, with the name to call it by.
pub struct Document {
    pub(crate) name: String,
    pub(crate) text: String,
}

impl Document {
    pub fn open(path: &Path) -> Result<Self, FileError> {
        let name = path.display().to_string();
        let bytes = input::read_file(path).map_err(|error| match error.kind() {
            io::ErrorKind::FileTooLarge => FileError::too_large(&name),
            _ => FileError(format!("cannot read {name}: {error}")),
        })?;
        Self::from_bytes(&name, &bytes)
    }

    pub fn from_bytes(name: &str, bytes: &[u8]) -> Result<Self, FileError> {
        if bytes.len() as u64 > MAX_FILE_BYTES {
            return Err(FileError::too_large(name));
        }
        let (text, _, malformed) = encoding_rs::UTF_8.decode(bytes);
        if malformed {
            let line = text.lines().position(|line| line.contains('\u{fffd}')).unwrap_or(0) + 1;
            return Err(FileError(format!(
                "{name}:{line}: this is not UTF-8; save the file as UTF-8"
            )));
        }
        Ok(Self { name: name.to_owned(), text: text.into_owned() })
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, FileError> {
        self.refuse_nulls()?;
        // JSON allows a few characters in strings that YAML does not. Its reader is tried for
        // nothing else, since it would take a list for a struct's fields in their order.
        self.parse_raw().or_else(|error| {
            let is_yaml = self.parse_raw::<IgnoredAny>().is_ok();
            let as_json = (!is_yaml).then(|| serde_json::from_str(&self.text).ok()).flatten();
            as_json.ok_or_else(|| self.error_at(error.location(), &explain(&error)))
        })
    }

    /// The reader would take `A: null` for that word, which is seldom meant. `A:` is empty text.
    fn refuse_nulls(&self) -> Result<(), FileError> {
        if !["null", "Null", "NULL", "~"].iter().any(|word| self.text.contains(word)) {
            return Ok(());
        }
        let spelled = self.texts::<Spanned<String>>();
        for ((field, name, value), (.., text)) in self.texts::<Option<IgnoredAny>>().zip(spelled) {
            if value.is_none() && !text.value.is_empty() {
                let word = &text.value;
                let why = format!(
                    "`{field}` gives {name} no value; remove it, or write \"\" for empty text or \"{word}\" for that text"
                );
                return Err(self.error_at(Some(text.referenced), &why));
            }
        }
        Ok(())
    }

    /// The entries of the fields that map names to text, in a file or in each item of a list.
    fn texts<V: DeserializeOwned>(&self) -> impl Iterator<Item = (&'static str, String, V)> {
        #[derive(Deserialize)]
        struct Maps<V> {
            env: Option<BTreeMap<String, V>>,
            fetch: Option<BTreeMap<String, V>>,
            labels: Option<BTreeMap<String, V>>,
        }
        let items = self.parse_raw().map(|one: Maps<V>| vec![one]).or_else(|_| self.parse_raw());
        let maps = items
            .unwrap_or_default()
            .into_iter()
            .flat_map(|item| [("env", item.env), ("fetch", item.fetch), ("labels", item.labels)]);
        maps.flat_map(|(field, map)| {
            map.into_iter().flatten().map(move |(name, value)| (field, name, value))
        })
    }

    pub fn is_list(&self) -> bool {
        match self.parse_raw::<Vec<IgnoredAny>>() {
            // Only a list is read far enough for that.
            Err(error) if error.budget_breach().is_some() => true,
            read => read.or_else(|_| self.parse()).is_ok_and(|items| !items.is_empty()),
        }
    }

    pub fn parse_checked<T: DeserializeOwned>(
        &self,
        check: fn(&T) -> Result<(), Invalid>,
    ) -> Result<T, FileError> {
        let value = self.parse()?;
        check(&value).map_err(|invalid| self.blame(&invalid))?;
        Ok(value)
    }

    /// Points at the field in this file, if it is there.
    pub fn blame(&self, invalid: &Invalid) -> FileError {
        let fields = self.parse_raw::<BTreeMap<String, Spanned<IgnoredAny>>>().unwrap_or_default();
        self.error_at(fields.get(invalid.field).map(|value| value.referenced), &invalid.to_string())
    }

    fn parse_raw<T: DeserializeOwned>(&self) -> Result<T, Box<serde_saphyr::Error>> {
        // `command: yes` is a program, `VAR:` is empty, and `nodes: 010` is ten.
        let options = serde_saphyr::options! {
            strict_booleans: true,
            null_as_string: true,
            leading_zero_numbers_as_strings: true,
            with_snippet: false,
            budget: serde_saphyr::budget! {
                max_depth: MOST_LEVELS,
                max_aliases: MOST_ALIASES,
                max_merge_keys: MOST_ALIASES,
                max_nodes: MOST_VALUES,
                max_total_scalar_bytes: MOST_TEXT_BYTES,
                // Hundreds of jobs may well share one anchor.
                enforce_alias_anchor_ratio: false,
            },
        };
        serde_saphyr::from_str_with_options(&self.text, options).map_err(Box::new)
    }

    fn error_at(&self, location: Option<Location>, message: &str) -> FileError {
        let Some(location) = location.filter(|location| location.line() > 0) else {
            return FileError(format!("{}: {message}", self.name));
        };
        let (line, column) = (location.line() as usize, location.column() as usize);
        let mut text = format!("{}:{line}:{column}: {message}", self.name);
        match self.text.lines().nth(line - 1).unwrap_or_default().trim_start_matches(' ') {
            source if source.contains('\u{a0}') => {
                text += "; this line has a no-break space, which is not a space to YAML"
            }
            source if source.starts_with("//") => text += "; comments start with #",
            _ => {}
        }
        if let Some(source) = self.text.lines().nth(line - 1).filter(|source| source.len() <= 200) {
            let source = source.replace(char::is_control, " ");
            text += &format!("\n  {source}\n  {:>column$}", "^", column = column.min(201));
        }
        FileError(text)
    }
}

fn explain(error: &serde_saphyr::Error) -> String {
    match error.original_error() {
        serde_saphyr::Error::SerdeUnknownField { field, expected, .. } => {
            match did_you_mean(field, expected.iter().copied()) {
                hint if hint.is_empty() => {
                    format!("unknown field `{field}`; the fields are {}", expected.join(", "))
                }
                hint => format!("unknown field `{field}`{hint}"),
            }
        }
        serde_saphyr::Error::Budget { breach: BudgetBreach::Depth { .. }, .. } => {
            format!(
                "this is nested more than {MOST_LEVELS} levels deep; check its brackets and indentation"
            )
        }
        serde_saphyr::Error::Budget { .. }
        | serde_saphyr::Error::AliasReplayLimitExceeded { .. } => format!(
            "a file may have {MOST_ALIASES} aliases, and with them written out {MOST_VALUES} values \
             and 16 MiB of text; split it, or use an `array` or a `sweep`"
        ),
        other => {
            let message = UserMessageFormatter.format_message(other).into_owned();
            if message.contains("mapping values are not allowed")
                || message.contains("did not find expected key")
            {
                format!(
                    "{message}; put quotes round a value that holds `: ` or starts with `[`, and check the indentation"
                )
            } else if message.contains("expected mapping") {
                "expected lines of the form `name: value`".into()
            } else {
                message
            }
        }
    }
}

pub fn to_yaml(value: &impl Serialize) -> Result<String, FileError> {
    serde_saphyr::to_string(value).map_err(|error| FileError(format!("cannot write YAML: {error}")))
}
