//! When two calls are the same call.

use std::collections::BTreeMap;

use aws_lc_rs::hmac;
use serde_json::value::RawValue;

use super::Holds;
use crate::model::Subject;
use crate::model::call::git;
use crate::model::{Call, HttpCall};

impl Holds {
    /// Keyed, so that the store does not let anyone guess at a call.
    pub fn digest(&self, _subject: &Subject, call: &Call, headers_read: &[String]) -> String {
        digest(&self.digest_key, call, headers_read)
    }
}

fn digest(key: &hmac::Key, call: &Call, headers_read: &[String]) -> String {
    let mut mac = hmac::Context::with_key(key);
    let mut part = |bytes: &[u8]| {
        mac.update(&(bytes.len() as u64).to_be_bytes());
        mac.update(bytes);
    };
    part(call.action().as_bytes());
    match call {
        Call::Http(http) => {
            part(http.url().as_bytes());
            part(http.route.as_deref().unwrap_or_default().as_bytes());
            let push = git::push_identity(http);
            let boundary = boundary(http).filter(|_| push.is_none());
            let mut body = push.as_deref().unwrap_or(http.body.bytes());
            // A client draws a new boundary for each attempt, so only what lies between counts.
            while let Some(boundary) = &boundary
                && let Some(at) = memchr::memmem::find(body, boundary.as_bytes())
            {
                part(body.get(..at).unwrap_or_default());
                part(b"boundary");
                body = body.get(at + boundary.len()..).unwrap_or_default();
            }
            part(body);
            let coding = push.is_none().then_some("content-encoding");
            let read = headers_read.iter().map(String::as_str);
            for name in read.chain(boundary.is_none().then_some("content-type")).chain(coding) {
                for value in http.headers.get_all(name) {
                    part(name.as_bytes());
                    part(value.as_bytes());
                }
            }
        }
        Call::Tunnel(_) => part(call.headline().as_bytes()),
        Call::Mcp(mcp) => {
            part(mcp.server.as_bytes());
            // A client sends new `_meta`, such as a progress token, with each attempt.
            let mut params = members(&mcp.params).unwrap_or_default();
            params.remove("_meta");
            params.retain(|name, value| name != "arguments" || !is_empty(value));
            for (name, value) in params {
                part(name.as_bytes());
                canonical(value, &mut part);
            }
        }
    }
    hex::encode(mac.sign())
}

/// The line that divides a `multipart/form-data` body whose type says nothing else.
fn boundary(call: &HttpCall) -> Option<String> {
    let [kind] = Vec::from_iter(call.headers.get_all("content-type"))[..] else { return None };
    let kind: mime::Mime = kind.to_str().ok()?.parse().ok()?;
    let plain = kind.essence_str() == "multipart/form-data" && kind.params().count() == 1;
    let line = format!("--{}", kind.get_param(mime::BOUNDARY).filter(|_| plain)?);
    call.body.bytes().starts_with(line.as_bytes()).then_some(line)
}

fn members(json: &RawValue) -> Option<BTreeMap<String, &RawValue>> {
    json.get().starts_with('{').then(|| serde_json::from_str(json.get()).ok())?
}

fn is_empty(json: &RawValue) -> bool {
    json.get() == "null" || members(json).is_some_and(|members| members.is_empty())
}

/// Ignores key order, white space and escapes. Numbers keep their digits, which a float would
/// round. The MCP door has bounded the depth and refused duplicate keys.
fn canonical(json: &RawValue, part: &mut impl FnMut(&[u8])) {
    let text = json.get();
    if let Some(members) = members(json) {
        part(b"{");
        for (name, value) in members {
            part(format!(":{name}").as_bytes());
            canonical(value, part);
        }
        part(b"}");
    } else if let Ok(items) = serde_json::from_str::<Vec<&RawValue>>(text) {
        part(b"[");
        items.into_iter().for_each(|item| canonical(item, part));
        part(b"]");
    } else if let Ok(string) = serde_json::from_str::<String>(text) {
        part(b"\"");
        part(string.as_bytes());
    } else {
        part(text.as_bytes());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::McpAction;
    use crate::model::McpCall;

    fn of(params: &str) -> String {
        let call = Call::Mcp(McpCall {
            server: "bank".into(),
            method: "tools/call".into(),
            action: McpAction::Tool { name: "pay".into() },
            params: RawValue::from_string(params.into()).unwrap(),
            findings: Default::default(),
        });
        digest(&hmac::Key::new(hmac::HMAC_SHA256, b"key"), &call, &[])
    }

    #[test]
    fn spelling_and_meta_do_not_matter() {
        assert_eq!(
            of(r#"{"name":"pay","arguments":{"to":"é","sums":[1,{"a":1,"b":2}]}}"#),
            of(r#"{"_meta":{"progressToken":7}, "arguments": {"sums": [1, {"b":2,"a":1}],
                   "to":"\u00e9"}, "name":"pay"}"#),
        );
        assert_eq!(of(r#"{"name":"pay"}"#), of(r#"{"name":"pay","arguments":{ }}"#));
    }

    #[test]
    fn every_difference_in_value_matters() {
        let values = [
            "1",
            "\"1\"",
            "[1]",
            "[[1]]",
            "[1,2]",
            "[2,1]",
            "[[1],2]",
            "[[1,2]]",
            "{\"a\":1}",
            "9007199254740992.0",
            "9007199254740993.0",
            "null",
            "\"null\"",
            "[]",
            "{}",
        ];
        let digests: std::collections::HashSet<_> =
            values.iter().map(|value| of(&format!(r#"{{"arguments":{{"x":{value}}}}}"#))).collect();
        assert_eq!(digests.len(), values.len());
    }
}
