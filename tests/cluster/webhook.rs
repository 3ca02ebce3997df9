use crate::support::*;
use nix::sys::signal::SIGKILL;
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde_json::{Value, json};
use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::TcpListener,
    sync::{Arc, mpsc},
    time::Duration,
};

const PATH: &str = "/hook/sesame?key=sesame";

/// On loopback. The test answers each post itself.
pub struct Mock {
    pub url: String,
    posts: mpsc::Receiver<(Value, mpsc::Sender<u16>)>,
}

impl Mock {
    pub fn start(tls: Option<Arc<ServerConfig>>) -> Self {
        let (listener, (sender, posts)) =
            (TcpListener::bind("127.0.0.1:0").unwrap(), mpsc::channel());
        let scheme = if tls.is_some() { "https" } else { "http" };
        let url = format!("{scheme}://{}{PATH}", listener.local_addr().unwrap());
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let _ = match tls.clone().map(|tls| ServerConnection::new(tls).unwrap()) {
                    Some(tls) => serve(StreamOwned::new(tls, stream), &sender),
                    None => serve(stream, &sender),
                };
            }
        });
        Self { url, posts }
    }

    /// It goes unanswered until the sender is used or dropped.
    fn next(&self) -> (Value, mpsc::Sender<u16>) {
        self.posts.recv_timeout(Duration::from_secs(120)).unwrap()
    }

    pub fn answer(&self, status: u16) -> Value {
        let (post, answer) = self.next();
        answer.send(status).unwrap();
        post
    }
}

fn serve(
    stream: impl Read + Write,
    posts: &mpsc::Sender<(Value, mpsc::Sender<u16>)>,
) -> io::Result<()> {
    let (mut stream, mut head) = (BufReader::new(stream), String::new());
    while stream.read_line(&mut head)? > 2 {}
    assert!(head.starts_with(&format!("POST {PATH} HTTP/1.1\r\n")), "{head}");
    assert_has(&head, "content-type: application/json");
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")).unwrap();
    let mut body = vec![0; length.parse().unwrap()];
    stream.read_exact(&mut body)?;
    let (answer, status) = mpsc::channel();
    posts.send((serde_json::from_slice(&body)?, answer)).map_err(io::Error::other)?;
    let status = status.recv().map_err(io::Error::other)?;
    write!(stream.get_mut(), "HTTP/1.1 {status} Word\r\ncontent-length: 0\r\n\r\n")
}

#[test]
fn ended_jobs_and_unhealthy_nodes_are_announced_whatever_the_receiver_does() {
    let (mock, devices) = (Mock::start(None), [Devices::new(1)]);
    let mut cluster = Builder::default().devices(&devices).start(1);
    cluster.run("--name before-the-webhook", "true").ok();
    cluster.stop_scheduler(SIGKILL);
    let config = cluster.write("scheduler.yaml", format!("webhook: {}", mock.url));
    cluster.scheduler_flags().extend(["--config".into(), config]);
    cluster.start_scheduler();

    cluster.run("--name <!channel>", "exit 3").exits(3);
    let failed = mock.answer(503);
    assert_eq!((&failed["kind"], &failed["job"]), (&json!("job_failed"), &json!(2)));
    assert_eq!(failed["text"], "job 2 (&lt;!channel&gt;) failed: rank 0 on n0 exited with code 3");
    // Jobs go on while the receiver hangs, and a crash then loses nothing.
    let (again, hanging) = mock.next();
    cluster.run("", "true").ok();
    let log = cluster.stop_scheduler(SIGKILL).stderr;
    drop(hanging);
    cluster.start_scheduler();
    assert_eq!((again, mock.answer(200)), (failed.clone(), failed));

    // A refusal is final.
    assert_eq!(mock.answer(404)["kind"], "job_succeeded");
    devices[0].set("error.1", 15);
    let unhealthy = mock.answer(204);
    assert_eq!((&unhealthy["kind"], &unhealthy["node"]), (&json!("node_unhealthy"), &json!("n0")));
    assert_has(unhealthy["text"].as_str().unwrap(), "node n0 is unhealthy: GPU-1");
    let log = log + &cluster.scheduler().stderr();
    ["answers 503", "never got event"].into_iter().for_each(|words| assert_has(&log, words));
    assert!(!log.contains("sesame"), "{log}");
}

#[test]
fn https_needs_a_certificate_that_the_machine_trusts() {
    let [(tls, own), (_, other)] = [(); 2].map(|()| web::tls_of_its_own());
    let mock = Mock::start(Some(tls));
    let mut cluster = Cluster::new(0);
    cluster.stop_scheduler(SIGKILL);
    let (listen, flags) =
        (cluster.admin_token().addresses.remove(0), cluster.scheduler_flags().clone());
    let start = |url: &str, ca: String| {
        let mut command = cluster.command(RANQ);
        command.args([
            "scheduler",
            "run",
            "--state=scheduler",
            "--listen",
            &listen,
            "--webhook",
            url,
        ]);
        Started::new(
            command
                .args(&flags)
                .env_remove("SSL_CERT_DIR")
                .env("SSL_CERT_FILE", cluster.write("ca.pem", ca)),
        )
    };
    let refused = start("htp://127.0.0.1/sesame", String::new()).finish();
    assert!(!refused.stderr.contains("sesame"));
    refused.fails(2, "--webhook must look like https://");
    start(&mock.url, String::new()).finish().fails(2, "there is no CA");

    let wary = start(&mock.url, other);
    wait_until("the scheduler", || cluster.ranq(&["pools"]).code == 0);
    cluster.ranq(&["cancel", &cluster.submit("", "true")]).ok();
    wait_until("the refusal", || wary.stderr().contains("invalid peer certificate"));
    wary.signal(SIGKILL);
    wary.finish();
    assert!(mock.posts.try_recv().is_err());
    let _trusting = start(&mock.url, own);
    assert_eq!(mock.answer(200)["text"], "job 1 (true) was cancelled by admin");
}
