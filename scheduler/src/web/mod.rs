//! The web page. It reads nothing itself: it calls the other services with its visitor's
//! credential, and so can show only what they would.

mod answer;
mod assets;
mod events;
mod files;
mod jobs;
mod logs;
mod nodes;
mod query;
mod queue;
mod search;

use crate::services::{Credential, Replies, Reply, Services, open};
use answer::Answer;
use query::Query;
use ranq_proto::v1::{
    GetCallerRequest, GetPageRequest, GetPageResponse, cluster_server::Cluster,
    dashboard_server::Dashboard,
};
use tonic::{Request, Response};

/// Of every list.
const PAGE_LENGTH: usize = 50;

struct PageRequest<'a> {
    services: &'a Services,
    credential: Credential,
    query: Query<'a>,
}

impl PageRequest<'_> {
    fn ask<T>(&self, message: T) -> Request<T> {
        self.credential.sign(message)
    }

    async fn answer(&self, path: &str) -> Answer {
        match path {
            "api/caller" => answer::json(self.caller().await?.get_ref()),
            "api/map" => self.map().await,
            "api/node" => self.node().await,
            "api/queue" => self.queue().await,
            "api/jobs" => self.jobs().await,
            "api/job" => self.job().await,
            "api/tasks" => self.tasks().await,
            "api/use" => self.resource_use().await,
            "api/events" => self.events().await,
            "api/files" => self.files().await,
            "api/log" => self.live_log().await,
            "download/file" => self.download_file().await,
            "download/log" => self.download_log().await,
            asset => self.caller().await.and_then(|_| assets::get(asset)),
        }
    }

    async fn caller(&self) -> Reply<ranq_proto::v1::User> {
        self.services.get_caller(self.ask(GetCallerRequest {})).await
    }
}

#[tonic::async_trait]
impl Dashboard for Services {
    type GetPageStream = Replies<GetPageResponse>;

    async fn get_page(&self, request: Request<GetPageRequest>) -> Reply<Self::GetPageStream> {
        let (credential, GetPageRequest { path }) = open(request);
        let (path, query) = path.split_once('?').unwrap_or((&path, ""));
        let page = PageRequest { services: self, credential, query: Query(query) };
        page.answer(path).await.map(Response::new)
    }
}
