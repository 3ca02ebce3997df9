//! Every option of `sbatch` and `srun`, and what becomes of it. The tables are as in `getopt`.

use super::{
    Variables,
    getopt::{Options, names},
};

const USED: &str = "A|account= D|chdir= C|constraint= comment= container-image= container-mounts=
    container-workdir= cpus-per-gpu= c|cpus-per-task= d|dependency= e|error= x|exclude=
    exclusive[=] export= G|gpus= gpus-per-node= gpus-per-task= gres= h|help H|hold i|input=
    J|job-name= mem= mem-per-cpu= mem-per-gpu= mincpus= nice[=] w|nodelist= N|nodes= n|ntasks=
    ntasks-per-gpu= ntasks-per-node=|tasks-per-node open-mode= o|output= O|overcommit p|partition=
    q|qos= Q|quiet signal= t|time= usage V|version b|begin= m|distribution=";

const USED_BY_SBATCH: &str =
    "a|array= ignore-pbs no-requeue parsable requeue[=] test-only W|wait wrap=";

const USED_BY_SRUN: &str =
    "exact external-launcher jobid= K|kill-on-bad-exit[=] l|label mpi= overlap E|preserve-env
    pty r|relative= W|wait=";

/// These ask for what ranq does anyway.
const ALWAYS_SO: &str = "container-env= container-name= container-writable kill-on-invalid-dep=
    no-container-entrypoint no-container-mount-home no-container-remap-root v|verbose
    wait-all-nodes=";

const ALWAYS_SO_FOR_SRUN: &str = "u|unbuffered X|disable-status quit-on-interrupt whole";

/// These change nothing that a script computes.
const IGNORED: &str = "acctg-freq= cluster-constraint= M|clusters=|cluster container-mount-home
    container-readonly container-remap-root contiguous S|core-spec= cores-per-socket= cpu-freq=
    delay-boot= B|extra-node-info= get-user-env[=] gpu-bind= gpu-freq= gres-flags= hint=
    L|licenses= mail-type= mail-user= mcs-label= mem-bind= network= k|no-kill[=] ntasks-per-core=
    ntasks-per-socket= s|oversubscribe power= prefer= priority= profile= propagate[=] reboot
    reservation= segment= sockets-per-node= spread-job switches= thread-spec= threads-per-core=
    time-min= tmp= tres-bind= use-min-nodes wckey=";

const IGNORED_BY_SRUN: &str =
    "accel-bind= auto-resume= cpu-bind=|cpu_bind resv-ports[=] slurmd-debug=
    T|threads=";

const REFUSED: [(&str, &str); 9] = [
    ("bb= bbf=", "there are no burst buffers; copy the files in the script"),
    (
        "container= container-entrypoint container-save=",
        "give an image with --container-image, and a command to run in it",
    ),
    ("deadline=", "jobs have no deadline; --time limits how long one runs"),
    ("export-file=", "export the variables in your shell, or name them in --export"),
    ("gid= uid=", "a job runs with the account of its ranq user"),
    (
        "gpus-per-socket= ntasks-per-tres= tres-per-task=",
        "use --gpus-per-node, --gpus-per-task or --cpus-per-task",
    ),
    ("het-group=|pack-group", HETEROGENEOUS),
    ("F|nodefile=", "name the nodes in --nodelist"),
    ("batch=", "the script runs on the job's first node"),
];

const REFUSED_BY_SRUN: [(&str, &str); 5] = [
    (
        "bcast[=] bcast-exclude= compress[=] send-libs[=]",
        "put the program in the job's folder, which every node has",
    ),
    ("epilog= prolog= task-epilog= task-prolog=", "run that command in the script or in the task"),
    ("I|immediate[=]", "a job or a step always waits for its turn"),
    ("multi-prog", "start a script that chooses its command by $SLURM_PROCID"),
    ("Z|no-allocate", "every task runs in a job"),
];

pub const HETEROGENEOUS: &str =
    "all nodes of a job are alike; ask for the largest on each, and give each srun its --nodelist";

const MEMORY: [&str; 3] = ["mem", "mem-per-cpu", "mem-per-gpu"];

#[derive(Clone, Copy, PartialEq)]
pub enum Program {
    Sbatch,
    Srun,
}

impl Program {
    pub fn tables(self) -> Vec<&'static str> {
        let mut tables = vec![USED, ALWAYS_SO, IGNORED];
        tables.extend(REFUSED.map(|row| row.0));
        match self {
            Self::Sbatch => tables.push(USED_BY_SBATCH),
            Self::Srun => {
                tables.extend([USED_BY_SRUN, ALWAYS_SO_FOR_SRUN, IGNORED_BY_SRUN]);
                tables.extend(REFUSED_BY_SRUN.map(|row| row.0));
            }
        }
        tables
    }

    /// The options that have an effect.
    pub fn used(self) -> [&'static str; 2] {
        [USED, if self == Self::Sbatch { USED_BY_SBATCH } else { USED_BY_SRUN }]
    }

    /// Returns the words after the options too.
    pub fn parse(self, words: &[String]) -> Result<(Options, &[String]), String> {
        let (options, rest) = Options::parse(&self.tables(), words)?;
        for (table, why) in REFUSED.iter().chain(&REFUSED_BY_SRUN) {
            if let Some(name) = names(table).find(|name| options.has(name)) {
                return Err(format!("--{name} is not supported: {why}"));
            }
        }
        match rest.first().map(String::as_str) {
            Some(word @ (":" | "hetjob" | "packjob")) => Err(format!(
                "`{word}` starts a heterogeneous job (hetjob), which is not supported: {HETEROGENEOUS}"
            )),
            _ => Ok((options, rest)),
        }
    }
}

/// The one notice for all the options that mean nothing here.
pub fn notice_of_ignored(options: &Options) -> Option<String> {
    let ignored = names(IGNORED).chain(names(IGNORED_BY_SRUN)).chain(["account", "qos"]);
    let given = ignored.filter(|name| options.get(name).is_some_and(|value| value != "none"));
    let given = Vec::from_iter(given);
    (!given.is_empty()).then(|| format!("these have no effect in ranq: --{}", given.join(", --")))
}

/// Lays `later` over `options`. A way to ask for memory replaces the other two.
pub fn overlay(options: &mut Options, later: Options) {
    if MEMORY.iter().any(|name| later.has(name)) {
        options.retain(|name| !MEMORY.contains(&name));
    }
    options.extend(later);
}

/// The options that `SBATCH_*` variables give.
pub fn from_variables(variables: &Variables) -> Options {
    const SAME_NAME: &str = "account constraint cpus-per-gpu error exclusive export gpus
        gpus-per-node gpus-per-task gres ignore-pbs input job-name mem-per-cpu mem-per-gpu
        no-requeue open-mode output overcommit partition qos requeue reservation signal wait wckey";
    let others = [("ARRAY_INX", "array"), ("MEM_PER_NODE", "mem"), ("TIMELIMIT", "time")];
    let same = names(SAME_NAME).map(|name| (name.to_uppercase().replace('-', "_"), name));
    let mut options = Options::default();
    for (variable, name) in same.chain(others.map(|(variable, name)| (variable.into(), name))) {
        if let Some(value) = variables.get(&format!("SBATCH_{variable}")) {
            options.set(name, value);
        }
    }
    options
}

#[cfg(test)]
mod tests {
    use super::*;
    use itertools::Itertools;

    #[test]
    fn no_name_or_letter_is_in_a_table_twice() {
        for program in [Program::Sbatch, Program::Srun] {
            let tables = program.tables();
            let words = tables.iter().flat_map(|table| table.split_whitespace());
            let spellings = words.flat_map(|word| word.split('|'));
            let mut twice = spellings.map(|it| it.trim_end_matches(['[', '=', ']'])).duplicates();
            assert_eq!(twice.join(" "), "");
        }
    }
}
