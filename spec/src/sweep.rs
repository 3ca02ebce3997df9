//! A task for each combination of values. Each task's values follow from its index alone.

use crate::{Command, Job, array::MOST_TASKS, is_set_by_ranq, scalar::words};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use std::fmt;

words! { SweepMode { #[default] Grid = "grid", Zip = "zip", Random = "random" } }

/// Variables and their values, in the file's order.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sweep(pub Vec<(String, Vec<String>)>);

/// `uniform(A, B)`, `loguniform(A, B)` or `int(A, B)`.
#[derive(Clone, Copy)]
enum Draw {
    Uniform(f64, f64),
    LogUniform(f64, f64),
    Whole(i64, i64),
}

impl Draw {
    /// `None` for plain values.
    fn of(values: &[String]) -> Option<Result<Self, String>> {
        let [text] = values else { return None };
        let (kind, bounds) = text.strip_suffix(')')?.split_once('(')?;
        let (low, high) =
            bounds.split_once(',').map_or((bounds, ""), |(low, high)| (low.trim(), high.trim()));
        let real = low
            .parse::<f64>()
            .ok()
            .zip(high.parse::<f64>().ok())
            .filter(|(low, high)| low < high && (high - low).is_finite());
        let draw = match kind {
            "uniform" => real.map(|(low, high)| Self::Uniform(low, high)),
            "loguniform" => {
                real.filter(|(low, _)| *low > 0.0).map(|(low, high)| Self::LogUniform(low, high))
            }
            "int" => low
                .parse()
                .ok()
                .zip(high.parse().ok())
                .filter(|(low, high)| low <= high)
                .map(|(low, high)| Self::Whole(low, high)),
            _ => {
                let hint = crate::did_you_mean(kind, ["uniform", "loguniform", "int"]);
                return (real.is_some() && !hint.is_empty())
                    .then(|| Err(format!("has `{text}`{hint}")));
            }
        };
        Some(draw.ok_or_else(|| format!("has `{text}`, which needs a lower bound and a higher one, both above 0 for loguniform")))
    }

    fn value(self, random: u64) -> String {
        let fraction = (random >> 11) as f64 / (1u64 << 53) as f64;
        // Six digits hide the last bits, in which machines' logarithms differ.
        let rounded = |value: f64| format!("{value:.5e}").parse().unwrap_or(value).to_string();
        match self {
            Self::Uniform(low, high) => rounded(low + fraction * (high - low)),
            Self::LogUniform(low, high) => {
                rounded((low.ln() + fraction * (high.ln() - low.ln())).exp())
            }
            Self::Whole(low, high) => (i128::from(low)
                + i128::from(random) % (i128::from(high) - i128::from(low) + 1))
                .to_string(),
        }
    }
}

/// SplitMix64's finaliser. It is written out because a seed must give the same values for ever.
fn mix(state: u64) -> u64 {
    let z = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ (z >> 31)
}

impl Sweep {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl Job {
    pub(crate) fn sweep_size(&self) -> u32 {
        let mut lengths = self.sweep.0.iter().map(|(_, values)| values.len() as u32);
        match self.sweep_mode.unwrap_or_default() {
            SweepMode::Grid => lengths.fold(1, u32::saturating_mul),
            SweepMode::Zip => lengths.next().unwrap_or(0),
            SweepMode::Random => self.sweep_samples.unwrap_or(0),
        }
    }

    /// In a grid the last variable changes fastest.
    pub fn sweep_values(&self, index: u32) -> Vec<(String, String)> {
        let mut rest = index as usize;
        let value = |(name, values): &(String, Vec<String>)| {
            let length = values.len().max(1);
            let at = match self.sweep_mode.unwrap_or_default() {
                SweepMode::Grid => {
                    let at = rest % length;
                    rest /= length;
                    at
                }
                SweepMode::Zip => index as usize,
                SweepMode::Random => {
                    let task = mix(mix(self.sweep_seed.unwrap_or(0).into()) ^ u64::from(index));
                    let random =
                        name.bytes().fold(task, |state, byte| mix(state ^ u64::from(byte)));
                    if let Some(Ok(draw)) = Draw::of(values) {
                        return (name.clone(), draw.value(random));
                    }
                    (random % length as u64) as usize
                }
            };
            (name.clone(), values.get(at).cloned().unwrap_or_default())
        };
        let mut all: Vec<_> = self.sweep.0.iter().rev().map(value).collect();
        all.reverse();
        all
    }

    pub(crate) fn check_sweep(&self) -> Result<(), String> {
        let mode = self.sweep_mode.unwrap_or_default();
        if self.sweep.0.len() > 100 {
            return Err("has more than 100 variables".into());
        }
        for (at, (name, values)) in self.sweep.0.iter().enumerate() {
            let is_variable = name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
                && name.starts_with(|c: char| !c.is_ascii_digit());
            if !is_variable || is_set_by_ranq(name) {
                return Err(format!(
                    "has {name:?}, which cannot be a task's variable; use letters, digits and `_`"
                ));
            } else if self.env.contains_key(name)
                || self.secrets.contains(name)
                || self.sweep.0[..at].iter().any(|(other, _)| other == name)
            {
                return Err(format!("has {name}, which the job sets twice; keep one"));
            } else if values.is_empty()
                || values.iter().any(|value| value.contains('\0') || value.len() > 4096)
            {
                return Err(format!(
                    "needs a list of values for {name}, each of at most 4096 bytes"
                ));
            } else if Draw::of(values).transpose()?.is_some() && mode != SweepMode::Random {
                return Err(format!("draws {name} at random, which needs `sweep_mode: random`"));
            } else if mode == SweepMode::Zip && values.len() as u32 != self.sweep_size() {
                return Err(format!(
                    "is a zip, so {name} needs {} values like the first",
                    self.sweep_size()
                ));
            }
        }
        if !self.sweep.is_empty() && self.sweep_size() > MOST_TASKS {
            return Err(format!("makes more than {MOST_TASKS} tasks; try `sweep_mode: random`"));
        }
        Ok(())
    }
}

impl Serialize for Sweep {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_map(self.0.iter().map(|(name, values)| (name, values)))
    }
}

impl<'de> Deserialize<'de> for Sweep {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_map(Self::default())
    }
}

impl<'de> de::Visitor<'de> for Sweep {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("variables, each with a list of values")
    }

    fn visit_map<A: de::MapAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        while let Some((name, values)) = entries.next_entry::<String, Command>()? {
            self.0.push((name, values.parts().to_vec()));
        }
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use crate::{Document, Job};

    fn tasks(fields: &str) -> Result<Vec<String>, String> {
        let text = format!("command: x\n{fields}");
        let job = Document::from_bytes("f", text.as_bytes())
            .unwrap()
            .parse_checked(Job::check)
            .map_err(|error| error.to_string())?;
        assert_eq!(serde_json::from_str::<Job>(&job.to_json()).unwrap(), job);
        let line = |index| {
            Vec::from_iter(job.sweep_values(index).into_iter().map(|(_, value)| value)).join(" ")
        };
        Ok((0..job.sweep_size()).map(line).collect())
    }

    #[test]
    fn values_keep_their_order_and_spelling() {
        assert_eq!(
            tasks("sweep: {z: [1e-3, 0.10], a: [no, 08]}").unwrap(),
            ["1e-3 no", "1e-3 08", "0.10 no", "0.10 08"]
        );
        assert_eq!(
            tasks("sweep: {z: [1, 2], a: [x, y]}\nsweep_mode: zip").unwrap(),
            ["1 x", "2 y"]
        );
        assert!(
            tasks("sweep: {z: [1, 2], a: [x]}\nsweep_mode: zip")
                .unwrap_err()
                .contains("needs 2 values")
        );
        assert!(tasks("sweep: {z: 'uniform(0, 1)'}").unwrap_err().contains("sweep_mode: random"));
    }

    #[test]
    fn a_seed_gives_the_same_draws_for_ever() {
        let draw = |seed| {
            let sweep = "sweep: {lr: 'loguniform(1e-5, 1e-1)', n: 'int(1, 3)', opt: [a, b]}";
            tasks(&format!("{sweep}\nsweep_mode: random\nsweep_samples: 1000\nsweep_seed: {seed}"))
                .unwrap()
        };
        assert_eq!(draw(7)[..2], ["0.0000935526 3 b", "0.000893258 1 b"]);
        assert_ne!(draw(7), draw(8));
        let share = |holds: fn(&[&str]) -> bool| {
            draw(7).iter().filter(|line| holds(&Vec::from_iter(line.split(' ')))).count()
        };
        assert!((450..550).contains(&share(|values| values[0].parse::<f64>().unwrap() < 1e-3)));
        assert!((130..200).contains(&share(|values| values[1..] == ["3", "b"])));
    }
}
