//! Brings images to the node: for a job, or ahead for the pool.

use super::{
    Kind, Runtime,
    access::{Access, Stored},
};
use crate::{
    health::{Health, Prep},
    state_dir::StateDir,
    tool,
};
use anyhow::{Result, anyhow};
use base64::{Engine, engine::general_purpose::STANDARD};
use ranq_files::{create_private_dir, write_private};
use ranq_proto::{random_hex, sha256_hex, v1};
use ranq_spec::Image;
use std::{
    collections::BTreeMap,
    fs::{self, File},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, SystemTime},
};
use tokio::{process::Command, sync::watch};

const PULL_LIMIT: Duration = Duration::from_secs(2 * 3600);
const TRIES: u64 = 3;
const PULL_AHEAD_GAP: Duration = Duration::from_secs(300);
const UNUSED_LIFE: Duration = Duration::from_secs(30 * 86_400);

pub struct Images {
    /// For Apptainer's files, and each pull's scratch folder.
    dir: PathBuf,
    access: Access,
    /// Held while an image is pulled, with the latest word of that pull.
    pulls: Mutex<BTreeMap<String, Arc<Pull>>>,
    failures: watch::Sender<Vec<String>>,
}

#[derive(Default)]
struct Pull {
    turn: tokio::sync::Mutex<()>,
    progress: watch::Sender<String>,
}

/// Holds a login, so it must not outlive its pull.
struct Scratch(PathBuf);

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

impl Images {
    pub fn new(state: &StateDir) -> Self {
        let (dir, access) = (state.images(), Access(state.image_access()));
        let entries = fs::read_dir(&dir).into_iter().flatten().flatten();
        entries.filter(|entry| entry.path().is_dir()).for_each(|entry| drop(Scratch(entry.path())));
        Self { dir, access, pulls: Mutex::default(), failures: watch::Sender::default() }
    }

    pub fn warnings(&self) -> Vec<String> {
        self.failures.borrow().clone()
    }

    /// Returns what to run it by. `tell` hears of a pull's progress.
    pub async fn fetch(
        &self,
        runtime: &Runtime,
        wanted: &v1::Image,
        tell: &watch::Sender<String>,
    ) -> Result<String> {
        let image: Image = wanted.name.parse().map_err(|why: String| anyhow!(why))?;
        let pull = {
            let mut pulls = self.pulls.lock().unwrap_or_else(PoisonError::into_inner);
            pulls.retain(|_, pull| Arc::strong_count(pull) > 1);
            pulls.entry(wanted.name.clone()).or_default().clone()
        };
        let mut progress = pull.progress.subscribe();
        let mut fetching = std::pin::pin!(self.fetch_in_turn(runtime, wanted, &image, &pull));
        loop {
            tokio::select! {
                fetched = &mut fetching => return fetched.map_err(|error| anyhow!("cannot pull {image}: {error:#}")),
                Ok(()) = progress.changed() => drop(tell.send_replace(progress.borrow_and_update().clone())),
            }
        }
    }

    async fn fetch_in_turn(
        &self,
        runtime: &Runtime,
        wanted: &v1::Image,
        image: &Image,
        pull: &Pull,
    ) -> Result<String> {
        let _turn = pull.turn.lock().await;
        // Named by its login too, so that no other account can guess the path of a private one.
        let login = wanted.login.as_ref().map(|login| login.value.as_str());
        let file = self
            .dir
            .join(format!("{}.sif", &sha256_hex(format!("{image} {login:?}").as_bytes())[..32]));
        let given = image.reference().unwrap_or(&wanted.name);
        let (here, name) = match (runtime.kind, image) {
            (Kind::Apptainer, _) => {
                let is_here =
                    File::open(&file).and_then(|file| file.set_modified(SystemTime::now())).is_ok();
                (is_here, file.to_string_lossy().into_owned())
            }
            _ => (
                Stored::find(runtime, given).await.is_ok_and(|it| self.access.allows(&it, login)),
                given.to_owned(),
            ),
        };
        if here && !wanted.always_pull {
            return Ok(name);
        }
        // Podman would look for a short name in registries of the node's choosing, or in none.
        let registry = image.registry().unwrap_or_default();
        let whole = if given.starts_with(&format!("{registry}/")) {
            given.to_owned()
        } else {
            format!("{registry}/{given}")
        };
        let is_shared = runtime.kind != Kind::Apptainer;
        let has_new_guard = is_shared && login.is_some() && self.access.guard(&whole)?;
        for number in 1.. {
            let scratch = Scratch(self.dir.join(random_hex(8)?));
            create_private_dir(&scratch.0)?;
            let mut command = runtime.command();
            command.arg("pull").args(&wanted.pull_options);
            match (runtime.kind, image) {
                (Kind::Apptainer, Image::Url(url)) => {
                    command.arg(scratch.0.join("image.sif")).arg(url)
                }
                (Kind::Apptainer, _) => {
                    command.arg(scratch.0.join("image.sif")).arg(format!("docker://{given}"))
                }
                _ => command.arg(&whole),
            };
            give_login(&mut command, runtime.kind, registry, login, &scratch.0)?;
            match run_pull(command, runtime, image, login, pull).await {
                Ok(()) if runtime.kind == Kind::Apptainer => {
                    fs::set_permissions(
                        scratch.0.join("image.sif"),
                        fs::Permissions::from_mode(0o644),
                    )?;
                    fs::rename(scratch.0.join("image.sif"), &file)?;
                    return Ok(name);
                }
                Ok(()) => break,
                Err(error) if number == TRIES => {
                    if has_new_guard {
                        self.access.unguard(&whole);
                    }
                    return Err(error);
                }
                Err(_) => tokio::time::sleep(Duration::from_secs(number)).await,
            }
        }
        self.access.note_pull(&Stored::find(runtime, &whole).await?, login)?;
        Ok(whole)
    }

    /// Never returns.
    pub async fn pull_ahead(&self, health: &Health) {
        let mut rules = health.rules.subscribe();
        loop {
            let wanted = rules.borrow_and_update().clone().unwrap_or_default().images;
            let pull_all = async {
                loop {
                    let _ = health.prep.subscribe().wait_for(|prep| *prep == Prep::Passed).await;
                    let mut failures = Vec::new();
                    for image in &wanted {
                        let fetch = async {
                            let parsed = image.name.parse().map_err(|why: String| anyhow!(why))?;
                            self.fetch(
                                &Runtime::find(&image.runtime, &parsed, false).await?,
                                image,
                                &watch::Sender::default(),
                            )
                            .await
                        };
                        failures.extend(fetch.await.err().map(|error| format!("{error:#}")));
                    }
                    self.failures.send_replace(failures);
                    self.remove_unused();
                    tokio::time::sleep(PULL_AHEAD_GAP).await;
                }
            };
            let has_changed = |rules: &Option<v1::HealthRules>| {
                rules.as_ref().is_some_and(|rules| rules.images != wanted)
            };
            tokio::select! {
                _ = rules.wait_for(has_changed) => {}
                () = pull_all => {}
            }
        }
    }

    fn remove_unused(&self) {
        for entry in fs::read_dir(&self.dir).into_iter().flatten().flatten() {
            let age = entry
                .metadata()
                .and_then(|file| file.modified())
                .ok()
                .and_then(|used| used.elapsed().ok());
            if age > Some(UNUSED_LIFE) {
                let _ = fs::remove_file(entry.path());
            }
        }
    }
}

/// In a file or the environment, which unlike arguments only root can read.
fn give_login(
    command: &mut Command,
    kind: Kind,
    registry: &str,
    login: Option<&str>,
    scratch: &Path,
) -> Result<()> {
    if kind == Kind::Apptainer {
        for prefix in ["APPTAINER", "SINGULARITY"] {
            command
                .env(format!("{prefix}_TMPDIR"), scratch)
                .env(format!("{prefix}_CACHEDIR"), scratch);
            if let Some((user, password)) = login.and_then(|login| login.split_once(':')) {
                command
                    .env(format!("{prefix}_DOCKER_USERNAME"), user)
                    .env(format!("{prefix}_DOCKER_PASSWORD"), password);
            }
        }
    } else if let Some(login) = login {
        let key = if (kind, registry) == (Kind::Docker, "docker.io") {
            "https://index.docker.io/v1/"
        } else {
            registry
        };
        let file = scratch.join("config.json");
        write_private(
            &file,
            serde_json::json!({"auths": {key: {"auth": STANDARD.encode(login)}}})
                .to_string()
                .as_bytes(),
        )?;
        command.env("DOCKER_CONFIG", scratch).env("REGISTRY_AUTH_FILE", file);
    }
    Ok(())
}

async fn run_pull(
    command: Command,
    runtime: &Runtime,
    image: &Image,
    login: Option<&str>,
    pull: &Pull,
) -> Result<()> {
    let password = login
        .and_then(|login| login.split_once(':'))
        .map(|(_, password)| password)
        .filter(|password| !password.is_empty());
    let redact =
        |text: String| password.map_or(text.clone(), |password| text.replace(password, "[hidden]"));
    let log = tool::scratch()?;
    let watch = async {
        for seconds in 0u64.. {
            let step = describe_progress(&redact(tool::tail(&log)));
            pull.progress.send_replace(format!(
                "pulling {image} ({}{step})",
                ranq_spec::Duration::from_secs(seconds)
            ));
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    };
    tokio::select! {
        biased;
        () = watch => Ok(()),
        pulled = tool::run_logged(command, &log, PULL_LIMIT) => pulled.map(drop).map_err(|failed| {
            anyhow!(tool::Failed { output: redact(failed.output), ..failed }.describe(&runtime.program))
        }),
    }
}

/// Docker counts layers; the others only say what they have begun.
fn describe_progress(output: &str) -> String {
    let count = |ending: &str| output.lines().filter(|line| line.ends_with(ending)).count();
    let (kept, last) = (count("Already exists"), output.lines().next_back());
    match (count("Pulling fs layer"), last) {
        (0, None) => String::new(),
        (0, Some(line)) => format!(", {:.60}", line.trim()),
        (layers, _) => format!(", {} of {} layers", kept + count("Pull complete"), kept + layers),
    }
}
