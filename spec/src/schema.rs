//! JSON Schemas of the job and pool files. Fields and their descriptions come from the model.
//!
//! A schema knows each value's form. Rules between fields are left to `check`.

use crate::{
    Array, Command, Count, Duration, Image, Job, JobInput, Mount, Pool, Priority, RanksPerNode,
    Size, StoragePath, Sweep,
};
use schemars::{
    JsonSchema, Schema, SchemaGenerator, generate::SchemaSettings, json_schema,
    transform::RecursiveTransform,
};
use serde_json::{Value, json};

const WHOLE: &str = r"\+?\d+";
const ANY_SCALAR: [&str; 3] = ["string", "number", "boolean"];
const STORAGE_NAME: &str = r"[0-9A-Za-z][\w.-]*";

/// A job file is one job, or a list of them.
pub fn job_schema() -> Value {
    let mut schema = schema_of::<Job>("ranq job");
    schema["type"] = json!(["object", "array", "null"]);
    schema["items"] = json!({"type": "object", "allOf": [{"$ref": "#"}]});
    schema
}

pub fn pool_schema() -> Value {
    schema_of::<Pool>("ranq pool")
}

fn schema_of<T: JsonSchema>(title: &str) -> Value {
    // Editors know no later draft well.
    let settings = SchemaSettings::draft07()
        .with(|settings| settings.inline_subschemas = true)
        .with_transform(RecursiveTransform(allow_other_spellings));
    let mut schema = settings.into_generator().into_root_schema_for::<T>().to_value();
    schema["title"] = title.into();
    schema
}

/// The reader takes a value whether or not it is quoted, and an empty one for an empty collection.
fn allow_other_spellings(schema: &mut Schema) {
    if schema.get("pattern").is_some() {
        return;
    }
    let mut kinds = match schema.get("type") {
        Some(Value::Array(kinds)) => kinds.clone(),
        Some(kind) => vec![kind.clone()],
        None => return,
    };
    let not_null = kinds.iter().filter_map(Value::as_str).filter(|kind| *kind != "null");
    let (others, pattern): (&[&str], _) = match Vec::from_iter(not_null)[..] {
        ["string"] => (&["number", "boolean", "null"], None),
        ["integer"] => (&["string"], Some(WHOLE)),
        ["boolean"] => (&["string"], Some("true|false|yes|no|on|off")),
        ["object" | "array"] => (&["null"], None),
        _ => return,
    };
    kinds.retain(|kind| !others.iter().any(|other| kind == other));
    kinds.extend(others.iter().map(|&other| other.into()));
    schema.insert("type".into(), kinds.into());
    if let Some(pattern) = pattern {
        schema.insert("pattern".into(), in_any_case(pattern).into());
    }
    // Such as `uint32`, which strict validators do not know.
    schema.remove("format");
}

/// A schema's patterns take no flags. This one may have no letters between `[` and `]`.
fn in_any_case(pattern: &str) -> String {
    let (mut either, mut is_escaped) = (String::new(), false);
    for c in pattern.chars() {
        if c.is_ascii_alphabetic() && !is_escaped {
            either.extend(['[', c.to_ascii_lowercase(), c.to_ascii_uppercase(), ']']);
        } else {
            either.push(c);
        }
        is_escaped = c == '\\' && !is_escaped;
    }
    format!(r"^\s*({either})\s*$")
}

/// An editor offers the words. The pattern lets their other spellings pass.
pub(crate) fn one_of(words: &[&str], aliases: &[&str]) -> Schema {
    let pattern = in_any_case(&[words, aliases].concat().join("|"));
    let mut forms = vec![json!({"enum": words}), json!({"type": "string", "pattern": pattern})];
    let numbers = Vec::from_iter(aliases.iter().flat_map(|alias| alias.parse::<u32>()));
    forms.extend((!numbers.is_empty()).then(|| json!({"enum": numbers})));
    json_schema!({"anyOf": forms})
}

fn whole_or(words: &[&str]) -> Schema {
    let pattern = in_any_case(&[&[WHOLE], words].concat().join("|"));
    json_schema!({"type": ["integer", "string"], "minimum": 0, "pattern": pattern, "examples": words})
}

pub(crate) fn job_ids(_: &mut SchemaGenerator) -> Schema {
    let id = json!({"type": "integer", "minimum": 0});
    json_schema!({"anyOf": [id, {"type": "array", "items": id}]})
}

fn command() -> Schema {
    json_schema!({"type": ["string", "array", "integer", "boolean", "null"], "items": {"type": "string"}})
}

fn size() -> Schema {
    json_schema!({
        "type": "string",
        "pattern": in_any_case(r"(\d+\.?\d*|\.\d+)\s*(b|(k|m|g|t|p)i?b?)"),
        "patternErrorMessage": "Write a size like 512MiB or 16GiB.",
    })
}

fn duration() -> Schema {
    let unit = "w|d|h|m|s|ms|us|µs|ns|\
                (wk|week|day|hr|hour|min|minute|(m|u|µ|n)?sec|second|(milli|micro|nano)(second)?)s?";
    let span = format!(r"\+?([\d.,]*\d\.?\s*({unit}),?\s*)+");
    let (clock, iso) = (r"(\d+-)?\d+:[0-5]?\d:[0-5]?\d", r"\+?p(t?[\d.,]+(w|d|h|m|s))+");
    json_schema!({
        "type": ["string", "integer"],
        "minimum": 0,
        "maximum": 0,
        "pattern": in_any_case(&format!("0|{span}|{clock}|{iso}")),
        "patternErrorMessage": "Write a time like 90m, 2d12h or 1:30:00.",
    })
}

fn array() -> Schema {
    let number = r"\s*\+?\d+\s*";
    let range = format!("{number}(-{number}(:{number})?)?");
    json_schema!({
        "type": ["string", "integer"],
        "minimum": 0,
        "pattern": format!("^{range}(,{range})*(%{number})?$"),
        "patternErrorMessage": "Write an array like 0-99, 1,5,9, 0-99:10 or 0-99%8.",
    })
}

fn text_like(pattern: &str) -> Schema {
    json_schema!({"type": ANY_SCALAR, "pattern": format!(r"^\s*({pattern})\s*$")})
}

/// Gives a schema to a type that reads itself.
macro_rules! written_as {
    ($kind:ty, $schema:expr) => {
        impl schemars::JsonSchema for $kind {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($kind).into()
            }

            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                $schema
            }
        }
    };
}
pub(crate) use written_as;

written_as!(Array, array());
written_as!(Command, command());
written_as!(Count, whole_or(&["all"]));
written_as!(Duration, duration());
written_as!(Image, text_like(r"[0-9A-Za-z][\w./:@-]*|[^:]*\.(sif|simg)"));
written_as!(JobInput, text_like("[^/].*"));
written_as!(Mount, text_like(&format!("{STORAGE_NAME}(/[^:]*)?(:[rR][oOwW])?")));
written_as!(
    Priority,
    json_schema!({
        "type": ["integer", "string"],
        "minimum": -1000,
        "maximum": 1000,
        "pattern": in_any_case(r"[+-]?0*(\d{1,3}|1000)"),
    })
);
written_as!(RanksPerNode, whole_or(&["gpus", "cpus"]));
written_as!(Size, size());
written_as!(StoragePath, text_like(&format!("{STORAGE_NAME}(/.*)?")));
written_as!(Sweep, json_schema!({"type": "object", "additionalProperties": command()}));
