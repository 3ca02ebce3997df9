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
    let [_, daemon, verb, flags @ ..] = &words[..] else { return Ok(args) };
    let value_of = |name: &str| {
        let mut numbered = flags.iter().enumerate();
        numbered.find_map(|(at, word)| match word.strip_prefix("--")?.strip_prefix(name)? {
            "" => flags.get(at + 1).map(String::as_str),
            rest => rest.strip_prefix('='),
        })
    };
    let Some(path) = value_of("config")
        .filter(|_| daemon == "scheduler" || (daemon == "agent" && verb == "run"))
    else {
        return Ok(args);
    };
    let mut cli = cli();
    // A command's flags are deferred until then.
    cli.build();
    let keys_of = |verb: &str| -> Vec<_> {
        let command = cli.find_subcommand(daemon).and_then(|daemon| daemon.find_subcommand(verb));
        let arguments = command.into_iter().flat_map(clap::Command::get_arguments);
        arguments
            .filter(|arg| !arg.is_hide_set())
            .filter_map(|arg| Some(arg.get_long()?.replace('-', "_")))
            .filter(|key| key != "config" && key != "help")
            .collect()
    };
    // The file is the daemon's, and a command such as `backup` takes only some of it.
    let (known, taken) = (keys_of("run"), keys_of(verb));

    for (key, value) in Document::open(Path::new(path))?.parse::<BTreeMap<String, Value>>()? {
        if !known.contains(&key.replace('-', "_")) {
            let hint = did_you_mean(&key, known.iter().map(String::as_str));
            Err(Usage(format!("{path}: `{key}` is not a flag of `ranq {daemon} run`{hint}")))?;
        }
        if !taken.contains(&key.replace('-', "_")) {
            continue;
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
