//! A call written out as it would be sent, for people to read.

use std::borrow::Cow;
use std::fmt::Write;

use crate::model::{Call, HttpCall};
use crate::policy;

const LONGEST_DECODED: usize = 64 << 20;

/// A request body with its `Content-Encoding` undone, or why that cannot be done.
pub fn decoded(call: &HttpCall) -> Result<Cow<'_, [u8]>, String> {
    policy::decoded_body(call, LONGEST_DECODED).map_err(|why| format!("The body {why}."))
}

/// The whole call. It holds the agent's text, hidden characters and all.
pub fn text(call: &Call) -> String {
    match call {
        Call::Http(http) => {
            let mut text = format!("{} {}\n", http.method, http.url());
            for (name, value) in &http.headers {
                let _ = writeln!(text, "{name}: {}", escaped(value.as_bytes()));
            }
            let _ = match decoded(http) {
                Ok(body) => write!(text, "\n{}", escaped(&body)),
                Err(why) => write!(text, "\n({why})\n{}", escaped(http.body.bytes())),
            };
            text
        }
        Call::Tunnel(tunnel) => format!("CONNECT {}:{}", tunnel.host, tunnel.port),
        Call::Mcp(mcp) => format!("{} {}\n\n{}", mcp.server, mcp.method, mcp.params.get()),
    }
}

/// Text as it is, and anything else with `\xNN` for its bytes.
pub fn escaped(bytes: &[u8]) -> Cow<'_, str> {
    str::from_utf8(bytes).map_or_else(|_| bytes.escape_ascii().to_string().into(), Cow::from)
}
