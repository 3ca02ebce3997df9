//! `ranq node show`.

use super::Selection;
use crate::{
    Client,
    commands::maintenance,
    terminal::{Format, print, print_facts, print_json, time},
};
use anyhow::Result;
use ranq_proto::v1::{Node, Window};

pub async fn show_each(client: &Client, selection: &Selection, format: Format) -> Result<()> {
    let nodes = selection.resolve(client).await?;
    match &nodes[..] {
        [only] if format.json && selection.is_one_name() => return print_json(only),
        _ if format.json => return print_json(&nodes),
        _ => {}
    }
    let windows = maintenance::list(client).await?;
    for (index, node) in nodes.into_iter().enumerate() {
        if index > 0 {
            print("")?;
        }
        show(node, &windows)?;
    }
    Ok(())
}

fn show(node: Node, windows: &[Window]) -> Result<()> {
    let planned = maintenance::facts_of(&node, windows);
    let mut facts = vec![
        ("node", node.name.clone()),
        ("state", node.state_and_drain()),
        ("reason", node.reasons()),
        ("last heard", time(node.last_heard_at)),
        ("pool", node.pool),
        (
            "labels",
            Vec::from_iter(node.labels.iter().map(|(name, value)| format!("{name}={value}")))
                .join(" "),
        ),
        ("address", node.address),
        ("agent", node.agent_version),
        ("jobs", node.jobs.iter().map(u64::to_string).collect::<Vec<_>>().join(" ")),
    ];
    facts.extend(planned);
    facts.extend(node.hardware.unwrap_or_default().facts());
    facts.extend(
        node.findings
            .iter()
            .map(|finding| ("failing", format!("{}: {}", finding.check, finding.detail))),
    );
    facts.extend(node.storage_faults.into_iter().map(|fault| ("storage", fault.detail)));
    facts.extend(node.warnings.into_iter().map(|warning| ("warning", warning)));
    print_facts(facts)
}
