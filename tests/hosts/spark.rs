//! `examples/spark-gpu`, with a host for the VM and a folder for HDFS.

use crate::support::*;
use serde_json::Value;
use std::{fs, process::Command};

fn example(file: &str) -> String {
    in_project(&format!("examples/spark-gpu/{file}"))
}

fn shell_words(command: &Command) -> String {
    let words = [command.get_program()].into_iter().chain(command.get_args());
    words.map(|word| format!("'{}' ", word.display())).collect()
}

/// Its `vm` verbs start and end a real agent. A deployment only leaves what it was given.
fn add_az(cluster: &Cluster, gpu: &Devices) {
    let mut agent = cluster.agent_command(0, "/srv/vm");
    agent.args(["--config", &in_project("systemd/agent.yaml")]).args(gpu.flags());
    let (folder, agent, python) = (cluster.at(""), shell_words(&agent), part("pytorch/bin"));
    let script = format!(
        r#"cd {folder}; echo "$*" >>orders
        case "$1 $2" in
        'deployment group')
            until [ "$1" = --parameters ]; do shift || exit; done
            cp -p "$2" parameters~; mv parameters~ parameters;;
        'vm start') PATH={python}:$PATH {agent} >>vm.log 2>&1 & echo $! >vm.pid;;
        'vm deallocate') [ ! -e vm.pid ] || kill -9 $(cat vm.pid); rm -f vm.pid;;
        *) exit 2;;
        esac"#
    );
    cluster.add_program("az", &script);
}

fn state_of_vm(cluster: &Cluster) -> Value {
    cluster.ranq(&["node", "show", "gpu0", "--json"]).json()["state"].take()
}

/// Runs `deploy`, and does what Azure and cloud-init would with the template.
fn deploy_and_boot(cluster: &Cluster) {
    let text = fs::read_to_string(example("vm.json")).unwrap();
    let template: Value = serde_json::from_str(&text).unwrap();
    assert!(!text.to_lowercase().contains("publicip") && template.get("outputs").is_none());
    assert_eq!(template["parameters"]["joinToken"]["type"], "securestring");
    assert_eq!(text.matches("parameters('joinToken')").count(), 1);
    assert_eq!(text.matches("variables('cloudConfig')").count(), 1);
    let profile = &template["resources"][1]["properties"]["osProfile"];
    assert_has(profile["customData"].as_str().unwrap(), "variables('cloudConfig')");
    assert_eq!(profile["computerName"], "[parameters('vmName')]");

    let mut deploy = cluster.hub_command("bash");
    deploy.env("RANQ_CONFIG", cluster.path(ADMIN)).args(["-x", &example("deploy"), "ml", "gpu0"]);
    let deploy = Started::new(deploy.args(["subnetId=net", "imageId=image", "sshPublicKey=key"]));
    wait_until("the deployment", || cluster.path("parameters").exists());
    assert_eq!(cluster.on_hub("stat -c %a parameters"), "600\n");
    let given: Value = serde_json::from_str(&cluster.read("parameters")).unwrap();
    let token = given["parameters"]["joinToken"]["value"].as_str().unwrap();
    let order = cluster.read("orders");
    for (name, parameter) in template["parameters"].as_object().unwrap() {
        let is_given = order.contains(&format!(" {name}=")) || !given["parameters"][name].is_null();
        assert!(is_given || parameter.get("defaultValue").is_some(), "{name} has no value");
    }

    let file = |field: &str| template["variables"]["cloudConfig"]["write_files"][0][field].clone();
    let content = file("content").as_str().unwrap().replace("[parameters('joinToken')]", token);
    cluster.write("content", content);
    let (mode, path) = (file("permissions"), file("path"));
    cluster.on_host(0, &format!("hostname gpu0; install -D -m {mode} content {path}"));
    assert_eq!(cluster.on_host(0, &format!("stat -c %a {path}")), "600\n");
    cluster.on_hub("az vm start -g ml -n gpu0");

    let deployed = deploy.finish().exits(0);
    assert_eq!(state_of_vm(cluster), "ready");
    let logs = [cluster.read("orders"), cluster.read("vm.log"), cluster.scheduler().stderr()];
    for log in [deployed.stdout, deployed.stderr].iter().chain(&logs) {
        assert!(!log.contains(token), "the token is in:\n{log}");
    }
    let mut latecomer = cluster.agent_command(0, "/srv/late");
    latecomer.args(["--name=late", "--http=off", "--token-file", path.as_str().unwrap()]);
    let refused = Started::new(&mut latecomer).finish();
    assert_ne!(refused.code, 0);
    assert_has(refused.stderr, "revoked");
}

fn start_driver(cluster: &Cluster) -> Started {
    // This runs off the hub, which has no route to the package's dependencies.
    let mut pip = cluster.command(part("spark/bin/pip"));
    pip.args(["install", "--quiet", "--target=site", &in_project("python")]);
    Started::new(&mut pip).finish().ok();
    cluster.write("login-token", cluster.add_user("ada"));
    let mut driver = cluster.hub_command("sh");
    driver.args(["-c", r#"PATH=$0:$PATH exec spark-submit "$@""#, &part("spark/bin")]);
    driver.args(["--master=local[2]", "--conf=spark.ui.enabled=false"]);
    // Spark and the job share one HDFS user, but on a plain folder they are two accounts.
    driver.arg("--conf=spark.hadoop.fs.permissions.umask-mode=000");
    driver.args([&example("spark_driver.py"), "--token-file=login-token", "--storage=hdfs"]);
    driver.args(["--url", &format!("file://{}", cluster.at("hdfs")), "--rows=3000"]);
    driver.env("PYTHONPATH", cluster.path("site")).env("SPARK_LOCAL_DIRS", cluster.path(""));
    driver.env("SPARK_LOCAL_IP", "127.0.0.1").env("SPARK_LOCAL_HOSTNAME", "localhost");
    Started::new(&mut driver)
}

/// The share of a grid's points that the model puts on the right side of the circle.
fn accuracy_of(model: &Value) -> f64 {
    let number = |of: &Value, name: &str| of[name].as_f64().unwrap();
    let is_right = |&(x, y): &(f64, f64)| {
        let units = model["units"].as_array().unwrap().iter().map(|unit| {
            let input = number(unit, "x") * x + number(unit, "y") * y + number(unit, "bias");
            input.max(0.0) * number(unit, "weight")
        });
        (units.sum::<f64>() + number(model, "bias") > 0.0) == (x.hypot(y) < 0.8)
    };
    let axis = || (-20..=20).map(|step| f64::from(step) / 20.0);
    let grid: Vec<_> = axis().flat_map(|x| axis().map(move |y| (x, y))).collect();
    grid.iter().filter(|point| is_right(point)).count() as f64 / grid.len() as f64
}

#[test]
#[ignore = "needs root, Spark and PyTorch; tests/run --full runs it"]
fn a_driver_wakes_the_deployed_vm_and_reads_its_model_and_the_vm_goes_off() {
    let (mut cluster, gpu) = (Builder::on_hosts().start(1), Devices::new(1));
    cluster.kill_agent(0);
    cluster.link_program(RANQ);
    add_az(&cluster, &gpu);
    cluster.ranq(&["pool", "apply", &example("pool.yaml")]).ok();
    deploy_and_boot(&cluster);

    let pool = fs::read_to_string(example("pool.yaml")).unwrap().replace("idle: 10m", "idle: 1s");
    cluster.ranq(&["pool", "apply", &cluster.write("pool.yaml", pool)]).ok();
    wait_until("the new VM to go off", || state_of_vm(&cluster) == "off");
    cluster.write("orders", "");

    cluster.on_hub("mkdir hdfs");
    cluster.ranq(&["storage", "add", "hdfs", &cluster.at("hdfs")]).ok();
    let mut driver = start_driver(&cluster);
    for line in ["submitted job 1", "training on"] {
        wait_until(line, || driver.stdout().contains(line) || !driver.is_running());
    }
    let log = driver.finish().ok();
    assert_has(&log, "training on 3000 rows from 4 files");
    let after = |marker| log.lines().find_map(|line| line.strip_prefix(marker)).expect(&log);
    assert!(after("accuracy: ").parse::<f64>().unwrap() > 0.95, "{log}");

    let job = cluster.show("1");
    assert_eq!([&job["user"], &job["attempts"][0]["nodes"][0]], ["ada", "gpu0"]);
    let model = format!("{}/model.json", job["output_folder"].as_str().unwrap());
    assert_eq!(after("model: file://"), cluster.at(&model));
    let accuracy = accuracy_of(&serde_json::from_str(&cluster.read(&model)).unwrap());
    assert!(accuracy > 0.95, "{accuracy}");

    wait_until("the VM to go off again", || state_of_vm(&cluster) == "off");
    assert_eq!(cluster.read("orders"), "vm start -g ml -n gpu0\nvm deallocate -g ml -n gpu0\n");
    wait_until("its agent to have gone", || cluster.is_quiet());
}

#[test]
#[ignore = "needs root; tests/run --full runs it"]
fn a_failed_deployment_leaves_neither_the_token_nor_its_file() {
    let cluster = Builder::on_hosts().start(0);
    cluster.link_program(RANQ);
    cluster.add_program("az", "cat tmp/* >seen; echo out of quota >&2; exit 3");
    cluster.on_hub("mkdir tmp");
    cluster.ranq(&["pool", "apply", &example("pool.yaml")]).ok();
    let tokens = cluster.ranq(&["token", "list", "--json"]).json();

    let mut deploy = cluster.hub_command(&example("deploy"));
    deploy.env("RANQ_CONFIG", cluster.path(ADMIN)).env("TMPDIR", cluster.path("tmp"));
    Started::new(deploy.args(["ml", "gpu0"])).finish().fails(3, "out of quota");
    assert_has(cluster.read("seen"), "ranq-join-");
    assert_eq!(cluster.ranq(&["token", "list", "--json"]).json(), tokens);
    assert_eq!(cluster.on_hub("ls -A tmp"), "");
}
