use super::visible_subcommands;
use clap::Command;
use clap_complete::Shell;

pub fn script(shell: Shell, cli: &Command) -> Vec<u8> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut visible_part(cli), cli.get_name(), &mut script);
    script
}

/// clap_complete would offer hidden commands and flags too.
fn visible_part(command: &Command) -> Command {
    let flags = || command.get_arguments().filter(|arg| !arg.is_hide_set());
    // A flag may name a group that it conflicts with.
    let is_shown = |id| flags().any(|arg| arg.get_id() == id);
    let groups = command.get_groups().filter(|group| group.get_args().all(is_shown));
    // Without its `string` feature, clap takes only names that last for ever.
    Command::new(&*command.get_name().to_owned().leak())
        .about(command.get_about().cloned().unwrap_or_default())
        .disable_help_flag(true)
        .groups(Vec::from_iter(groups.cloned()))
        .args(flags().filter(|arg| arg.get_id() != "version"))
        .subcommands(visible_subcommands(command).map(visible_part))
}
