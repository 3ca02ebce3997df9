use super::{examples, visible_subcommands};
use anyhow::{Context, Result};
use clap::Command;
use clap_mangen::{
    Man,
    roff::{Roff, roman},
};
use std::{fs, io, path::Path};

pub fn write(cli: &Command, folder: &Path) -> Result<()> {
    fs::create_dir_all(folder)
        .and_then(|()| write_tree(cli, cli.get_name(), folder))
        .with_context(|| format!("cannot write the man pages into {}", folder.display()))
}

fn write_tree(command: &Command, path: &str, folder: &Path) -> io::Result<()> {
    let name = path.replace(' ', "-");
    let man = Man::new(command.clone())
        .title(name.to_uppercase())
        .source(concat!("ranq ", env!("CARGO_PKG_VERSION")))
        .manual("ranq manual");
    let mut page = Vec::new();
    man.render_title(&mut page)?;
    man.render_name_section(&mut page)?;
    // Its own would list every flag, and none of their values.
    let usage = command.clone().render_usage().to_string();
    let forms = usage.trim_start_matches("Usage:").lines().map(str::trim);
    verbatim_section("SYNOPSIS", forms).to_writer(&mut page)?;
    man.render_description_section(&mut page)?;
    man.render_options_section(&mut page)?;
    if visible_subcommands(command).next().is_some() {
        man.render_subcommands_section(&mut page)?;
    }
    if let Some(notes) = command.get_after_help() {
        verbatim_section("NOTES", notes.to_string().lines()).to_writer(&mut page)?;
    }
    verbatim_section("EXAMPLES", examples::of(command, path)).to_writer(&mut page)?;
    fs::write(folder.join(format!("{name}.1")), page)?;
    visible_subcommands(command).try_for_each(|subcommand| {
        write_tree(subcommand, &format!("{path} {}", subcommand.get_name()), folder)
    })
}

fn verbatim_section<'a>(heading: &str, lines: impl IntoIterator<Item = &'a str>) -> Roff {
    let mut roff = Roff::new();
    roff.control("SH", [heading]).control("nf", []);
    for line in lines {
        roff.text([roman(line)]);
    }
    roff.control("fi", []);
    roff
}
