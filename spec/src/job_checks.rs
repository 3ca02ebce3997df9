//! What a job may not be, and what it probably should not be.

use crate::{
    Command, Count, Duration, Image, Invalid, Job, Launch, RanksPerNode, Size, StoragePath,
    check_labels, check_name, check_secret_name, env, input::MAX_FILE_BYTES, is_set_by_ranq,
    job::json_bytes, place::check_mounts,
};

pub(crate) const MAX_RANKS_PER_NODE: u32 = 4096;

impl Job {
    pub fn check(&self) -> Result<(), Invalid> {
        if self.command.is_empty() && self.roles.is_empty() {
            return Err(Invalid::new(
                "command",
                "is missing; add a line such as `command: python train.py`",
            ));
        }
        let commands = [
            ("command", Some(&self.command).filter(|_| self.roles.is_empty())),
            ("prep", self.prep.as_ref()),
            ("mpirun", self.mpirun.as_ref()),
        ];
        for (field, command) in commands {
            command.map_or(Ok(()), Command::check).map_err(|why| Invalid::new(field, why))?;
        }
        check_name("pool", &self.pool)
            .map_err(|why| Invalid::new("pool", format!("is wrong: {why}")))?;
        if let Some((_, field, why)) = self.rules().into_iter().find(|(broken, ..)| *broken) {
            return Err(Invalid::new(field, why));
        }
        self.check_roles()?;
        self.check_data()?;
        self.check_tasks()?;
        self.check_dependencies()?;
        self.check_named_nodes()?;
        self.check_inputs()?;
        check_labels(&self.labels)
            .map_err(|why| Invalid::new("labels", format!("is wrong: {why}")))?;
        env::check(&self.env).map_err(|why| Invalid::new("env", why))?;
        self.check_size()
    }

    /// Aliases and flags can make a job larger than its file.
    fn check_size(&self) -> Result<(), Invalid> {
        if self.json_bytes() as u64 <= MAX_FILE_BYTES {
            return Ok(());
        }
        let parts = [
            (json_bytes(&self.command), "command"),
            (json_bytes(&self.prep), "prep"),
            (json_bytes(&self.roles), "roles"),
            (json_bytes(&self.env), "env"),
            (json_bytes(&self.sweep), "sweep"),
            (json_bytes(&self.send), "send"),
            (json_bytes(&self.fetch), "fetch"),
        ];
        let (_, largest) = parts.into_iter().max().unwrap_or_default();
        Err(Invalid::new(largest, "makes the job larger than 1 MiB; put data in files of its own"))
    }

    /// Each is whether it is broken, the field at fault, and what to say.
    fn rules(&self) -> impl IntoIterator<Item = (bool, &'static str, &'static str)> {
        let out_of_range = |ranks: u32| !(1..=MAX_RANKS_PER_NODE).contains(&ranks);
        let bad_name =
            |name: &String| name.is_empty() || name.len() > 200 || name.contains(char::is_control);
        let leads_out = |path: &String| {
            path.contains('\0') || path.split('/').any(|part| ["", ".."].contains(&part))
        };
        let is_url = |url: &String| {
            (url.starts_with("http://") || url.starts_with("https://")) && !url.contains('\0')
        };
        let per_node = self.ranks_per_node;
        [
            (
                self.name.as_ref().is_some_and(bad_name),
                "name",
                "must be one line of 1 to 200 bytes",
            ),
            (self.nodes == Count::Exactly(0), "nodes", "must be at least 1"),
            (
                self.gpu_model.as_ref().is_some_and(bad_name),
                "gpu_model",
                "must be one line of 1 to 200 bytes",
            ),
            (
                self.gpus == Count::All && !self.exclusive,
                "gpus",
                "is `all`, which needs `exclusive: true`",
            ),
            (
                self.gpu_model.is_some() && self.gpus == Count::Exactly(0),
                "gpu_model",
                "needs `gpus` too",
            ),
            (
                self.gpu_memory.is_some() && self.gpus == Count::Exactly(0),
                "gpu_memory",
                "needs `gpus` too",
            ),
            (self.cpus == Some(0), "cpus", "must be at least 1; leave it out for one per rank"),
            (
                self.memory == Some(Size(0)),
                "memory",
                "must be more than zero; leave it out for no limit",
            ),
            (self.memory_per_cpu == Some(Size(0)), "memory_per_cpu", "must be more than zero"),
            (
                self.time_limit.is_some_and(|limit| limit.millis() == 0),
                "time_limit",
                "must be more than zero; leave it out for no limit",
            ),
            (
                matches!(per_node, Some(RanksPerNode::Exactly(ranks)) if out_of_range(ranks)),
                "ranks_per_node",
                "must be from 1 to 4096",
            ),
            (
                self.ranks_per_socket.is_some_and(out_of_range),
                "ranks_per_socket",
                "must be from 1 to 4096",
            ),
            (
                per_node.is_some() && self.ranks_per_socket.is_some(),
                "ranks_per_socket",
                "cannot be used with `ranks_per_node`; keep one of them",
            ),
            (
                per_node == Some(RanksPerNode::Gpus) && self.gpus == Count::Exactly(0),
                "ranks_per_node",
                "is `gpus`, but the job asks for none; set `gpus` too",
            ),
            (self.mpirun.is_some() && self.launch != Launch::Mpi, "mpirun", "needs `launch: mpi`"),
            (
                self.interactive && (self.has_many_tasks() || !self.roles.is_empty()),
                "interactive",
                "is for one command; leave out `array`, `sweep`, `each_file` and `roles`",
            ),
            (
                self.interactive && self.stall_limit.is_some(),
                "interactive",
                "keeps no log for `stall_limit` to watch; use `time_limit`",
            ),
            (
                self.interactive && self.launch != Launch::Leader,
                "interactive",
                "needs `launch: leader`; its command may then call mpirun",
            ),
            (
                self.mpirun
                    .as_ref()
                    .is_some_and(|mpirun| mpirun.words().is_none_or(|words| words.is_empty())),
                "mpirun",
                "cannot be split into words; check its quotes, or write it as a list",
            ),
            (
                self.send.iter().any(String::is_empty),
                "send",
                "has an empty path; write `.` for the whole folder",
            ),
            (self.image.is_none() && self.pull.is_some(), "pull", "needs an `image`"),
            (self.image.is_none() && self.image_login.is_some(), "image_login", "needs an `image`"),
            (self.image.is_none() && self.as_root, "as_root", "needs an `image`"),
            (
                self.host_mpirun
                    && (self.image.is_none() || self.launch != Launch::Mpi || self.as_root),
                "host_mpirun",
                "needs an `image` and `launch: mpi`, and cannot be `as_root`",
            ),
            (
                self.image.is_none() && !self.container_options.is_empty(),
                "container_options",
                "needs an `image`",
            ),
            (
                self.fetch.keys().any(leads_out),
                "fetch",
                "has a path that is not within the working folder; write `PATH: URL`",
            ),
            (
                !self.fetch.values().all(is_url),
                "fetch",
                "has a URL that does not start with http:// or https://",
            ),
            (self.secrets.len() > 64, "secrets", "may name at most 64"),
            (
                self.secrets.iter().any(|name| self.env.contains_key(name)),
                "secrets",
                "names a variable that `env` also sets; keep one of them",
            ),
            (
                self.stall_limit.is_some_and(|limit| limit < Duration::from_secs(1)),
                "stall_limit",
                "must be at least 1s",
            ),
            (
                self.early_by.is_some() && self.early_signal.is_none(),
                "early_by",
                "needs an `early_signal`",
            ),
            (
                self.early_to.is_some() && self.early_signal.is_none(),
                "early_to",
                "needs an `early_signal`",
            ),
            (self.retries > 1000, "retries", "must be at most 1000"),
            (self.continuations > Some(1000), "continuations", "must be at most 1000"),
            (
                self.continuations > Some(0) && self.time_limit.is_none(),
                "continuations",
                "needs a `time_limit` at which to go on",
            ),
        ]
    }

    fn check_named_nodes(&self) -> Result<(), Invalid> {
        for (field, names) in [("on_nodes", &self.on_nodes), ("not_on_nodes", &self.not_on_nodes)] {
            let checked = names.iter().try_for_each(|name| check_name("node", name));
            checked.map_err(|why| Invalid::new(field, format!("is wrong: {why}")))?;
        }
        if self.on_drained && self.on_nodes.is_empty() {
            return Err(Invalid::new("on_drained", "needs `on_nodes`, which names those nodes"));
        }
        let wanted = std::collections::BTreeSet::from_iter(&self.on_nodes);
        if let Some(name) = self.not_on_nodes.iter().find(|name| wanted.contains(name)) {
            let why = format!("has {name}, which `on_nodes` has too; keep it in one of them");
            return Err(Invalid::new("not_on_nodes", why));
        }
        match self.nodes {
            Count::Exactly(nodes) if wanted.len() > nodes as usize => Err(Invalid::new(
                "on_nodes",
                format!(
                    "names {0} nodes, but the job has {nodes}; set `nodes` to {0}",
                    wanted.len()
                ),
            )),
            _ => Ok(()),
        }
    }

    fn check_data(&self) -> Result<(), Invalid> {
        check_mounts(&self.mounts).map_err(|why| Invalid::new("mounts", why))?;
        self.output_to
            .iter()
            .try_for_each(StoragePath::check_mountable)
            .map_err(|why| Invalid::new("output_to", why))?;
        for (field, names) in
            [("secrets", &self.secrets[..]), ("image_login", self.image_login.as_slice())]
        {
            names
                .iter()
                .try_for_each(|name| check_secret_name(name))
                .map_err(|why| Invalid::new(field, format!("is wrong: {why}")))?;
        }
        Ok(())
    }

    /// What is allowed, but probably not meant.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        for name in self.env.keys().filter(|name| is_set_by_ranq(name)) {
            warnings.push(format!("{name} in `env` is ignored: ranq sets it for each rank"));
        }
        if matches!(&self.image, Some(Image::File(path)) if !path.starts_with(['/', '$']))
            && self.send.is_empty()
        {
            warnings
                .push("the image is looked for in the working folder, so name it in `send`".into());
        }
        if let Some(index) = self
            .array
            .as_ref()
            .filter(|array| array.count() == 1)
            .and_then(|array| array.index_at(0))
            .filter(|index| *index > 1)
        {
            warnings.push(format!(
                "the array is one task, with index {index}; for {index} tasks write 0-{}",
                index - 1
            ));
        }
        if self.early_signal.is_some() && self.time_limit.is_none() {
            warnings.push("`early_signal` is never sent, since the job has no `time_limit`".into());
        }
        if self.env.get("PATH").is_some_and(|path| path.contains("$PATH")) {
            warnings.push(
                "`env` is not expanded; to add to PATH, put `export PATH=...:$PATH` in `prep`"
                    .into(),
            );
        }
        if let Command::Argv(argv) = &self.command {
            let names = self.sweep.0.iter().map(|(name, _)| name.as_str());
            let is_named = |name: &&str| argv.iter().any(|word| word.contains(&format!("${name}")));
            let unexpanded = names.chain(["RANQ_TASK_INDEX", "RANQ_OUTPUT"]).find(is_named);
            let has_shell = argv.iter().any(|word| word.ends_with("sh"));
            if matches!(&argv[..], [only] if only.contains(' ')) {
                warnings.push(
                    "the command is one word with spaces in it; give shell text as --command"
                        .into(),
                );
            } else if let Some(name) = unexpanded.filter(|_| !has_shell) {
                warnings.push(format!("${name} is passed as it stands; to expand it, give the command as text, with --command"));
            }
        }
        let runs = |programs: &[&str]| {
            let mut words = self.command.parts().iter().flat_map(|part| part.split_whitespace());
            words.any(|word| programs.contains(&word.rsplit('/').next().unwrap_or(word)))
        };
        let several_per_node = self.ranks_per_socket.is_some()
            || self.ranks_per_node.is_some_and(|ranks| ranks != RanksPerNode::Exactly(1));
        let several = several_per_node || self.nodes != Count::Exactly(1);
        if self.launch != Launch::Leader && several && runs(&["mpirun", "mpiexec", "horovodrun"]) {
            warnings.push(
                "every rank will start an MPI job of its own; to start one, set `launch: leader`"
                    .into(),
            );
        }
        if self.slurm.is_none() && runs(&["srun"]) {
            warnings.push(
                "srun starts steps only in a Slurm script; submit one, or use `ranq-step` with `launch: leader`".into(),
            );
        } else if self.launch == Launch::Ranks && runs(&["ranq-step"]) {
            warnings.push("`ranq-step` needs `launch: leader`".into());
        }
        warnings
    }
}
