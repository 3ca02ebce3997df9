//! Asks the cloud whether this VM is about to be taken away. Nothing is asked unless the pool
//! names its cloud, and no proxy is used.

use super::{Health, notices};
use crate::clock;
use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use futures_util::future::OptionFuture;
use http_body_util::{BodyExt, Full, Limited};
use hyper::{Request, StatusCode, Uri};
use hyper_util::rt::TokioIo;
use ranq_proto::v1::EvictionWatch;
use ranq_spec::Cloud;
use std::time::Duration;
use tokio::time::{Instant, timeout};

const POLL: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(5);
/// Azure switches its service on at the first call, which may take two minutes.
const FIRST_PATIENCE: Duration = Duration::from_secs(150);
/// Google announces maintenance an hour ahead to a VM with GPUs. The rest is for jobs to save.
const WORK_ON_FOR: Duration = Duration::from_secs(45 * 60);

#[derive(Clone, PartialEq)]
pub(super) struct Notice {
    pub words: String,
    /// The node takes no new jobs, but those that it has go on.
    pub is_distant: bool,
}

impl From<String> for Notice {
    fn from(words: String) -> Self {
        Self { words, is_distant: false }
    }
}

impl Health {
    pub(super) async fn watch_for_eviction(&self) {
        let mut rules = self.rules.subscribe();
        loop {
            let wanted =
                rules.borrow_and_update().as_ref().and_then(|rules| rules.eviction.clone());
            self.set_notice(Ok(None));
            tokio::select! {
                _ = rules.wait_for(|rules| rules.as_ref().is_some_and(|rules| rules.eviction != wanted)) => {}
                Some(()) = OptionFuture::from(wanted.as_ref().map(|watch| self.poll(watch))) => {}
            }
        }
    }

    async fn poll(&self, watch: &EvictionWatch) {
        let Ok(cloud) = watch.cloud.parse() else { return std::future::pending().await };
        let usual = if cloud == Cloud::Gcp {
            "http://metadata.google.internal"
        } else {
            "http://169.254.169.254"
        };
        let url = watch.url.as_deref().unwrap_or(usual);
        let mut service = Service { url, known: None, calm_at: None };
        let mut patience = FIRST_PATIENCE;
        loop {
            let ask = async {
                let has_gpus = self.latest().hardware.iter().any(|it| !it.gpus.is_empty());
                let is_ready_to_go =
                    *self.is_empty.borrow() && self.read(|inputs| inputs.eviction.is_some());
                match cloud {
                    Cloud::Azure => service.azure(&self.settings.node_name, is_ready_to_go).await,
                    Cloud::Aws => service.aws().await,
                    Cloud::Gcp => service.gcp(has_gpus).await,
                }
            };
            let notice = timeout(patience, ask).await.unwrap_or_else(|_| bail!("no answer"));
            patience = if notice.is_ok() { PATIENCE } else { (patience * 2).min(FIRST_PATIENCE) };
            self.set_notice(notice.map_err(|error| {
                format!("cannot ask {} for eviction notices: {error:#}", service.url)
            }));
            tokio::time::sleep(POLL).await;
        }
    }

    /// A failure to ask withdraws no notice.
    fn set_notice(&self, answer: Result<Option<Notice>, String>) {
        let known = self.read(|inputs| (inputs.eviction.clone(), inputs.eviction_trouble.clone()));
        let now = (answer.clone().unwrap_or(known.0.clone()), answer.err());
        if now != known {
            self.update(|inputs| (inputs.eviction, inputs.eviction_trouble) = now);
        }
    }
}

struct Service<'a> {
    url: &'a str,
    /// The VM's name on Azure, or the token on AWS.
    known: Option<String>,
    /// When Google last had no maintenance to announce. A notice is no older than that.
    calm_at: Option<Instant>,
}

impl Service<'_> {
    async fn azure(&mut self, node_name: &str, is_ready_to_go: bool) -> Result<Option<Notice>> {
        let header = ("Metadata", "true");
        // Events for the other VMs of a scale set come here too, and name none by its host name.
        if self.known.is_none() {
            let path = "/metadata/instance/compute/name?api-version=2021-02-01&format=text";
            self.known = Some(self.call("GET", path, header).await?.unwrap_or(node_name.into()));
        }
        let path = "/metadata/scheduledevents?api-version=2020-07-01";
        let events = self.call("GET", path, header).await?.context("it has no scheduled events")?;
        let own_name = self.known.as_deref().unwrap_or(node_name);
        if let Some(approval) =
            notices::azure_approval(&events, own_name).filter(|_| is_ready_to_go)
        {
            self.send("POST", path, header, approval).await?;
        }
        Ok(notices::azure(&events, own_name, clock::unix_ms())?.map(Notice::from))
    }

    async fn aws(&mut self) -> Result<Option<Notice>> {
        // It is put back only after an answer, so one that has expired is replaced.
        let token = match self.known.take() {
            Some(token) => token,
            None => self
                .call("PUT", "/latest/api/token", ("X-aws-ec2-metadata-token-ttl-seconds", "21600"))
                .await?
                .context("it gives no token")?,
        };
        let notice = self
            .call(
                "GET",
                "/latest/meta-data/spot/instance-action",
                ("X-aws-ec2-metadata-token", &token),
            )
            .await?;
        self.known = Some(token);
        Ok(notice.map_or(Ok(None), |text| notices::aws(&text))?.map(Notice::from))
    }

    async fn gcp(&mut self, has_gpus: bool) -> Result<Option<Notice>> {
        let ask = async |name: &str| {
            self.call(
                "GET",
                &format!("/computeMetadata/v1/instance/{name}"),
                ("Metadata-Flavor", "Google"),
            )
            .await
        };
        if ask("preempted").await?.context("it does not say whether the VM is preempted")? == "TRUE"
        {
            return Ok(Some("Google Cloud preempted it".to_owned().into()));
        }
        let event = ask("maintenance-event")
            .await?
            .filter(|event| event == "TERMINATE_ON_HOST_MAINTENANCE");
        if event.is_none() {
            self.calm_at = Some(Instant::now());
        }
        Ok(event.map(|_| Notice {
            words: "Google Cloud announced maintenance of its host".into(),
            is_distant: has_gpus && self.calm_at.is_some_and(|at| at.elapsed() < WORK_ON_FOR),
        }))
    }

    async fn call(&self, method: &str, path: &str, header: (&str, &str)) -> Result<Option<String>> {
        self.send(method, path, header, String::new()).await
    }

    /// `None` for "not found".
    async fn send(
        &self,
        method: &str,
        path: &str,
        (name, value): (&str, &str),
        body: String,
    ) -> Result<Option<String>> {
        let uri: Uri = format!("{}{path}", self.url.trim_end_matches('/')).parse()?;
        let authority = uri.authority().context("the URL has no host")?;
        let stream = ranq_proto::connect_tcp(authority.as_str()).await?;
        let (mut sender, connection) = hyper::client::conn::http1::Builder::new()
            .title_case_headers(true)
            .handshake(TokioIo::new(stream))
            .await?;
        let request = Request::builder()
            .method(method)
            .uri(uri.path_and_query().map_or("/", |path| path.as_str()));
        let request = request
            .header("Host", authority.as_str())
            .header("Content-Length", body.len())
            .header(name, value);
        let exchange = async move {
            let response = sender.send_request(request.body(Full::new(Bytes::from(body)))?).await?;
            let status = response.status();
            ensure!(status.is_success() || status == StatusCode::NOT_FOUND, "it answers {status}");
            let body = Limited::new(response.into_body(), 1 << 20)
                .collect()
                .await
                .map_err(anyhow::Error::from_boxed)?;
            Ok(status
                .is_success()
                .then(|| String::from_utf8_lossy(&body.to_bytes()).trim().to_owned()))
        };
        tokio::join!(exchange, connection).0
    }
}
