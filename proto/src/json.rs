//! How messages read as JSON: enums as words, times as RFC 3339.

use serde::{Deserializer, Serialize, Serializer, de::DeserializeOwned, ser::Error};
use std::marker::PhantomData;

/// The lower-case word for an enum value, as JSON has it.
pub fn word(value: impl Serialize) -> String {
    match serde_json::to_value(value) {
        Ok(serde_json::Value::String(word)) => word,
        _ => String::new(),
    }
}

pub(crate) struct Word<E>(PhantomData<E>);

impl<E: TryFrom<i32> + Into<i32> + Default + Serialize + DeserializeOwned> Word<E> {
    pub(crate) fn serialize<S: Serializer>(number: &i32, out: S) -> Result<S::Ok, S::Error> {
        E::try_from(*number).unwrap_or_default().serialize(out)
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<i32, D::Error> {
        E::deserialize(input).map(Into::into)
    }
}

pub(crate) fn is_unspecified(number: &i32) -> bool {
    *number == 0
}

pub(crate) fn time<S: Serializer>(
    time: &Option<prost_types::Timestamp>,
    out: S,
) -> Result<S::Ok, S::Error> {
    let time = time.map(|time| jiff::Timestamp::new(time.seconds, time.nanos));
    time.transpose().map_err(S::Error::custom)?.map(|time| time.to_string()).serialize(out)
}

/// A string that holds JSON is printed as the value it holds.
pub(crate) fn nested<S: Serializer>(text: &str, out: S) -> Result<S::Ok, S::Error> {
    serde_json::from_str::<serde_json::Value>(text).ok().serialize(out)
}

pub(crate) mod base64 {
    use ::base64::{Engine, engine::general_purpose::STANDARD};
    use serde::{Deserialize, Deserializer, Serializer, de::Error};

    pub(crate) fn serialize<S: Serializer>(bytes: &[u8], out: S) -> Result<S::Ok, S::Error> {
        out.serialize_str(&STANDARD.encode(bytes))
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<u8>, D::Error> {
        STANDARD.decode(String::deserialize(input)?).map_err(D::Error::custom)
    }
}
