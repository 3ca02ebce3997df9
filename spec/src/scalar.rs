//! A value reads the same from a flag and from a file, quoted or not: all go through `FromStr`.

use serde::{Deserializer, de};
use std::{fmt, marker::PhantomData, str::FromStr};

pub(crate) fn parse<'de, D, T>(input: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: FromStr<Err = String>,
{
    input.deserialize_any(Scalar(PhantomData))
}

struct Scalar<T>(PhantomData<T>);

impl<T: FromStr<Err = String>> de::Visitor<'_> for Scalar<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a single value")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        text.trim().parse().map_err(E::custom)
    }

    fn visit_unit<E: de::Error>(self) -> Result<T, E> {
        Err(E::custom("this field has no value; give it one, or remove the line"))
    }

    fn visit_bool<E: de::Error>(self, value: bool) -> Result<T, E> {
        self.visit_str(&value.to_string())
    }

    fn visit_u64<E: de::Error>(self, value: u64) -> Result<T, E> {
        self.visit_str(&value.to_string())
    }

    fn visit_i64<E: de::Error>(self, value: i64) -> Result<T, E> {
        self.visit_str(&value.to_string())
    }

    fn visit_f64<E: de::Error>(self, value: f64) -> Result<T, E> {
        self.visit_str(&value.to_string())
    }
}

/// Gives types the serde forms of their `FromStr` and `Display`. Numbers stay numbers.
macro_rules! serde_as_text {
    ($($kind:ty),*) => {$(
        impl<'de> serde::Deserialize<'de> for $kind {
            fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
                crate::scalar::parse(input)
            }
        }

        impl serde::Serialize for $kind {
            fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
                let text = self.to_string();
                match text.parse() {
                    Ok(number) => out.serialize_u32(number),
                    Err(_) => out.serialize_str(&text),
                }
            }
        }
    )*};
}
pub(crate) use serde_as_text;

/// Declares an enum whose values are fixed words, read in any case.
macro_rules! words {
    ($(#[$doc:meta])* $kind:ident { $($(#[$mark:meta])* $variant:ident = $word:literal $(| $alias:literal)*),* $(,)? }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
        pub enum $kind { $($(#[$mark])* $variant),* }

        impl std::str::FromStr for $kind {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                $(if text.eq_ignore_ascii_case($word) $(|| text.eq_ignore_ascii_case($alias))* {
                    return Ok(Self::$variant);
                })*
                let words = [$($word),*];
                let hint = crate::did_you_mean(text, words);
                Err(format!("`{text}` is not one of {}{hint}", words.join(", ")))
            }
        }

        impl std::fmt::Display for $kind {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(match self { $(Self::$variant => $word),* })
            }
        }

        crate::scalar::serde_as_text!($kind);
        crate::schema::written_as!($kind, crate::schema::one_of(&[$($word),*], &[$($($alias,)*)*]));
    };
}
pub(crate) use words;

struct Whole(u32);

impl FromStr for Whole {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.parse()
            .map(Self)
            .map_err(|_| format!("`{text}` is not a whole number from 0 to {}", u32::MAX))
    }
}

serde_as_text!(Whole);

impl fmt::Display for Whole {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

pub(crate) fn whole<'de, D: Deserializer<'de>>(input: D) -> Result<u32, D::Error> {
    parse(input).map(|Whole(number)| number)
}

pub(crate) fn optional_whole<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u32>, D::Error> {
    let number: Option<Whole> = serde::Deserialize::deserialize(input)?;
    Ok(number.map(|Whole(number)| number))
}

struct Switch(bool);

impl FromStr for Switch {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.to_ascii_lowercase().as_str() {
            "true" | "yes" | "on" => Ok(Self(true)),
            "false" | "no" | "off" => Ok(Self(false)),
            _ => Err(format!("`{text}` is neither true nor false")),
        }
    }
}

pub(crate) fn switch<'de, D: Deserializer<'de>>(input: D) -> Result<bool, D::Error> {
    parse(input).map(|Switch(on)| on)
}

struct JobId(u64);

impl FromStr for JobId {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.parse()
            .map(Self)
            .map_err(|_| format!("`{text}` is not a job's id, as `ranq submit` prints it"))
    }
}

impl<'de> serde::Deserialize<'de> for JobId {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        parse(input)
    }
}

struct JobIds;

impl<'de> de::Visitor<'de> for JobIds {
    type Value = Vec<u64>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a job's id, or a list of them")
    }

    fn visit_u64<E: de::Error>(self, id: u64) -> Result<Vec<u64>, E> {
        Ok(vec![id])
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Vec<u64>, E> {
        Ok(vec![text.trim().parse::<JobId>().map_err(E::custom)?.0])
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, mut items: A) -> Result<Vec<u64>, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose())
            .map(|id| id.map(|JobId(id)| id))
            .collect()
    }
}

pub(crate) fn job_ids<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<u64>, D::Error> {
    input.deserialize_any(JobIds)
}
