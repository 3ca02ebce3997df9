//! Where a job's logs and outputs go. It is kept in the job's `env`, so that a client can find them again.

use super::{
    Context, Fields, Read,
    script::{self, CLUSTER_ROOT, JOB_ROOT, quoted},
    volumes::Volume,
};
use crate::{Job, Mount, StoragePath};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

const LOGS: &str = "stdouterr";
/// All but the job's id, which ends it.
const SEGMENT: &str = "BATCHAI_SEGMENT";
const LAYOUT: &str = "BATCHAI_LAYOUT";
const WHOLE_SEGMENT: &str = "$segment";

#[derive(Default, Serialize, Deserialize)]
pub struct Layout {
    pub toolkit: String,
    /// The name of the mount at each path beneath the job's root.
    mounts: BTreeMap<String, String>,
    /// By id.
    folders: BTreeMap<String, String>,
}

impl Layout {
    pub(super) fn read(fields: &mut Fields, volumes: &[Volume]) -> Read<Self> {
        let mut layout = Self::default();
        for (at, volume) in volumes.iter().enumerate() {
            layout.mounts.insert(volume.path.clone(), mount_name(at));
        }
        let logs = script::portable(&fields.required("stdOutErrPathPrefix")?);
        layout.folders.insert(LOGS.into(), format!("{logs}/{WHOLE_SEGMENT}/{LOGS}"));
        for mut output in fields.list("outputDirectories")? {
            let id = script::variable_name(&mut output, "id", "_")?.split_off(1);
            let (prefix, suffix) =
                (script::portable(&output.required("pathPrefix")?), output.text("pathSuffix")?);
            let own = if output.switch("createNew")? == Some(false) {
                String::new()
            } else {
                format!("/{WHOLE_SEGMENT}/outputs")
            };
            output.ignore(&["type"], "it was only a label");
            let folder = format!("{prefix}{own}/{}", suffix.unwrap_or_default());
            if layout.folders.insert(id.clone(), folder.trim_end_matches('/').into()).is_some() {
                return Err(format!("`outputDirectories` has the id {id} twice"));
            }
        }
        Ok(layout)
    }

    pub(super) fn save(&self, context: &Context, job: &mut Job) {
        let ([group, workspace, experiment], name) = (&context.scope, &context.name);
        let digits = |from, to| context.unique.get(from..to).unwrap_or_default();
        let uuid = [digits(0, 8), digits(8, 12), digits(12, 16), digits(16, 20)].join("-");
        let segment = format!(
            "ranq/{group}/workspaces/{workspace}/experiments/{experiment}/jobs/{name}/{uuid}-"
        );
        job.env.extend([
            (SEGMENT.into(), segment),
            (LAYOUT.into(), serde_json::json!(self).to_string()),
        ]);
    }

    /// Links the mounts, and names the folders.
    pub(super) fn naming_script(&self) -> Vec<String> {
        let mut lines = vec![format!("segment=${SEGMENT}$(printf %012d \"$RANQ_JOB_ID\")")];
        for (path, name) in &self.mounts {
            let at = |path| quoted(&format!("${JOB_ROOT}/{path}"));
            lines.extend(path.rsplit_once('/').map(|(above, _)| format!("mkdir -p {}", at(above))));
            lines.push(format!("ln -s \"$RANQ_MOUNTS/{name}\" {} || exit", at(path)));
        }
        // Without this, what is written beneath a mount that is not there would go with the job's folder.
        let folders = Vec::from_iter(self.folders.values().cloned()).join(" ");
        let mut roots = std::collections::BTreeSet::new();
        for root in [CLUSTER_ROOT, JOB_ROOT] {
            let is_absent = |name: &String| {
                root == CLUSTER_ROOT
                    || !self.mounts.keys().any(|path| path.split('/').next() == Some(name))
            };
            roots.extend(
                script::mentioned_beneath(root, &folders)
                    .into_iter()
                    .filter(is_absent)
                    .map(|name| (root, name)),
            );
        }
        lines.extend(roots.iter().map(|(root, name)| {
            format!("[ -e \"${root}/{name}\" ] || {{ mkdir -p \"$RANQ_OUTPUT/{name}\" && ln -s \"$RANQ_OUTPUT/{name}\" \"${root}/{name}\"; }}")
        }));
        lines.extend(
            self.folders
                .iter()
                .map(|(id, folder)| format!("export {}={}", variable(id), quoted(folder))),
        );
        lines
    }

    pub(super) fn making_script(&self) -> String {
        let folders =
            Vec::from_iter(self.folders.keys().map(|id| format!("\"${}\"", variable(id))));
        format!("mkdir -p {} || exit", folders.join(" "))
    }

    /// The folders that are beneath no mount root, or beneath none of the job's mounts.
    pub(super) fn strays(&self) -> impl Iterator<Item = &String> {
        let is_stray = |folder: &str| match beneath(JOB_ROOT, folder) {
            Some(rest) => {
                !self.mounts.keys().any(|path| std::path::Path::new(rest).starts_with(path))
            }
            None => beneath(CLUSTER_ROOT, folder).is_none(),
        };
        self.folders.iter().filter(move |(_, folder)| is_stray(folder)).map(|(id, _)| id)
    }

    /// `None` for a job that did not come from a Batch AI file.
    pub fn of(job: &Job) -> Option<Self> {
        serde_json::from_str(job.env.get(LAYOUT)?).ok()
    }

    pub fn segment(job: &Job, id: u64) -> Option<String> {
        Some(format!("{}{id:012}", job.env.get(SEGMENT)?))
    }

    /// Where on storage the folder with this id is.
    pub fn place(
        &self,
        folder_id: &str,
        job: &Job,
        id: u64,
        of_pool: &BTreeMap<String, Mount>,
    ) -> Result<StoragePath, String> {
        let ids = Vec::from_iter(self.folders.keys().cloned()).join(", ");
        let folder = self
            .folders
            .get(folder_id)
            .ok_or_else(|| format!("the job has no output directory {folder_id}; it has {ids}"))?;
        let folder = folder.replace(WHOLE_SEGMENT, &Self::segment(job, id).unwrap_or_default());
        let own = self
            .mounts
            .iter()
            .filter_map(|(path, name)| Some((JOB_ROOT, path, job.mounts.get(name)?)));
        let find = |(root, path, mount): (&str, &String, &Mount)| {
            let rest = std::path::Path::new(beneath(root, &folder)?).strip_prefix(path).ok()?;
            format!("{}/{}", mount.place, rest.to_str().filter(|rest| !rest.contains('$'))?)
                .parse()
                .ok()
        };
        let found = own
            .chain(of_pool.iter().map(|(name, mount)| (CLUSTER_ROOT, name, mount)))
            .find_map(find);
        found.ok_or_else(|| format!("{folder_id} is not at a fixed place on a mount; try `ranq logs {id}` and `ranq files {id}`"))
    }
}

pub(super) fn mount_name(at: usize) -> String {
    format!("job-volume-{at}")
}

fn variable(id: &str) -> String {
    if id == LOGS { "AZ_BATCHAI_STDOUTERR_DIR".into() } else { format!("AZ_BATCHAI_OUTPUT_{id}") }
}

fn beneath<'a>(root: &str, path: &'a str) -> Option<&'a str> {
    let rest = path.strip_prefix('$')?.trim_start_matches('{').strip_prefix(root)?;
    rest.trim_start_matches('}').strip_prefix('/').map(|rest| rest.trim_start_matches('/'))
}
