//! What a runtime is asked for GPUs and InfiniBand, which no real one here could give.

use crate::support::*;

#[test]
fn a_container_gets_only_its_gpus_and_pulls_show_their_progress() {
    let devices = [Devices::new(4).with_fabric("4: ACTIVE", "0x800b")];
    let cluster = Builder::default().devices(&devices).start(1);
    let (calls, pulled) = (cluster.at("calls"), cluster.at("pulled"));
    let runtime = format!(
        r#"case $1 in
           image) [ -e {pulled} ] && {DESCRIBE_IMAGE} ;;
           pull) printf '%s\n' 'a: Already exists' 'b: Pulling fs layer'; until [ -e {pulled} ]; do sleep .02; done ;;
           run) echo "$@" >{calls}; echo no such device >&2; exit 125 ;;
           container) echo No such container; exit 1 ;;
           esac"#
    );
    cluster.add_program("docker", &runtime);
    cluster.add_program("podman", &runtime);
    for tool in ["nvidia-modprobe", "nvidia-ctk"] {
        cluster.add_program(tool, &format!(r#"echo "$@" >{}"#, cluster.at(tool)));
    }
    let job = cluster.submit("--image a/b:1 --gpus 2 --memory 1G --cpus 1", "true");
    wait_until("the pull", || {
        cluster.show(&job)["reason"].as_str().unwrap().contains("1 of 2 layers) on n0")
    });
    cluster.write("pulled", "");
    cluster
        .ranq(&["wait", &job])
        .fails(125, "the container did not start: docker exited with code 125: no such device");

    let gpus = cluster.run("--gpus 2", "printf $RANQ_GPUS").ok();
    let flags = "--init --network=host --shm-size=1073741824 --memory=1073741824 --cpuset-cpus= --ulimit=memlock= \
                 --cap-add=SYS_NICE --device=/dev/infiniband docker.io/a/b:1";
    flags.split_whitespace().for_each(|flag| assert_has(cluster.read("calls"), flag));
    assert_has(cluster.read("calls"), &format!(" --gpus=\"device={gpus}\" "));

    assert_eq!(
        cluster.path("nvidia-modprobe").exists(),
        !std::path::Path::new("/dev/nvidia-uvm").exists()
    );

    let pool = cluster.write(
        "pool.yaml",
        "{name: default, containers: {runtime: podman, options: [--pid=host]}}",
    );
    cluster.ranq(&["pool", "apply", &pool]).ok();
    cluster.run("--image a --gpus 1", "true").exits(125);
    assert_eq!(cluster.read("calls").matches("--device=nvidia.com/gpu=").count(), 1);
    assert_has(cluster.read("calls"), " --pid=host ");
    // No specification can name the stand-in's GPUs.
    assert_eq!(cluster.path("nvidia-ctk").exists(), nix::unistd::geteuid().is_root());
    cluster.run("--image a --fabric tcp", "true").exits(125);
    assert_has(cluster.read("calls"), "NVIDIA_VISIBLE_DEVICES=void");
    assert!(!cluster.read("calls").contains("--device"));
}
