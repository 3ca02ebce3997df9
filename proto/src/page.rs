//! What the scheduler and `ranq dashboard` both send to a browser.

use base64::{Engine, engine::general_purpose::STANDARD};
use ring::digest::{SHA256, digest};

const REFUSAL_STYLE: &str = ":root{color-scheme:light dark;font:16px/1.6 system-ui,sans-serif}\
    body{max-width:30rem;margin:22vh auto;padding:0 1.5rem}h1{font-size:1.4rem}\
    pre{padding:.8rem 1rem;border-radius:8px;background:#8882}";

/// For every answer. `allowed` has the directives that open up the Content-Security-Policy.
pub fn page_headers(content_type: &str, allowed: &str) -> [(&'static str, String); 7] {
    let policy = "default-src 'none'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";
    [
        ("content-type", content_type.into()),
        ("content-security-policy", format!("{policy}; {allowed}")),
        ("x-content-type-options", "nosniff".into()),
        ("referrer-policy", "no-referrer".into()),
        ("cross-origin-resource-policy", "same-origin".into()),
        ("cross-origin-opener-policy", "same-origin".into()),
        ("cache-control", "no-store".into()),
    ]
}

/// The headers and the page for a browser that is not signed in. `why` is HTML.
pub fn refusal_page(why: &'static str) -> ([(&'static str, String); 7], String) {
    let style_hash = STANDARD.encode(digest(&SHA256, REFUSAL_STYLE.as_bytes()));
    let page = format!(
        "<!doctype html>\n<html lang=\"en\"><meta charset=\"utf-8\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
         <title>Not signed in · ranq</title><style>{REFUSAL_STYLE}</style>\n\
         <h1>Not signed in</h1>\n<p>{why} To sign in, run this on the machine that has your browser:</p>\n\
         <pre>ranq dashboard</pre></html>\n"
    );
    (page_headers("text/html; charset=utf-8", &format!("style-src 'sha256-{style_hash}'")), page)
}

/// The headers and the page for a browser that loads while the scheduler is away.
pub fn outage_page() -> ([(&'static str, String); 7], String) {
    // A `Refresh` header would not reload an address that has a fragment.
    let script = "setTimeout(() => location.reload(), 2000)";
    let [style_hash, script_hash] =
        [REFUSAL_STYLE, script].map(|text| STANDARD.encode(digest(&SHA256, text.as_bytes())));
    let page = format!(
        "<!doctype html>\n<html lang=\"en\"><meta charset=\"utf-8\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
         <title>No answer · ranq</title><style>{REFUSAL_STYLE}</style><script>{script}</script>\n\
         <h1>The scheduler does not answer</h1>\n\
         <p>This page keeps trying. <code>ranq jobs</code> tells what is wrong.</p></html>\n"
    );
    let allowed = format!("style-src 'sha256-{style_hash}'; script-src 'sha256-{script_hash}'");
    (page_headers("text/html; charset=utf-8", &allowed), page)
}
