//! Which Linux account runs a job, and making `ranq-NAME` where it is missing.

use anyhow::{Context, Result, bail, ensure};
use nix::unistd::{self, Gid, Group, Uid, User};
use ranq_proto::v1::Account;
use std::{
    fs,
    os::unix::fs::PermissionsExt,
    process::{Command, Stdio},
    sync::Mutex,
    time::Duration,
};

#[derive(Clone, PartialEq, prost::Message, serde::Serialize, serde::Deserialize)]
pub struct RunAs {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(uint32, tag = "2")]
    pub uid: u32,
    #[prost(uint32, tag = "3")]
    pub gid: u32,
    #[prost(string, tag = "4")]
    pub home: String,
}

impl From<User> for RunAs {
    fn from(user: User) -> Self {
        Self {
            name: user.name,
            uid: user.uid.as_raw(),
            gid: user.gid.as_raw(),
            home: user.dir.to_string_lossy().into(),
        }
    }
}

impl RunAs {
    pub fn root() -> Self {
        Self { name: "root".into(), uid: 0, gid: 0, home: "/root".into() }
    }

    /// Makes it this process's account for good.
    pub fn assume(&self) -> nix::Result<()> {
        let (uid, gid) = (Uid::from_raw(self.uid), Gid::from_raw(self.gid));
        if uid != Uid::effective() {
            unistd::setgroups(&self.groups())?;
            unistd::setresgid(gid, gid, gid)?;
            unistd::setresuid(uid, uid, uid)?;
        }
        Ok(())
    }

    pub fn groups(&self) -> Vec<Gid> {
        let own = Gid::from_raw(self.gid);
        let name = std::ffi::CString::new(self.name.as_str()).unwrap_or_default();
        unistd::getgrouplist(&name, own).unwrap_or_else(|_| vec![own])
    }
}

/// The one account for all of this node's jobs, if there is to be one.
pub fn fixed(run_as: Option<&str>) -> Result<Option<RunAs>> {
    let me = Uid::effective();
    let Some(name) = run_as else { return Ok((!me.is_root()).then(myself)) };
    let user = match name.parse() {
        Ok(uid) if uid == me.as_raw() => return Ok(Some(myself())),
        Ok(uid) => User::from_uid(Uid::from_raw(uid))?,
        Err(_) => User::from_name(name)?,
    };
    let user =
        user.with_context(|| format!("--run-as {name}: this machine has no such account"))?;
    ensure!(me.is_root() || user.uid == me, "--run-as {name} needs an agent that runs as root");
    Ok(Some(user.into()))
}

fn myself() -> RunAs {
    let uid = Uid::effective();
    let listed = User::from_uid(uid).ok().flatten().map(RunAs::from).unwrap_or_default();
    let name = if listed.name.is_empty() { uid.to_string() } else { listed.name };
    RunAs {
        name,
        uid: uid.as_raw(),
        gid: Gid::effective().as_raw(),
        home: std::env::var("HOME").unwrap_or(listed.home),
    }
}

/// Blocks.
pub fn of_user(account: &Account) -> Result<RunAs> {
    static CREATING: Mutex<()> = Mutex::new(());
    let name = &account.name;
    let _one_at_a_time = CREATING.lock();
    match (User::from_name(name)?, account.uid) {
        (Some(user), Some(_)) if user.uid.is_root() => {
            bail!("account {name} is root here, which no admin has asked for")
        }
        (Some(user), _) => Ok(user.into()),
        (None, None) => bail!("there is no account {name} on this node; have an admin add it"),
        (None, Some(uid)) => {
            // Another program may hold the lock on /etc/passwd for a moment.
            let mut created = create(name, uid);
            for _ in 0..5 {
                if created.is_ok() {
                    break;
                }
                std::thread::sleep(Duration::from_millis(300));
                created = create(name, uid);
            }
            created.with_context(|| {
                format!(
                    "cannot make account {name}; add it to the image, or use the agent's --run-as"
                )
            })
        }
    }
}

fn create(name: &str, uid: u32) -> Result<RunAs> {
    let id = uid.to_string();
    if Group::from_name(name)?.is_none() {
        run("groupadd", &["--gid", &id, "--", name])?;
    }
    if User::from_name(name)?.is_none() {
        // Without --no-log-init a uid this large makes /var/log/lastlog hundreds of gigabytes long.
        let options = [
            "--uid",
            &id,
            "--gid",
            name,
            "--no-log-init",
            "--create-home",
            "--shell",
            "/usr/sbin/nologin",
        ];
        run("useradd", &[&options[..], &["--", name]].concat())?;
    }
    let user = User::from_name(name)?.context("useradd made no account")?;
    // On a share that squashes root the mode is the share's business.
    let _ = fs::set_permissions(&user.dir, fs::Permissions::from_mode(0o700));
    Ok(user.into())
}

fn run(program: &str, args: &[&str]) -> Result<()> {
    let mut command = Command::new(program);
    let output = command
        .args(args)
        .env("PATH", "/usr/sbin:/sbin:/usr/bin:/bin")
        .stdin(Stdio::null())
        .output();
    let output = output.with_context(|| format!("cannot run {program}"))?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}
