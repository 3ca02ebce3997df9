//! Turns a daemon's `--config FILE` into the flags that it stands for.

use anyhow::Result;
use ranq_client::Usage;
use ranq_spec::{Document, did_you_mean};
use serde_json::Value;
use std::{collections::BTreeMap, ffi::OsString, path::Path};

pub fn with_config_file(
    mut args: Vec<OsString>,
    cli: &dyn Fn() -> clap::Command,
) -> Result<Vec<OsString>> {
    let words: Vec<String> = args.iter().map(|arg| arg.to_string_lossy().into()).collect();
    let [_, daemon, run, flags @ ..] = &words[..] else { return Ok(args) };
    let value_of = |name: &str| {
        let mut numbered = flags.iter().enumerate();
        numbered.find_map(|(at, word)| match word.strip_prefix("--")?.strip_prefix(name)? {
            "" => flags.get(at + 1).map(String::as_str),
            rest => rest.strip_prefix('='),
        })
    };
    let Some(path) = value_of("config")
        .filter(|_| ["scheduler", "agent"].contains(&daemon.as_str()) && run == "run")
    else {
        return Ok(args);
    };
    let cli = cli();
    let command = cli.find_subcommand(daemon).and_then(|daemon| daemon.find_subcommand(run));
    let shown =
        command.into_iter().flat_map(clap::Command::get_arguments).filter(|arg| !arg.is_hide_set());
    let known: Vec<_> = shown
        .filter_map(|arg| Some(arg.get_long()?.replace('-', "_")))
        .filter(|key| key != "config")
        .collect();

    for (key, value) in Document::open(Path::new(path))?.parse::<BTreeMap<String, Value>>()? {
        if !known.contains(&key.replace('-', "_")) {
            let hint = did_you_mean(&key, known.iter().map(String::as_str));
            Err(Usage(format!("{path}: `{key}` is not a flag of `ranq {daemon} run`{hint}")))?;
        }
        let flag = key.replace('_', "-");
        let values = if let Value::Array(values) = value { values } else { vec![value] };
        for value in values.iter().filter(|value| !value.is_null() && value_of(&flag).is_none()) {
            args.push(
                format!(
                    "--{flag}={}",
                    value.as_str().map_or_else(|| value.to_string(), String::from)
                )
                .into(),
            );
        }
    }
    Ok(args)
}
