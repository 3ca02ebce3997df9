//! A harmless `--reboot-command`: it gives the agent a new stand-in boot id, and starts it afresh.

use super::Sandbox;

/// `$1` is the file with the boot id, and `$2` the agent's pid. The file `$1.off` keeps the node
/// down for as long as it is there.
const SCRIPT: &str = r#"
cp /proc/$2/cmdline "$1.command"
(
  kill $2
  while [ -s /proc/$2/exe ] || [ -e "$1.off" ]; do sleep .05; done
  printf + >>"$1"
  exec bash -c 'mapfile -d "" words <"$0"; exec "${words[@]}"' "$1.command"
) >>"$1.log" 2>&1 &
"#;

impl Sandbox {
    /// The flags for this node's agent.
    pub fn harmless_reboot(&self, node: &str) -> [String; 2] {
        let (script, boot_id) = (self.write("reboot.sh", SCRIPT), format!("{node}.boot"));
        if !self.path(&boot_id).exists() {
            self.write(&boot_id, "boot");
        }
        let boot_id = self.at(&boot_id);
        [
            format!("--reboot-command=setsid --wait sh {script} {boot_id} $PPID"),
            format!("--boot-id-file={boot_id}"),
        ]
    }

    pub fn reboots_of(&self, node: &str) -> usize {
        self.read(&format!("{node}.boot")).matches('+').count()
    }
}
