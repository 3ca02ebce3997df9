//! The page's own files, which are compiled in as they are written.

use super::answer::{self, Answer};
use tonic::Status;

macro_rules! by_name {
    ($($name:literal)*) => { [$(($name, include_str!(concat!("page/", $name)))),*] };
}

const FILES: &[(&str, &str)] = &by_name!(
    "index.html" "icon.svg" "style.css" "api.js" "app.js" "dom.js" "events.js" "files.js" "format.js"
    "job.js" "jobs.js" "lines.js" "log.js" "map.js" "node.js" "parts.js" "plots.js" "route.js"
    "tasks.js"
);

pub fn get(path: &str) -> Answer {
    let name = if path.is_empty() { "index.html" } else { path };
    let (_, text) = FILES.iter().find(|(known, _)| *known == name).ok_or_else(|| {
        Status::not_found("there is no such page; `ranq dashboard` opens the first one")
    })?;
    let content_type = match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    };
    answer::asset(content_type, text)
}
