//! Runs one end of perftest's `ib_write_bw`. The client reads what the second end prints.

use super::variable;
use std::{
    io::{self, Write},
    os::unix::process::CommandExt,
    process::{Command, Stdio},
    thread,
    time::Duration,
};

/// The first end may not be listening yet, and the tool itself tries only once.
const TRIES: u32 = 80;
const PAUSE: Duration = Duration::from_millis(250);

/// Each of `ports` is `NODE,DEVICE,PORT,PARTITION_KEY_INDEX`.
pub fn run(time: Duration, ports: &[&str]) -> io::Result<u8> {
    let (node, address) = (variable("RANQ_NODE")?, variable("MASTER_ADDR")?);
    let own = ports.iter().map(|port| Vec::from_iter(port.split(','))).find(|it| it[0] == node);
    let Some(&[_, device, port, key_index]) = own.as_deref() else {
        return Err(io::Error::other(format!("no port is given for node {node}")));
    };
    // The tool leaves a whole number of seconds at each end of its time unmeasured.
    let seconds = time.as_secs().max(4).to_string();
    let mut tool = Command::new("ib_write_bw");
    tool.args(["-d", device, "-i", port, "-p", &variable("MASTER_PORT")?, "-D", &seconds]);
    tool.args(["--bidirectional", "--report_gbits", "-F", "--pkey_index", key_index]);
    tool.args(address.contains(':').then_some("--ipv6-addr"));
    if variable("RANK")? == "0" {
        return Err(tool.stdout(Stdio::null()).exec());
    }
    let mut output = tool.arg(address).output()?;
    for _ in 1..TRIES {
        if !String::from_utf8_lossy(&output.stderr).contains("Couldn't connect to") {
            break;
        }
        thread::sleep(PAUSE);
        output = tool.output()?;
    }
    io::stdout().write_all(&output.stdout)?;
    io::stderr().write_all(&output.stderr)?;
    Ok(u8::from(!output.status.success()))
}
