//! Tables, JSON, messages and progress. In a pipe there is no progress and no wrapping.

use crate::error::output_failed;
use anyhow::Result;
use comfy_table::{ContentArrangement, Table, presets};
use indicatif::{ProgressBar, ProgressStyle};
use prost_types::Timestamp;
use ranq_proto::{printable, without_escapes};
use serde::Serialize;
use std::{
    cell::Cell,
    io::{self, IsTerminal, Write},
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

/// The status line or progress bar now on screen, which other output must step round.
static SHOWN: Mutex<Option<ProgressBar>> = Mutex::new(None);

thread_local! {
    static IS_SILENT: Cell<bool> = const { Cell::new(false) };
}

/// No messages or progress from this thread, which works for a program whose stderr is its own.
pub(crate) fn silence_this_thread() {
    IS_SILENT.set(true);
}

pub(crate) fn without_progress<R>(write: impl FnOnce() -> R) -> R {
    let shown = SHOWN.lock().unwrap_or_else(PoisonError::into_inner).clone();
    match shown {
        Some(bar) => bar.suspend(write),
        None => write(),
    }
}

/// A line on stderr.
pub fn say(text: &str) {
    if !IS_SILENT.get() {
        let _ = without_progress(|| writeln!(io::stderr(), "ranq: {text}"));
    }
}

pub(crate) fn warn(text: &str) {
    say(&format!("warning: {}", printable(text)));
}

/// News that a person likes to have and a script does not.
pub(crate) fn remark(text: &str) {
    if io::stderr().is_terminal() {
        say(text);
    }
}

pub fn print_bytes(bytes: &[u8]) -> Result<()> {
    let mut out = io::stdout().lock();
    out.write_all(bytes).and_then(|()| out.flush()).map_err(output_failed)
}

pub(crate) fn print(text: &str) -> Result<()> {
    print_bytes(format!("{text}\n").as_bytes())
}

/// The lines of what a node has printed, with nothing in them that a terminal would obey.
pub(crate) fn plain_lines(output: &[u8]) -> Vec<String> {
    let plain = |line: &str| Vec::from_iter(line.split('\t').map(printable)).join("\t");
    String::from_utf8_lossy(output).lines().map(|line| plain(&without_escapes(line))).collect()
}

pub fn print_json(value: &impl Serialize) -> Result<()> {
    print_escaped(&serde_json::to_string_pretty(value)?)
}

pub(crate) fn print_json_line(value: &impl Serialize) -> Result<()> {
    print_escaped(&serde_json::to_string(value)?)
}

fn print_escaped(json: &str) -> Result<()> {
    // JSON need not escape these, and some terminals obey them.
    let mut text = String::new();
    for c in json.chars() {
        match c {
            '\u{7f}'..='\u{9f}' => text += &format!("\\u{:04x}", u32::from(c)),
            _ => text.push(c),
        }
    }
    print(&text)
}

fn lay_out(rows: impl IntoIterator<Item = Vec<String>>, fit: ContentArrangement) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_content_arrangement(fit);
    table.add_rows(
        rows.into_iter().map(|row| row.iter().map(|cell| printable(cell)).collect::<Vec<_>>()),
    );
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.trim_fmt()
}

fn print_rows(rows: impl IntoIterator<Item = Vec<String>>) -> Result<()> {
    print(&lay_out(rows, ContentArrangement::Dynamic))
}

fn header_row(header: &str) -> impl Iterator<Item = Vec<String>> {
    [header.split(' ').map(String::from).collect()].into_iter()
}

/// Like `print_table`, with one line for each row however narrow the terminal is.
pub(crate) fn table(header: &str, rows: impl IntoIterator<Item = Vec<String>>) -> String {
    lay_out(header_row(header).chain(rows), ContentArrangement::Disabled)
}

/// `header` has the columns' names, with spaces between.
pub(crate) fn print_table(header: &str, rows: impl IntoIterator<Item = Vec<String>>) -> Result<()> {
    print_rows(header_row(header).chain(rows))
}

/// Labelled lines. Those with nothing to say are left out.
pub fn print_facts(facts: Vec<(&str, String)>) -> Result<()> {
    let facts = facts.into_iter().filter(|(_, text)| !text.is_empty());
    print_rows(facts.map(|(label, text)| vec![label.to_owned(), text]))
}

// The flag that every listing takes. A doc comment would replace their help.
#[derive(clap::Args, Clone, Copy)]
pub struct Format {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

impl Format {
    pub(crate) fn list<T: Serialize>(
        self,
        items: &[T],
        header: &str,
        row: impl Fn(&T) -> Vec<String>,
    ) -> Result<()> {
        if self.json { print_json(&items) } else { print_table(header, items.iter().map(row)) }
    }
}

pub(crate) fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).to_string()
}

pub(crate) fn percent(ratio: f64) -> String {
    format!("{:.0}%", ratio * 100.0)
}

/// In the local time zone; empty if there is none.
pub(crate) fn time(time: Option<Timestamp>) -> String {
    let time = time.and_then(|time| jiff::Timestamp::from_second(time.seconds).ok());
    time.map(|time| {
        time.to_zoned_datetime(jiff::tz::TimeZone::system()).strftime("%F %T").to_string()
    })
    .unwrap_or_default()
}

pub(crate) fn time_ago(span: ranq_spec::Duration) -> Timestamp {
    let millis =
        jiff::Timestamp::now().as_millisecond().saturating_sub_unsigned(span.millis()).max(0);
    Timestamp { seconds: millis / 1000, nanos: (millis % 1000 * 1_000_000) as i32 }
}

/// Until now, if there is no end yet.
pub(crate) fn elapsed(from: Option<Timestamp>, to: Option<Timestamp>) -> String {
    let millis = |time: Timestamp| {
        time.seconds.saturating_mul(1000).saturating_add(i64::from(time.nanos) / 1_000_000)
    };
    let Some(from) = from else { return String::new() };
    let to = to.map_or(jiff::Timestamp::now().as_millisecond(), millis);
    duration(to.saturating_sub(millis(from)).max(0) as u64)
}

/// The longer it is, the coarser.
pub(crate) fn duration(millis: u64) -> String {
    match millis {
        span @ ..10_000 => format!("{:.1}s", span as f64 / 1000.0),
        span @ ..3_600_000 => ranq_spec::Duration::from_secs(span / 1000).to_string(),
        span => ranq_spec::Duration::from_secs(span / 60_000 * 60).to_string(),
    }
}

/// A status line or a progress bar, which leaves the screen when dropped.
pub(crate) struct Indicator(ProgressBar);

impl Indicator {
    fn show(template: &str) -> Self {
        if IS_SILENT.get() {
            return Self(ProgressBar::hidden());
        }
        let bar = ProgressBar::no_length().with_style(
            ProgressStyle::with_template(template).unwrap_or(ProgressStyle::default_spinner()),
        );
        if !bar.is_hidden() {
            bar.enable_steady_tick(Duration::from_millis(120));
            *SHOWN.lock().unwrap_or_else(PoisonError::into_inner) = Some(bar.clone());
        }
        Self(bar)
    }

    pub fn status() -> Self {
        Self::show("{spinner} {elapsed} {wide_msg}")
    }

    pub fn transfer(verb: &str) -> Arc<Self> {
        Arc::new(Self::show(&format!(
            "{verb} {{wide_bar}} {{bytes}}/{{total_bytes}} {{bytes_per_sec}} {{eta}}"
        )))
    }

    pub fn jump_to(&self, bytes: u64) {
        self.0.set_position(bytes);
        self.0.reset_eta();
    }

    /// Advances it from another thread.
    pub fn counter(&self) -> impl Fn(u64) + use<> {
        let bar = self.0.clone();
        move |bytes| bar.inc(bytes)
    }

    pub fn set(&self, text: &str) {
        self.0.set_message(printable(text));
    }
}

impl ranq_files::Progress for Indicator {
    fn start(&self, bytes: u64) {
        self.0.reset();
        self.0.set_length(bytes);
    }

    fn advance(&self, bytes: u64) {
        self.0.inc(bytes);
    }
}

impl Drop for Indicator {
    fn drop(&mut self) {
        self.0.finish_and_clear();
        SHOWN.lock().unwrap_or_else(PoisonError::into_inner).take();
    }
}
