//! Sizes and lengths of time, as people write them.

use crate::scalar::serde_as_text;
use std::{fmt, str::FromStr};

/// A number of bytes. Every unit is binary: `16G`, `16GB` and `16GiB` are the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size(pub u64);

const SIZE_UNITS: [(&str, u32); 5] =
    [("PiB", 50), ("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10)];

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let unreadable = || format!("`{text}` is not a size; write it like 512MiB or 16GiB");
        let digits = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
        let (number, unit) = (&text[..digits], text[digits..].trim_start());
        let value: f64 = number.parse().map_err(|_| unreadable())?;
        let shift = match unit.to_ascii_uppercase().as_str() {
            "" => return Err(format!("`{text}` has no unit; write {text}MiB or {text}GiB")),
            "B" => 0,
            unit => {
                let letter = unit.strip_suffix('B').unwrap_or(unit);
                let letter = letter.strip_suffix('I').unwrap_or(letter);
                SIZE_UNITS.iter().find(|(name, _)| &name[..1] == letter).ok_or_else(unreadable)?.1
            }
        };
        let bytes = match number.parse::<u64>() {
            Ok(whole) => whole.checked_mul(1 << shift),
            Err(_) => Some(value * (1u64 << shift) as f64)
                .filter(|&b| b < u64::MAX as f64)
                .map(|b| b as u64),
        };
        bytes.map(Self).ok_or_else(|| format!("`{text}` is too large"))
    }
}

/// Exact, so that it reads back the same.
impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match SIZE_UNITS.iter().find(|(_, shift)| self.0 > 0 && self.0.trailing_zeros() >= *shift) {
            Some((unit, shift)) => write!(f, "{}{unit}", self.0 >> shift),
            None => write!(f, "{}B", self.0),
        }
    }
}

/// A length of time, to the millisecond.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Duration(u64);

const DAY_MS: u64 = 86_400_000;

impl Duration {
    const LONGEST: u64 = 3650 * DAY_MS;

    pub const fn from_millis(millis: u64) -> Self {
        Self(millis)
    }

    pub const fn from_secs(seconds: u64) -> Self {
        Self(seconds * 1000)
    }

    pub const fn millis(self) -> u64 {
        self.0
    }
}

impl FromStr for Duration {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_number =
            |text: &str| !text.is_empty() && text.chars().all(|c| c.is_ascii_digit() || c == '.');
        if text == "0" {
            return Ok(Self(0));
        } else if is_number(text) {
            return Err(format!("`{text}` has no unit; write {text}s, {text}m or {text}h"));
        } else if let Some((a, b)) =
            text.split_once(':').filter(|(a, b)| is_number(a) && is_number(b))
        {
            return Err(format!("`{text}` is ambiguous; write {a}h{b}m or {a}m{b}s"));
        }
        let millis = if text.contains(':') { clock_millis(text) } else { span_millis(text) };
        match millis {
            Some(millis) if millis <= Self::LONGEST => Ok(Self(millis)),
            Some(_) => Err(format!("`{text}` is longer than ten years")),
            None => Err(format!(
                "`{text}` is not a length of time; write it like 90m, 2d12h or 1:30:00"
            )),
        }
    }
}

/// `H:MM:SS`, or Slurm's `D-H:MM:SS`.
fn clock_millis(text: &str) -> Option<u64> {
    let (days, clock) = text.split_once('-').unwrap_or(("0", text));
    let [hours, minutes, seconds] = clock.split(':').collect::<Vec<_>>()[..] else { return None };
    let number = |text: &str| text.parse::<u32>().ok().map(u64::from);
    let below_sixty = |text: &str| number(text).filter(|&n| n < 60);
    let hours = number(days)? * 24 + number(hours)?;
    Some(((hours * 60 + below_sixty(minutes)?) * 60 + below_sixty(seconds)?) * 1000)
}

fn span_millis(text: &str) -> Option<u64> {
    let text = text.to_ascii_lowercase();
    // jiff takes no fraction of a day.
    if let Some(days) = text.strip_suffix('d').and_then(|days| days.parse::<f64>().ok()) {
        return (days >= 0.0).then_some((days * DAY_MS as f64) as u64);
    }
    let span: jiff::Span = text.parse().ok()?;
    let exact = span.to_duration(jiff::SpanRelativeTo::days_are_24_hours()).ok()?;
    u64::try_from(exact.as_millis()).ok()
}

impl fmt::Display for Duration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0 == 0 {
            return f.write_str("0s");
        }
        let mut left = self.0;
        for (unit, millis) in
            [("d", DAY_MS), ("h", 3_600_000), ("m", 60_000), ("s", 1000), ("ms", 1)]
        {
            if left >= millis {
                write!(f, "{}{unit}", left / millis)?;
                left %= millis;
            }
        }
        Ok(())
    }
}

serde_as_text!(Size, Duration);

/// Completes "the files are kept ...". The largest `i64` means that no time is set.
pub fn kept_for(millis: u64) -> String {
    match millis < i64::MAX as u64 {
        true => format!("for {}", Duration::from_millis(millis)),
        false => "until they are fetched or removed".into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn sizes_read_as_meant() {
        for text in ["16G", "16GiB", "16 GB", "16gi", "16384M", "0.015625T"] {
            assert_eq!(text.parse(), Ok(Size(16 << 30)), "{text}");
        }
        for text in ["16", "G", "16X", "-1G", "1,5G", "99999999P", "1.2.3G"] {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
    }

    #[test]
    fn times_read_as_meant() {
        for text in
            ["90m", "1:30:00", "01:30:00", "1h30m", "1.5h", "1h 30min", "5400s", "90M", "PT90M"]
        {
            assert_eq!(text.parse(), Ok(Duration::from_secs(5400)), "{text}");
        }
        for text in ["36h", "1d12h", "1.5d", "1-12:00:00", "36:00:00"] {
            assert_eq!(text.parse(), Ok(Duration::from_secs(36 * 3600)), "{text}");
        }
        for text in ["-5m", "1:75:00", "soon", "1 month", "", "infd", "nand"] {
            assert!(text.parse::<Duration>().is_err(), "{text}");
        }
    }

    #[test]
    fn ambiguous_times_are_refused_with_both_readings() {
        assert_eq!(
            "90".parse::<Duration>().unwrap_err(),
            "`90` has no unit; write 90s, 90m or 90h"
        );
        assert_eq!(
            "1:30".parse::<Duration>().unwrap_err(),
            "`1:30` is ambiguous; write 1h30m or 1m30s"
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn printed_values_read_back(bytes: u64, millis in 0..Duration::LONGEST) {
            prop_assert_eq!(Size(bytes).to_string().parse(), Ok(Size(bytes)));
            prop_assert_eq!(Duration(millis).to_string().parse(), Ok(Duration(millis)));
        }
    }
}
