//! Writes the shell text of translated jobs.

/// One word, in which `$NAME` and `${NAME}` are expanded and nothing is run.
pub fn expanded(text: &str) -> String {
    let is_name = |text: &str| {
        text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
            && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    };
    let escape = |(at, c): (usize, char)| {
        let rest = &text[at + c.len_utf8()..];
        let name = rest.strip_prefix('{').map_or(rest.get(..1), |rest| {
            let end = rest.find(['}', '{'])?;
            rest[end..].starts_with('}').then(|| &rest[..end])
        });
        let is_variable = c == '$' && name.is_some_and(is_name) && !text[..at].ends_with('$');
        if "\\\"`$".contains(c) && !is_variable { format!("\\{c}") } else { c.into() }
    };
    format!("\"{}\"", String::from_iter(text.char_indices().map(escape)))
}

/// One word, as it is.
pub fn literal(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// Azure Batch's own variables, which both tools passed on.
pub const BATCH_VARIABLES: &str = r#"export AZ_BATCH_HOST_LIST="$RANQ_ADDRESSES" AZ_BATCH_NODE_LIST="$(echo "$RANQ_ADDRESSES" | tr , ';')"
export AZ_BATCH_MASTER_NODE="$MASTER_ADDR:6000" AZ_BATCH_NODE_ID="$RANQ_NODE" AZ_BATCH_ACCOUNT_NAME=ranq
export AZ_BATCH_IS_CURRENT_NODE_MASTER=false
[ "$RANQ_NODE_RANK" != 0 ] || AZ_BATCH_IS_CURRENT_NODE_MASTER=true"#;
