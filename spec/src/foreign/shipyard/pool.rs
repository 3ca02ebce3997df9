//! `pool_specification`. It says how a pool's nodes are prepared; ranq makes no VMs from it.

use super::{Config, Fields, Notes, Read, Translated, is_placeholder, site::Site};
use crate::{
    Command, DEFAULT_POOL, FileError, Pool,
    foreign::{SizedPool, shell::literal},
};

const OF_VMS: [&str; 16] = [
    "vm_size",
    "vm_configuration",
    "publisher",
    "offer",
    "sku",
    "ssh",
    "rdp",
    "virtual_network",
    "public_ips",
    "gpu",
    "container_runtimes",
    "inter_node_communication_enabled",
    "reboot_on_start_task_failed",
    "resize_timeout",
    "block_until_all_global_resources_loaded",
    "remote_access_control",
];

/// What a job needs to know of its pool.
pub struct Shape {
    pub name: String,
    pub dedicated: u32,
    pub low_priority: u32,
    pub shares_nodes: bool,
    pub has_gpus: bool,
}

impl Shape {
    pub fn read(pool: &mut Fields, notes: &mut Notes) -> Read<Self> {
        let name = pool.text("id")?.unwrap_or(DEFAULT_POOL.into());
        if is_placeholder(&name) {
            notes
                .warnings
                .push(format!("the pool's id is still {name}, so pool {DEFAULT_POOL} is taken"));
        }
        let (dedicated, low_priority) = match pool.is_set_of_fields("vm_count") {
            true => pool.part("vm_count").and_then(|mut count| {
                Ok((count.whole("dedicated")?, count.whole("low_priority")?))
            })?,
            false => (pool.whole("vm_count")?, None),
        };
        Ok(Self {
            name: if is_placeholder(&name) { DEFAULT_POOL.into() } else { name },
            dedicated: dedicated.unwrap_or(0),
            low_priority: low_priority.unwrap_or(0),
            shares_nodes: pool.whole::<u32>("max_tasks_per_node")? > Some(1),
            has_gpus: pool
                .peek("vm_size")
                .is_some_and(|size| size.to_uppercase().starts_with("STANDARD_N")),
        })
    }
}

pub fn read_pool(config: Config) -> Result<Translated<SizedPool>, FileError> {
    config.translate(|top, notes| {
        let mut fields = top.child("pool_specification")?.ok_or("there is no pool file")?;
        top.take("job_specifications");
        let (site, shape) = (Site::read(top, notes)?, Shape::read(&mut fields, notes)?);
        let mut pool = Pool { name: shape.name, prep: prep(&mut fields)?, ..Pool::default() };
        pool.containers.allow_root = true;
        notes.warnings.push("containers may run as root in this pool, as they did on Shipyard; that is root on the node too".into());
        pool.containers.images = site.images.iter().map(|image| image.parse()).collect::<Read<_>>()?;
        fields.ignore(&OF_VMS, "the pool has the VMs that join it");
        fields.ignore(&["node_fill_type"], "ranq fills the busiest nodes first");
        fields.ignore(&["per_job_auto_scratch"], "give the pool a mount named `scratch`");
        let (least, mut autoscale) = (shape.dedicated.saturating_add(shape.low_priority), fields.part("autoscale")?);
        if autoscale.take("formula").is_some() {
            notes.refusals.push(format!("{} cannot be followed; `power` starts nodes for queued work, between `min` and `max`", autoscale.name("formula")));
        }
        let mut scenario = autoscale.part("scenario")?;
        let mut count = scenario.part("maximum_vm_count")?;
        let most = count.whole::<u32>("dedicated")?.unwrap_or(0).saturating_add(count.whole("low_priority")?.unwrap_or(0));
        scenario.ignore(&["name"], "queued work starts the nodes, at any hour");
        pool.check().map(|()| (pool, Some((least, most.max(least))))).map_err(|invalid| format!("as a ranq pool, its {invalid}"))
    })
}

fn prep(pool: &mut Fields) -> Read<Option<Command>> {
    let mut lines = Vec::new();
    for mut file in pool.list("resource_files")? {
        let (path, url) =
            (literal(&file.required("file_path")?), literal(&file.required("blob_source")?));
        lines.push(format!("curl -fsSL --create-dirs -o {path} --url {url}"));
        lines.push(format!(
            "chmod {} {path}",
            literal(&file.text("file_mode")?.unwrap_or("0770".into()))
        ));
    }
    let mut commands = pool.part("additional_node_prep")?.part("commands")?;
    lines.extend(
        [
            commands.texts("pre")?,
            pool.texts("additional_node_prep_commands")?,
            commands.texts("post")?,
        ]
        .concat(),
    );
    let start = "set -e\nexport AZ_BATCH_TASK_WORKING_DIR=\"$(mktemp -d)\"\ncd \"$AZ_BATCH_TASK_WORKING_DIR\"";
    Ok((!lines.is_empty()).then(|| Command::Script(format!("{start}\n{}\n", lines.join("\n")))))
}
