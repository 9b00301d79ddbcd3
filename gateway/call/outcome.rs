//! What became of a call that was let through.

use aws_lc_rs::digest;
use http::HeaderMap;
use serde::{Deserialize, Serialize};

use super::{Payload, wire};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    /// The upstream answered in full, with whatever HTTP status.
    Completed,
    /// An MCP server answered with a JSON-RPC error or an `isError` result.
    Failed,
    /// The answer began but was cut short.
    Aborted,
    /// The request may have reached the upstream, and no answer came.
    Unknown,
    /// Nothing was sent, because the upstream could not be reached.
    Unreachable,
    /// Nothing was sent, because a check beneath policy stopped it.
    Blocked,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Outcome {
    pub ending: Ending,
    /// Why it did not complete.
    pub detail: Option<String>,
    /// The request body, if it was streamed and so is not in the decision's record.
    pub sent: Option<Captured>,
    pub reply: Option<Reply>,
    /// Whether the whole reply was written to the caller.
    pub delivered: bool,
}

/// A reply as the agent got it, secrets masked. For MCP the body is the JSON-RPC response.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Reply {
    pub status: u16,
    #[serde(with = "wire::headers")]
    pub headers: HeaderMap,
    pub body: Captured,
}

/// The start of a body, with the length and hash of all of it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Captured {
    pub kept: Payload,
    pub length: u64,
    pub sha256: String,
}

/// Builds a [`Captured`] while a body streams past.
pub struct Capture {
    kept: Vec<u8>,
    keep: usize,
    length: u64,
    hash: digest::Context,
}

impl Outcome {
    /// A call that got no reply.
    pub fn unanswered(ending: Ending, detail: impl Into<String>) -> Self {
        Self { ending, detail: Some(detail.into()), sent: None, reply: None, delivered: false }
    }
}

impl Captured {
    pub fn is_whole(&self) -> bool {
        self.kept.0.len() as u64 == self.length
    }
}

impl Capture {
    /// Keeps the first `keep` bytes.
    pub fn new(keep: usize) -> Self {
        Self { kept: Vec::new(), keep, length: 0, hash: digest::Context::new(&digest::SHA256) }
    }

    pub fn push(&mut self, chunk: &[u8]) {
        self.hash.update(chunk);
        self.length += chunk.len() as u64;
        let room = self.keep.saturating_sub(self.kept.len());
        self.kept.extend_from_slice(chunk.get(..room).unwrap_or(chunk));
    }

    pub fn finish(self) -> Captured {
        let sha256 = hex::encode(self.hash.finish());
        Captured { kept: Payload(self.kept.into()), length: self.length, sha256 }
    }
}
