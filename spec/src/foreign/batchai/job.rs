//! job.json.

use super::{
    Context, Fields, Layout, Notes, Read, Translated,
    folders::mount_name,
    last_segment,
    script::{self, CLUSTER_ROOT, quoted},
    toolkits, translate, volumes,
};
use crate::{
    Command, Count, Document, Duration, FileError, Job, Priority,
    foreign::{OWN_SECRET, SCRATCH_MOUNT, shell::BATCH_VARIABLES},
};

const SHARED_TEMP: &str = "AZ_BATCHAI_SHARED_JOB_TEMP";

pub fn read_job(document: &Document, context: &Context) -> Result<Translated<Job>, FileError> {
    translate(document, |fields, notes| {
        let job = read(fields, context, notes)?;
        notes
            .mentioned_mounts
            .extend(script::mentioned_beneath(CLUSTER_ROOT, &script::portable(&document.text)));
        if document.text.contains(SHARED_TEMP) {
            notes.pool_mounts.insert(SCRATCH_MOUNT.into(), format!("${SHARED_TEMP}"));
        }
        job.check().map(|()| job).map_err(|invalid| format!("as a ranq job, its {invalid}"))
    })
}

fn read(fields: &mut Fields, context: &Context, notes: &mut Notes) -> Read<Job> {
    let nodes = fields.whole("nodeCount")?.ok_or_else(|| fields.missing("nodeCount"))?;
    let mut job = Job {
        name: Some(context.name.clone()),
        nodes: Count::Exactly(nodes),
        gpus: Count::All,
        exclusive: true,
        time_limit: Some(time_limit(&mut fields.part("constraints")?)?),
        priority: priority(fields)?,
        ..Job::default()
    };
    if let Some(id) = fields.part("cluster")?.text("id")? {
        job.pool = last_segment(&id).into();
    }
    fields.ignore(
        &["location", "tags", "experimentName", "toolType", "comment"],
        "it was only a label",
    );
    if let Some(mut container) = fields.child("containerSettings")? {
        read_container(&mut container, &mut job, context, notes)?;
    }
    let volumes = volumes::read(fields, context, notes)?;
    let mut layout = Layout::read(fields, &volumes)?;
    for (at, volume) in volumes.into_iter().enumerate() {
        job.mounts.insert(mount_name(at), volume.mount);
        notes.sources.insert(mount_name(at), volume.source);
    }
    notes.warnings.extend(layout.strays().map(|id| {
        format!("the folder `{id}` is on none of the job's mounts, so `ranq batchai job file` cannot list it")
    }));

    let mut prep = vec![BATCH_VARIABLES.to_owned(), script::VARIABLES.to_owned()];
    let [before_folders, after_folders] = read_variables(fields, &mut job)?;
    prep.extend(before_folders.into_iter().chain(layout.naming_script()));
    for mut input in fields.list("inputDirectories")? {
        let name = script::variable_name(&mut input, "id", "AZ_BATCHAI_INPUT_")?;
        prep.push(format!("export {name}={}", quoted(&input.required("path")?)));
    }
    prep.extend(after_folders);
    prep.push(layout.making_script());
    let secrets = read_secrets(fields, &prep.concat(), &mut job, context, notes)?;
    if let Some(line) =
        fields.part("jobPreparation")?.text("commandLine")?.filter(|line| !line.trim().is_empty())
    {
        let suffix = if nodes > 1 { "-job_prep-$RANQ_NODE" } else { "-job_prep" };
        prep.extend([
            script::BEFORE_PREP.into(),
            script::logged(&format!("{secrets}{line}"), suffix),
            script::AFTER_PREP.into(),
        ]);
    }
    job.prep = Some(Command::Script(prep.join("\n") + "\n"));
    layout.toolkit = toolkits::read(fields, &mut job, nodes, &secrets, notes)?.into();
    layout.save(context, &mut job);
    Ok(job)
}

fn mentions(text: &str, variable: &str) -> bool {
    text.split('$').skip(1).any(|rest| {
        rest.trim_start_matches('{').split(|c: char| !c.is_ascii_alphanumeric() && c != '_').next()
            == Some(variable)
    })
}

/// Plain values go into `env`. Returns lines for the others: those that a folder's path may use, and those that use one.
fn read_variables(fields: &mut Fields, job: &mut Job) -> Read<[Vec<String>; 2]> {
    let (mut lines, mut late) = ([Vec::new(), Vec::new()], Vec::<String>::new());
    for mut variable in fields.list("environmentVariables")? {
        let name = script::variable_name(&mut variable, "name", "")?;
        let value = script::portable(&variable.text("value")?.unwrap_or_default());
        if !value.contains('$') {
            job.env.insert(name, value);
            continue;
        }
        let is_late = ["INPUT_", "OUTPUT_", "STDOUTERR"]
            .iter()
            .any(|kind| value.contains(&format!("AZ_BATCHAI_{kind}")))
            || late.iter().any(|other| mentions(&value, other));
        lines[usize::from(is_late)].push(format!("export {name}={}", quoted(&value)));
        late.extend(is_late.then_some(name));
    }
    Ok(lines)
}

fn time_limit(constraints: &mut Fields) -> Read<Duration> {
    let text = constraints.text("maxWallClockTime")?.unwrap_or("P7D".into());
    let seconds = |span: jiff::Span| {
        span.to_duration(jiff::SpanRelativeTo::days_are_24_hours()).ok()?.as_secs().try_into().ok()
    };
    let seconds = text.parse().ok().and_then(seconds).filter(|seconds| *seconds > 0);
    seconds.map(Duration::from_secs).ok_or_else(|| {
        format!("{} must read like PT90M or P7D", constraints.name("maxWallClockTime"))
    })
}

fn priority(fields: &mut Fields) -> Read<Priority> {
    let numbered = fields.whole::<i32>("priority")?.unwrap_or(0);
    match fields.text("schedulingPriority")?.map(|word| word.to_lowercase()).as_deref() {
        None => numbered.to_string().parse().map_err(|why| format!("`priority`: {why}")),
        Some("low") => Ok(Priority(-1)),
        Some("normal") => Ok(Priority(0)),
        Some("high") => Ok(Priority(1)),
        Some(_) => Err("`schedulingPriority` must be low, normal or high".into()),
    }
}

fn read_container(
    container: &mut Fields,
    job: &mut Job,
    context: &Context,
    notes: &mut Notes,
) -> Read<()> {
    container.ignore(&["shmSize"], "/dev/shm is as large as the node's memory");
    let mut registry = container.part("imageSourceRegistry")?;
    let image = registry.required("image")?.trim().parse();
    job.image = Some(image.map_err(|why| format!("{}: {why}", registry.name("image")))?);
    job.as_root = true;
    notes.warnings.push(
        "its container runs as root, which the pool must allow; --as-root=false runs it as you"
            .into(),
    );
    registry.ignore(&["serverUrl"], "the login is for the image's own registry");
    if let Some(mut login) = registry.child("credentials")? {
        let user = login.required("username")?;
        let name = secret(&mut login, ["password", "passwordSecretReference"], context, notes)?;
        match notes.secrets.get_mut(&name) {
            Some(password) => password.insert_str(0, &format!("{user}:")),
            None => notes.warnings.push(format!("the secret {name} must hold {user}:PASSWORD")),
        }
        job.image_login = Some(name);
    }
    Ok(())
}

/// Returns shell text that gives each secret the name that the file has for it.
fn read_secrets(
    fields: &mut Fields,
    paths_and_variables: &str,
    job: &mut Job,
    context: &Context,
    notes: &mut Notes,
) -> Read<String> {
    let mut exports = String::new();
    for mut entry in fields.list("secrets")? {
        let name = script::variable_name(&mut entry, "name", "")?;
        let stored = secret(&mut entry, ["value", "valueSecretReference"], context, notes)?;
        if mentions(paths_and_variables, &name) {
            notes.refusals.push(format!(
                "a path or a variable uses the secret {name}, which only commands get; use it there"
            ));
        }
        exports += &format!("export {name}=\"${stored}\"\n");
        job.secrets.push(stored);
    }
    Ok(exports)
}

/// The name of the ranq secret for a value, or for a reference to a vault.
fn secret(
    entry: &mut Fields,
    [value, reference]: [&'static str; 2],
    context: &Context,
    notes: &mut Notes,
) -> Read<String> {
    if let Some(value) = entry.text(value)? {
        let name = format!("{OWN_SECRET}{}_{}", context.unique, notes.secrets.len());
        notes.secrets.insert(name.clone(), value);
        return Ok(name);
    }
    let mut reference = entry.child(reference)?.ok_or_else(|| entry.missing(value))?;
    reference.take("sourceVault");
    let url = reference.required("secretUrl")?;
    let in_vault = url.split_once("/secrets/").and_then(|(_, rest)| rest.split('/').next());
    let name = in_vault.unwrap_or(last_segment(&url)).replace('-', "_");
    notes
        .warnings
        .push(format!("no key vault is asked: `ranq secret set {name}` gives that secret"));
    Ok(name)
}
