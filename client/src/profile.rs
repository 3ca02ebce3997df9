//! Finds the token that says which cluster to talk to, and as whom.

use crate::Usage;
use anyhow::{Context, Result, ensure};
use ranq_proto::{Profile, Token, TokenKind};
use ranq_spec::{Document, to_yaml};
use std::{
    env,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

/// Where the packages' scheduler writes its admin's profile.
const PACKAGED_ADMIN: &str = "/var/lib/ranq-scheduler/admin.yaml";

fn from_env(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

fn xdg_dir(variable: &str, within_home: &str) -> Result<PathBuf> {
    let dir = from_env(variable).or_else(|| Some(env::home_dir()?.join(within_home)));
    Ok(dir
        .ok_or_else(|| Usage(format!("there is no home folder; set HOME or {variable}")))?
        .join("ranq"))
}

/// Where `ranq up` keeps its cluster unless told otherwise.
pub fn local_cluster_dir() -> Result<PathBuf> {
    Ok(xdg_dir("XDG_STATE_HOME", ".local/state")?.join("local"))
}

fn own_path() -> Result<PathBuf> {
    from_env("RANQ_CONFIG")
        .map_or_else(|| Ok(xdg_dir("XDG_CONFIG_HOME", ".config")?.join("config.yaml")), Ok)
}

/// `RANQ_CONFIG`; or else the last login; or else the cluster of a plain `ranq up`.
pub fn profile_in_use() -> Result<PathBuf> {
    let own = own_path()?;
    if own.exists() || from_env("RANQ_CONFIG").is_some() {
        return Ok(own);
    }
    let local =
        local_cluster_dir().ok().map(|dir| dir.join("admin.yaml")).filter(|path| path.exists());
    if local.is_none() && Path::new(PACKAGED_ADMIN).exists() {
        Err(Usage(format!(
            "no cluster is set up; as its admin, `export RANQ_CONFIG={PACKAGED_ADMIN}`"
        )))?;
    }
    let advice = "no cluster is set up; `ranq login TOKEN` for your team's, `ranq up` for one on this machine, \
                  or `ranq run --local 1 ...` for a single job";
    Ok(local.ok_or_else(|| Usage(advice.into()))?)
}

/// Returns the token, and the addresses that are to be dialled in place of its own.
pub fn load(path: &Path) -> Result<(Token, Vec<String>)> {
    let profile: Profile = Document::open(path)?.parse()?;
    let token = Token::parse_as(&profile.token, TokenKind::Login);
    Ok((token.map_err(|error| Usage(format!("{}: {error}", path.display())))?, profile.addresses))
}

/// Puts in the same login with new directions, and leaves the rest of the file as it is.
pub fn update(path: &Path, new: &Token) -> Result<()> {
    let path = path.canonicalize()?;
    // Root must not make the scheduler's own admin.yaml unreadable to it.
    let metadata = path.metadata()?;
    ensure!(
        metadata.is_file() && metadata.uid() == nix::unistd::geteuid().as_raw(),
        "it is another's"
    );
    let text = String::from_utf8(ranq_spec::input::read_file(&path)?)?;
    let Profile { token: old, .. } = Document::from_bytes("profile", text.as_bytes())?.parse()?;
    let is_same = old.parse::<Token>()?.secret == new.secret && text.contains(old.trim());
    ensure!(is_same, "it has another login by now");
    Ok(ranq_files::write_private(&path, text.replace(old.trim(), &new.to_string()).as_bytes())?)
}

pub fn save(token: &Token) -> Result<PathBuf> {
    let path = std::path::absolute(own_path()?)?;
    let text = to_yaml(&Profile { token: token.to_string(), addresses: Vec::new() })?;
    ranq_files::create_private_dir(path.parent().unwrap_or(&path))
        .and_then(|()| ranq_files::write_private(&path, text.as_bytes()))
        .with_context(|| format!("cannot write {}", path.display()))?;
    Ok(path)
}
