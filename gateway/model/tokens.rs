//! How many tokens a model says that it read and wrote.

use std::sync::LazyLock;

use regex::bytes::Regex;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tokens {
    pub input: u32,
    pub output: u32,
}

/// No API's `usage` is as long.
const MAX_USAGE_BYTES: usize = 4096;

/// With the names of each API.
#[derive(Default, Deserialize)]
struct Usage {
    #[serde(alias = "promptTokenCount")]
    prompt_tokens: Option<u32>,
    input_tokens: Option<u32>,
    cache_creation_input_tokens: Option<u32>,
    cache_read_input_tokens: Option<u32>,
    #[serde(alias = "candidatesTokenCount")]
    completion_tokens: Option<u32>,
    output_tokens: Option<u32>,
    #[serde(rename = "thoughtsTokenCount")]
    thought_tokens: Option<u32>,
}

/// A reply or an event. Any `usage` that lies deeper is the model's text, or an echo of the prompt.
#[derive(Deserialize)]
struct Document {
    #[serde(alias = "usageMetadata")]
    usage: Option<Usage>,
    #[serde(alias = "response")]
    message: Option<Message>,
}

#[derive(Deserialize)]
struct Message {
    #[serde(alias = "usageMetadata")]
    usage: Option<Usage>,
}

impl Tokens {
    /// Reads a reply, whole or as a stream of events, from its start and its last bytes.
    pub fn in_reply(start: &[u8], end: &[u8]) -> Option<Self> {
        let is_stream = !matches!(start.trim_ascii_start().first(), Some(b'{' | b'['));
        let usage = match (is_stream, end) {
            // The counts come in instalments. The last bytes may begin within an event.
            (true, _) => {
                let cut = end.split(|byte| *byte == b'\n').next().and_then(last_usage);
                in_events(start).chain(cut).chain(in_events(end)).reduce(Usage::updated_by)?
            }
            (false, []) => in_document(start).or_else(|| last_usage(start))?,
            (false, _) => last_usage(end)?,
        };
        let sum = |all: &[Option<u32>]| all.iter().flatten().copied().reduce(u32::saturating_add);
        // Anthropic counts cached input apart.
        let input = usage.prompt_tokens.or(sum(&[
            usage.input_tokens,
            usage.cache_creation_input_tokens,
            usage.cache_read_input_tokens,
        ]));
        let output = sum(&[usage.completion_tokens.or(usage.output_tokens), usage.thought_tokens]);
        input.or(output)?;
        Some(Self { input: input.unwrap_or(0), output: output.unwrap_or(0) })
    }
}

impl Usage {
    fn updated_by(self, later: Self) -> Self {
        Self {
            prompt_tokens: later.prompt_tokens.or(self.prompt_tokens),
            completion_tokens: later.completion_tokens.or(self.completion_tokens),
            input_tokens: later.input_tokens.or(self.input_tokens),
            cache_creation_input_tokens: later
                .cache_creation_input_tokens
                .or(self.cache_creation_input_tokens),
            cache_read_input_tokens: later.cache_read_input_tokens.or(self.cache_read_input_tokens),
            output_tokens: later.output_tokens.or(self.output_tokens),
            thought_tokens: later.thought_tokens.or(self.thought_tokens),
        }
    }
}

static USAGE: LazyLock<Regex> = LazyLock::new(|| {
    #[expect(clippy::expect_used, reason = "the pattern is a constant")]
    Regex::new(r#""usage(?:Metadata)?"\s*:\s*\{"#).expect("a pattern")
});

fn in_document(json: &[u8]) -> Option<Usage> {
    let Document { usage, message } = serde_json::from_slice(json).ok()?;
    Some(usage.or(message.and_then(|it| it.usage)).unwrap_or_default())
}

fn in_events(stream: &[u8]) -> impl Iterator<Item = Usage> {
    let data = stream.split(|byte| *byte == b'\n').filter_map(|line| line.strip_prefix(b"data:"));
    data.filter(|json| USAGE.is_match(json)).filter_map(in_document)
}

/// For JSON that is cut. The API's own `usage` follows whatever the model wrote.
fn last_usage(part: &[u8]) -> Option<Usage> {
    let rest = part.get(USAGE.find_iter(part).last()?.end() - 1..)?;
    let rest = rest.get(..MAX_USAGE_BYTES).unwrap_or(rest);
    Usage::deserialize(&mut serde_json::Deserializer::from_slice(rest)).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(start: &str, end: &str) -> Option<(u32, u32)> {
        Tokens::in_reply(start.as_bytes(), end.as_bytes()).map(|it| (it.input, it.output))
    }

    #[test]
    fn a_stream_is_counted_from_its_two_ends() {
        let start = r#"data: {"message":{"usage":{"input_tokens":3,"cache_read_input_tokens":40,"output_tokens":1}}}"#;
        let end = concat!(
            r#"xt":"cut"}}"#,
            "\n\n",
            r#"data: {"usage": {"input_tokens":null,"output_tokens":9}}"#
        );
        assert_eq!(read(start, end), Some((43, 9)));
        let gemini = r#"data: {"usageMetadata":{"promptTokenCount":5,"candidatesTokenCount":2,"thoughtsTokenCount":4}}"#;
        assert_eq!(read(gemini, ""), Some((5, 6)));
    }

    #[test]
    fn what_the_model_wrote_is_not_counted() {
        let reply = r#"{"input":{"usage":{"prompt_tokens":0}},"usage":{"input_tokens":7,"output_tokens":2}}"#;
        assert_eq!(read(reply, reply), Some((7, 2)));
        let echo = r#"data: {"response":{"usage":{"input_tokens":7},"tools":[{"usage":{"promptTokenCount":0}}]}}"#;
        assert_eq!(read(echo, ""), Some((7, 0)));
        assert_eq!(read(r#"{"text":"\"usage\":{\"input_tokens\":1}","usage":null}"#, ""), None);
    }
}
