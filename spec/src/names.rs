//! Names end up in paths, host files and account names, so their letters are limited.

/// For nodes and pools.
pub fn check_name(what: &str, name: &str) -> Result<(), String> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    if name.len() <= 63
        && name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(allowed)
    {
        return Ok(());
    }
    Err(format!(
        "{name:?} cannot name a {what}: use up to 63 letters, digits, `.`, `_` and `-`, \
         starting with a letter or digit"
    ))
}

/// `ranq-NAME` must be a valid Linux account, which has at most 32 characters.
pub fn check_user_name(name: &str) -> Result<(), String> {
    if check_name("user", name).is_ok() && name.len() <= 27 && name == name.to_ascii_lowercase() {
        return Ok(());
    }
    Err(format!(
        "{name:?} cannot name a user: use up to 27 lower-case letters, digits, `.`, `_` and `-`, \
         starting with a letter or digit"
    ))
}

/// Our fields and states, with what Slurm calls them.
const SLURM_WORDS: [(&str, &str); 9] = [
    ("pool", "partition p"),
    ("gpus", "gres gpus_per_node"),
    ("ranks", "ntasks n"),
    ("ranks_per_node", "ntasks_per_node"),
    ("memory", "mem"),
    ("time_limit", "time"),
    ("name", "job_name J"),
    ("queued", "pending pd"),
    ("succeeded", "completed cd"),
];

/// Our word for one of Slurm's.
pub fn our_word_for(slurm: &str) -> Option<&'static str> {
    let slurm = slurm.replace('-', "_");
    let row = SLURM_WORDS.iter().find(|(_, theirs)| theirs.split(' ').any(|it| it == slurm));
    row.map(|(ours, _)| *ours)
}

/// "; did you mean `x`?" if a known word is close or means the same, or else nothing.
pub fn did_you_mean<'a>(given: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let given: String = given.chars().take(64).collect::<String>().to_lowercase();
    let ours = our_word_for(&given);
    // The first measure knows prefixes, and the second one slip in a short word.
    let likeness = |word: &str| {
        let one_slip = if strsim::osa_distance(&given, word) <= 1 { 0.9 } else { 0.0 };
        if ours == Some(word) { 1.0 } else { strsim::jaro_winkler(&given, word).max(one_slip) }
    };
    let scored = known.into_iter().map(|word| (likeness(&word.to_lowercase()), word));
    match scored.max_by(|a, b| a.0.total_cmp(&b.0)) {
        Some((likeness, word)) if likeness > 0.78 => format!("; did you mean `{word}`?"),
        _ => String::new(),
    }
}

/// A secret reaches a job as the variable of that name.
pub fn check_secret_name(name: &str) -> Result<(), String> {
    let is_variable = name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        && name.starts_with(|c: char| !c.is_ascii_digit());
    if is_variable && name.len() <= 100 && !crate::is_set_by_ranq(name) {
        return Ok(());
    }
    // It is not repeated, since the usual slip is NAME=VALUE.
    Err("a secret is named like a variable, such as HF_TOKEN, and unlike those that ranq sets; \
         its value comes from the stdin of `ranq secret set NAME`"
        .into())
}

pub fn check_labels(labels: &std::collections::BTreeMap<String, String>) -> Result<(), String> {
    if labels.len() > 64 {
        return Err("there are more than 64 labels".into());
    }
    labels.iter().try_for_each(|(name, value)| {
        check_name("label", name).and_then(|()| check_name("label's value", value))
    })
}
