use serde::{Deserialize, Deserializer, Serialize, de};
use std::fmt;

/// Text runs in a shell; a list runs as it is.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum Command {
    Script(String),
    Argv(Vec<String>),
}

/// Linux refuses a longer argument or variable.
pub(crate) const MAX_ARGUMENT_BYTES: usize = 127 << 10;

impl Default for Command {
    fn default() -> Self {
        Self::Argv(Vec::new())
    }
}

impl Command {
    /// As a shell would split it, with nothing expanded.
    pub fn words(&self) -> Option<Vec<String>> {
        match self {
            Self::Script(text) => shlex::split(text),
            Self::Argv(words) => Some(words.clone()),
        }
    }

    pub(crate) fn parts(&self) -> &[String] {
        match self {
            Self::Script(text) => std::slice::from_ref(text),
            Self::Argv(words) => words,
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.parts().first().is_none_or(|first| first.trim().is_empty())
    }

    pub(crate) fn check(&self) -> Result<(), String> {
        if self.is_empty() {
            Err("is empty; give it something to run, or remove it".into())
        } else if self.parts().iter().any(|part| part.contains('\0')) {
            Err("holds a NUL character, which no program can be given".into())
        } else if self.parts().iter().any(|part| part.len() > MAX_ARGUMENT_BYTES) {
            Err("is longer than 127 KiB; put it in a file, and name that in `send`".into())
        } else {
            Ok(())
        }
    }
}

impl fmt::Display for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Script(text) => f.write_str(text.trim_end()),
            Self::Argv(words) => {
                let quoted = shlex::try_join(words.iter().map(String::as_str));
                f.write_str(&quoted.unwrap_or_else(|_| words.join(" ")))
            }
        }
    }
}

// By hand, since an untagged enum loses line numbers and the spelling of numbers.
impl<'de> Deserialize<'de> for Command {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(TextOrList)
    }
}

/// For a list field that may also be written as its one item.
pub(crate) fn one_or_many<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    Ok(Option::<Command>::deserialize(input)?.unwrap_or_default().parts().to_vec())
}

struct TextOrList;

impl<'de> de::Visitor<'de> for TextOrList {
    type Value = Command;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("text or a list")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Command, E> {
        Ok(Command::Script(text.to_owned()))
    }

    fn visit_unit<E: de::Error>(self) -> Result<Command, E> {
        Ok(Command::default())
    }

    // `true` and `false` are programs too.
    fn visit_bool<E: de::Error>(self, value: bool) -> Result<Command, E> {
        self.visit_str(&value.to_string())
    }

    fn visit_u64<E: de::Error>(self, value: u64) -> Result<Command, E> {
        self.visit_str(&value.to_string())
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, mut items: A) -> Result<Command, A::Error> {
        let mut words = Vec::new();
        while let Some(word) = items.next_element()? {
            words.push(word);
        }
        Ok(Command::Argv(words))
    }
}
