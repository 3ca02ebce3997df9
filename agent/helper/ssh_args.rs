//! As much of ssh's command line as launchers and scripts use.

use std::{ffi::OsString, os::unix::ffi::OsStrExt};

const TAKE_A_VALUE: &[u8] = b"BbcDEeFIiJLlmOoPpQRSWw";
/// Tunnels, subsystems and queries: nothing that runs a command.
const UNSUPPORTED: &[u8] = b"DGLNOQRVWfsw";

#[derive(Debug, Default, PartialEq)]
pub struct Call {
    pub host: Vec<u8>,
    /// The words joined by spaces, for a shell, as sshd would have it.
    pub command: Vec<u8>,
    pub no_stdin: bool,
    pub unsupported: Option<char>,
}

/// Options may also follow the host; they end at the command's first word.
pub fn parse(args: &[OsString]) -> Call {
    let mut call = Call::default();
    let mut args = args.iter().map(|arg| arg.as_bytes());
    let mut in_options = true;
    while let Some(arg) = args.next() {
        if in_options && arg == b"--" {
            in_options = false;
        } else if let Some(letters) = arg.strip_prefix(b"-").filter(|_| in_options) {
            let takes_value = letters.iter().position(|letter| TAKE_A_VALUE.contains(letter));
            for letter in &letters[..takes_value.map_or(letters.len(), |at| at + 1)] {
                call.no_stdin |= *letter == b'n';
                call.unsupported =
                    call.unsupported.or(UNSUPPORTED.contains(letter).then_some(*letter as char));
            }
            if takes_value.is_some_and(|at| at + 1 == letters.len()) {
                args.next();
            }
        } else if call.host.is_empty() {
            call.host = arg.rsplit(|&byte| byte == b'@').next().unwrap_or(arg).to_vec();
        } else {
            call.command = [arg].into_iter().chain(args).collect::<Vec<_>>().join(&b' ');
            break;
        }
    }
    call
}

#[cfg(test)]
mod tests {
    use super::*;

    fn call(line: &str) -> Call {
        parse(&line.split(' ').map(OsString::from).collect::<Vec<_>>())
    }

    #[test]
    fn launchers_command_lines_are_understood() {
        for line in [
            "n1 hostname -I",
            "-q -x n1 hostname -I",
            "-2 -a -l ada -p 22 -i key ada@n1 hostname -I",
            "-o A=b -oC=no -xp22 n1 hostname -I",
            "n1 -o ConnectTimeout=10 hostname -I",
            "-- n1 hostname -I",
            "n1 -- hostname -I",
        ] {
            assert_eq!(
                call(line),
                Call { host: b"n1".into(), command: b"hostname -I".into(), ..Call::default() },
                "{line}"
            );
        }
    }

    #[test]
    fn flags_that_matter_are_seen() {
        assert!(call("-xn n1 true").no_stdin);
        assert_eq!(call("-L 80:a:80 n1").unsupported, Some('L'));
    }
}
