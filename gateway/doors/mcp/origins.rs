//! Web pages as clients: which may call, and the CORS headers that let a browser do it.

use http::header::{
    ACCESS_CONTROL_ALLOW_HEADERS, ACCESS_CONTROL_ALLOW_METHODS, ACCESS_CONTROL_ALLOW_ORIGIN,
    ACCESS_CONTROL_EXPOSE_HEADERS, ACCESS_CONTROL_MAX_AGE, ACCESS_CONTROL_REQUEST_HEADERS,
    ACCESS_CONTROL_REQUEST_METHOD, ORIGIN, VARY,
};
use http::{HeaderMap, HeaderValue, Method, StatusCode};
use url::{Host, Url};

use super::McpDoor;
use crate::model::{Code, Refusal};
use crate::net::pingora::Downstream;
use crate::upstream::mcp::Server;

const EXPOSED: &str = "mcp-session-id, www-authenticate, retry-after";

fn parse(origin: &HeaderValue) -> Option<Url> {
    origin.to_str().ok()?.parse().ok()
}

/// A web page may call only from loopback or from an origin that the config lists.
pub fn allows(server: &Server, headers: &HeaderMap) -> bool {
    allowed(&server.origins, headers)
}

pub fn allowed(listed: &[url::Origin], headers: &HeaderMap) -> bool {
    let is_allowed = |origin: Url| match origin.host() {
        _ if listed.contains(&origin.origin()) => true,
        Some(Host::Domain(name)) => name == "localhost",
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        None => false,
    };
    headers.get_all(ORIGIN).iter().all(|origin| parse(origin).is_some_and(is_allowed))
}

pub fn refusal() -> Refusal {
    Refusal::new(Code::Denied, "The request's Origin is not among the server's `origins`.")
}

impl McpDoor {
    /// Lets a listed page read the reply, and says whether the request was only a preflight, which
    /// is then answered. `name` is empty for `/mcp`.
    ///
    /// A page on loopback must be listed too, since a sidecar would give it the workload's identity.
    pub async fn allow_cross_origin(&self, agent: &mut Downstream, name: &str) -> bool {
        let Some(origin) = agent.headers().get(ORIGIN).cloned() else { return false };
        let listed = match self.servers.get(name) {
            Some(actors) => &actors.server.origins[..],
            None if name.is_empty() => &self.origins,
            None => &[],
        };
        if !parse(&origin).is_some_and(|origin| listed.contains(&origin.origin())) {
            return false;
        }
        let fixed = HeaderValue::from_static;
        agent.more_headers = Some(Box::new(HeaderMap::from_iter([
            (ACCESS_CONTROL_ALLOW_ORIGIN, origin),
            (ACCESS_CONTROL_EXPOSE_HEADERS, fixed(EXPOSED)),
            (VARY, fixed("origin")),
        ])));
        let is_preflight = agent.request().method == Method::OPTIONS
            && agent.headers().contains_key(ACCESS_CONTROL_REQUEST_METHOD);
        if is_preflight {
            let mut headers = HeaderMap::from_iter([
                (ACCESS_CONTROL_ALLOW_METHODS, fixed("GET, POST, DELETE")),
                (ACCESS_CONTROL_MAX_AGE, fixed("600")),
            ]);
            // Each tool may name headers of its own, and none reaches a server.
            let asked = agent.headers().get(ACCESS_CONTROL_REQUEST_HEADERS).cloned();
            headers.extend(asked.map(|asked| (ACCESS_CONTROL_ALLOW_HEADERS, asked)));
            agent.reply(StatusCode::NO_CONTENT, headers, Default::default()).await;
        }
        is_preflight
    }
}
