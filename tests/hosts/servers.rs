//! Real storage servers on the hub, for the hosts to mount through real rclone.

use crate::support::*;
use nix::{sys::signal::Signal, unistd::Pid};
use std::os::unix::process::CommandExt;

/// In base64, as Azure's keys are.
pub const KEY: &str = "cGxhbnRlZC1zdG9yYWdlLWtleQ==";

/// Its storage is called `store`, and is the container, share or bucket `data`.
pub struct Server {
    process: Started,
    /// What follows `ranq storage add NAME`, with `data` in it.
    pub source: String,
}

pub fn cluster(scheduler: &[&str], nodes: usize) -> Cluster {
    let flags = ["--check-interval=500ms", "--probe-timeout=5s"];
    let cluster = Builder::on_hosts().scheduler(scheduler).agents(&flags).start(nodes);
    cluster.link_program(&part("rclone/bin/rclone"));
    cluster
}

impl Server {
    fn start(cluster: &Cluster, script: &str, source: String, key: &str) -> Self {
        let process =
            Started::new(cluster.hub_command("sh").args(["-ec", script]).process_group(0));
        let server = Self { process, source };
        wait_until("the server", || server.rclone(cluster, "mkdir @").code == 0);
        cluster.write("key", key);
        server.add_as(cluster, "store", &server.source, "key").ok();
        server
    }

    pub fn add_as(&self, cluster: &Cluster, name: &str, source: &str, key_file: &str) -> Ran {
        let line = format!("storage add {name} {source} --key-file {key_file}");
        cluster.ranq(&line.split(' ').collect::<Vec<_>>())
    }

    pub fn blob(cluster: &Cluster) -> Self {
        let (azurite, endpoint) = (
            part("azurite/node_modules/.bin/azurite-blob"),
            format!("http://{SCHEDULER_ADDRESS}:10000/acct"),
        );
        cluster.write("accounts", format!("acct:{KEY}"));
        cluster.write(
            "rclone.conf",
            format!("[own]\ntype=azureblob\naccount=acct\nkey={KEY}\nendpoint={endpoint}\n"),
        );
        let script = format!(
            "mkdir server; AZURITE_ACCOUNTS=$(cat accounts) exec {azurite} --blobHost {SCHEDULER_ADDRESS} --location server \
             --disableTelemetry --skipApiVersionCheck --silent"
        );
        Self::start(cluster, &script, format!("azblob://acct/data -o endpoint={endpoint}"), KEY)
    }

    pub fn s3(cluster: &Cluster) -> Self {
        let endpoint = format!("http://{SCHEDULER_ADDRESS}:9000");
        let own = format!(
            "[own]\ntype=s3\nprovider=Other\naccess_key_id=tester\nsecret_access_key={KEY}\nendpoint={endpoint}\n"
        );
        cluster.write("rclone.conf", own);
        let script = format!(
            "mkdir server; exec rclone serve s3 --addr {SCHEDULER_ADDRESS}:9000 --auth-key tester,{KEY} server"
        );
        Self::start(
            cluster,
            &script,
            format!("s3://data -o endpoint={endpoint}"),
            &format!("tester:{KEY}"),
        )
    }

    pub fn smb(cluster: &Cluster) -> Self {
        let (samba, own) = (part("samba"), cluster.at("samba"));
        let folders = [
            "private dir",
            "lock directory",
            "state directory",
            "cache directory",
            "pid directory",
            "ncalrpc dir",
        ];
        let folders: String = folders.map(|name| format!("{name} = {own}\n")).concat();
        let config = format!(
            "[global]\nserver role = standalone server\nsmb ports = 4450\ndisable netbios = yes\nlog file = {own}/log\n{folders}\
             [data]\npath = {}\nread only = no\n",
            cluster.at("server")
        );
        cluster.write("samba/smb.conf", config);
        let script = format!(
            r#"libs=$(echo {samba}/usr/lib/*-linux-gnu); export LD_LIBRARY_PATH=$libs:$libs/samba PATH={samba}/usr/bin:{samba}/usr/sbin:$PATH
               mkdir server; printf '%s\n' {KEY} {KEY} | smbpasswd -c samba/smb.conf -s -a root
               exec smbd --foreground --no-process-group -s {own}/smb.conf -l {own}"#
        );
        let obscured = cluster.on_hub(&format!("rclone obscure {KEY}"));
        cluster.write(
            "rclone.conf",
            format!(
                "[own]\ntype=smb\nhost={SCHEDULER_ADDRESS}\nport=4450\nuser=root\npass={obscured}"
            ),
        );
        Self::start(
            cluster,
            &script,
            format!("smb://root@{SCHEDULER_ADDRESS}:4450/data --with rclone"),
            KEY,
        )
    }

    /// Straight to the server. `@` stands for the storage's top.
    pub fn rclone(&self, cluster: &Cluster, line: &str) -> Ran {
        let line = line.replace('@', "own:data");
        let mut command = cluster.hub_command("rclone");
        command
            .args(["--config=rclone.conf", "--retries=1", "--low-level-retries=1"])
            .args(line.split(' '));
        Started::new(&mut command).finish()
    }

    /// smbd has a process for each connection.
    pub fn signal(&self, signal: Signal) {
        nix::sys::signal::killpg(Pid::from_raw(self.process.pid() as i32), signal).unwrap();
    }
}
