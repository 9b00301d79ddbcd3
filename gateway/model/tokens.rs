//! How many tokens a model says that it read and wrote.

use std::sync::LazyLock;

use regex::bytes::Regex;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tokens {
    pub input: u32,
    pub output: u32,
}

/// Gemini's, then Chat Completions', then those of Responses and of Anthropic, which counts cached
/// input apart. The first list whose first name is present is added up.
const INPUT: [&[&str]; 3] = [
    &["promptTokenCount"],
    &["prompt_tokens"],
    &["input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens"],
];
const OUTPUT: [&[&str]; 4] = [
    &["candidatesTokenCount", "thoughtsTokenCount"],
    &["thoughtsTokenCount"],
    &["completion_tokens"],
    &["output_tokens"],
];

impl Tokens {
    /// Reads a reply, whole or as a stream of events, from its start and its last bytes.
    pub fn in_reply(start: &[u8], end: &[u8]) -> Option<Self> {
        #[expect(clippy::expect_used, reason = "the pattern is a constant")]
        static USAGE: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(r#""usage(?:Metadata)?"\s*:\s*\{"#).expect("a pattern"));
        // A stream gives the counts in instalments. In one document, an earlier one is the model's own text.
        let is_stream = !start.trim_ascii_start().starts_with(b"{");
        let mut usage = Map::new();
        for part in [start, end] {
            for found in USAGE.find_iter(part) {
                let mut json = serde_json::Deserializer::from_slice(part.get(found.end() - 1..)?);
                let Ok(counts) = Map::deserialize(&mut json) else { continue };
                if !is_stream {
                    usage.clear();
                }
                usage.extend(counts.into_iter().filter(|(_, count)| count.is_u64()));
            }
        }
        let (input, output) = (sum(&usage, &INPUT), sum(&usage, &OUTPUT));
        input.or(output)?;
        Some(Self { input: input.unwrap_or(0), output: output.unwrap_or(0) })
    }
}

fn sum(usage: &Map<String, Value>, choices: &[&[&str]]) -> Option<u32> {
    let is_present = |names: &&&[&str]| names.first().is_some_and(|it| usage.contains_key(*it));
    let counts = choices.iter().find(is_present)?.iter().filter_map(|it| usage.get(*it)?.as_u64());
    Some(u32::try_from(counts.fold(0, u64::saturating_add)).unwrap_or(u32::MAX))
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
        let end = r#"xt":"cut"}} data: {"usage": {"input_tokens":null,"output_tokens":9}}"#;
        assert_eq!(read(start, end), Some((43, 9)));
        let gemini = r#"data: {"usageMetadata":{"promptTokenCount":5,"candidatesTokenCount":2,"thoughtsTokenCount":4}}"#;
        assert_eq!(read(gemini, ""), Some((5, 6)));
    }

    #[test]
    fn what_the_model_wrote_is_not_counted() {
        let reply = r#"{"input":{"usage":{"prompt_tokens":0}},"usage":{"input_tokens":7,"output_tokens":2}}"#;
        assert_eq!(read(reply, reply), Some((7, 2)));
        assert_eq!(read(r#"{"text":"\"usage\":{\"input_tokens\":1}","usage":null}"#, ""), None);
    }
}
