//! Tells a client where to get a token (RFC 9728).

use http::uri::Authority;
use pingora_core::protocols::http::ServerSession;
use serde_json::json;

use super::{Outlet, Servers};
use crate::base::config::Name;
use crate::model::{Code, Refusal};
use crate::net::pingora::server;

const WELL_KNOWN: &str = "/.well-known/oauth-protected-resource";

impl Servers {
    /// Answers `/.well-known/oauth-protected-resource…`, which needs no token. So that it tells a
    /// stranger nothing, the answer does not depend on whether the server exists.
    pub async fn serve_metadata(&self, session: &mut ServerSession) {
        let path = session.req_header().uri.path().strip_prefix(WELL_KNOWN);
        let path =
            path.filter(|path| path.is_empty() || path.strip_prefix("/mcp/").is_some_and(is_name));
        let (Some(origin), Some(path)) = (origin(session), path) else {
            let refusal = Refusal::new(Code::NotFound, "There is no such resource.");
            return server::refuse(session, &refusal).await;
        };
        let mut metadata =
            json!({"resource": format!("{origin}{path}"), "bearer_methods_supported": ["header"]});
        let issuers = &self.issuers;
        if let Some(metadata) = metadata.as_object_mut().filter(|_| !issuers.is_empty()) {
            metadata.insert("authorization_servers".into(), json!(issuers));
        }
        Outlet::new(session).finish(http::StatusCode::OK, metadata.to_string().into()).await;
    }

    /// The `WWW-Authenticate` value for a 401 from `/mcp/<name>`.
    pub fn challenge(&self, session: &ServerSession, name: &str) -> String {
        match origin(session).filter(|_| is_name(name)) {
            Some(origin) => format!("Bearer resource_metadata=\"{origin}{WELL_KNOWN}/mcp/{name}\""),
            None => "Bearer".into(),
        }
    }
}

fn is_name(name: &str) -> bool {
    Name::try_from(name.to_owned()).is_ok()
}

/// The gateway as the client addressed it. A client that lies about it misleads only itself.
fn origin(session: &ServerSession) -> Option<String> {
    let named = session.req_header().uri.authority().cloned();
    let authority = named.or_else(|| Authority::try_from(session.get_header_bytes("host")).ok())?;
    let tls = session.digest().is_some_and(|digest| digest.ssl_digest.is_some())
        || session.get_header_bytes("x-forwarded-proto") == b"https";
    Some(format!("{}://{authority}", if tls { "https" } else { "http" }))
}
