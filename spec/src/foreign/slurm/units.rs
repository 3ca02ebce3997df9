//! Slurm's ways to write times, sizes, counts and lists of indices.

use crate::{Array, Duration, Size};
use itertools::Itertools;
use std::collections::BTreeSet;

/// The highest that Slurm can be set to allow.
pub const MAX_ARRAY_INDEX: u32 = 4_000_000;
const TEN_YEARS_IN_MINUTES: u64 = 3650 * 24 * 60;

/// Digits alone, since Rust would also take a `+`.
pub fn whole<T: std::str::FromStr>(text: &str) -> Result<T, String> {
    let number = text.parse().ok().filter(|_| text.bytes().all(|byte| byte.is_ascii_digit()));
    number.ok_or_else(|| "write a whole number".into())
}

pub fn positive(text: &str) -> Result<u32, String> {
    whole(text).ok().filter(|&number| number > 0).ok_or("write a whole number from 1 up".into())
}

/// Rounded up to whole minutes. `None` is no limit.
pub fn time_limit(text: &str) -> Result<Option<Duration>, String> {
    if ["unlimited", "infinite", "-1"].contains(&&*text.to_ascii_lowercase()) {
        return Ok(None);
    }
    let unreadable =
        "write MINUTES, MINUTES:SECONDS, HOURS:MINUTES:SECONDS or DAYS-HOURS[:MINUTES[:SECONDS]]";
    let number = |text| whole::<u32>(text).map(u64::from).map_err(|_| unreadable);
    let (days, clock) = text.split_once('-').map_or((None, text), |it| (Some(it.0), it.1));
    let parts: Vec<_> = clock.split(':').map(number).try_collect()?;
    let (hours, minutes, seconds) = match (days.is_some(), &parts[..]) {
        (_, &[hours, minutes, seconds]) => (hours, minutes, seconds),
        (true, &[hours, minutes]) => (hours, minutes, 0),
        (true, &[hours]) => (hours, 0, 0),
        (false, &[minutes, seconds]) => (0, minutes, seconds),
        (false, &[minutes]) => (0, minutes, 0),
        _ => return Err(unreadable.into()),
    };
    match (days.map_or(Ok(0), number)? * 24 + hours) * 60 + minutes + seconds.div_ceil(60) {
        0 => Ok(None),
        minutes @ ..=TEN_YEARS_IN_MINUTES => Ok(Some(Duration::from_secs(minutes * 60))),
        _ => Err("that is longer than ten years; write 0 for no limit".into()),
    }
}

/// As `scontrol` and `sacct` write it: `00:05:00` or `2-00:00:00`.
pub fn clock(seconds: u64) -> String {
    let (days, rest) = (seconds / 86_400, seconds % 86_400);
    let clock = format!("{:02}:{:02}:{:02}", rest / 3600, rest / 60 % 60, rest % 60);
    if days > 0 { format!("{days}-{clock}") } else { clock }
}

/// As `squeue` writes it: `5:00`, `1:00:00` or `2-00:00:00`.
pub fn short_clock(seconds: u64) -> String {
    match seconds {
        ..3600 => format!("{}:{:02}", seconds / 60, seconds % 60),
        3600..86_400 => format!("{}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60),
        _ => clock(seconds),
    }
}

/// A bare number is MiB, and KiB are rounded up to those. `None` is 0, which means all of a node's.
pub fn memory(text: &str) -> Result<Option<Size>, String> {
    let unreadable = "write a whole number of MiB, or one with K, M, G or T, such as 1500M";
    let (digits, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let number: u64 = whole::<u32>(digits).map_err(|_| unreadable)?.into();
    let mebibytes = match &*unit.to_ascii_uppercase() {
        "K" | "KB" => number.div_ceil(1024),
        "" | "M" | "MB" => number,
        "G" | "GB" => number << 10,
        "T" | "TB" => number << 20,
        _ => return Err(unreadable.into()),
    };
    let bytes = mebibytes.checked_mul(1 << 20).ok_or("that is too large")?;
    Ok((bytes > 0).then_some(Size(bytes)))
}

/// The least and the most, from `2` or `2-4`.
pub fn node_range(text: &str) -> Result<(u32, u32), String> {
    let (least, most) = text.split_once('-').unwrap_or((text, text));
    match (positive(least), positive(most)) {
        (Ok(least), Ok(most)) if least <= most => Ok((least, most)),
        _ => Err("this is not a node count; write it like 2 or 2-4".into()),
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Gpus {
    pub model: Option<String>,
    pub count: u32,
}

/// `[TYPE:]N`.
pub fn gpus(text: &str) -> Result<Gpus, String> {
    let (model, count) = text.split_once(':').map_or((None, text), |it| (Some(it.0), it.1));
    let count = whole(count).map_err(|_| "write one count, such as 4 or a100:4")?;
    Ok(Gpus { model: model.map(String::from), count })
}

/// The GPUs of a `--gres` list, and its other items.
pub fn gres(text: &str) -> Result<(Option<Gpus>, Vec<String>), String> {
    let (mut found, mut others) = (None, Vec::new());
    for item in text.split(',').map(|item| item.strip_prefix("gres:").unwrap_or(item)) {
        let gpus = match item.split_once(':').unwrap_or((item, "1")) {
            ("none", _) => Gpus::default(),
            ("gpu", rest) if rest.contains(':') || whole::<u32>(rest).is_ok() => gpus(rest)?,
            ("gpu", model) => Gpus { model: Some(model.into()), count: 1 },
            ("mps" | "shard", _) => {
                return Err("a part of a GPU is not supported; ask for gpu:1".into());
            }
            _ => {
                others.push(item.to_owned());
                continue;
            }
        };
        if found.replace(gpus).is_some() {
            return Err("a job has one kind of GPU; name one".into());
        }
    }
    Ok((found, others))
}

/// Unlike ranq's own, its ranges may overlap.
pub fn array(text: &str) -> Result<Array, String> {
    let unreadable = |_| "write it like 0-99, 1,5,9, 0-99:10 or 0-99%8".to_owned();
    let (list, most) = text.split_once('%').unwrap_or((text, "0"));
    let limit = match whole::<u32>(most).map_err(unreadable)? {
        0 => String::new(),
        most => format!("%{most}"),
    };
    let list = list.strip_prefix('[').and_then(|list| list.strip_suffix(']')).unwrap_or(list);
    let parts: Vec<Array> = list.split(',').map(str::parse).try_collect().map_err(unreadable)?;
    if parts.iter().any(|part| part.index_at(part.count() - 1) > Some(MAX_ARRAY_INDEX)) {
        return Err(format!("an index is at most {MAX_ARRAY_INDEX}"));
    }
    format!("{list}{limit}").parse().or_else(|why| {
        if parts.iter().map(|part| u64::from(part.count())).sum::<u64>() > 100_000 {
            return Err(why);
        }
        let indices = parts.iter().flat_map(|part| (0..).map_while(|at| part.index_at(at)));
        let runs = BTreeSet::from_iter(indices).into_iter().map(|index| (index, index));
        let runs = runs.coalesce(|a, b| if a.1 + 1 == b.0 { Ok((a.0, b.1)) } else { Err((a, b)) });
        format!("{}{limit}", runs.map(|(first, last)| format!("{first}-{last}")).join(",")).parse()
    })
}

/// From `--open-mode`.
pub fn appends(mode: &str) -> Result<bool, String> {
    match mode.chars().next() {
        Some('a' | 'A') => Ok(true),
        Some('t' | 'T') => Ok(false),
        _ => Err("write append or truncate".into()),
    }
}

/// The items of `--export`: `ALL`, `NONE`, and names with or without a value.
pub fn exports(list: &str) -> Result<Vec<(String, Option<String>)>, String> {
    let mut quote = None;
    let items = list.split(|c| {
        match quote {
            None if c == '"' || c == '\'' => quote = Some(c),
            Some(open) if c == open => quote = None,
            _ => {}
        }
        c == ',' && quote.is_none()
    });
    let item = |item: &str| match (item.split_once('='), &*item.to_ascii_uppercase()) {
        (Some(("", _)), _) => Err("write NAME or NAME=VALUE for each variable".into()),
        (Some((name, value)), _) => {
            let unquoted =
                ['"', '\''].iter().find_map(|&it| value.strip_prefix(it)?.strip_suffix(it));
            Ok((name.into(), Some(unquoted.unwrap_or(value).into())))
        }
        (None, "ALL") => Ok(("ALL".into(), None)),
        (None, "NONE" | "NIL") => Ok(("NONE".into(), None)),
        (None, _) => Ok((item.into(), None)),
    };
    items.filter(|item| !item.is_empty()).map(item).collect()
}

/// A count for each node, as in `4(x2),1`.
pub fn counts(each: impl IntoIterator<Item = u32>) -> String {
    let run = |(times, count): (usize, u32)| match times {
        1 => count.to_string(),
        _ => format!("{count}(x{times})"),
    };
    each.into_iter().dedup_with_count().map(run).join(",")
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn times_are_slurms() {
        let minutes = |text| time_limit(text).map(|limit| limit.map(|it| it.millis() / 60_000));
        let cases = [("90", 90), ("1:30", 2), ("1:30:00", 90), ("2-12", 3600), ("2-12:30", 3630)];
        for (text, expected) in cases {
            assert_eq!(minutes(text), Ok(Some(expected)), "{text}");
        }
        assert_eq!(["0", "UNLIMITED"].map(minutes), [Ok(None), Ok(None)]);
        for text in ["90m", "1.5", "", "1:2:3:4", "-5", "+5", "99999-0"] {
            assert!(minutes(text).is_err(), "{text}");
        }
    }

    #[test]
    fn sizes_are_slurms() {
        for text in ["1024", "1G", "1gb", "1024M", "1048575K"] {
            assert_eq!(memory(text), Ok(Some(Size(1 << 30))), "{text}");
        }
        assert_eq!(memory("0"), Ok(None));
        for text in ["1GiB", "1.5G", "G", "4294967295T"] {
            assert!(memory(text).is_err(), "{text}");
        }
    }

    #[test]
    fn repeated_indices_collapse() {
        assert_eq!(array("1-5:2,2-3,9%2").unwrap().to_string(), "1-3,5,9%2");
        assert!(array("0-4000001").unwrap_err().contains("at most 4000000"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn printed_times_read_back_rounded_up(seconds in 1..300_000_000u64, divisor in 1..100_000u64) {
            let seconds = seconds.div_ceil(divisor);
            let expected = Ok(Some(Duration::from_secs(seconds.next_multiple_of(60))));
            prop_assert_eq!(&time_limit(&clock(seconds)), &expected);
            prop_assert_eq!(&time_limit(&short_clock(seconds)), &expected);
        }

        #[test]
        fn an_array_has_the_indices_of_its_parts(parts in prop::collection::vec((0..40u32, 0..20u32, 1..5usize), 1..6)) {
            let text = parts.iter().map(|(first, more, step)| format!("{first}-{}:{step}", first + more)).join(",");
            let expected = BTreeSet::from_iter(parts.iter().flat_map(|&(first, more, step)| (first..=first + more).step_by(step)));
            let array = array(&text).unwrap();
            prop_assert_eq!(Vec::from_iter((0..).map_while(|at| array.index_at(at))), Vec::from_iter(expected));
        }
    }
}
