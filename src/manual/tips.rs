//! Ways out of the slips that clap can only name.

use clap::error::{ContextKind, ContextValue, Error, ErrorKind};

/// What other schedulers call our commands.
const GUESSES: [(&str, &str); 7] = [
    ("jobs", "ps ls list queue squeue"),
    ("show", "status describe info"),
    ("cancel", "kill stop scancel"),
    ("submit", "sbatch"),
    ("run", "srun"),
    ("nodes", "sinfo"),
    ("exec", "ssh shell"),
];

/// `verb` is the first word after `ranq`.
pub fn with_tip(mut error: Error, verb: &str) -> Error {
    let argument = error.get(ContextKind::InvalidArg).map(ToString::to_string).unwrap_or_default();
    let guess = GUESSES.iter().find(|(_, others)| others.split(' ').any(|other| other == verb));
    let tip = match (error.kind(), guess, verb, &*argument) {
        (ErrorKind::InvalidSubcommand, Some((ours, _)), ..) => {
            format!("that is `ranq {ours}` here")
        }
        (ErrorKind::ValueValidation, .., "<JOB>" | "<JOB>..." | "[JOB]" | "[JOB]...") => {
            "a job goes by its number, which `ranq jobs` lists".into()
        }
        (ErrorKind::ValueValidation, _, "forward", "<PORT>") => {
            "give the job's port alone, and yours as --local-port".into()
        }
        (ErrorKind::UnknownArgument, _, "exec" | "forward", "--node") => {
            "--rank N picks the node; `ranq show JOB` lists each rank's".into()
        }
        _ => return error,
    };
    error.remove(ContextKind::SuggestedSubcommand);
    error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
    error
}
