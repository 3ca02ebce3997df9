//! One link, which one browser trades for a cookie.
//!
//! A browser sends a cookie to every port of its host, and a job's web server may be on another.
//! So the cookie is for a random path alone, which only the browser that signed in is told.

use ranq_proto::{random_hex, sha256_hex};
use std::{
    io,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    time::{Duration, Instant},
};

pub const LINK_LIFE: Duration = Duration::from_secs(300);
pub const LINK_PREFIX: &str = "/sign-in/";
const COOKIE: &str = "ranq-dashboard=";

pub struct SignIn {
    code: String,
    expires_at: Instant,
    is_used: AtomicBool,
    home: String,
    secret: String,
}

impl SignIn {
    pub fn new(now: Instant) -> io::Result<Self> {
        Ok(Self {
            code: random_hex(16)?,
            expires_at: now + LINK_LIFE,
            is_used: false.into(),
            home: random_hex(12)?,
            secret: random_hex(32)?,
        })
    }

    pub fn link_path(&self) -> String {
        format!("{LINK_PREFIX}{}", self.code)
    }

    pub fn is_unused(&self) -> bool {
        !self.is_used.load(SeqCst)
    }

    /// Returns the page's path, and the `Set-Cookie` that opens it.
    pub fn redeem(&self, code: &str, now: Instant) -> Option<(String, String)> {
        let is_good = are_equal(code, &self.code)
            && now < self.expires_at
            && !self.is_used.swap(true, SeqCst);
        let Self { home, secret, .. } = self;
        // `Strict` would be held back after a click on the link in a terminal that is a web page.
        let cookie = format!("{COOKIE}{secret}; Path=/{home}/; HttpOnly; SameSite=Lax");
        is_good.then(|| (format!("/{home}/"), cookie))
    }

    /// Returns the path within the page. Other ports can set cookies of our name, so any may match.
    pub fn admit<'a>(&self, path: &'a str, cookies: &str) -> Option<&'a str> {
        let (home, within) = path.strip_prefix('/')?.split_once('/')?;
        let mut secrets = cookies.split(';').filter_map(|it| it.trim().strip_prefix(COOKIE));
        let has_cookie = secrets.any(|secret| are_equal(secret, &self.secret));
        (has_cookie && are_equal(home, &self.home)).then_some(within)
    }
}

/// By their hashes, so that the time taken tells nothing of a secret.
fn are_equal(given: &str, secret: &str) -> bool {
    sha256_hex(given.as_bytes()) == sha256_hex(secret.as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_expires() {
        let made = Instant::now();
        let sign_in = SignIn::new(made).unwrap();
        assert!(sign_in.redeem(&sign_in.code, made + LINK_LIFE).is_none());
        assert!(sign_in.redeem(&sign_in.code, made + LINK_LIFE / 2).is_some());
    }
}
