//! Ways out of the slips that clap can only name.

use clap::error::{ContextKind, ContextValue, Error, ErrorKind};
use ranq_client::SLURM_COMMANDS;
use ranq_spec::our_word_for;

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
    let value = error.get(ContextKind::InvalidValue).map(ToString::to_string).unwrap_or_default();
    let tip = match (error.kind(), guess, verb, &*argument) {
        (ErrorKind::InvalidSubcommand, Some((ours, _)), ..) if SLURM_COMMANDS.contains(&verb) => {
            format!("that is `ranq {ours}` here, and `ranq slurm {verb}` takes Slurm's flags")
        }
        (ErrorKind::InvalidSubcommand, Some((ours, _)), ..) => {
            format!("that is `ranq {ours}` here")
        }
        (ErrorKind::ValueValidation, .., "<JOB>" | "<JOB>..." | "[JOB]" | "[JOB]...") => {
            match value.split_once('_').filter(|(job, _)| job.parse::<u64>().is_ok()) {
                Some((job, task)) => format!("write a task of an array as `{job} --task {task}`"),
                None => "a job goes by its number, which `ranq jobs` lists".into(),
            }
        }
        (ErrorKind::UnknownArgument, _, "run" | "submit" | "check", flag)
            if let Some(ours) = our_word_for(flag.trim_start_matches('-')) =>
        {
            format!("that is --{} here", ours.replace('_', "-"))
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
    error.remove(ContextKind::SuggestedArg);
    error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
    error
}
