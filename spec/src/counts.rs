//! The numbers of a job that have words or bounds of their own.

use crate::{
    did_you_mean,
    scalar::{self, serde_as_text},
};
use serde::{Deserialize, Serialize};
use std::{fmt, str::FromStr};

/// Of nodes or GPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Count {
    Exactly(u32),
    All,
}

impl FromStr for Count {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse() {
            Ok(number) => Ok(Self::Exactly(number)),
            Err(_) if text.eq_ignore_ascii_case("all") => Ok(Self::All),
            Err(_) => Err(format!("`{text}` is neither a whole number nor `all`")),
        }
    }
}

impl fmt::Display for Count {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exactly(number) => number.fmt(f),
            Self::All => f.write_str("all"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RanksPerNode {
    Exactly(u32),
    Gpus,
    Cpus,
}

impl FromStr for RanksPerNode {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.to_ascii_lowercase().as_str() {
            "gpus" => Ok(Self::Gpus),
            "cpus" => Ok(Self::Cpus),
            number => number.parse().map(Self::Exactly).map_err(|_| {
                let hint = did_you_mean(text, ["gpus", "cpus"]);
                format!("`{text}` is not a whole number, `gpus` or `cpus`{hint}")
            }),
        }
    }
}

impl fmt::Display for RanksPerNode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exactly(number) => number.fmt(f),
            Self::Gpus => f.write_str("gpus"),
            Self::Cpus => f.write_str("cpus"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Priority(pub i32);

impl FromStr for Priority {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let number = text.parse().ok().filter(|number| (-1000..=1000).contains(number));
        number.map(Self).ok_or_else(|| format!("`{text}` is not a whole number from -1000 to 1000"))
    }
}

impl<'de> Deserialize<'de> for Priority {
    fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        scalar::parse(input)
    }
}

serde_as_text!(Count, RanksPerNode);
