//! cluster.json. It says how a pool's nodes are prepared; ranq makes no VMs from it.

use super::{
    Context, Fields, Notes, Read, Translated,
    script::{self, CLUSTER_ROOT, quoted},
    translate, volumes,
};
use crate::{Command, Document, FileError, Pool, foreign::SizedPool};

pub fn read_cluster(
    document: &Document,
    context: &Context,
) -> Result<Translated<SizedPool>, FileError> {
    translate(document, |fields, notes| {
        let mut pool = Pool { name: context.name.clone(), ..Pool::default() };
        pool.containers.allow_root = true;
        notes.warnings.push("containers may run as root in this pool, as they did on Batch AI; that is root on the node too".into());
        let of_vms = [
            "vmSize",
            "vmPriority",
            "virtualMachineConfiguration",
            "userAccountSettings",
            "subnet",
        ];
        fields.ignore(&of_vms, "the pool has the VMs that join it");
        fields.ignore(&["location", "tags"], "it was only a label");
        let mut setup = fields.part("nodeSetup")?;
        setup.ignore(&["performanceCountersSettings"], "each agent has metrics for Prometheus");
        for volume in volumes::read(&mut setup, context, notes)? {
            notes.sources.insert(volume.path.clone(), volume.source);
            pool.mounts.insert(volume.path, volume.mount);
        }
        pool.prep = setup_task(setup.part("setupTask")?, context, notes)?;
        let size = size(fields.part("scaleSettings")?)?;
        pool.check()
            .map(|()| (pool, size))
            .map_err(|invalid| format!("as a ranq pool, its {invalid}"))
    })
}

fn setup_task(mut task: Fields, context: &Context, notes: &mut Notes) -> Read<Option<Command>> {
    let Some(line) = context.setup_task.clone().or(task.text("commandLine")?) else {
        return Ok(None);
    };
    task.ignore(&["stdOutErrPathPrefix"], "`ranq node logs` has the output");
    task.ignore(&["runElevated"], "it runs as the agent's account");
    let mut text = String::new();
    for mut variable in task.list("environmentVariables")? {
        let name = script::variable_name(&mut variable, "name", "")?;
        text +=
            &format!("export {name}={}\n", quoted(&variable.text("value")?.unwrap_or_default()));
    }
    text += &script::portable(&line);
    if text.contains(CLUSTER_ROOT) {
        notes.refusals.push(format!("{} uses ${CLUSTER_ROOT}, but a node mounts storage only after its prep; put the script's own text there", task.name("commandLine")));
    }
    if task.take("secrets").is_some_and(|list| list != serde_json::json!([])) {
        notes.refusals.push(format!(
            "{} cannot be given to a pool's prep; have it read a file on the node",
            task.name("secrets")
        ));
    }
    Ok(Some(Command::Script(text)))
}

fn size(mut scale: Fields) -> Read<Option<(u32, u32)>> {
    if let Some(mut manual) = scale.child("manual")? {
        manual.ignore(
            &["nodeDeallocationOption"],
            "a node is switched off only when its jobs have ended",
        );
        let target = manual.whole("targetNodeCount")?.unwrap_or(0);
        return Ok(Some((target, target)));
    }
    let Some(mut auto) = scale.child("autoScale")? else { return Ok(None) };
    auto.ignore(&["initialNodeCount"], "queued work starts the nodes");
    let most = auto.whole("maximumNodeCount")?.ok_or_else(|| auto.missing("maximumNodeCount"))?;
    Ok(Some((auto.whole("minimumNodeCount")?.unwrap_or(0), most)))
}
