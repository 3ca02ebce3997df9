use std::time::Duration;

/// Pauses between tries. They double up to a ceiling, and are jittered so that
/// thousands of agents do not return to a restarted scheduler in step.
pub struct Backoff {
    next: Duration,
}

const FIRST: Duration = Duration::from_millis(100);
const CEILING: Duration = Duration::from_secs(3);

impl Default for Backoff {
    fn default() -> Self {
        Self { next: FIRST }
    }
}

impl Backoff {
    pub async fn wait(&mut self) {
        let pause = self.next.mul_f64(0.5 + fastrand::f64() / 2.0);
        self.next = (self.next * 2).min(CEILING);
        tokio::time::sleep(pause).await;
    }
}
