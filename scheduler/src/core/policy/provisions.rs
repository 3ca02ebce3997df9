//! What a job gets beside its nodes: variables, mounts, secrets and a container. The same code
//! refuses a job at submit, and judges its rights again at each start.

use super::{rollout, storage};
use crate::{
    core::{
        model::{Caller, Job, Node, Pool, Refusal, Share},
        tables::Tables,
    },
    vault::Sealed,
};
use ranq_proto::v1::{self, Assignment};
use ranq_spec::{Image, Pull, did_you_mean, input_mount_variable, input_variable, mount_variable};
use std::collections::BTreeMap;

/// Returns an assignment with only those fields set.
pub fn of_job(t: &Tables, job: &Job, task: u32) -> Result<Assignment, Refusal> {
    of_job_on(t, job, task, &[])
}

/// The same for an attempt, whose nodes may have yet to get the pool's new mounts.
pub fn of_job_on(
    t: &Tables,
    job: &Job,
    task: u32,
    shares: &[Share],
) -> Result<Assignment, Refusal> {
    let (spec, owner) = (&job.spec, t.owner(job)?);
    let pool = t.pool(&spec.pool)?;
    let mut given = Assignment {
        env: pool.spec.env.clone(),
        shares_tmp: !pool.spec.private_tmp,
        folders: storage::folder_rules(t, &owner),
        ..Assignment::default()
    };
    let mounts = rollout::mounts_on(pool, shares.iter().filter_map(|it| t.nodes.find(&it.node)));
    let from_pool = mounts.iter().map(|mount| (mount, true));
    for ((name, wanted), is_pools) in
        from_pool.chain(spec.mounts.iter().map(|mount| (mount, false)))
    {
        let mount = match storage::mount(t, &wanted.place, &owner) {
            Err(Refusal::Forbidden(_)) if is_pools => continue,
            mount => mount?,
        };
        let read_only = mount.read_only || wanted.read_only;
        given
            .mounts
            .insert(mount_variable(name), v1::Mount { read_only, name: name.clone(), ..mount });
    }
    if let Some(files) = spec.files_mount() {
        let mount = v1::Mount { read_only: true, ..storage::mount(t, &files.place, &owner)? };
        given.mounts.insert(mount_variable(ranq_spec::FILES_MOUNT), mount);
    }
    given.output = job
        .output_folder(task)
        .map(|folder| storage::writable_mount(t, &folder, &owner))
        .transpose()?;
    if let Some(sealed) = &job.private_env {
        let swept = spec.sweep_values(task);
        for (name, value) in private_env(t, sealed)? {
            if !spec.env.contains_key(&name) && swept.iter().all(|(other, _)| *other != name) {
                given.secrets.insert(name, v1::Hidden { value });
            }
        }
    }
    for ((name, input), from) in spec.inputs.iter().zip(job.input_sources.values()) {
        if let Some(folder) = &from.folder {
            let mount = v1::Mount { read_only: true, ..storage::mount(t, folder, &owner)? };
            given.mounts.insert(input_mount_variable(name), mount);
        }
        // A job that another has submitted has that one's variables.
        given.secrets.remove(&input_variable(name));
        let (name, path) = (name.clone(), input.path.clone());
        given.job_inputs.push(v1::JobInput { name, path, is_on_storage: from.folder.is_some() });
    }
    for name in &spec.secrets {
        given.secrets.insert(name.clone(), secret(t, &owner.name, name)?);
    }
    if let Some(image) = &spec.image {
        if let Some((variable, _)) =
            image.on_mount().filter(|(variable, _)| !given.mounts.contains_key(*variable))
        {
            return Err(Refusal::Invalid(format!(
                "the image is under ${variable}, which no entry of `mounts` sets"
            )));
        }
        given.container = Some(container(t, spec, image, pool, &owner)?);
    }
    Ok(given)
}

fn private_env(t: &Tables, sealed: &Sealed) -> Result<BTreeMap<String, String>, Refusal> {
    let opened = t.settings.vault.open(sealed).and_then(|it| serde_json::from_str(&it.value).ok());
    opened.ok_or_else(|| {
        Refusal::NotNow(
            "the variables that were submitted with the job cannot be decrypted; submit it again, \
             or restore the scheduler's secrets.key"
                .into(),
        )
    })
}

fn container(
    t: &Tables,
    spec: &ranq_spec::Job,
    image: &Image,
    pool: &Pool,
    owner: &Caller,
) -> Result<v1::Container, Refusal> {
    let (rules, pool_name) = (&pool.spec.containers, &pool.spec.name);
    if spec.as_root && !rules.allow_root {
        return Err(Refusal::Forbidden(format!(
            "pool {pool_name} does not allow `as_root`, since that is root on the node too; \
                 an admin can set `containers: {{allow_root: true}}` in its file"
        )));
    } else if image.is_host_path() && !owner.admin && !rules.images.contains(image) {
        return Err(Refusal::Forbidden(format!(
            "only an admin can name a path of the node; send the image, write \
                 $RANQ_MOUNT_NAME/FILE.sif, or have it listed in pool {pool_name}'s `containers.images`"
        )));
    }
    if let Some(option) =
        spec.container_options.iter().find(|option| !rules.allowed_options.contains(option))
    {
        return Err(Refusal::Forbidden(format!(
            "pool {pool_name} does not allow the option {option}; an admin can list it in `containers.allowed_options`"
        )));
    }
    let login = match &spec.image_login {
        Some(name) => Some(login(t, &owner.name, name)?),
        None => pool_login(t, pool, image)?,
    };
    let always_pull = spec.pull == Some(Pull::Always);
    Ok(v1::Container {
        image: Some(v1::Image { always_pull, login, ..pool_image(pool, image) }),
        as_root: spec.as_root,
        host_mpirun: spec.host_mpirun,
        options: [&rules.options[..], &spec.container_options].concat(),
    })
}

pub fn login(t: &Tables, user: &str, name: &str) -> Result<v1::Hidden, Refusal> {
    Some(secret(t, user, name)?).filter(|login| login.value.contains(':')).ok_or_else(|| {
        Refusal::Invalid(format!("secret {name} is a registry's login, so set it to USER:PASSWORD"))
    })
}

fn pool_login(t: &Tables, pool: &Pool, image: &Image) -> Result<Option<v1::Hidden>, Refusal> {
    let secret = image.registry().and_then(|registry| pool.spec.containers.logins.get(registry));
    secret.map(|name| login(t, &pool.applied_by, name)).transpose()
}

/// What a node of the pool keeps mounted, and pulls ahead.
pub fn of_pool(t: &Tables, pool: &Pool, node: &Node) -> (Vec<v1::Volume>, Vec<v1::Image>) {
    let admin = Caller::new(&pool.applied_by, true);
    let mounts = pool
        .file_of(node)
        .mounts
        .values()
        .filter_map(|mount| storage::mount(t, &mount.place, &admin).ok());
    let to_pull = pool.spec.containers.images.iter().filter(|image| !image.is_host_path());
    let with_login = |image| v1::Image {
        login: pool_login(t, pool, image).ok().flatten(),
        ..pool_image(pool, image)
    };
    let volume = |mount: v1::Mount| Some(v1::Volume { folder: mount.path, ..mount.volume? });
    (mounts.filter_map(volume).collect(), to_pull.map(with_login).collect())
}

fn pool_image(pool: &Pool, image: &Image) -> v1::Image {
    v1::Image {
        name: image.to_string(),
        runtime: pool.spec.containers.runtime.to_string(),
        pull_options: pool.spec.containers.pull_options.clone(),
        ..v1::Image::default()
    }
}

/// The user's own wins over a shared one.
fn secret(t: &Tables, user: &str, name: &str) -> Result<v1::Hidden, Refusal> {
    let found = [user, ""].iter().find_map(|owner| t.secrets.get(&format!("{owner}/{name}")));
    let secret = found.ok_or_else(|| {
        let hint = did_you_mean(name, t.secrets.names_of(user).chain(t.secrets.names_of("")));
        Refusal::NotFound(format!(
            "{user} has no secret {name}; `ranq secret set {name}` sets it{hint}"
        ))
    })?;
    unseal(t, &secret.value, &format!("secret {name}"))
}

pub fn unseal(t: &Tables, sealed: &Sealed, what: &str) -> Result<v1::Hidden, Refusal> {
    t.settings.vault.open(sealed).ok_or_else(|| {
        Refusal::NotNow(format!(
            "{what} cannot be decrypted; set it again, or restore the scheduler's secrets.key"
        ))
    })
}
