//! Hosts made of namespaces, on a bridge that leads nowhere else. Needs root.
//!
//! Each has its own name, network, /srv, /dev/shm and accounts, and no ssh. Jobs and tests meet in
//! its /srv/drop. Each also has a
//! `docker0` with the same address, which hangs any launcher that picks the wrong interface.

use super::{Sandbox, Started, wait_until};
use std::{
    fs,
    io::{BufRead, BufReader},
    process::{Child, Command, Stdio},
};

pub const SCHEDULER_ADDRESS: &str = "198.51.100.1";

const HOST_SETUP: &str = r#"
hostname "$1"
mount -t tmpfs -o mode=755 tmpfs /srv
mount -t tmpfs tmpfs /dev/shm
mkdir /srv/etc /srv/etc-work /srv/home /srv/cgroup
mkdir -m 777 /srv/drop
mount --rbind /sys/fs/cgroup /srv/cgroup
mount -t sysfs sysfs /sys
mount --move /srv/cgroup /sys/fs/cgroup
mount -t overlay -o lowerdir=/etc,upperdir=/srv/etc,workdir=/srv/etc-work overlay /etc
echo HOME=/srv/home >>/etc/default/useradd
ssh=$(command -v ssh) && mount --bind /dev/null "$ssh"
ip link set lo up
ip link add docker0 type bridge
ip address add 203.0.113.1/24 dev docker0
ip link set docker0 up
"#;

/// Its namespaces last as long as its holder, which ends with the test.
pub struct Host(Child);

impl Host {
    fn new(name: &str, setup: &str) -> Self {
        Self::with_own(&["--net", "--uts", "--ipc"], name, setup)
    }

    /// It has its own mounts, and shares this machine's loopback.
    pub fn with_own_mounts(setup: &str) -> Self {
        Self::with_own(&[], "with its own mounts", setup)
    }

    fn with_own(namespaces: &[&str], name: &str, setup: &str) -> Self {
        let script = format!("{setup}\necho ready\nexec cat");
        let mut holder = Command::new("unshare");
        holder.args(namespaces).args([
            "--mount",
            "--propagation=private",
            "sh",
            "-ec",
            &script,
            "sh",
            name,
        ]);
        let mut holder = holder.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let said = BufReader::new(holder.stdout.take().unwrap()).lines().next();
        assert!(said.is_some(), "cannot make host {name}; is this root?");
        Self(holder)
    }

    /// The one that holds the bridge, the scheduler and the client.
    pub fn hub() -> Self {
        // Left to itself, a bridge changes its address as hosts come and go.
        let bridge = format!(
            "ip link add hub address 02:00:00:00:01:00 type bridge; ip address add {SCHEDULER_ADDRESS}/24 dev hub"
        );
        Self::new("hub", &format!("ip link set lo up; {bridge}; ip link set hub up"))
    }

    pub fn attach(&self, sandbox: &Sandbox, name: &str, index: usize) -> Self {
        let host = Self::new(name, HOST_SETUP);
        let pid = host.0.id();
        // So that the others need not learn a new address when a host is replaced.
        let peer = format!("eth0 address 02:00:00:00:00:{index:02x} netns {pid}");
        self.shell(
            sandbox,
            &format!("ip link add {name} type veth peer {peer}; ip link set {name} master hub up"),
        );
        host.shell(
            sandbox,
            &format!("ip address add 198.51.100.{}/24 dev eth0; ip link set eth0 up", index + 10),
        );
        // The kernel takes a moment to call the link up, and UCX passes over it until then.
        wait_until("the link", || {
            host.shell(sandbox, "cat /sys/class/net/eth0/operstate") == "up\n"
        });
        host
    }

    /// All that runs on its network, but for the holder.
    pub fn processes(&self) -> Vec<u32> {
        let network = |pid: u32| fs::read_link(format!("/proc/{pid}/ns/net")).ok();
        let ours = Some(network(self.0.id()).unwrap());
        let entries = fs::read_dir("/proc").unwrap();
        let pids = entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        pids.filter(|&pid| pid != self.0.id() && network(pid) == ours).collect()
    }

    /// nsenter does not fork, so the process that starts is the program itself.
    pub fn command(&self, sandbox: &Sandbox, program: &str) -> Command {
        let mut command = sandbox.command("nsenter");
        command.args(["--net", "--uts", "--ipc", "--mount", "--target", &self.0.id().to_string()]);
        // The folder is entered before the namespace, so getcwd cannot name it.
        command.env("PWD", sandbox.path(""));
        command.arg(format!("--wd={}", sandbox.at(""))).arg(program);
        command
    }

    #[track_caller]
    pub fn shell(&self, sandbox: &Sandbox, script: &str) -> String {
        Started::new(self.command(sandbox, "sh").args(["-ec", script])).finish().ok()
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
