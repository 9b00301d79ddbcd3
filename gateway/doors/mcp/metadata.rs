//! Tells a client where to get a token (RFC 9728).

use http::uri::Authority;
use serde_json::json;

use super::{McpDoor, ResponseWriter};
use crate::base::config::Name;
use crate::model::{Code, Refusal};
use crate::net::pingora::Downstream;

const WELL_KNOWN: &str = "/.well-known/oauth-protected-resource";

impl McpDoor {
    /// Answers `/.well-known/oauth-protected-resource…`, which needs no token. So that it tells a
    /// stranger nothing, the answer does not depend on whether the server exists.
    pub async fn serve_metadata(&self, agent: &mut Downstream) {
        let path = agent.request().uri.path().strip_prefix(WELL_KNOWN);
        let is_served = |path: &&str| {
            ["", "/mcp"].contains(path) || path.strip_prefix("/mcp/").is_some_and(is_name)
        };
        let path = path.filter(is_served);
        let (Some(origin), Some(path)) = (self.origin(agent), path) else {
            let refusal = Refusal::new(Code::NotFound, "There is no such resource.");
            return agent.refuse(&refusal, refusal.status(), http::HeaderMap::new()).await;
        };
        let mut metadata =
            json!({"resource": format!("{origin}{path}"), "bearer_methods_supported": ["header"]});
        let issuers = &self.issuers;
        if let Some(metadata) = metadata.as_object_mut().filter(|_| !issuers.is_empty()) {
            metadata.insert("authorization_servers".into(), json!(issuers));
        }
        ResponseWriter::new(agent).finish(http::StatusCode::OK, metadata.to_string().into()).await;
    }

    /// The `WWW-Authenticate` value for a 401 from `/mcp/<name>`.
    pub fn challenge(&self, agent: &Downstream, name: &str) -> String {
        let slash = if name.is_empty() { "" } else { "/" };
        match self.origin(agent).filter(|_| name.is_empty() || is_name(name)) {
            Some(origin) => {
                format!("Bearer resource_metadata=\"{origin}{WELL_KNOWN}/mcp{slash}{name}\"")
            }
            None => "Bearer".into(),
        }
    }

    /// The gateway as the client addressed it. A client that lies about it misleads only itself.
    fn origin(&self, agent: &Downstream) -> Option<String> {
        let header = |name| agent.headers().get(name).map(http::HeaderValue::as_bytes);
        let named = agent.request().uri.authority().cloned();
        let authority = named.or_else(|| Authority::try_from(header("host")?).ok())?;
        let tls = self.listens_with_tls || header("x-forwarded-proto") == Some(b"https");
        Some(format!("{}://{authority}", if tls { "https" } else { "http" }))
    }
}

fn is_name(name: &str) -> bool {
    Name::try_from(name.to_owned()).is_ok()
}
