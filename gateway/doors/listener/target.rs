//! What a request line asks for.

use http::Method;
use http::header::{HOST, UPGRADE};

use super::connection::{Opening, Tunnel};
use crate::doors::http::request::malformed;
use crate::model::{Code, Path, Refusal, Scheme};
use crate::net::address::{Authority, Origin};
use crate::net::pingora::Downstream;

pub struct RequestTarget {
    /// `None` if it is addressed to the gateway itself.
    pub origin: Option<Origin>,
    /// Path and query.
    pub target: String,
}

impl RequestTarget {
    pub fn read(agent: &Downstream, tunnel: Option<&Tunnel>) -> Result<Self, Refusal> {
        let request = agent.request();
        let redirected = tunnel.is_some_and(|tunnel| tunnel.opening == Opening::Redirected);
        if redirected
            && (request.method == Method::CONNECT || request.headers.contains_key(UPGRADE))
        {
            let reason = "A redirected connection carries neither an upgrade nor a tunnel.";
            return Err(Refusal::new(Code::Blocked, reason));
        }
        // A method in lower case could pass for another kind of action, such as `tunnel`.
        let is_plain = |byte: u8| byte.is_ascii_uppercase() || byte == b'-';
        if !request.method.as_str().bytes().all(is_plain) {
            return Err(malformed("The method must be in capital letters."));
        } else if request.method == Method::CONNECT {
            return Err(malformed("CONNECT works only over HTTP/1, and not inside a tunnel."));
        }
        let raw = str::from_utf8(agent.raw_target());
        let raw = raw.map_err(|_| malformed("The URL has bytes that must be escaped."))?;
        let (named, target) = match raw.split_once("://").filter(|_| !raw.starts_with('/')) {
            Some((scheme, rest)) => {
                let scheme = match scheme.to_ascii_lowercase().as_str() {
                    "http" | "ws" => Scheme::Http,
                    "https" | "wss" => Scheme::Https,
                    _ => return Err(malformed("Only http and https URLs can be fetched.")),
                };
                let (authority, target) =
                    rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
                let slash = if target.starts_with('/') { "" } else { "/" };
                (Some(authority.parse::<Authority>()?.at(scheme)), format!("{slash}{target}"))
            }
            None => (None, raw.to_owned()),
        };
        let Some(tunnel) = tunnel else { return Ok(Self { origin: named, target }) };
        let stated = match (request.uri.authority(), request.headers.get(HOST)) {
            (Some(authority), _) => Some(authority.as_str()),
            (None, host) => host.map(|host| host.to_str().unwrap_or_default()),
        };
        let stated = stated.map(str::parse::<Authority>).transpose()?;
        let is_unnamed = tunnel.opening != Opening::Connect;
        let mut tunnel = tunnel.origin.clone();
        if is_unnamed && tunnel.scheme == Scheme::Http {
            tunnel.host = stated.clone().ok_or_else(|| malformed("The request has no Host."))?.host;
        }
        let agrees = |stated: Authority| {
            stated.host == tunnel.host && stated.port.is_none_or(|port| port == tunnel.port)
        };
        if !stated.is_none_or(agrees) || named.is_some_and(|named| named != tunnel) {
            let reason =
                format!("This tunnel leads to {tunnel}, and the request names another host.");
            return Err(Refusal::new(Code::Misdirected, reason));
        }
        Ok(Self { origin: Some(tunnel), target })
    }
}

/// A route's path, followed by what came after `/route/<name>`.
pub fn under(base: &Path, rest: &str) -> String {
    let base = if rest.starts_with('/') { base.raw().trim_end_matches('/') } else { base.raw() };
    format!("{base}{rest}")
}

/// Splits `/first/rest?query` into `first` and `/rest?query`.
pub fn split_segment(target: &str) -> (&str, &str) {
    match target.strip_prefix('/') {
        Some(path) => path.split_at(path.find(['/', '?']).unwrap_or(path.len())),
        None => ("", target),
    }
}
