//! Reads the clouds' eviction notices. `None` means that the VM stays.

use serde::Deserialize;

/// Azure announces repairs days ahead, and the VM may as well work until then.
const HEED_WITHIN_MS: i64 = 15 * 60_000;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct AzureEvents {
    events: Vec<AzureEvent>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct AzureEvent {
    event_id: String,
    event_type: String,
    event_status: String,
    event_source: String,
    resources: Vec<String>,
    not_before: String,
}

pub fn azure(text: &str, own_name: &str, now_ms: i64) -> serde_json::Result<Option<String>> {
    let AzureEvents { events } = serde_json::from_str(text)?;
    let ends_us = |event: &&AzureEvent| {
        let starts =
            jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(&event.not_before).ok();
        ["Preempt", "Terminate", "Redeploy", "Reboot"].contains(&&*event.event_type)
            && event.resources.iter().any(|name| own_name.eq_ignore_ascii_case(name))
            && (event.event_type == "Preempt"
                || starts.is_none_or(|at| at.as_millisecond() - now_ms <= HEED_WITHIN_MS))
    };
    Ok(events.iter().find(ends_us).map(|event| format!("Azure announced {}", event.event_type)))
}

/// The request that starts an admin's own restart of this VM, which otherwise waits 15 minutes.
/// It would start the event for every VM that is listed, so this must be the only one.
pub fn azure_approval(text: &str, own_name: &str) -> Option<String> {
    let AzureEvents { events } = serde_json::from_str(text).ok()?;
    let event = events.iter().find(|event| {
        (&*event.event_source, &*event.event_status) == ("User", "Scheduled")
            && ["Terminate", "Redeploy", "Reboot"].contains(&&*event.event_type)
            && matches!(&event.resources[..], [only] if own_name.eq_ignore_ascii_case(only))
    })?;
    Some(serde_json::json!({"StartRequests": [{"EventId": event.event_id}]}).to_string())
}

pub fn aws(text: &str) -> serde_json::Result<Option<String>> {
    let notice: serde_json::Value = serde_json::from_str(text)?;
    Ok(notice["action"].as_str().map(|action| format!("AWS announced {action:.20}")))
}
