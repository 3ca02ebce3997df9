//! Takes fields out of a loosely typed file, and names those that nobody took.

use crate::did_you_mean;
use serde_json::{Map, Value};
use std::{cell::RefCell, collections::BTreeSet, rc::Rc};

pub(super) type Read<T> = Result<T, String>;

/// Null counts as absent. When it is dropped, what is left in it is added to `unread`.
pub(super) struct Fields {
    prefix: String,
    left: Map<String, Value>,
    asked_for: Vec<&'static str>,
    unread: Rc<RefCell<BTreeSet<String>>>,
}

impl Fields {
    /// Returns what `read` made, and a warning for each field that it did not take.
    pub fn read_all<T>(
        left: Map<String, Value>,
        read: impl FnOnce(&mut Self) -> Read<T>,
    ) -> Read<(T, Vec<String>)> {
        let unread = Rc::<RefCell<_>>::default();
        let made = read(&mut Self {
            prefix: String::new(),
            left,
            asked_for: Vec::new(),
            unread: unread.clone(),
        })?;
        Ok((made, unread.take().into_iter().collect()))
    }

    /// A field's whole name, in backquotes.
    pub fn name(&self, key: &str) -> String {
        format!("`{}{key:.80}`", self.prefix)
    }

    pub fn take(&mut self, key: &'static str) -> Option<Value> {
        self.asked_for.push(key);
        self.left.remove(key).filter(|value| !value.is_null())
    }

    /// For fields that are known, and mean nothing here.
    pub fn ignore(&mut self, keys: &[&'static str], why: &str) {
        for key in keys {
            if self.take(key).is_some() {
                self.unread.borrow_mut().insert(format!("{} is ignored: {why}", self.name(key)));
            }
        }
    }

    pub fn text(&mut self, key: &'static str) -> Read<Option<String>> {
        self.take(key).map(|value| self.as_text(key, value)).transpose()
    }

    fn as_text(&self, key: &str, value: Value) -> Read<String> {
        match value {
            Value::String(text) => Ok(text),
            Value::Null => Ok(String::new()),
            Value::Number(number) => Ok(number.to_string()),
            // As the Python clients spelled them.
            Value::Bool(truth) => Ok(if truth { "True" } else { "False" }.into()),
            _ => Err(format!("{} must be text", self.name(key))),
        }
    }

    /// A list, or its one item.
    pub fn texts(&mut self, key: &'static str) -> Read<Vec<String>> {
        match self.take(key) {
            Some(Value::Array(items)) => {
                items.into_iter().map(|item| self.as_text(key, item)).collect()
            }
            one => one.into_iter().map(|item| self.as_text(key, item)).collect(),
        }
    }

    /// For fields whose names the user chooses.
    pub fn all_texts(&mut self) -> Read<Vec<(String, String)>> {
        let all = std::mem::take(&mut self.left).into_iter();
        all.map(|(key, value)| self.as_text(&key, value).map(|text| (key, text))).collect()
    }

    pub fn entries(&mut self) -> Read<Vec<(String, Self)>> {
        let all = std::mem::take(&mut self.left).into_iter().filter(|(_, value)| !value.is_null());
        all.map(|(key, value)| Ok((key.clone(), self.within(key, value)?))).collect()
    }

    pub fn peek(&self, key: &str) -> Option<&str> {
        self.left.get(key)?.as_str()
    }

    pub fn has(&self, key: &str) -> bool {
        self.left.get(key).is_some_and(|value| !value.is_null())
    }

    pub fn is_list(&self, key: &str) -> bool {
        self.left.get(key).is_some_and(Value::is_array)
    }

    pub fn is_set_of_fields(&self, key: &str) -> bool {
        self.left.get(key).is_some_and(Value::is_object)
    }

    pub fn give_default(&mut self, key: &str, value: &Value) {
        if !self.has(key) {
            self.left.insert(key.into(), value.clone());
        }
    }

    /// For what is another command's to read.
    pub fn pass_over_the_rest(&mut self) {
        self.left.clear();
    }

    pub fn required(&mut self, key: &'static str) -> Read<String> {
        self.text(key)?.filter(|text| !text.trim().is_empty()).ok_or_else(|| self.missing(key))
    }

    pub fn missing(&self, key: &str) -> String {
        let near = self.left.keys().find(|other| !did_you_mean(other, [key]).is_empty());
        let hint = near.map(|other| format!("; is {} meant for it?", self.name(other)));
        format!("{} is missing{}", self.name(key), hint.unwrap_or_default())
    }

    /// `"2"` and 2.7 are both 2.
    pub fn whole<T: TryFrom<i64>>(&mut self, key: &'static str) -> Read<Option<T>> {
        let parse = |text: String| {
            let number = text.trim().parse::<f64>().ok().filter(|number| number.is_finite());
            number
                .and_then(|number| (number as i64).try_into().ok())
                .ok_or_else(|| format!("{} must be a whole number, not {text:.40}", self.name(key)))
        };
        let text =
            self.left.get(key).map(|value| value.as_str().map_or(value.to_string(), String::from));
        let number = text.filter(|text| text != "null").map(parse).transpose();
        self.take(key);
        number
    }

    pub fn switch(&mut self, key: &'static str) -> Read<Option<bool>> {
        let parsed = self.text(key)?.map(|text| text.to_lowercase().parse()).transpose();
        parsed.map_err(|_| format!("{} must be true or false", self.name(key)))
    }

    fn within(&self, key: String, value: Value) -> Read<Self> {
        let Value::Object(left) = value else {
            return Err(format!("{} must be a set of fields", self.name(&key)));
        };
        Ok(Self {
            prefix: format!("{}{key}.", self.prefix),
            left,
            asked_for: Vec::new(),
            unread: self.unread.clone(),
        })
    }

    pub fn child(&mut self, key: &'static str) -> Read<Option<Self>> {
        self.take(key).map(|value| self.within(key.into(), value)).transpose()
    }

    /// An absent one reads as empty.
    pub fn part(&mut self, key: &'static str) -> Read<Self> {
        let value = self.take(key).unwrap_or(Value::Object(Map::new()));
        self.within(key.into(), value)
    }

    pub fn list(&mut self, key: &'static str) -> Read<Vec<Self>> {
        match self.take(key) {
            None => Ok(Vec::new()),
            Some(Value::Array(items)) => {
                items.into_iter().map(|item| self.within(format!("{key}[]"), item)).collect()
            }
            Some(_) => Err(format!("{} must be a list", self.name(key))),
        }
    }
}

impl Drop for Fields {
    fn drop(&mut self) {
        for (key, _) in self.left.iter().filter(|(_, value)| !value.is_null()) {
            let hint = did_you_mean(key, self.asked_for.iter().copied());
            self.unread
                .borrow_mut()
                .insert(format!("{} is unknown, and ignored{hint}", self.name(key)));
        }
    }
}
