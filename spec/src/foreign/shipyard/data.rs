//! A task's volumes, resource files, and the data that is copied in and out.

use super::{Fields, Read, is_placeholder, site::Content, task::Task};
use crate::{
    Mount, StoragePath,
    foreign::{
        SCRATCH_MOUNT,
        shell::{expanded, literal},
    },
    mount_variable,
};

/// `copy FROM TO TEST...` copies a file, or those in a folder that pass `find`'s tests, less a
/// leading folder for each word of `$strip`.
const COPY: &str = r#"copy() (
  from=$1 to=$2; shift 2
  [ -d "$from" ] || { [ -z "$rename" ] && mkdir -p "$to" || mkdir -p "${to%/*}"; exec cp "$from" "$to"; }
  mkdir -p "$to" && to=$(cd "$to" && pwd) && cd "$from" &&
  find -L . -path ./auto_scratch -prune -o -type f "$@" -exec sh -c 'strip=$1; shift; for file; do
    kept=${file#./}; for _ in $strip; do kept=${kept#*/}; done
    mkdir -p "$(dirname "$0/$kept")" && cp "$file" "$0/$kept" || exit
  done' "$to" "$strip" {} +
)"#;

impl Task<'_> {
    pub fn read_data(&mut self, fields: &mut Fields) -> Read<()> {
        for key in
            ["job.data_volumes", "data_volumes", "job.shared_data_volumes", "shared_data_volumes"]
        {
            fields.texts(key)?.iter().try_for_each(|name| self.attach(name))?;
        }
        if fields.take("auto_scratch").is_some_and(|wanted| wanted != false) {
            self.notes.pool_mounts.insert(SCRATCH_MOUNT.into(), "`auto_scratch`".into());
            let folder = format!(
                "\"${{{}:?}}/{}-$AZ_BATCH_JOB_ID\"",
                mount_variable(SCRATCH_MOUNT),
                self.unique
            );
            self.prep.push(format!(
                "mkdir -p {folder}\nln -s {folder} \"$AZ_BATCH_TASK_DIR/auto_scratch\""
            ));
        }
        self.read_resource_files(fields)?;
        for key in ["job.input_data", "input_data"] {
            let mut input = fields.part(key)?;
            if input.take("azure_batch").is_some() {
                self.notes.refusals.push(format!(
                    "{} is not supported; pass the files through `output_data` and `azure_storage`",
                    input.name("azure_batch")
                ));
            }
            for mut entry in input.list("azure_storage")? {
                let line = self.transfer(&mut entry, true)?;
                if key == "input_data" {
                    self.before.push(line);
                } else {
                    self.prep.push(format!("{COPY}\n{line}"));
                }
            }
        }
        for mut entry in fields.part("output_data")?.list("azure_storage")? {
            let unless = match entry.text("condition")?.as_deref().unwrap_or("tasksuccess") {
                "tasksuccess" => "[ $code != 0 ] || ",
                "taskfailure" => "[ $code = 0 ] || ",
                "taskcompletion" => "",
                _ => {
                    return Err(format!(
                        "{} must be tasksuccess, taskfailure or taskcompletion",
                        entry.name("condition")
                    ));
                }
            };
            let line = self.transfer(&mut entry, false)?;
            self.after.push(format!("{unless}{line} || lost=1"));
        }
        if self.before.iter().chain(&self.after).any(|line| line.contains("copy ")) {
            self.before.insert(0, format!("{{ {COPY}\n}}"));
        }
        Ok(())
    }

    pub fn read_resource_files(&mut self, parent: &mut Fields) -> Read<()> {
        for mut file in parent.list("resource_files")? {
            let path = file.required("file_path")?;
            self.prep.push(format!(
                "chmod {} {}",
                literal(&file.text("file_mode")?.unwrap_or("0770".into())),
                literal(&format!("./{path}"))
            ));
            match file.required("blob_source")? {
                url if is_placeholder(&url) => self
                    .notes
                    .refusals
                    .push(format!("{} is still {url}; fill it in", file.name("blob_source"))),
                url => drop(self.job.fetch.insert(path, url)),
            }
        }
        Ok(())
    }

    /// Returns the variable with its path.
    fn mount(&mut self, mount: Mount, source: &str) -> String {
        let known = self
            .job
            .mounts
            .iter()
            .find(|(_, other)| **other == mount)
            .map(|(name, _)| name.clone());
        // Numbered through all the tasks, since they share the notes.
        let name = known.unwrap_or_else(|| format!("volume-{}", self.notes.sources.len()));
        self.notes.sources.insert(name.clone(), source.into());
        self.job.mounts.insert(name.clone(), mount);
        format!("${}", mount_variable(&name))
    }

    fn attach(&mut self, name: &str) -> Read<()> {
        let volume = self
            .site
            .volumes
            .get(name)
            .ok_or_else(|| format!("the config file has no volume {name}"))?;
        let path = expanded(volume.container_path.trim_end_matches('/'));
        match &volume.content {
            Content::Storage(mount, source) => {
                let variable = self.mount(mount.clone(), source);
                self.prep.push(format!("mkdir -p {path}\nrmdir {path}\nln -s \"{variable}\" {path}"));
            }
            Content::Empty => self.prep.push(format!("mkdir -p {path}")),
            Content::HostPath(host) => self.notes.refusals.push(format!(
                "the volume {name} has a `host_path`, which a job cannot name; have an admin `ranq storage add {name} {host}`, \
                 and list it under `shared_data_volumes`, with the driver `custom_linux_mount`")),
        }
        Ok(())
    }

    /// The shell text that copies one entry.
    fn transfer(&mut self, entry: &mut Fields, is_input: bool) -> Read<String> {
        let is_share = entry.switch("is_file_share")? == Some(true);
        let remote_key =
            if entry.peek("container").is_some() { "container" } else { "remote_path" };
        let (Mount { place, .. }, source) =
            self.site.storage(entry, remote_key, is_share, self.notes)?;
        let (container, within) = place.path.split_once('/').unwrap_or((&place.path, ""));
        let mount = Mount {
            place: StoragePath { storage: place.storage.clone(), path: container.into() },
            read_only: is_input,
        };
        let remote = format!("\"{}\"/{}", self.mount(mount, &source), literal(within));
        let given = entry.text("local_path")?.or(entry.text(if is_input {
            "destination"
        } else {
            "source"
        })?);
        let local = given.unwrap_or(
            if is_input { "$AZ_BATCH_TASK_WORKING_DIR" } else { "$AZ_BATCH_TASK_DIR" }.into(),
        );
        self.keeps_logs |= !is_input && local.contains("AZ_BATCH_TASK_DIR");

        let extra = entry.text("blobxfer_extra_options")?.unwrap_or_default();
        let (renames, others): (Vec<_>, Vec<_>) =
            extra.split_whitespace().partition(|word| *word == "--rename");
        // A download kept the remote folders, less as many as this says.
        let stripped = match others[..] {
            [] => 0,
            ["--strip-components", number] if let Ok(number) = number.parse::<u8>() => {
                number.into()
            }
            _ => {
                self.notes.refusals.push(format!(
                    "{} may only have --rename or --strip-components",
                    entry.name("blobxfer_extra_options")
                ));
                0
            }
        };
        let mut tests = String::new();
        let matching = |pattern: &String| format!("-path {}", literal(&format!("./{pattern}")));
        let included = Vec::from_iter(entry.texts("include")?.iter().map(matching));
        if !included.is_empty() {
            tests += &format!(" \\( {} \\)", included.join(" -o "));
        }
        entry
            .texts("exclude")?
            .iter()
            .for_each(|pattern| tests += &format!(" ! {}", matching(pattern)));
        let (rename, local) = (if renames.is_empty() { "" } else { "rename=1 " }, expanded(&local));
        if !is_input {
            let strip = if stripped > 0 {
                format!("strip='{}' ", "1 ".repeat(stripped))
            } else {
                String::new()
            };
            return Ok(format!("{rename}{strip}copy {local} {remote}{tests}"));
        } else if !renames.is_empty() {
            return Ok(format!("{rename}copy {remote} {local}"));
        }
        let kept = Vec::from_iter(within.split('/').skip(stripped)).join("/");
        let above = kept.rsplit_once('/').map_or("", |(above, _)| above);
        Ok(format!(
            "if [ -d {remote} ]; then copy {remote} {local}/{}{tests}; else copy {remote} {local}/{}; fi",
            literal(&kept),
            literal(above)
        ))
    }
}
