//! `--query` and `--output`, as `az` has them.

use crate::{
    Usage,
    terminal::{print, print_json, print_table},
};
use anyhow::Result;
use serde_json::Value;

#[derive(clap::ValueEnum, Clone, Copy)]
enum Form {
    #[value(alias = "jsonc")]
    Json,
    Table,
    Tsv,
    None,
}

#[derive(clap::Args)]
pub struct Output {
    #[arg(short, long, global = true, value_name = "FORM", default_value = "json")]
    output: Form,
    /// Pick from the result with JMESPath
    #[arg(long, global = true)]
    query: Option<String>,
}

impl Output {
    /// A mistake in the query is found before anything is done.
    pub fn printer(self) -> Result<impl FnOnce(Value) -> Result<()>> {
        let wrong = |error| Usage(format!("--query is wrong: {error}"));
        // The crate overflows on a slice's step that is near the largest number.
        let has_huge_step = |query: &String| {
            query.split(':').skip(1).any(|part| {
                part.trim_start_matches([' ', '-']).bytes().take_while(u8::is_ascii_digit).count()
                    > 9
            })
        };
        if self.query.as_ref().is_some_and(has_huge_step) {
            Err(Usage("--query has a slice with too large a number".into()))?;
        }
        let query = self.query.as_deref().map(jmespath::compile).transpose().map_err(wrong)?;
        Ok(move |value: Value| {
            let value = match query {
                Some(query) => serde_json::to_value(&*query.search(value).map_err(wrong)?)?,
                None => value,
            };
            let rows = value.as_array().map_or(std::slice::from_ref(&value), Vec::as_slice);
            match self.output {
                _ if value.is_null() => Ok(()),
                Form::None => Ok(()),
                Form::Json => print_json(&value),
                Form::Tsv => rows.iter().try_for_each(|row| {
                    print(
                        &Vec::from_iter(
                            cells(row).into_iter().map(|(_, text)| ranq_proto::printable(&text)),
                        )
                        .join("\t"),
                    )
                }),
                Form::Table => {
                    let Some(first) = rows.first() else { return Ok(()) };
                    let header = Vec::from_iter(
                        cells(first).into_iter().map(|(name, _)| name.replace(' ', "_")),
                    );
                    print_table(
                        &header.join(" "),
                        rows.iter()
                            .map(|row| cells(row).into_iter().map(|(_, text)| text).collect()),
                    )
                }
            }
        })
    }
}

/// Each with its column's name. What is nested is left out.
fn cells(row: &Value) -> Vec<(String, String)> {
    let text = |value: &Value| match value {
        Value::String(text) => Some(text.clone()),
        Value::Null => Some(String::new()),
        Value::Array(_) | Value::Object(_) => None,
        other => Some(other.to_string()),
    };
    let named: Vec<_> = match row {
        Value::Object(fields) => fields.iter().map(|(name, value)| (name.clone(), value)).collect(),
        Value::Array(items) => (1..).map(|at| format!("Column{at}")).zip(items).collect(),
        other => vec![("Result".into(), other)],
    };
    named.into_iter().filter_map(|(name, value)| Some((name, text(value)?))).collect()
}
