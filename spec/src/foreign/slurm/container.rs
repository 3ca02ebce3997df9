//! pyxis gives each step a container, and ranq gives a job one. So a script's `srun` lines are
//! searched for the image that they share. Nothing of the script is run.

use super::Variables;
use crate::{Image, Job, foreign::Notes};
use itertools::Itertools;

const LONGEST_VALUE: usize = 4096;

/// From `[USER@][REGISTRY#]IMAGE[:TAG]`.
pub fn image_of(text: &str) -> Result<Image, String> {
    if !text.ends_with(".sif") && (text.starts_with(['/', '.', '~']) || text.ends_with(".sqsh")) {
        return Err(
            "a squashfs file is not supported; name the image in its registry, or a .sif".into()
        );
    }
    let name = text.strip_prefix("docker://").unwrap_or(text);
    match name.split_once('#') {
        Some((registry, image)) => {
            format!("{}/{image}", registry.rsplit('@').next().unwrap_or(registry)).parse()
        }
        None => name.parse(),
    }
}

/// One item of `--container-mounts`.
#[derive(Clone, Debug, PartialEq)]
pub struct Bind {
    pub source: String,
    pub target: String,
    pub read_only: bool,
}

impl Bind {
    pub fn list(text: &str) -> Result<Vec<Self>, String> {
        let bind = |item: &str| {
            let mut parts = item
                .split(':')
                .map(|part| if part == "/" { part } else { part.trim_end_matches('/') });
            let source = parts.next().unwrap_or_default();
            let target = parts.next().unwrap_or(source);
            let read_only = parts.any(|flags| flags.split('+').any(|flag| flag == "ro"));
            match source.is_empty() || !target.starts_with('/') {
                true => {
                    Err(format!("`{item:.100}` is not SRC:DST[:FLAGS], with a whole path as DST"))
                }
                false => Ok(Self { source: source.into(), target: target.into(), read_only }),
            }
        };
        text.split(',').filter(|item| !item.is_empty()).map(bind).collect()
    }
}

/// Gives the job the image and the mounts that its `srun` lines name. An image that it has already wins.
pub fn find_container(job: &mut Job, variables: &Variables, notes: &mut Notes) {
    let Some(slurm) = &mut job.slurm else { return };
    let mut known = variables.clone();
    known.extend(job.env.clone());
    let (mut images, mut mounts) = (Vec::new(), Vec::new());
    for line in slurm.script.lines().map(str::trim).filter(|line| !line.starts_with('#')) {
        images.extend(value_of("--container-image", line).map(|word| expand(word, &known, 0).0));
        mounts.extend(
            value_of("--container-mounts", line).and_then(|word| expand(word, &known, 0).0),
        );
        note_assignment(line, &mut known);
    }
    // An image from the command line stands in for the script's, but one in the header is its first.
    let in_header = slurm.container_image.clone().filter(|name| {
        let mut directives = slurm.script.lines().filter(|line| line.starts_with("#SBATCH"));
        image_of(name).ok() == job.image && directives.any(|it| it.replace('\\', "").contains(name))
    });
    images.splice(..0, in_header.map(Some));
    let named = Vec::from_iter(
        images
            .iter()
            .flatten()
            .filter(|name| !name.is_empty())
            .unique_by(|name| image_of(name).map_or(name.to_string(), |it| it.to_string())),
    );
    let way_out = "give one to `ranq` as --image, or to `sbatch` as --container-image";
    match (&named[..], &job.image) {
        ([first, second, ..], _) => notes.refusals.push(format!(
            "--container-image is both {first:.100} and {second:.100}, but all steps of a job share one image"
        )),
        ([only], None) => match image_of(only) {
            Ok(image) => job.image = Some(image),
            Err(why) => notes.refusals.push(format!("--container-image={only:.100}: {why}; {way_out}")),
        },
        ([], None) if !images.is_empty() => notes.warnings.push(format!(
            "the value of --container-image is not known before the script runs, so that srun will fail; {way_out}"
        )),
        _ => {}
    }
    if job.image.is_some() {
        if let [only] = named[..] {
            slurm.container_image = Some(only.clone());
        }
        let items =
            mounts.iter().flat_map(|list| list.split(',')).filter(|item| Bind::list(item).is_ok());
        let all = slurm.container_mounts.iter().map(String::as_str).chain(items);
        slurm.container_mounts =
            all.filter(|item| !item.is_empty()).unique().map(String::from).collect();
    }
}

/// The text from the option's value on.
fn value_of<'a>(option: &str, line: &'a str) -> Option<&'a str> {
    let (before, after) = line.split_once(option)?;
    let value = after.strip_prefix(['=', ' '])?.trim_start();
    // The option may itself be within quotes, as in ARGS="--container-image=$IMAGE".
    let open = ['"', '\''].into_iter().find(|&quote| before.matches(quote).count() % 2 == 1);
    open.map_or(Some(value), |quote| value.split(quote).next())
}

fn is_name(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

/// Knows `NAME=WORD`, with or without `export`, and `: "${NAME:=WORD}"`.
fn note_assignment(line: &str, known: &mut Variables) {
    let starts = ["export ", "readonly ", "local "];
    let line = starts.iter().find_map(|start| line.strip_prefix(start)).unwrap_or(line);
    let assigned = match line.strip_prefix(": ") {
        Some(word) => {
            word.trim_start_matches(['"', '$', '{']).split_once(":=").map(|it| (it.0, word))
        }
        None => line.split_once('='),
    };
    if let Some((name, word)) = assigned.filter(|(name, _)| is_name(name)) {
        match expand(word, known, 0).0 {
            Some(value) => known.insert(name.into(), value),
            None => known.remove(name),
        };
    }
}

/// The first word of `text` as a shell would expand it, or `None` if that cannot be known. Returns the rest too.
fn expand<'a>(text: &'a str, known: &Variables, depth: u32) -> (Option<String>, &'a str) {
    let (mut word, mut quote, mut letters) = (Some(String::new()), None, text.chars());
    while let Some(letter) = letters.next() {
        let part = match (letter, quote) {
            (_, Some(open)) if letter == open => {
                quote = None;
                continue;
            }
            ('"' | '\'', None) => {
                quote = Some(letter);
                continue;
            }
            (_, Some('\'')) => Some(letter.into()),
            ('\\', _) => Some(letters.next().into_iter().collect()),
            ('}', None) if depth > 0 => break,
            (' ' | '\t' | ';' | ')', None) if depth == 0 => break,
            ('`', _) | ('(', None) => None,
            ('$', _) => {
                let (value, rest) = variable(letters.as_str(), known, depth);
                letters = rest.chars();
                value
            }
            _ => Some(letter.into()),
        };
        word =
            word.zip(part).map(|(word, part)| word + &part).filter(|it| it.len() <= LONGEST_VALUE);
    }
    (word, letters.as_str())
}

/// Reads what follows a `$`.
fn variable<'a>(text: &'a str, known: &Variables, depth: u32) -> (Option<String>, &'a str) {
    let inner = text.strip_prefix('{').unwrap_or(text);
    let rest = inner.trim_start_matches(|c: char| c.is_ascii_alphanumeric() || c == '_');
    let value = known.get(&inner[..inner.len() - rest.len()]).cloned();
    if inner.len() == text.len() {
        return (value, rest);
    }
    match [":-", ":=", ":?"].iter().find_map(|mark| Some((*mark, rest.strip_prefix(mark)?))) {
        Some((mark, word)) if depth < 8 => {
            let (default, rest) = expand(word, known, depth + 1);
            (value.filter(|value| !value.is_empty()).or(default.filter(|_| mark != ":?")), rest)
        }
        _ => rest.strip_prefix('}').map_or((None, rest), |rest| (value, rest)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Slurm;

    fn found(script: &str) -> (Job, Notes) {
        let slurm = Some(Slurm { script: script.into(), ..Slurm::default() });
        let (mut job, mut notes) = (Job { slurm, ..Job::default() }, Notes::default());
        find_container(&mut job, &Variables::from([("TAG".into(), "1".into())]), &mut notes);
        (job, notes)
    }

    #[test]
    fn the_image_is_found_through_plain_variables() {
        for script in [
            "srun --container-image=r.io#a:1 true",
            "srun --container-image 'me@r.io#a:1' \\\n true\n# srun --container-image=b",
            "export I=\"r.io#a\"\nsrun --container-image \"${I}:$TAG\" true",
            ": \"${I:=r.io/a:${TAG:-2}}\"\nARGS=\"-l --container-image=$I\"",
            "I=${I:-docker://r.io#a:1}\nARGS+=(--container-image \"$I\")",
        ] {
            assert_eq!(found(script).0.image, Some(Image::Named("r.io/a:1".into())), "{script}");
        }
    }

    #[test]
    fn what_cannot_be_one_known_image_is_named() {
        let (job, notes) = found("I=a\nI=$(cat name)\nsrun --container-image=$I true");
        assert!(job.image.is_none() && notes.warnings[0].contains("not known before"));
        assert!(
            found("srun --container-image=a\nsrun --container-image=b").1.refusals[0]
                .contains("both a and b")
        );
        assert!(found("srun --container-image=./a.sqsh").1.refusals[0].contains("squashfs"));
    }
}
