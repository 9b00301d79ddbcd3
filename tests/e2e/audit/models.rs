//! Model formats that the auditor's story does not reach.

use serde_json::{Value, json};
use tollhouse::model::Content;
use tollhouse::model::{Captured, Ending, Outcome, Reply};
use tollhouse::present::sections::passages;

/// The new passages of an exchange, of whose reply `keep` bytes were kept.
fn read(request: &str, reply: &str, keep: usize) -> Vec<String> {
    let captured = |text: &str, keep| Captured::of(text.as_bytes(), keep);
    let outcome = Outcome {
        sent: Some(captured(request, usize::MAX)),
        reply: Some(Reply {
            status: 200,
            headers: Default::default(),
            body: captured(reply, keep),
        }),
        ..Outcome::unanswered(Ending::Completed, "")
    };
    let all = passages(&Content::Outcome(outcome.into())).into_iter();
    all.filter(|part| !part.earlier).map(|part| format!("{}: {}", part.label, part.text)).collect()
}

fn stream(events: &[Value]) -> String {
    events.iter().map(|event| format!("data: {event}\r\n\r\n")).collect()
}

#[test]
fn a_response_stream_reads_whole_or_as_far_as_it_was_kept() {
    let event = |kind, index, field: &str, value: Value| {
        let kind = format!("response.{kind}");
        json!({"type": kind, "output_index": index, field: value})
    };
    let message = |content| json!({"type": "message", "role": "assistant", "content": content});
    let call = |arguments| json!({"type": "function_call", "name": "pay", "arguments": arguments});
    let start = stream(&[
        event("created", 0, "response", json!({"output": []})),
        event("output_item.added", 0, "item", message(json!([]))),
        event("output_text.delta", 0, "delta", json!("Hel")),
        event("output_text.delta", 0, "delta", json!("lo")),
        event("output_item.added", 1, "item", call("")),
        event("function_call_arguments.delta", 1, "delta", json!(r#"{"amou"#)),
    ]);
    let output =
        [message(json!([{"type": "output_text", "text": "Hello"}])), call(r#"{"amount":5}"#)];
    let usage = json!({"input_tokens": 7, "output_tokens": 2});
    let whole = json!({"object": "response", "error": null, "usage": usage, "output": output});
    let all = start.clone() + &stream(&[event("completed", 0, "response", whole)]);
    assert_eq!(
        read("", &all, usize::MAX),
        ["assistant: Hello", "calls pay: amount: 5", "tokens: 7 in, 2 out"]
    );
    let cut = read("", &all, start.len() + 20);
    assert_eq!(cut[..2], ["assistant: Hello", r#"calls pay: {"amou"#]);
    assert!(cut[2].starts_with("reply cut: "), "{cut:?}");
}

#[test]
fn only_what_follows_the_models_last_turn_is_new() {
    let turn = |role, content: Value| json!({"role": role, "content": content});
    let turns = [
        turn("user", json!("Read it.")),
        turn("assistant", json!([{"type": "tool_use", "name": "read", "input": {}}])),
        turn(
            "user",
            json!([{"type": "tool_result", "content": [{"type": "text", "text": "It."}]}]),
        ),
    ];
    let request = json!({"model": "m", "system": "Be brief.", "messages": turns});
    let message = json!({"role": "assistant", "content": "Done."});
    let reply = json!({"object": "chat.completion", "choices": [{"message": message}]});
    assert_eq!(
        read(&request.to_string(), &reply.to_string(), usize::MAX),
        ["model: m", "tool result: It.", "assistant: Done."]
    );
}
