//! Command lines as Slurm's commands read them: by GNU's rules, with any unambiguous prefix.
//!
//! A table is text, with a word for each option: `N|nodes=` has a letter and takes a value,
//! `nice[=]` may take one, and `a|array=|alias` has another name.

use crate::did_you_mean;

#[derive(Clone, Copy, PartialEq)]
enum Takes {
    Nothing,
    Value,
    /// It has a value only if that is in the same word.
    MaybeValue,
}

#[derive(Clone, Copy)]
struct Known {
    letter: Option<char>,
    name: &'static str,
    alias: Option<&'static str>,
    takes: Takes,
}

fn known(table: &'static str) -> impl Iterator<Item = Known> {
    table.split_whitespace().map(|word| {
        let (letter, rest) = match word.as_bytes() {
            [letter, b'|', ..] => (Some(char::from(*letter)), &word[2..]),
            _ => (None, word),
        };
        let (name, alias) = rest.split_once('|').map_or((rest, None), |it| (it.0, Some(it.1)));
        let (name, takes) = match (name.strip_suffix("[=]"), name.strip_suffix('=')) {
            (Some(name), _) => (name, Takes::MaybeValue),
            (_, Some(name)) => (name, Takes::Value),
            _ => (name, Takes::Nothing),
        };
        Known { letter, name, alias, takes }
    })
}

/// The long names in a table.
pub fn names(table: &'static str) -> impl Iterator<Item = &'static str> {
    known(table).map(|option| option.name)
}

/// Options by their long names, in the order given. One with no value has empty text.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Options(Vec<(&'static str, String)>);

impl Options {
    /// Options end at the first other word, which is returned with all that follow it.
    pub fn parse<'a>(
        tables: &[&'static str],
        words: &'a [String],
    ) -> Result<(Self, &'a [String]), String> {
        let table = Vec::from_iter(tables.iter().flat_map(|table| known(table)));
        let (mut options, mut rest) = (Self::default(), words.iter());
        while let Some(word) = rest.as_slice().first().filter(|it| it.len() > 1) {
            let Some(flags) = word.strip_prefix('-') else { break };
            rest.next();
            match flags.strip_prefix('-') {
                Some("") => break,
                Some(long) => options.read_long(&table, long, &mut rest)?,
                None => options.read_letters(&table, flags, &mut rest)?,
            }
        }
        Ok((options, rest.as_slice()))
    }

    /// Options may also stand between and after the other words.
    pub fn parse_mixed(
        tables: &[&'static str],
        mut words: &[String],
    ) -> Result<(Self, Vec<String>), String> {
        let (mut all, mut others) = (Self::default(), Vec::new());
        loop {
            let (options, rest) = Self::parse(tables, words)?;
            all.extend(options);
            let Some((other, rest)) = rest.split_first() else { return Ok((all, others)) };
            others.push(other.clone());
            words = rest;
        }
    }

    fn read_long(
        &mut self,
        table: &[Known],
        word: &str,
        rest: &mut std::slice::Iter<'_, String>,
    ) -> Result<(), String> {
        let (given, value) = word.split_once('=').map_or((word, None), |it| (it.0, Some(it.1)));
        let having = |is_so: &dyn Fn(&str) -> bool| {
            Vec::from_iter(table.iter().filter(|it| is_so(it.name) || it.alias.is_some_and(is_so)))
        };
        let mut found = having(&|name| name == given);
        if found.is_empty() && !given.is_empty() {
            found = having(&|name| name.starts_with(given));
        }
        let option = match found[..] {
            [only] => only,
            [] => {
                let hint = did_you_mean(given, table.iter().map(|option| option.name));
                return Err(format!("unrecognized option '--{given:.60}'{hint}"));
            }
            _ => {
                let names = Vec::from_iter(found.iter().map(|option| option.name)).join(", --");
                return Err(format!("option '--{given}' is ambiguous; write one of --{names}"));
            }
        };
        let value = match (option.takes, value) {
            (Takes::Nothing, Some(_)) => return Err(format!("--{} takes no value", option.name)),
            (Takes::Value, None) => next_value(option, rest)?,
            (_, value) => value.unwrap_or_default(),
        };
        self.set(option.name, value);
        Ok(())
    }

    fn read_letters(
        &mut self,
        table: &[Known],
        word: &str,
        rest: &mut std::slice::Iter<'_, String>,
    ) -> Result<(), String> {
        let mut letters = word.chars();
        while let Some(letter) = letters.next() {
            let option = table.iter().find(|option| option.letter == Some(letter));
            let option = option.ok_or_else(|| format!("invalid option '-{letter}'; see --help"))?;
            match (option.takes, letters.as_str()) {
                (Takes::Nothing, _) => self.set(option.name, ""),
                (Takes::Value, "") => self.set(option.name, next_value(option, rest)?),
                (_, value) => {
                    self.set(option.name, value);
                    break;
                }
            }
        }
        Ok(())
    }

    /// A command line that reads the same.
    pub fn to_words(&self, tables: &[&'static str]) -> Vec<String> {
        let needs_value = |name| {
            tables
                .iter()
                .flat_map(|it| known(it))
                .any(|it| it.name == name && it.takes == Takes::Value)
        };
        let word = |(name, value): (_, &str)| match value.is_empty() && !needs_value(name) {
            true => format!("--{name}"),
            false => format!("--{name}={value}"),
        };
        self.iter().map(word).collect()
    }

    pub fn set(&mut self, name: &'static str, value: impl Into<String>) {
        self.0.push((name, value.into()));
    }

    /// The later ones win.
    pub fn extend(&mut self, later: Self) {
        self.0.extend(later.0);
    }

    pub fn retain(&mut self, keep: impl Fn(&str) -> bool) {
        self.0.retain(|(name, _)| keep(name));
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (&'static str, &str)> {
        self.0.iter().map(|(name, value)| (*name, value.as_str()))
    }

    pub fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    /// Its last value.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.iter().rfind(|option| option.0 == name).map(|option| option.1)
    }

    /// The items of all of its values, each of which may be a list with commas.
    pub fn list(&self, name: &str) -> Vec<&str> {
        let values = self.iter().filter(|option| option.0 == name);
        values.flat_map(|option| option.1.split(',')).filter(|item| !item.is_empty()).collect()
    }

    /// `read` says what is wrong with the value, and this adds the option's name.
    pub fn read<T>(
        &self,
        name: &str,
        read: impl FnOnce(&str) -> Result<T, String>,
    ) -> Result<Option<T>, String> {
        let with_name = |value| read(value).map_err(|why| format!("--{name}={value:.100}: {why}"));
        self.get(name).map(with_name).transpose()
    }
}

fn next_value<'a>(
    option: &Known,
    rest: &mut std::slice::Iter<'a, String>,
) -> Result<&'a str, String> {
    rest.next().map(String::as_str).ok_or_else(|| format!("--{} needs a value", option.name))
}

#[cfg(test)]
mod tests {
    use super::*;

    const TABLE: &str = "N|nodes= nodelist= l|label K|kill[=] per-node=|tasks";

    fn parse(line: &str) -> Result<String, String> {
        let words = Vec::from_iter(line.split(' ').map(String::from));
        let (options, rest) = Options::parse(&[TABLE], &words)?;
        let pairs = Vec::from_iter(options.iter().map(|(name, value)| format!("{name}={value}")));
        Ok(format!("{} | {}", pairs.join(" "), rest.join(" ")))
    }

    #[test]
    fn every_spelling_reads_alike() {
        for line in ["-lN2 a -l", "-l -N 2 a -l", "--lab --nodes 2 a -l", "-l --nodes=2 -- a -l"] {
            assert_eq!(parse(line).unwrap(), "label= nodes=2 | a -l", "{line}");
        }
        assert_eq!(
            parse("-K0 --kill --ta=3 --kill 1").unwrap(),
            "kill=0 kill= per-node=3 kill= | 1"
        );
    }

    #[test]
    fn a_mistake_is_named() {
        for (line, words) in [
            ("--node=1", "write one of --nodes, --nodelist"),
            ("--lable", "'--lable'; did you mean `label`?"),
            ("-lz", "'-z'"),
            ("-N", "--nodes needs a value"),
            ("--label=1", "--label takes no value"),
        ] {
            assert!(parse(line).unwrap_err().contains(words), "{line}");
        }
    }
}
