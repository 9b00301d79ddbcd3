//! Requests to URLs that a remote server has named, such as its token endpoint.
//!
//! They pass the network guard as an agent's would, and no `[[credential]]` is added to them.

use std::time::Duration;

use http::header::{CONTENT_LENGTH, USER_AGENT};
use http::{HeaderValue, Request, Response};
use url::Url;

use super::Upstreams;
use super::dial::Versions;
use super::guard::Target;
use super::response::unasked_upgrade;
use crate::model::{Code, Door, Path, Refusal};
use crate::net::address::Origin;
use crate::net::{self, is_secure};
use crate::pipeline::Clearance;

const TIMEOUT: Duration = Duration::from_secs(20);
const LONGEST_ANSWER: usize = 1 << 20;

impl Upstreams {
    /// `named` lists the origins that the operator wrote, for which any address will do.
    pub(super) async fn ask_discovered(
        &self,
        clearance: Clearance,
        named: &[url::Origin],
        request: Request<Vec<u8>>,
    ) -> Result<Response<Vec<u8>>, Refusal> {
        let blocked = |why: String| Refusal::new(Code::Blocked, why);
        let url = Url::parse(&request.uri().to_string()).map_err(|why| blocked(why.to_string()))?;
        let origin = Origin::of(&url).map_err(blocked)?;
        let is_named = named.contains(&url.origin());
        if !is_named && !is_secure(&url) {
            return Err(blocked(format!("{origin} does not use TLS.")));
        }
        let path: Path = url.path().parse().map_err(|why| blocked(format!("{why}")))?;
        let door = if is_named { Door::Mcp } else { Door::Proxy };
        let target = Target { door, origin: origin.clone(), path: Some(&path) };
        let asked = async {
            let checked = self.guard.check(clearance, &target).await?;
            let mut exchange = self.exchange(&checked, &origin, Versions::Either).await?;
            let (mut head, body) = request.into_parts();
            head.uri = head.uri.path_and_query().cloned().map(Into::into).unwrap_or_default();
            head.headers.entry(USER_AGENT).or_insert(HeaderValue::from_static(net::USER_AGENT));
            if !body.is_empty() {
                head.headers.insert(CONTENT_LENGTH, body.len().into());
            }
            let mut writer = exchange.start(&origin, head, Some(body.len() as u64)).await?;
            writer.push(body.into());
            writer.end(None);
            let _ = writer.flush().await;
            let head = loop {
                match exchange.head().await? {
                    head if head.status.as_u16() >= 200 => break head,
                    head if head.status.as_u16() == 101 => return Err(unasked_upgrade()),
                    _ => {}
                }
            };
            let mut body = Vec::new();
            // A server that wants no sign-in may answer with a stream that never ends.
            let is_stream = net::headers::type_starts_with(&head.headers, "text/event-stream");
            while !is_stream && let Some(chunk) = exchange.chunk().await? {
                body.extend(chunk);
                if body.len() > LONGEST_ANSWER {
                    return Err(Refusal::upstream_failed(format!(
                        "{origin} answered with over 1 MiB."
                    )));
                }
            }
            Ok(Response::from_parts(head, body))
        };
        let late =
            |_| Refusal::new(Code::UpstreamTimeout, format!("{origin} did not answer in time."));
        tokio::time::timeout(TIMEOUT, asked).await.map_err(late)?
    }
}
