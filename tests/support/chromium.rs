//! Headless Chromium, through WebDriver. An `alert` fails the next command.

use super::{
    Sandbox, Started, wait_for, wait_until,
    web::{Reply, try_send},
};
use serde_json::{Value, json};
use std::io;

pub const BACKSPACE: char = '\u{e003}';

pub struct Chromium {
    address: String,
    /// The path that its commands are beneath.
    session: String,
    _driver: Started,
    sandbox: Sandbox,
}

impl Chromium {
    pub fn start() -> Self {
        let sandbox = Sandbox::new();
        let driver = Started::new(
            sandbox.command("chromedriver").arg("--port=0").env("HOME", sandbox.path("")),
        );
        let address = wait_for("chromedriver", || {
            let said = driver.stdout();
            let (port, _) = said.split_once("successfully on port ")?.1.split_once('.')?;
            Some(format!("127.0.0.1:{port}"))
        });
        let options = json!({
            "args": [
                "--headless",
                "--no-sandbox",
                "--disable-gpu",
                "--disable-dev-shm-usage",
                "--disable-background-networking",
                "--disable-component-update",
                "--no-proxy-server",
                "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
                format!("--user-data-dir={}", sandbox.at("profile")),
            ],
            "prefs": {"download.default_directory": sandbox.at("downloads")},
        });
        let wanted =
            json!({"goog:chromeOptions": options, "goog:loggingPrefs": {"browser": "ALL"}});
        let mut browser = Self { address, session: String::new(), _driver: driver, sandbox };
        let made =
            browser.command("POST", "session", json!({"capabilities": {"alwaysMatch": wanted}}));
        browser.session = format!("/session/{}", made["sessionId"].as_str().unwrap());
        browser
    }

    fn send(&self, method: &str, path: &str, body: Value) -> io::Result<Reply> {
        let Self { address, session, .. } = self;
        let head = format!("{method} {session}{path} HTTP/1.1\r\nHost: {address}");
        try_send(address, &head, &body.to_string())
    }

    #[track_caller]
    pub fn command(&self, method: &str, path: &str, body: Value) -> Value {
        self.send(method, &format!("/{path}"), body).unwrap().json()["value"].take()
    }

    pub fn go(&self, url: &str) {
        self.command("POST", "url", json!({"url": url}));
    }

    #[track_caller]
    pub fn run(&self, script: &str) -> Value {
        self.command("POST", "execute/sync", json!({"script": script, "args": []}))
    }

    pub fn set_width(&self, width: u32) {
        let params =
            json!({"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": false});
        let command = json!({"cmd": "Emulation.setDeviceMetricsOverride", "params": params});
        self.command("POST", "goog/cdp/execute", command);
    }

    /// Returns all that the first matching element shows.
    #[track_caller]
    pub fn wait_text(&self, selector: &str, part: &str) -> String {
        let script = format!("return document.querySelector({selector:?})?.innerText");
        wait_for(&format!("{part:?} in {selector}"), || {
            self.run(&script).as_str().filter(|text| text.contains(part)).map(String::from)
        })
    }

    /// On the first link that has this in its text.
    #[track_caller]
    pub fn click(&self, text: &str) {
        let search = json!({"using": "partial link text", "value": text});
        wait_until(&format!("a link to {text:?}"), || {
            let found = self.command("POST", "elements", search.clone());
            let id = found[0].as_object().and_then(|link| link.values().next()?.as_str());
            // An update may have replaced it since.
            id.and_then(|id| self.send("POST", &format!("/element/{id}/click"), json!({})).ok())
                .is_some_and(|reply| reply.status == 200)
        });
    }

    /// Waits until the script returns something other than `null` or `false`, and returns that.
    #[track_caller]
    pub fn wait_script(&self, script: &str) -> Value {
        wait_for(script, || Some(self.run(script)).filter(|it| !it.is_null() && *it != false))
    }

    /// What each matching element shows.
    pub fn texts(&self, selector: &str) -> Vec<String> {
        let all =
            format!("return [...document.querySelectorAll({selector:?})].map(it => it.innerText)");
        serde_json::from_value(self.run(&all)).unwrap()
    }

    #[track_caller]
    pub fn focus(&self, selector: &str) {
        self.wait_script(&format!(
            "const it = document.querySelector({selector:?}); it?.focus(); return !!it"
        ));
    }

    /// Presses keys in whatever has the focus. The pauses are the input, as a person's would be.
    pub fn type_keys(&self, text: &str, pauses_ms: impl IntoIterator<Item = u64>) {
        let press = |(key, pause): (char, u64)| {
            let event = |kind| json!({"type": kind, "value": key});
            [event("keyDown"), event("keyUp"), json!({"type": "pause", "duration": pause})]
        };
        let actions = Vec::from_iter(text.chars().zip(pauses_ms).flat_map(press));
        let keyboard = json!({"type": "key", "id": "keyboard", "actions": actions});
        self.command("POST", "actions", json!({"actions": [keyboard]}));
    }

    /// Delays each answer, as a distant scheduler does.
    pub fn set_latency(&self, millis: u32) {
        let conditions = json!({"latency": millis, "throughput": 1 << 30});
        self.command(
            "POST",
            "chromium/network_conditions",
            json!({"network_conditions": conditions}),
        );
    }

    pub fn wait_download(&self, name: &str) -> String {
        let path = self.sandbox.path("downloads").join(name);
        wait_for(name, || std::fs::read_to_string(&path).ok().filter(|text| !text.is_empty()))
    }

    /// Errors of scripts, and breaches of the Content-Security-Policy, since the last call.
    pub fn complaints(&self) -> Vec<String> {
        let log = self.command("POST", "se/log", json!({"type": "browser"}));
        let entries = log.as_array().unwrap().iter();
        let errors = entries.filter(|it| it["level"] == "SEVERE" && it["source"] != "network");
        errors.map(|entry| entry["message"].to_string()).collect()
    }
}

impl Drop for Chromium {
    fn drop(&mut self) {
        let _ = self.send("DELETE", "", json!({}));
    }
}
