//! Writes the shell text of translated jobs.

/// One word, in which `$NAME` and `${NAME}` are expanded and nothing is run.
pub fn expanded(text: &str) -> String {
    let escaped =
        text.replace('\\', r"\\").replace('"', "\\\"").replace('`', r"\`").replace("$(", r"\$(");
    format!("\"{escaped}\"")
}

/// One word, as it is.
pub fn literal(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// Azure Batch's own variables, which both tools passed on.
pub const BATCH_VARIABLES: &str = r#"export AZ_BATCH_HOST_LIST="$RANQ_ADDRESSES" AZ_BATCH_NODE_LIST="$(echo "$RANQ_ADDRESSES" | tr , ';')"
export AZ_BATCH_MASTER_NODE="$MASTER_ADDR:6000" AZ_BATCH_NODE_ID="$RANQ_NODE"
export AZ_BATCH_IS_CURRENT_NODE_MASTER=false
[ "$RANQ_NODE_RANK" != 0 ] || AZ_BATCH_IS_CURRENT_NODE_MASTER=true"#;
