//! `task_factory`: one job of many tasks.

use super::{Fields, Read, jobs::Ids, task::Task};
use crate::{Sweep, SweepMode, foreign::shell::literal};
use itertools::Itertools;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use rand_distr::Distribution;
use serde_json::Value;

/// Each command is written out, and a job file has at most 1 MiB.
const MOST_TASKS: usize = 10_000;
const MOST_BYTES: usize = 800 << 10;
const MOST_VALUES_PER_TASK: usize = 255;
const COMMAND: &str = "SHIPYARD_COMMAND";

type Rows<'a> = Box<dyn Iterator<Item = Vec<Value>> + 'a>;

impl Task<'_> {
    /// Returns the first task's id, and a shell word whose value is each task's command.
    pub fn read_factory(
        &mut self,
        factory: &mut Fields,
        command: &str,
        ids: &mut Ids,
    ) -> Read<(String, String)> {
        let mut own = ids.clone();
        own.adjust(factory)?;
        let Ids { prefix, width, next } = own;
        self.prep.push(format!(
            "export AZ_BATCH_TASK_ID={}$(printf %0{width}d $(({next} + RANQ_TASK_INDEX)))",
            literal(&prefix)
        ));
        let word = if let Some(times) = factory.whole::<u32>("repeat")? {
            self.job.array = Some(
                format!("0-{}", times.checked_sub(1).ok_or("`repeat` must be at least 1")?)
                    .parse()?,
            );
            literal(command)
        } else if let Some(mut file) = factory.child("file")? {
            self.each_file(&mut file, command)?
        } else if factory.take("custom").is_some() {
            self.notes.refusals.push(format!(
                "{} runs Python of your own; put its values in `parametric_sweep.zip`",
                factory.name("custom")
            ));
            literal(command)
        } else {
            let rows = match factory.child("random")? {
                Some(mut random) => {
                    self.notes.warnings.push(format!(
                        "{} draws other values than Python did",
                        factory.name("random")
                    ));
                    draws(&mut random, self.unique)?
                }
                None => sweep(&mut factory.part("parametric_sweep")?)?,
            };
            let commands = commands_for(command, rows)?;
            (self.job.sweep, self.job.sweep_mode) =
                (Sweep(vec![(COMMAND.into(), commands)]), Some(SweepMode::Zip));
            format!("\"${COMMAND}\"")
        };
        ids.next = next.saturating_add(self.job.task_count().unwrap_or(1));
        Ok((format!("{prefix}{next:0width$}"), word))
    }

    fn each_file(&mut self, file: &mut Fields, command: &str) -> Read<String> {
        let mut storage = file.part("azure_storage")?;
        let is_share = storage.switch("is_file_share")? == Some(true);
        let (folder, _) = self.site.storage(&mut storage, "remote_path", is_share, self.notes)?;
        let include = storage.texts("include")?;
        if include.len() > 1 || include.concat().contains('/') || storage.take("exclude").is_some()
        {
            self.notes.refusals.push(format!(
                "{} may have one pattern for a file's name, and there may be no `exclude`",
                storage.name("include")
            ));
        }
        self.job.each_file =
            Some(format!("{}/**/{}", folder.place, include.first().map_or("*", String::as_str)));
        let (container, within) =
            folder.place.path.split_once('/').unwrap_or((&folder.place.path, ""));
        let within = if within.is_empty() { String::new() } else { literal(&format!("{within}/")) };
        self.before.push(format!(
            "file_path={within}$RANQ_FILE_NAME file_name=${{RANQ_FILE_NAME##*/}} url=file://$RANQ_FILE\n\
             file_path_with_container={}/$file_path file_name_no_extension=${{file_name%.*}}", literal(container)));
        let keys =
            ["url", "file_path", "file_path_with_container", "file_name", "file_name_no_extension"];
        let variable = |key: &str| keys.contains(&key).then(|| format!("\"${key}\""));
        let copy = variable(&file.required("task_filepath")?).ok_or_else(|| {
            format!("{} must be one of {}", file.name("task_filepath"), keys[1..].join(", "))
        })?;
        self.before.push(format!("mkdir -p \"$(dirname ./{copy})\" && cp \"$RANQ_FILE\" ./{copy}"));
        fill(command, |key, _| variable(key), literal)
    }
}

fn past_the_limit() -> String {
    format!(
        "a `task_factory` must give from 1 to {MOST_TASKS} tasks, of up to {MOST_VALUES_PER_TASK} values \
         each, with 800 KiB of commands; use a ranq `sweep` for more"
    )
}

fn commands_for(template: &str, rows: Rows<'_>) -> Read<Vec<String>> {
    let (mut commands, mut bytes) = (Vec::new(), 0);
    for row in rows {
        let value = |field: &str, at| {
            let (name, form) = field.split_once(':').unwrap_or((field, ""));
            formatted(row.get(name.parse().ok().or(name.is_empty().then_some(at))?)?, form)
        };
        let command = fill(template, value, |text| text.into())?;
        bytes += command.len();
        if commands.len() == MOST_TASKS || bytes > MOST_BYTES || row.len() > MOST_VALUES_PER_TASK {
            return Err(past_the_limit());
        }
        commands.push(command);
    }
    if commands.is_empty() { Err(past_the_limit()) } else { Ok(commands) }
}

/// As Python's `str.format`. `field` gets what is in the braces, and how many came before.
fn fill(
    template: &str,
    field: impl Fn(&str, usize) -> Option<String>,
    plain: fn(&str) -> String,
) -> Read<String> {
    let (mut filled, mut rest, mut fields) = (String::new(), template, 0..);
    while let Some(at) = rest.find(['{', '}']) {
        let brace = &rest[at..=at];
        if rest[at + 1..].starts_with(brace) {
            filled += &plain(&rest[..=at]);
            rest = &rest[at + 2..];
            continue;
        }
        let (inside, after) = rest[at + 1..]
            .split_once('}')
            .filter(|_| brace == "{")
            .ok_or("a `command` has a lone brace; with `task_factory`, double it")?;
        let value = field(inside, fields.next().unwrap_or(0)).ok_or_else(|| format!("`{{{inside:.40}}}` in a `command` is no value of its `task_factory`, or has a form other than those of 03d and .2f; double the braces to keep them"))?;
        filled += &(plain(&rest[..at]) + &value);
        if filled.len() > MOST_BYTES {
            return Err(past_the_limit());
        }
        rest = after;
    }
    Ok(filled + &plain(rest))
}

/// With a form such as `03d` or `.2f`.
fn formatted(value: &Value, form: &str) -> Option<String> {
    let digits = form.strip_suffix(['d', 'f', 's']).unwrap_or(form);
    let (width, places) =
        digits.split_once('.').map_or((digits, None), |(width, places)| (width, Some(places)));
    let text = match value {
        _ if form.ends_with('f') => format!(
            "{:.*}",
            places.map_or(Some(6), |places| places.parse::<u8>().ok())?.into(),
            value.as_f64()?
        ),
        _ if places.is_some() => return None,
        Value::String(text) => text.clone(),
        Value::Bool(truth) => if *truth { "True" } else { "False" }.into(),
        other => other.to_string(),
    };
    let (is_zeroed, width) = (
        width.starts_with('0'),
        usize::from(if width.is_empty() { 0 } else { width.parse::<u8>().ok()? }),
    );
    Some(match text.strip_prefix('-') {
        _ if value.is_string() => format!("{text:<width$}"),
        Some(digits) if is_zeroed => format!("-{digits:0>0$}", width.saturating_sub(1)),
        _ if is_zeroed => format!("{text:0>width$}"),
        _ => format!("{text:>width$}"),
    })
}

/// Text counts as its characters.
fn items(value: Value) -> Vec<Value> {
    match value {
        Value::Array(items) => items,
        other => other
            .as_str()
            .map_or(other.to_string(), String::from)
            .chars()
            .map(|c| c.to_string().into())
            .collect(),
    }
}

/// The start, the step and the count of a Python `range`.
fn range(fields: &mut Fields) -> Read<(i64, i64, u64)> {
    let (start, step) =
        (fields.whole::<i32>("start")?.unwrap_or(0), fields.whole::<i32>("step")?.unwrap_or(1));
    let stop = fields.whole::<i32>("stop")?.ok_or_else(|| fields.missing("stop"))?;
    let span = (i64::from(stop) - i64::from(start)) * i64::from(step.signum());
    let count = u64::try_from(span)
        .ok()
        .filter(|span| *span > 0)
        .ok_or_else(|| format!("{} never leads from `start` to `stop`", fields.name("step")))?;
    Ok((start.into(), step.into(), count.div_ceil(step.unsigned_abs().into())))
}

fn sweep(kinds: &mut Fields) -> Read<Rows<'static>> {
    let product = |lists: Vec<Vec<Value>>| Box::new(lists.into_iter().multi_cartesian_product());
    let lists = |value| Vec::from_iter(items(value).into_iter().map(items));
    if let Some(given) = kinds.take("product_iterables") {
        return Ok(product(lists(given)));
    } else if let Some(lists) = kinds.take("zip").map(lists).filter(|lists| !lists.is_empty()) {
        return Ok(Box::new(
            (0..).map_while(move |at| lists.iter().map(|list| list.get(at).cloned()).collect()),
        ));
    }
    for kind in ["combinations", "permutations"] {
        let Some(mut fields) = kinds.child(kind)? else { continue };
        let all =
            items(fields.take("iterable").ok_or_else(|| fields.missing("iterable"))?).into_iter();
        let length = fields.whole::<u8>("length")?.map_or(all.len(), usize::from);
        return Ok(match kind {
            "permutations" => Box::new(all.permutations(length)),
            _ if fields.switch("replacement")? == Some(true) => {
                Box::new(all.combinations_with_replacement(length))
            }
            _ => Box::new(all.combinations(length)),
        });
    }
    let values = |mut fields: Fields| {
        let (start, step, count) = range(&mut fields)?;
        Ok((0..count.min(MOST_TASKS as u64 + 1) as i64)
            .map(|at| (start + at * step).into())
            .collect())
    };
    let ranges =
        kinds.list("product")?.into_iter().take(64).map(values).collect::<Read<Vec<_>>>()?;
    if ranges.is_empty() {
        Err("a `task_factory` needs `parametric_sweep`, `random`, `repeat` or `file`".into())
    } else {
        Ok(product(ranges))
    }
}

fn draws(random: &mut Fields, unique: &str) -> Read<Rows<'static>> {
    let count = random.whole("generate")?.ok_or_else(|| random.missing("generate"))?;
    let seed = random.text("seed")?.unwrap_or(unique.into());
    let mut source = StdRng::seed_from_u64(
        seed.bytes().fold(0, |seed, byte| seed.wrapping_mul(257).wrapping_add(byte.into())),
    );
    if let Some(mut integer) = random.child("integer")? {
        let (start, step, steps) = range(&mut integer)?;
        return Ok(Box::new(
            std::iter::repeat_with(move || {
                vec![(start + step * source.random_range(0..steps) as i64).into()]
            })
            .take(count),
        ));
    }
    let (kind, mut given) = random
        .part("distribution")?
        .entries()?
        .pop()
        .ok_or_else(|| random.missing("distribution"))?;
    let wrong =
        format!("{} has parameters that are missing or out of range", random.name("distribution"));
    let mut number = |key| given.text(key).ok()??.parse::<f64>().ok();
    fn boxed<E>(
        made: Result<impl Distribution<f64> + 'static, E>,
        source: StdRng,
    ) -> Option<Box<dyn Iterator<Item = f64>>> {
        Some(Box::new(made.ok()?.sample_iter(source)))
    }
    let values = (|| match &*kind {
        "uniform" => boxed(rand_distr::Uniform::new_inclusive(number("a")?, number("b")?), source),
        "triangular" => {
            let (low, high) = (number("low")?, number("high")?);
            boxed(
                rand_distr::Triangular::new(
                    low,
                    high,
                    number("mode").unwrap_or(low.midpoint(high)),
                ),
                source,
            )
        }
        "beta" => boxed(rand_distr::Beta::new(number("alpha")?, number("beta")?), source),
        "exponential" => boxed(rand_distr::Exp::new(number("lambda")?), source),
        "gamma" => boxed(rand_distr::Gamma::new(number("alpha")?, number("beta")?), source),
        "gauss" => boxed(rand_distr::Normal::new(number("mu")?, number("sigma")?), source),
        "lognormal" => boxed(rand_distr::LogNormal::new(number("mu")?, number("sigma")?), source),
        "pareto" => boxed(rand_distr::Pareto::new(1.0, number("alpha")?), source),
        "weibull" => boxed(rand_distr::Weibull::new(number("alpha")?, number("beta")?), source),
        _ => None,
    })();
    Ok(Box::new(values.ok_or(wrong)?.take(count).map(|value| vec![value.into()])))
}
