//! A task's image, and the options of `docker run` or `singularity exec`.

use super::{Fields, Read, is_one_command, task::Task};
use crate::{Image, foreign::shell::expanded};

/// ranq does as these ask already.
const HARMLESS: [&str; 10] = [
    "--rm",
    "--init",
    "--net=host",
    "--network=host",
    "--ipc=host",
    "--nv",
    "-i",
    "-t",
    "-it",
    "--device=/dev/infiniband",
];
const HARMLESS_WITH_A_VALUE: [&str; 6] =
    ["--shm-size", "--ulimit", "--name", "--label", "-p", "--publish"];

pub struct Container {
    pub is_singularity: bool,
    /// Shell text for what the command is an argument to.
    program: String,
    /// Whether the image's own command runs if the task has none.
    has_default: bool,
    pub has_own_entrypoint: bool,
    pub change_folder: String,
}

impl Container {
    /// `command` is a shell word, whose value is the task's command.
    pub fn line(&self, command: &str) -> String {
        let command =
            if command == "''" && self.has_default { "\"$RANQ_IMAGE_CMD\"" } else { command };
        format!("{}eval {} {command}", self.change_folder, self.program)
    }
}

impl Task<'_> {
    pub fn read_container(&mut self, fields: &mut Fields) -> Read<Container> {
        let docker = fields.text("docker_image")?.or(fields.text("image")?);
        let (name, is_singularity) = match (docker, fields.text("singularity_image")?) {
            (Some(name), None) => (name, false),
            (None, Some(name)) => (name, true),
            _ => {
                return Err(format!(
                    "a task needs one of {} and `singularity_image`",
                    fields.name("docker_image")
                ));
            }
        };
        if self.site.signed_images.contains(&name) {
            self.notes.refusals.push(format!("the signature of {name} would not be checked; list it as `unsigned`, or verify a copy and name that .sif"));
        }
        let image: Image = name.parse()?;
        let server = image.registry().filter(|server| *server != "docker.io").unwrap_or("hub");
        if let Some(login) = self.site.logins.get(server) {
            let secret =
                format!("LOGIN_{}", server.replace(|c: char| !c.is_ascii_alphanumeric(), "_"));
            self.notes.secrets.insert(secret.clone(), login.clone());
            self.job.image_login = Some(secret);
        }
        self.job.image = Some(image);

        let mut execution = fields.part("singularity_execution")?;
        let is_elevated = execution.switch("elevated")? == Some(true);
        let has_identity = fields.take("user_identity").is_some();
        self.job.as_root = if is_singularity { is_elevated } else { !has_identity };
        if has_identity {
            self.notes
                .warnings
                .push("with `user_identity`, a task runs as your own account".into());
        } else if self.job.as_root {
            self.notes.warnings.push("its container runs as root, which the pool must allow; --as-root=false runs it as you".into());
        }
        let entrypoint = fields.text("entrypoint")?;
        let mut container = Container {
            is_singularity,
            has_own_entrypoint: entrypoint.is_some(),
            has_default: entrypoint.is_none() && !is_singularity,
            program: match entrypoint {
                Some(program) => expanded(&program),
                None if !is_singularity => "\"$RANQ_IMAGE_ENTRYPOINT\"".into(),
                None if execution.text("cmd")?.as_deref() == Some("run") => {
                    "/.singularity.d/runscript".into()
                }
                None => "''".into(),
            },
            change_folder: String::new(),
        };
        match fields.text("default_working_dir")?.as_deref() {
            Some("container") => {
                container.change_folder = "cd \"${RANQ_IMAGE_WORKDIR:-/}\" && ".into()
            }
            Some("batch") | None => {}
            Some(_) => {
                return Err(format!(
                    "{} must be batch or container",
                    fields.name("default_working_dir")
                ));
            }
        }
        for key in [
            "job.additional_docker_run_options",
            "additional_docker_run_options",
            "additional_singularity_options",
        ] {
            let options = fields.texts(key)?.join(" ");
            if !is_one_command(&options)
                || (options.contains('$') && options.contains(['\'', '\\']))
            {
                self.notes.refusals.push(format!(
                    "{} may use $NAME, but no other shell text; move that into `command`",
                    fields.name(key)
                ));
                continue;
            }
            self.read_options(
                &shlex::split(&options).ok_or_else(|| {
                    format!("{} has a quote that is not closed", fields.name(key))
                })?,
                &mut container,
            );
        }
        fields.take("remove_container_after_exit");
        fields.ignore(&["shm_size"], "/dev/shm is as large as the node's memory");
        fields.ignore(&["ports"], "a container has the node's network");
        fields.ignore(&["name", "labels"], "ranq names its containers");
        Ok(container)
    }

    fn read_options(&mut self, words: &[String], container: &mut Container) {
        let mut words = words.iter().peekable();
        while let Some(word) = words.next() {
            let (flag, value) = match word.split_once('=') {
                Some((flag, value)) => (flag, Some(value)),
                None => (&**word, words.next_if(|next| !next.starts_with('-')).map(String::as_str)),
            };
            let whole = value.map_or(flag.into(), |value| format!("{flag}={value}"));
            match (flag, value.unwrap_or_default()) {
                _ if HARMLESS.contains(&&*whole) || HARMLESS_WITH_A_VALUE.contains(&flag) => {}
                ("-w" | "--workdir" | "--pwd", folder) => {
                    container.change_folder =
                        format!("mkdir -p {0} && cd {0} && ", expanded(folder))
                }
                ("-e" | "--env", pair) => self.prep.push(format!("export {}", expanded(pair))),
                _ => {
                    self.notes.warnings.push(format!("the option {whole} needs the pool's permission, in `containers.allowed_options`"));
                    self.job.container_options.push(whole);
                }
            }
        }
    }
}
