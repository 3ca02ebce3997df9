//! Other accounts share our loopback, and can read the link in `ps` while the browser starts.

use nix::unistd::geteuid;
use std::fs;

/// Whether another account holds the far end of this connection, where the system tells.
/// Root does not count: it can read the token anyway, and it carries tunnels, such as WSL's.
pub fn is_another_accounts(peer_port: u16, our_port: u16) -> bool {
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].map(fs::read_to_string);
    let (from, to) = (format!(":{peer_port:04X}"), format!(":{our_port:04X}"));
    let us = geteuid().to_string();
    tables.iter().flatten().flat_map(|table| table.lines()).any(|line| {
        matches!(line.split_whitespace().collect::<Vec<_>>()[..],
            [_, local, remote, _, _, _, _, uid, ..]
            if local.ends_with(&from) && remote.ends_with(&to) && uid != us && uid != "0")
    })
}
