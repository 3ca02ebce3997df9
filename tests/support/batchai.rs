//! Batch AI jobs whose logs go to the share `account/share` of the sandbox, which is storage `lab`.

use super::{Cluster, Ran};
use serde_json::{Value, json};

/// `words` are split at spaces.
#[track_caller]
pub fn az(cluster: &Cluster, words: &str) -> Ran {
    cluster.ranq(&Vec::from_iter(format!("batchai {words} -g rg -w ws -e ex").split(' ')))
}

/// A toolkit's settings, with a Python that prints its arguments.
pub fn echoing(mut settings: Value) -> Value {
    (settings["pythonInterpreterPath"], settings["pythonScriptFilePath"]) =
        ("echo".into(), "train.py".into());
    settings
}

pub fn create_job(cluster: &Cluster, mut job: Value) -> Ran {
    let url = "https://<AZURE_BATCHAI_STORAGE_ACCOUNT>.file.core.windows.net/share";
    job["mountVolumes"] =
        json!({"azureFileShares": [{"azureFileUrl": url, "relativeMountPath": "afs"}]});
    job["stdOutErrPathPrefix"] = "$AZ_BATCHAI_JOB_MOUNT_ROOT/afs".into();
    cluster.write("job.json", json!({"properties": job}).to_string());
    az(cluster, "job create -n job -f job.json --storage-account-name lab")
}

/// Returns the job at its end, and its folder in the sandbox.
#[track_caller]
pub fn run_job(cluster: &Cluster, code: i32, job: Value) -> (Value, String) {
    let id = create_job(cluster, job).json()["ranqJobId"].to_string();
    let waited = az(cluster, "job wait -n job");
    assert_eq!(waited.code, code, "{}{}", waited.stderr, cluster.ranq(&["logs", &id]).stderr);
    let job = az(cluster, "job show -n job").json();
    let folder =
        format!("account/share/{}", job["jobOutputDirectoryPathSegment"].as_str().unwrap());
    (job, folder)
}

/// The names of the stdout logs, each of which must have its twin.
#[track_caller]
pub fn logs(cluster: &Cluster) -> Vec<String> {
    let listed = az(cluster, "job file list -j job --query sort([].name) -o tsv").ok();
    let (errors, outputs): (Vec<_>, Vec<_>) =
        listed.lines().map(String::from).partition(|name| name.starts_with("stderr"));
    assert_eq!(errors.concat().replace("stderr", "stdout"), outputs.concat());
    outputs
}
