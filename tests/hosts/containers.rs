use crate::support::*;

/// The runtimes keep their files in the host's own /srv, and make no cgroups.
const HOST_SETUP: &str = r#"
mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs /var/lib
if [ -d /sys/fs/cgroup/unified ]; then tree=/sys/fs/cgroup/unified; else tree=/sys/fs/cgroup; fi
mount --bind -o ro $tree /sys/fs/cgroup
mknod -m 666 /run/fuse c 10 229
mount --bind /run/fuse /dev/fuse
mkdir -p /etc/containers /etc/docker
printf '[containers]\ncgroups="disabled"\n[engine]\ncgroup_manager="cgroupfs"\nevents_logger="none"\n' >/etc/containers/containers.conf
printf '#!/bin/sh\nexec crun --cgroup-manager=disabled "$@"\n' >/run/crun-alone
chmod +x /run/crun-alone
echo '{"default-runtime": "alone", "runtimes": {"alone": {"path": "/run/crun-alone"}}, "insecure-registries": ["198.51.100.1:5000"]}' >/etc/docker/daemon.json
"#;

pub struct Rig {
    pub cluster: Cluster,
    runtime: &'static str,
    _daemons: Vec<Started>,
}

impl Rig {
    pub fn hosts() -> Builder {
        Builder { host_setup: HOST_SETUP, ..Builder::on_hosts() }
    }

    pub fn new(runtime: &'static str, nodes: usize, images: &[&str]) -> Self {
        let cluster = Self::hosts().start(nodes);
        let mut _daemons = Vec::new();
        match runtime {
            "apptainer" => cluster.add_program(
                runtime,
                &format!(r#"PATH=$PATH:{0} exec {0}/apptainer "$@""#, part("apptainer/bin")),
            ),
            "docker" => {
                let root = part("docker/usr");
                cluster.link_program(&format!("{root}/bin/docker"));
                let start = format!(
                    "PATH={root}/bin:{root}/sbin:$PATH exec dockerd --iptables=false --ip-forward=false --bridge=none \
                     --init-path={root}/bin/tini-static"
                );
                for node in 0..nodes {
                    _daemons
                        .push(Started::new(cluster.host_command(node, "sh").args(["-c", &start])));
                    wait_until("Docker", || {
                        cluster.on_host(node, "docker version >/dev/null 2>&1 && echo up || true")
                            == "up\n"
                    });
                }
            }
            _ => {}
        }
        for (node, image) in
            (0..nodes).flat_map(|node| images.iter().map(move |image| (node, image)))
        {
            let tar = part(&format!("images/{image}.tar"));
            cluster.on_host(
                node,
                &match runtime {
                    "apptainer" => format!("cp {} /srv", part(&format!("sifs/{image}.sif"))),
                    _ => format!(
                        "{runtime} import --change 'ENV FROM_IMAGE=yes' {tar} localhost/{image}"
                    ),
                },
            );
        }
        let rig = Self { cluster, runtime, _daemons };
        rig.apply_pool("");
        rig
    }

    pub fn apply_pool(&self, more: &str) {
        // Apptainer would ask for every capability, and a test machine may withhold some from root.
        let options = if self.runtime == "apptainer" { "[--no-privs]" } else { "[]" };
        let text = format!(
            "{{name: default, containers: {{runtime: {}, allow_root: true, options: {options}, {more}}}}}",
            self.runtime
        );
        self.cluster.ranq(&["pool", "apply", &self.cluster.write("pool.yaml", text)]).ok();
    }

    fn image(&self, name: &str) -> String {
        if self.runtime == "apptainer" {
            format!("--image=/srv/{name}.sif")
        } else {
            format!("--image=localhost/{name}")
        }
    }

    fn wait_until_none_is_left(&self, nodes: usize) {
        let is_clear = |node| {
            self.runtime == "apptainer"
                || self.cluster.on_host(node, &format!("{} ps -aq", self.runtime)).is_empty()
        };
        let marked = "grep -ls RANQ_JOB_DIR= /proc/[0-9]*/environ | while read file; do \
                      [ \"$(readlink ${file%/*}/ns/net)\" != $(readlink /proc/self/ns/net) ] || echo $file; done";
        wait_until("the containers to go", || {
            (0..nodes).all(|node| is_clear(node) && self.cluster.on_host(node, marked).is_empty())
        });
    }

    fn build_allreduce(&self) {
        self.cluster.on_hub(&format!(
            "mpicc.openmpi -o allreduce {}",
            in_project("examples/mpi/allreduce.c")
        ));
    }
}

fn prep_installs_a_program_that_mpi_runs_across_two_hosts(runtime: &'static str) {
    let rig = Rig::new(runtime, 2, &["mpi"]);
    rig.build_allreduce();
    let (cluster, image) = (&rig.cluster, rig.image("mpi"));
    let prep = "--prep=test ! -e /usr/bin/ssh && cp allreduce /usr/local/bin/installed";
    for (launch, command) in [
        ("--launch=mpi", "--command=installed"),
        ("--launch=leader", "--command=mpirun -np 4 installed"),
    ] {
        let flags = [
            "run",
            "-N2",
            "--ranks-per-node=2",
            "--send=allreduce",
            "--as-root",
            &image,
            prep,
            launch,
            command,
        ];
        let log = cluster.ranq(&flags).ok();
        assert_eq!(
            (
                log.matches("node n0, host n0: sum 10").count(),
                log.matches("node n1, host n1: sum 10").count()
            ),
            (2, 2),
            "{log}"
        );
    }
    let log =
        cluster.run(&format!("-N2 --launch=mpi --send=allreduce {image}"), "./allreduce").ok();
    assert_eq!(log.matches("sum 3").count(), 2);
    assert!(!std::path::Path::new("/usr/local/bin/installed").exists());
    rig.wait_until_none_is_left(2);
}

fn a_job_in_any_image_has_its_account_its_folders_and_no_others(runtime: &'static str) {
    let rig = Rig::new(runtime, 1, &["tiny"]);
    let cluster = &rig.cluster;
    cluster.on_host(
        0,
        "mkdir -m 777 /srv/share /srv/share/in; echo data >/srv/share/in/file; touch /srv/hidden",
    );
    cluster.ranq(&["storage", "add", "share", "/srv/share"]).ok();
    cluster.set_secret(ADMIN, "TOKEN", "planted").ok();
    let flags = format!(
        "{} --mount in=share/in:ro --output-to share --secret TOKEN --to got",
        rig.image("tiny")
    );
    let script = "set -e; id -u >$RANQ_OUTPUT/uid; echo kept >model; touch ~/x; cat $RANQ_MOUNT_IN/file; echo $TOKEN
                  grep NoNewPrivs /proc/self/status; test ! -e /srv/hidden; test ! -e /srv/ranq/identity
                  [ $(stat -f -c '%b*%S' /dev/shm | bc) -gt 500000000 ]; touch $RANQ_MOUNT_IN/x";
    let ran = cluster.run(&flags, script).exits(1);
    assert_has(ran.stderr, "Read-only file system");
    assert_eq!(ran.stdout, "data\nplanted\nNoNewPrivs:\t1\n");
    assert_eq!(cluster.read("got/uid"), cluster.on_host(0, "id -u ranq-admin"));
    assert_eq!(cluster.read("got/work/model"), "kept\n");
    cluster.run(&rig.image("absent"), "true").fails(125, "absent");
    if runtime != "apptainer" {
        assert_eq!(cluster.run(&rig.image("tiny"), "echo $FROM_IMAGE").ok(), "yes\n");
    }
}

fn no_container_is_left_after_a_cancel_a_crash_or_a_reboot(runtime: &'static str) {
    let mut rig = Rig::new(runtime, 1, &["tiny"]);
    let image = rig.image("tiny");
    let script = "trap 'echo saved >$RANQ_OUTPUT/model; exit' TERM; setsid sleep 600 & echo up; [ $RANQ_ATTEMPT = 2 ] || wait";
    let start = |cluster: &Cluster| {
        let job = cluster.submit(&image, script);
        cluster.wait_lines(&job, 1);
        job
    };
    let job = start(&rig.cluster);
    rig.cluster.kill_agent(0);
    rig.cluster.start_agent(0);
    rig.cluster.ranq(&["cancel", &job]).ok();
    rig.cluster.ranq(&["wait", &job]).exits(130);
    assert_eq!(rig.cluster.files(&job), ["model"]);
    rig.wait_until_none_is_left(1);

    let job = start(&rig.cluster);
    let pid = r#"$(sed 's/.*"pid":\([0-9]*\).*/\1/' /srv/ranq/records/2.0.1/supervisor.pid)"#;
    rig.cluster.on_host(0, &format!("kill -KILL {pid}"));
    rig.cluster.ranq(&["wait", &job]).fails(0, "lost the job's supervisor");
    rig.wait_until_none_is_left(1);

    let job = start(&rig.cluster);
    rig.cluster.kill_agent(0);
    rig.cluster.on_host(0, "echo another-boot >/srv/boot_id; mount --bind /srv/boot_id /proc/sys/kernel/random/boot_id");
    rig.cluster.start_agent(0);
    wait_until("the retry", || {
        rig.cluster.show(&job)["attempts"][0]["reason"] == "node n0 was rebooted"
    });
    rig.cluster.ranq(&["cancel", &job]).ok();
    rig.wait_until_none_is_left(1);
}

fn exec_and_forward_reach_into_the_container(runtime: &'static str) {
    let rig = Rig::new(runtime, 1, &["tiny"]);
    let cluster = &rig.cluster;
    let serve = "echo board >index.html; httpd -p 127.0.0.1:6006; echo up; exec sleep 600";
    let job = cluster.submit(&rig.image("tiny"), serve);
    cluster.wait_lines(&job, 1);
    let look = "test ! -e /srv/ranq/identity && test -e /bin/busybox && id -u";
    let account = cluster.on_host(0, "id -u ranq-admin");
    assert_eq!(cluster.ranq(&["exec", &job, "sh", "-c", look]).ok(), account);

    let mut terminal = terminal::Terminal::start(cluster.client(ADMIN, &["exec", &job]));
    terminal.types("[ -t 0 ] && echo $(cat index.html) $(stty size); exit 5\r");
    terminal.shows("board 24 200");
    assert_eq!(terminal.finish(), 5);

    let forward = cluster.start(&["forward", &job, "6006"]);
    wait_until("its address", || forward.stdout() == "http://127.0.0.1:6006\n");
    assert_eq!(cluster.on_hub("curl -sS --noproxy '*' http://127.0.0.1:6006"), "board\n");
    wait_until("its memory to be measured", || {
        let now = cluster.ranq(&["top", &job, "--json"]).json();
        now["nodes"][0]["readings"]["memory_bytes"].as_u64() > Some(0)
    });
}

/// The hash is bcrypt's, of `planted-password`.
const HTPASSWD: &str = "ada:$2b$04$nmrBZ47k4hoqnZnocsMtEOkDCXaQgRMQTePwCj3OsHc0FcLXuchD.";

fn an_image_is_pulled_with_a_login(runtime: &'static str) {
    let rig = Rig::new(runtime, 1, &[]);
    let (cluster, registry) = (&rig.cluster, format!("{SCHEDULER_ADDRESS}:5000"));
    cluster.write("htpasswd", HTPASSWD);
    let config = format!(
        "{{version: 0.1, storage: {{filesystem: {{rootdirectory: registry}}}}, http: {{addr: '{registry}'}}, \
         auth: {{htpasswd: {{realm: test, path: htpasswd}}}}}}"
    );
    let program = part("docker/usr/bin/docker-registry");
    let _registry = Started::new(
        cluster.hub_command(&program).args(["serve", &cluster.write("registry.yaml", config)]),
    );
    for name in ["private", "ahead"] {
        let push = format!(
            "podman import {} localhost/source >/dev/null; \
             podman push --tls-verify=false --creds ada:planted-password localhost/source {registry}/{name} && echo done || true",
            part("images/tiny.tar")
        );
        wait_until("the registry", || cluster.on_host(0, &push) == "done\n");
    }
    let options = match runtime {
        "podman" => "pull_options: --tls-verify=false",
        "apptainer" => "pull_options: --no-https",
        _ => "pull_options: []",
    };
    rig.apply_pool(options);
    cluster.set_secret(ADMIN, "LOGIN", "ada:planted-password").ok();
    cluster.set_secret(ADMIN, "WRONG", "ada:mistaken").ok();
    let image = format!("--image={registry}/private");
    cluster
        .run(&format!("{image} --image-login WRONG"), "true")
        .fails(125, &format!("cannot pull {registry}/private: {runtime} exited"));
    assert_eq!(
        cluster.run(&format!("{image} --image-login LOGIN"), "ls /bin/busybox").ok(),
        "/bin/busybox\n"
    );
    cluster.add_user("bob");
    cluster.set_secret("bob", "OWN", "ada:planted-password").ok();
    let as_bob =
        |flags: &[&str]| cluster.ranq_as("bob", &[&["run", "--command=true"], flags].concat());
    as_bob(&[&image]).fails(125, "cannot pull");
    if runtime != "apptainer" {
        let id = cluster.on_host(0, &format!("{runtime} images --quiet {registry}/private"));
        as_bob(&[&format!("--image={}", id.trim())]).fails(125, "cannot pull");
    }
    as_bob(&[&image, "--image-login=OWN"]).exits(0);

    rig.apply_pool(&format!(
        "{options}, images: ['{registry}/ahead'], logins: {{'{registry}': LOGIN}}"
    ));
    let (list, pulled) = match runtime {
        "apptainer" => ("ls /srv/ranq/images | grep -c sif".to_owned(), "2\n"),
        _ => (format!("{runtime} images | grep -c /ahead || true"), "1\n"),
    };
    wait_until("the pool's image", || cluster.on_host(0, &list) == pulled);
    wait_until("the login to be gone", || {
        cluster
            .on_host(0, "grep -rl -e planted-password -e YWRhOnBsYW50 /srv/ranq || true")
            .is_empty()
    });
}

fn a_container_has_the_gangs_names_and_the_users_cache(runtime: &'static str) {
    let rig = Rig::new(runtime, 2, &["tiny"]);
    let script = "mkdir -p $HF_HOME; echo $RANQ_JOB_ID >>$HF_HOME/model; echo $(cat $RANQ_CACHE/huggingface/model; hostname -i; head -2 /etc/hosts)";
    let flags = format!("-N2 {}", rig.image("tiny"));
    rig.cluster.run(&flags, script).ok();
    let names = "198.51.100.10 n0 198.51.100.11 n1";
    assert_eq!(
        sorted_lines(&rig.cluster.run(&flags, script).ok()),
        [format!("[0] 1 2 198.51.100.10 {names}"), format!("[1] 1 2 198.51.100.11 {names}")]
    );
}

fn shell_text_has_the_images_profile(runtime: &'static str) {
    let rig = Rig::new(runtime, 1, &["tiny"]);
    let script = "echo $FROM_PROFILE ${PATH##*:}";
    assert_eq!(rig.cluster.run(&rig.image("tiny"), script).ok(), "yes /opt/site/bin\n");
}

fn stacks_have_the_frames_of_the_images_libraries(runtime: &'static str) {
    let rig = Rig::new(runtime, 1, &["mpi"]);
    let cluster = &rig.cluster;
    cluster.on_hub(&format!("mpicc.openmpi -o steps {}", in_project("tests/parts/steps.c")));
    let flags = format!("{} --launch=mpi --ranks-per-node=2 --send=steps", rig.image("mpi"));
    let job = cluster.submit(&flags, "./steps stick:1 next:");
    cluster.wait_lines(&job, 2);
    let stacks = cluster.ranq(&["stacks", &job]).ok();
    let (odd, other) = stacks.split_once("\nrank 0 on n0\n").expect(&stacks);
    assert!(odd.contains("rank 1 on n0 (odd)") && odd.contains("wait_for"), "{stacks}");
    assert_has(other, "MPI_Allreduce (libmpi.so");
}

macro_rules! for_each_runtime {
    ($($runtime:ident),*) => {$(
        mod $runtime {
            for_each_runtime!(@ $runtime: prep_installs_a_program_that_mpi_runs_across_two_hosts,
                a_job_in_any_image_has_its_account_its_folders_and_no_others,
                no_container_is_left_after_a_cancel_a_crash_or_a_reboot, an_image_is_pulled_with_a_login,
                exec_and_forward_reach_into_the_container, shell_text_has_the_images_profile,
                stacks_have_the_frames_of_the_images_libraries, a_container_has_the_gangs_names_and_the_users_cache);
        }
    )*};
    (@ $runtime:ident: $($test:ident),*) => {$(
        #[test]
        #[ignore = "needs root and this runtime; tests/run --full runs it"]
        fn $test() {
            super::$test(stringify!($runtime));
        }
    )*};
}

for_each_runtime!(podman, docker, apptainer);

#[test]
#[ignore = "needs root and Apptainer; tests/run --full runs it"]
fn the_hosts_mpirun_starts_apptainer_ranks_from_a_sent_or_mounted_image() {
    let rig = Rig::new("apptainer", 2, &[]);
    rig.build_allreduce();
    let cluster = &rig.cluster;
    cluster.ranq(&["storage", "add", "images", &part("sifs")]).ok();
    let flags = "-N2 --launch=mpi --mpirun=mpirun.openmpi --host-mpirun --send=allreduce --mount=images --image=$RANQ_MOUNT_IMAGES/mpi.sif";
    let log = cluster.run(flags, "test -d /.singularity.d && ./allreduce").ok();
    assert_eq!(log.matches("sum 3").count(), 2);
    cluster
        .run(&format!("--send={} --image=tiny.sif", part("sifs/tiny.sif")), "test -e /bin/busybox")
        .ok();
}
