//! Help, completions, man pages and colour, in a real shell and terminal.

use crate::support::*;
use std::{io::Write, process::Stdio};

/// `script` gives it a pseudo-terminal, whose screen becomes stdout.
fn in_terminal(sandbox: &Sandbox, line: &str, keys: Stdio) -> Started {
    let mut bash = sandbox.bash("exec script -qefc \"stty cols 120 rows 50; $LINE\" /dev/null");
    for variable in ["NO_COLOR", "CLICOLOR", "CLICOLOR_FORCE"] {
        bash.env_remove(variable);
    }
    Started::with_stdin(bash.env("LINE", line).env("SHELL", "/bin/sh").env("TERM", "xterm"), keys)
}

/// Escapes that only move the cursor are no colour.
fn has_colour(screen: &str) -> bool {
    let after_numbers = |code: &str| code.chars().find(|c| !c.is_ascii_digit() && *c != ';');
    screen.split("\x1b[").skip(1).any(|code| after_numbers(code) == Some('m'))
}

#[test]
fn each_way_to_ask_for_help_shows_examples() {
    let sandbox = Sandbox::new();
    let example = "gets the mount point as its last word\n\nExamples:\n  ranq storage add datasets";
    for line in ["storage add -h", "storage add --help", "help storage add"] {
        assert_has(sandbox.run_bash(&format!("ranq {line}")), example);
    }
    sandbox.ranq(&[]).fails(2, "\n  ranq run job.yaml\n");
    sandbox.ranq(&["pool"]).fails(2, "Examples:\n  ranq pool apply a100.yaml\n  ranq pool list");
}

#[test]
fn no_color_is_honoured_by_help_errors_and_the_daemons() {
    let cluster = Cluster::new(0);
    for (line, words) in [
        ("ranq jobs --help", "ranq jobs --active"),
        ("ranq jobs --activ", "--help"),
        ("ranq scheduler run --state s$$ --listen 127.0.0.1:0 --http off", "INFO"),
        ("ranq agent run --state a$$ --name a$$ --token-file join-token --run-as $(id -u)", "INFO"),
    ] {
        for (setting, is_coloured) in [("", true), ("NO_COLOR=", true), ("NO_COLOR=1", false)] {
            let terminal = in_terminal(&cluster, &format!("{setting} {line}"), Stdio::null());
            wait_until(words, || terminal.stdout().contains(words));
            assert_eq!(has_colour(&terminal.stdout()), is_coloured, "{setting} {line}");
        }
    }
}

#[test]
fn no_color_is_honoured_by_tables_progress_and_log_labels() {
    let cluster = Cluster::new(1);
    cluster.write("work/input", "data");
    let session = format!(
        "export NO_COLOR=1 RANQ_CONFIG={ADMIN}; \
         ranq run --ranks 2 --send work --to out --command 'echo hi | tee $RANQ_OUTPUT/said'; \
         ranq jobs; ranq show 1; ranq nodes; ranq files 1; ranq show 9; ranq agent doctor; true"
    );
    let screen = in_terminal(&cluster, &session, Stdio::null()).finish().ok();
    for drawn in ["sending", "[1] hi", "succeeded", "ready"] {
        assert_has(&screen, drawn);
    }
    assert!(!has_colour(&screen), "{screen:?}");
}

#[test]
fn bash_completes_commands_flags_values_and_files() {
    let sandbox = Sandbox::new();
    sandbox.write("training.yaml", "");
    // Ctrl-T prints the line so far, and clears it.
    let setup = r#"source <(ranq completions bash); PS1=ready:
        bind -x '"\C-t": echo "<$READLINE_LINE>"; READLINE_LINE='"#;
    sandbox.write("bashrc", setup);
    let (keys, mut keyboard) = std::io::pipe().unwrap();
    let terminal = in_terminal(&sandbox, "bash --rcfile bashrc -i", keys.into());
    wait_until("the prompt", || terminal.stdout().contains("ready:"));
    for (done, (typed, completed)) in [
        ("ranq subm", "ranq submit "),
        ("ranq node dr", "ranq node drain "),
        ("ranq run --gpu-mo", "ranq run --gpu-model "),
        ("ranq run trai", "ranq run training.yaml "),
        ("ranq schema p", "ranq schema pool "),
        ("ranq batchai cluster auto-scale --mi", "ranq batchai cluster auto-scale --min "),
        ("ranq batchai job show --que", "ranq batchai job show --query "),
        ("ranq agent superv", "ranq agent superv"),
    ]
    .into_iter()
    .enumerate()
    {
        write!(keyboard, "{typed}\t\x14").unwrap();
        wait_until(typed, || terminal.stdout().matches(">\r\n").count() > done);
        assert_has(terminal.stdout(), &format!("<{completed}>"));
    }
}

#[test]
#[ignore = "needs man, zsh and fish: tests/run --full api"]
fn the_package_has_pages_completions_and_schemas_that_work() {
    let sandbox = Sandbox::new();
    let package = in_project("systemd/package");
    sandbox.run_bash(&format!("strip -o ranq {RANQ}; {package} . ranq; dpkg-deb -x *.deb root"));
    let in_share = |script: &str| sandbox.run_bash(&format!("cd root/usr/share\n{script}"));

    let page = in_share("LC_ALL=C MANWIDTH=110 man -M $PWD/man ranq storage-add");
    for words in ["ranq-storage-add - Name a storage", "--key-file", "s3://BUCKET\n"] {
        assert_has(&page, words);
    }
    assert_has(&page, "SYNOPSIS\n       ranq storage add [OPTIONS] <NAME> <SOURCE>\n");
    assert_has(page, "EXAMPLES\n       ranq storage add datasets azblob://lab/datasets");
    assert!(!sandbox.path("root/usr/share/man/man1/ranq-agent-supervise.1.gz").exists());
    assert_eq!(
        in_share("for page in man/man1/*; do zcat $page | groff -man -ww -z 2>&1; done"),
        ""
    );

    in_share("source bash-completion/completions/ranq; complete -p ranq");
    in_share("zsh -n zsh/vendor-completions/_ranq");
    let fish = "source fish/vendor_completions.d/ranq.fish; complete -C \"ranq node dr\"";
    assert_has(in_share(&format!("fish --no-config -c '{fish}'")), "drain\tLet their jobs finish");
    in_share("for kind in job pool; do ranq schema $kind | cmp - ranq/$kind.schema.json; done");
    in_share(&format!("diff -r ranq/proto/ranq {}", in_project("proto/ranq")));
}
