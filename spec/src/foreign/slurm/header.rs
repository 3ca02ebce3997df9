//! The `#SBATCH` lines at the top of a script.

use super::{getopt::Options, options::Program, pbs};

#[derive(Default)]
pub struct Header {
    pub options: Options,
    pub warnings: Vec<String>,
}

/// An error comes with its line's number.
pub fn read(script: &str, ignores_pbs: bool) -> Result<Header, (usize, String)> {
    if !script.starts_with("#!") {
        return Err((
            1,
            "a script must start with #! and an interpreter, such as #!/bin/bash".into(),
        ));
    }
    for (number, line) in (1..).zip(script.split_inclusive('\n')) {
        if line.ends_with("\r\n") || (number == 1 && line.contains('\r')) {
            return Err((
                number,
                "the script has DOS line breaks (\\r\\n); convert it with dos2unix".into(),
            ));
        } else if line.contains('\0') {
            return Err((number, "the script holds a NUL character; is it a text file?".into()));
        }
    }
    let lines = Vec::from_iter((1..).zip(script.lines()));
    let is_command = |line: &str| !line.trim().is_empty() && !line.trim_start().starts_with('#');
    let (top, body) = lines.split_at(lines.iter().take_while(|it| !is_command(it.1)).count());
    let (mut header, mut own) = (Header::default(), Options::default());
    let starting_with = |mark| {
        top.iter().filter_map(move |(number, line)| Some((*number, line.strip_prefix(mark)?)))
    };
    for (number, text) in starting_with("#SBATCH") {
        own.extend(directive(text).map_err(|why| (number, why))?);
    }
    if !ignores_pbs && !own.has("ignore-pbs") {
        for (number, text) in starting_with("#PBS") {
            let options = words(text).and_then(|words| pbs::read(&words));
            header.options.extend(options.map_err(|why| (number, why))?);
        }
    }
    header.options.extend(own);

    let indented = top.iter().filter(|it| it.1.starts_with(char::is_whitespace));
    if let Some((number, _)) =
        indented.chain(body).find(|it| it.1.trim_start().starts_with("#SBATCH"))
    {
        header.warnings.push(format!(
            "the #SBATCH on line {number} is ignored, as in Slurm: such lines count only in column 1, above the first command"
        ));
    }
    if let Some((number, _)) = starting_with("#BSUB").next() {
        header
            .warnings
            .push(format!("#BSUB lines, as on line {number}, are not read; write them as #SBATCH"));
    }
    Ok(header)
}

fn directive(text: &str) -> Result<Options, String> {
    let words = words(text)?;
    match Program::Sbatch.parse(&words)? {
        (options, []) if options.has("wrap") => Err("--wrap belongs on the command line".into()),
        (options, []) => Ok(options),
        (options, [stray, ..]) => {
            let after =
                options.iter().last().map(|(name, value)| format!(" after --{name}={value:.60}"));
            let after = after.unwrap_or_default();
            Err(format!("`{stray:.60}`{after} is no option; put quotes round a value with spaces"))
        }
    }
}

/// Unlike in a shell, `#` starts a comment even inside a word.
fn words(text: &str) -> Result<Vec<String>, String> {
    let (mut words, mut word, mut quote) = (Vec::new(), None::<String>, None);
    let mut letters = text.chars();
    while let Some(letter) = letters.next() {
        match (letter, quote) {
            ('\\', _) => word.get_or_insert_default().extend(letters.next()),
            (_, Some(open)) if letter == open => quote = None,
            ('"' | '\'', None) => {
                word.get_or_insert_default();
                quote = Some(letter);
            }
            ('#', None) => break,
            (_, None) if letter.is_ascii_whitespace() => words.extend(word.take()),
            _ => word.get_or_insert_default().push(letter),
        }
    }
    match quote {
        Some(open) => Err(format!("a {open} is not closed")),
        None => Ok(words.into_iter().chain(word).collect()),
    }
}
