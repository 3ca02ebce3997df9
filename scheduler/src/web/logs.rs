//! A job's logs: their ends as they grow, and one whole stream to save.

use super::{
    PageRequest,
    answer::{self, Answer},
};
use base64::{Engine, engine::general_purpose::STANDARD};
use futures_util::{StreamExt, TryStreamExt, future};
use ranq_proto::v1::{LogSource, LogStream, ReadLogsRequest, jobs_server::Jobs};
use serde_json::json;
use tonic::{Code, Status};

impl PageRequest<'_> {
    fn logs_of_attempt(&self) -> Result<ReadLogsRequest, Status> {
        Ok(ReadLogsRequest {
            job: self.query.required("job")?,
            task: self.query.or_default("task")?,
            attempt: self.query.or_default("attempt")?,
            ..ReadLogsRequest::default()
        })
    }

    pub(super) async fn live_log(&self) -> Answer {
        let request = ReadLogsRequest {
            rank: self.query.optional("rank")?,
            sources: self.query.has("prep").then_some(LogSource::Prep.into()).into_iter().collect(),
            follow: true,
            by_time: true,
            ..self.logs_of_attempt()?
        };
        // The stream's headers go out before its first chunk, which may be hours away.
        self.services.get_job(self.ask(self.job_or_task()?)).await?;
        let chunks = self.services.skim_logs(self.credential.clone(), request)?.into_inner();
        answer::json_lines(chunks.map(|chunk| {
            let line = match chunk {
                Ok(chunk) => json!({
                    "stream": chunk.stream.unwrap_or_default().to_string(),
                    "offset": chunk.offset,
                    "data": STANDARD.encode(chunk.data),
                }),
                // After the headers, a browser would take any error for a broken connection.
                Err(status) if status.code() == Code::NotFound => {
                    json!({"refusal": status.message()})
                }
                Err(status) => return Err(status),
            };
            Ok(format!("{line}\n").into())
        }))
    }

    pub(super) async fn download_log(&self) -> Answer {
        let stream: LogStream = self.query.required("stream")?;
        let request = ReadLogsRequest {
            sources: vec![stream.source],
            rank: (stream.source() == LogSource::Rank).then_some(stream.index),
            ..self.logs_of_attempt()?
        };
        let name = format!("job-{}-{stream}.log", request.job);
        let chunks = self.services.read_logs(self.ask(request)).await?.into_inner();
        let chunks = chunks.try_filter(move |chunk| future::ready(chunk.stream == Some(stream)));
        let body = chunks.map_ok(|chunk| [chunk.cut_mark().into(), chunk.data].concat().into());
        answer::attachment(name.as_bytes(), None, body).await
    }
}
