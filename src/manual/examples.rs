//! The examples in `--help` and in the man pages.

use super::visible_subcommands;
use clap::Command;

/// Each belongs to the command that it runs. A group shows the first of each of its commands.
const EXAMPLES: &[&str] = &[
    "ranq run job.yaml",
    "ranq run -N 2 --gpus 8 --send . -- torchrun train.py",
    "ranq run --local 2 -- hostname",
    "ranq run -it --gpus 1 -- bash",
    "ranq submit job.yaml --time-limit 12h",
    "ranq submit --sweep LR=1e-3,1e-4 --gpus 1 --send . --command 'python train.py --lr $LR'",
    "ranq submit --input data=17 --send . --command 'python train.py $RANQ_INPUT_DATA'",
    "ranq check job.yaml",
    "ranq jobs --active",
    "ranq jobs --last 5 --json",
    "ranq jobs --name train --state failed --since 7d",
    "ranq show 17",
    "ranq show 17 --task 3 --json",
    "ranq top 17",
    "ranq stacks 17",
    "ranq events -f",
    "ranq events --node gpu3 --since 2d",
    "ranq events --by ada --since 30d",
    "ranq why 17",
    "ranq tasks 17 --failed",
    "ranq tasks 17 --sort val_loss --limit 1",
    "ranq retry 17",
    "ranq priority 17 -10",
    "ranq update 17 --time-limit 13h",
    "ranq rerun 17 --env SEED=2",
    "ranq hold 17 18",
    "ranq release 17 18",
    "ranq signal 17 USR1",
    "ranq requeue 17",
    "ranq usage --since 7d",
    "ranq usage --month 2026-11",
    "ranq usage --from 2026-10-01 --until 2026-12-31",
    "ranq usage --now",
    "ranq logs 17 -f",
    "ranq logs 17 --tail 20 --timestamps",
    "ranq logs 17 --rank 0 > train.log",
    "ranq exec 17",
    "ranq exec 17 --rank 8 -- nvidia-smi",
    "ranq attach 17",
    "ranq forward 17 6006",
    "ranq wait 17 18",
    "ranq cancel 17 18",
    "ranq cancel 17 --task 3",
    "ranq cancel --name train --state queued",
    "ranq files 17",
    "ranq get 17",
    "ranq get 17 checkpoints/last.pt --to models",
    "ranq get 17 --sent",
    "ranq rm 17 18",
    "ranq rm --name test --state failed,cancelled --yes",
    "ranq dashboard",
    "ranq dashboard 17 --no-open",
    "ranq storage add datasets azblob://lab/datasets --key-file key.txt --read-only",
    "ranq storage add home nfs://files/export/home",
    "ranq storage list",
    "ranq storage remove datasets",
    "ranq storage ls datasets/imagenet",
    "ranq storage upload ./imagenet datasets/imagenet",
    "ranq storage upload 'raw/**/*.csv' datasets/tables",
    "ranq storage download results/train --to results",
    "ranq secret set HF_TOKEN < token.txt",
    "ranq secret set WANDB_API_KEY --shared < key.txt",
    "ranq secret list",
    "ranq secret remove HF_TOKEN",
    "ranq nodes",
    "ranq nodes --pool a100 --state unhealthy,lost",
    "ranq nodes 'gpu[01-04]' --versions",
    "ranq node list --json",
    "ranq node show gpu3",
    "ranq node logs gpu3",
    "ranq node logs gpu3 --agent --tail 50",
    "ranq node exec --pool a100 -- nvidia-smi -L",
    "ranq node exec 'gpu[01-04]' -- 'dmesg | grep Xid'",
    "ranq node admit gpu3",
    "ranq node drain gpu3 --reason 'new driver'",
    "ranq node drain 'gpu[01-04]' gpu09",
    "ranq node resume gpu3",
    "ranq node resume --pool a100",
    "ranq node reprep gpu3",
    "ranq node reset gpu3",
    "ranq node reboot --pool a100 --wait",
    "ranq node reboot --pool a100 --cancel",
    "ranq node discard gpu3",
    "ranq node move gpu3 --to h100",
    "ranq node revoke gpu3",
    "ranq node remove gpu3",
    "ranq pools",
    "ranq pool apply a100.yaml",
    "ranq pool apply a100.yaml --dry-run",
    "ranq pool resume a100",
    "ranq pool list",
    "ranq pool show a100 > a100.yaml",
    "ranq pool resize a100 4",
    "ranq pool resize a100 auto",
    "ranq pool verify a100",
    "ranq pool remove a100",
    "ranq maintenance add --pool a100 --at '2026-11-07 08:00' --for 4h --reason 'new switch'",
    "ranq maintenance add 'gpu[01-04]' --at 'in 2h' --for 30m",
    "ranq maintenance list",
    "ranq maintenance remove 3",
    "ranq token create --pool a100 --ttl 1d > join-token",
    "ranq token list",
    "ranq token revoke 5f3a9c1e",
    "ranq user add ada",
    "ranq user add grace --admin --ttl 90d",
    "ranq user set ada --admin",
    "ranq user token ada --ttl 12h",
    "ranq user list",
    "ranq user remove ada",
    "ranq ca rotate",
    "ranq ca status",
    "ranq ca retire",
    "ranq batchai workspace create -g ml -n lab",
    "ranq batchai workspace show -g ml -n lab",
    "ranq batchai workspace list -g ml -o table",
    "ranq batchai workspace delete -g ml -n lab --yes",
    "ranq batchai experiment create -g ml -w lab -n mnist",
    "ranq batchai experiment show -g ml -w lab -n mnist",
    "ranq batchai experiment list -g ml -w lab -o table",
    "ranq batchai experiment delete -g ml -w lab -n mnist --yes",
    "ranq batchai cluster create -n nc6 -f cluster.json",
    "ranq batchai cluster show -n nc6",
    "ranq batchai cluster list -o table",
    "ranq batchai cluster resize -n nc6 -t 4",
    "ranq batchai cluster auto-scale -n nc6 --min 0 --max 8",
    "ranq batchai cluster delete -n nc6 --yes",
    "ranq batchai job create -c nc6 -n train -f job.json",
    "ranq batchai job wait -n train",
    "ranq batchai job show -n train --query executionState",
    "ranq batchai job list -o table",
    "ranq batchai job terminate -n train --yes",
    "ranq batchai job delete -n train --yes",
    "ranq batchai job file list -j train -d stdouterr",
    "ranq batchai job file stream -j train -f stdout.txt",
    "ranq slurm sbatch train.sbatch",
    "ranq slurm link ~/.local/bin",
    "ranq login - < login-token",
    "ranq schema job > job.schema.json",
    "ranq up --nodes 2",
    "ranq down",
    "ranq scheduler run --state /var/lib/ranq-scheduler --listen 0.0.0.0:7400 --advertise head",
    "ranq scheduler backup /backups/monday --state /var/lib/ranq-scheduler",
    "ranq scheduler restore /backups/monday --state /var/lib/ranq-scheduler",
    "ranq scheduler migrate --state /srv/ranq --database postgres://ranq@db/ranq --files /mnt/ranq",
    "ranq agent run --state /var/lib/ranq --token-file join-token",
    "ranq agent inspect --json",
    "ranq agent doctor --storage nfs://files/export/home",
    "ranq agent generalize",
    "ranq completions bash > ~/.local/share/bash-completion/completions/ranq",
    "ranq completions fish > ~/.config/fish/completions/ranq.fish",
    "ranq man-pages ~/.local/share/man/man1",
];

/// `ranq` itself has too many commands to show each.
const FIRST_STEPS: [&str; 4] = ["ranq login", "ranq run", "ranq show", "ranq get"];

/// `path` is the words that name the command, from `ranq` on.
pub fn of(command: &Command, path: &str) -> Vec<&'static str> {
    let starting_with = |path: String| {
        EXAMPLES.iter().copied().filter(move |example| {
            example.strip_prefix(&path).is_some_and(|rest| rest.is_empty() || rest.starts_with(' '))
        })
    };
    let first = |path: String| starting_with(path).next();
    if path == "ranq" {
        FIRST_STEPS.map(String::from).into_iter().filter_map(first).collect()
    } else if command.has_subcommands() {
        let names = visible_subcommands(command).map(Command::get_name);
        names.filter_map(|name| first(format!("{path} {name}"))).collect()
    } else {
        starting_with(path.into()).collect()
    }
}

pub fn with_examples(cli: Command) -> Command {
    add(cli, "ranq")
}

fn add(command: Command, path: &str) -> Command {
    let command = command.mut_subcommands(|subcommand| {
        let path = format!("{path} {}", subcommand.get_name());
        add(subcommand, &path)
    });
    let examples = of(&command, path);
    if examples.is_empty() {
        return command;
    }
    let notes = command.get_after_help().map(|notes| format!("{notes}\n\n")).unwrap_or_default();
    let style = *command.get_styles().get_header();
    command.after_help(format!("{notes}{style}Examples:{style:#}\n  {}", examples.join("\n  ")))
}

#[cfg(all(test, feature = "daemons"))]
mod tests {
    use super::*;
    use crate::Cli;
    use clap::{CommandFactory, Parser};

    fn without_example(command: &Command, path: &str) -> Vec<String> {
        let beneath = visible_subcommands(command)
            .flat_map(|inner| without_example(inner, &format!("{path} {}", inner.get_name())));
        let help = command.clone().render_help().to_string();
        beneath.chain((!help.contains("Examples:\n  ranq ")).then(|| path.into())).collect()
    }

    #[test]
    fn every_command_has_an_example() {
        let lacking = without_example(&with_examples(Cli::command()), "ranq");
        assert!(lacking.is_empty(), "add a line to EXAMPLES for each of {lacking:?}");
    }

    #[test]
    fn a_commands_own_help_opens_as_the_list_describes_it() {
        let (listed, mut built) = (Cli::command(), Cli::command());
        built.build();
        for (listed, built) in listed.get_subcommands().zip(built.get_subcommands()) {
            assert_eq!(listed.get_about(), built.get_about());
        }
    }

    #[test]
    fn every_example_parses() {
        for example in EXAMPLES {
            let words = shlex::split(example).unwrap().into_iter();
            let words = words.take_while(|word| !["<", ">", "|"].contains(&word.as_str()));
            if let Err(error) = Cli::try_parse_from(words) {
                panic!("{example}\n{error}");
            }
        }
    }
}
