//! The shell text that gives a job Batch AI's variables, folders and log files.

use super::{Fields, Read};
use crate::foreign::shell::{expanded, literal};

pub const CLUSTER_ROOT: &str = "AZ_BATCHAI_MOUNT_ROOT";
pub const JOB_ROOT: &str = "AZ_BATCHAI_JOB_MOUNT_ROOT";

/// What `prep` exports reaches the command on the same node.
pub const VARIABLES: &str = r#"export AZ_BATCHAI_ROOT="$TMPDIR" AZ_BATCHAI_MOUNT_ROOT="$RANQ_MOUNTS"
export AZ_BATCHAI_JOB_TEMP_DIR="$TMPDIR/jobs" AZ_BATCHAI_JOB_TEMP="$TMPDIR/jobs/$RANQ_JOB_ID"
export AZ_BATCHAI_JOB_MOUNT_ROOT="$AZ_BATCHAI_JOB_TEMP/mounts"
export AZ_BATCHAI_MPI_HOST_FILE="$AZ_BATCHAI_JOB_TEMP/hostfile"
export AZ_BATCHAI_MPI_MASTER_NODE="$MASTER_ADDR" AZ_BATCHAI_JOB_MASTER_NODE_IP="$MASTER_ADDR"
set -- ${CUDA_VISIBLE_DEVICES//,/ }
export AZ_BATCHAI_NUM_GPUS=$# AZ_BATCHAI_NUM_GPUS_PER_NODE=$#
[ $# = 0 ] && slots="slots=1" || slots="slots=$# max-slots=$#"
set --
mkdir -p "$AZ_BATCHAI_JOB_MOUNT_ROOT" || exit
printf "%s $slots\n" ${RANQ_ADDRESSES//,/ } >"$AZ_BATCHAI_MPI_HOST_FILE"
if [ -n "$RANQ_MOUNT_SCRATCH" ]; then
  export AZ_BATCHAI_SHARED_JOB_TEMP="$RANQ_MOUNT_SCRATCH/${BATCHAI_SEGMENT##*/}$RANQ_JOB_ID.$RANQ_ATTEMPT"
  mkdir -p "$AZ_BATCHAI_SHARED_JOB_TEMP" || exit
fi"#;

/// A stock .bashrc returns at once unless there is a prompt, so only what prep added is read.
pub const BEFORE_PREP: &str = r#"known=$(cat ~/.bashrc 2>/dev/null | wc -l)"#;
pub const AFTER_PREP: &str = r#"eval "$(tail -n +$((known + 1)) ~/.bashrc 2>/dev/null)"; true"#;

/// Some files spell out where the cluster's mounts used to be.
pub fn portable(text: &str) -> String {
    text.replace("/mnt/batch/tasks/shared/LS_root/mounts", &format!("${{{CLUSTER_ROOT}}}"))
}

pub fn quoted(text: &str) -> String {
    expanded(&portable(text))
}

pub fn variable_name(fields: &mut Fields, key: &'static str, prefix: &str) -> Read<String> {
    let name = format!("{prefix}{}", fields.required(key)?);
    let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        && !name.starts_with(|c: char| c.is_ascii_digit());
    is_plain.then_some(name).ok_or_else(|| {
        format!("{} names a variable, so use only letters, digits and _", fields.name(key))
    })
}

/// Runs a user's text with its output copied to `stdout{suffix}.txt` and `stderr{suffix}.txt`.
/// After a failure, the pause lets the last lines through before everything is killed.
pub fn logged(text: &str, suffix: &str) -> String {
    let tee = |stream| format!("tee -a \"$AZ_BATCHAI_STDOUTERR_DIR/{stream}{suffix}.txt\"");
    let text = literal(&portable(text));
    format!(
        "(eval {text}) \\\n  > >({}) \\\n  2> >({} >&2) ||\n  {{ code=$?; sleep 1; exit $code; }}",
        tee("stdout"),
        tee("stderr")
    )
}

/// The names that follow `$ROOT/` anywhere in the text.
pub fn mentioned_beneath(root: &str, text: &str) -> Vec<String> {
    let name = |rest: &str| {
        let rest = rest.trim_start_matches(['}', '"']).strip_prefix('/')?;
        let name = rest.split(|c: char| !c.is_ascii_alphanumeric() && !"._-".contains(c)).next()?;
        crate::check_name("mount", name).ok().map(|()| name.to_owned())
    };
    text.split(root).skip(1).filter_map(name).collect()
}
