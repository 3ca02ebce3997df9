//! Lists of nodes, folded as in `gpu[08-10],head`.

use super::units::whole;
use itertools::Itertools;

const MOST_NAMES: usize = 65_536;
const LONGEST_NAME: usize = 255;

pub fn expand(list: &str) -> Result<Vec<String>, String> {
    let mut depth = 0;
    let items = list.split(|c: char| {
        depth += i32::from(c == '[') - i32::from(c == ']');
        depth == 0 && (c == ',' || c.is_whitespace())
    });
    let mut names = Vec::new();
    for item in items.filter(|item| !item.is_empty()) {
        let more = expand_item(item, MOST_NAMES - names.len()).ok_or_else(|| {
            format!(
                "`{item:.60}` is not a list of up to {MOST_NAMES} nodes; write it like n[1-4,7]"
            )
        })?;
        names.extend(more);
    }
    Ok(names)
}

fn expand_item(mut item: &str, most: usize) -> Option<Vec<String>> {
    let mut names = vec![String::new()];
    while !item.is_empty() {
        let (fixed, endings) = match item.split_once('[') {
            Some((fixed, rest)) => {
                let ranges;
                (ranges, item) = rest.split_once(']')?;
                (fixed, numbers(ranges)?)
            }
            None => (std::mem::take(&mut item), vec![String::new()]),
        };
        let longest = |texts: &[String]| texts.iter().map(String::len).max().unwrap_or(0);
        let is_too_long = longest(&names) + fixed.len() + longest(&endings) > LONGEST_NAME;
        if fixed.contains(']') || names.len() * endings.len() > most || is_too_long {
            return None;
        }
        let pairs = names.iter().cartesian_product(&endings);
        names = pairs.map(|(name, ending)| format!("{name}{fixed}{ending}")).collect();
    }
    Some(names)
}

/// The first number of a range gives the width of all.
fn numbers(ranges: &str) -> Option<Vec<String>> {
    let mut all = Vec::new();
    for range in ranges.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (width, first, last) =
            (first.len(), whole::<u64>(first).ok()?, whole::<u64>(last).ok()?);
        if last.checked_sub(first)? >= (MOST_NAMES - all.len()) as u64 || width > 20 {
            return None;
        }
        all.extend((first..=last).map(|number| format!("{number:0width$}")));
    }
    Some(all)
}

/// A key that sorts n9 before n10.
pub fn order(name: &str) -> (String, usize, String) {
    (name.trim_end_matches(|c: char| c.is_ascii_digit()).into(), name.len(), name.into())
}

/// Keeps the order, since that numbers a job's nodes.
pub fn fold(names: &[impl AsRef<str>]) -> String {
    fn split(name: &str) -> (&str, &str) {
        let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
        match whole::<u32>(&name[stem.len()..]) {
            Ok(_) if name.len() - stem.len() <= 10 => name.split_at(stem.len()),
            _ => (name, ""),
        }
    }
    let parts = Vec::from_iter(names.iter().map(|name| split(name.as_ref())));
    let groups = parts.chunk_by(|a, b| a.0 == b.0 && !a.1.is_empty() && !b.1.is_empty());
    let fold_group = |group: &[(&str, &str)]| {
        if let [(stem, number)] = group {
            return format!("{stem}{number}");
        }
        let runs = group.iter().map(|part| (part.1, part.1)).coalesce(|run, next| {
            let (width, last) = (run.0.len(), whole::<u64>(run.1).unwrap_or(0));
            let follows = next.0 == format!("{:0width$}", last + 1);
            if follows { Ok((run.0, next.1)) } else { Err((run, next)) }
        });
        let mut ranges = runs.map(|(a, b)| if a == b { a.into() } else { format!("{a}-{b}") });
        format!("{}[{}]", group[0].0, ranges.join(","))
    };
    groups.map(fold_group).join(",")
}

/// As in `gpu[01-04],head`, whatever their order.
pub fn fold_sorted(names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let mut names = Vec::from_iter(names);
    names.sort_by_cached_key(|name| order(name.as_ref()));
    fold(&names)
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn lists_read_and_fold_as_slurms() {
        assert_eq!(expand("r[1-2]n[09-10],a").unwrap().join(" "), "r1n09 r1n10 r2n09 r2n10 a");
        assert_eq!(fold(&["n1", "n2", "n3", "n9", "n10", "a", "g08"]), "n[1-3,9-10],a,g08");
        for list in ["n[1", "n1]", "n[2-1]", "n[a]", "n[0-65536]", "n[0-999][0-999]"] {
            assert!(expand(list).is_err(), "{list}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_folded_list_expands_to_the_same_names(names in prop::collection::vec("(n|a-1\\.b|7)[0189]{0,3}", 0..12)) {
            prop_assert_eq!(expand(&fold(&names)), Ok(names));
        }
    }
}
