//! The accounts that a request names. Another account's owner can read such a call in its log.

use std::collections::BTreeSet;

use percent_encoding::percent_decode_str;

use super::cbor;
use super::endpoint::is_account;
use crate::model::HttpCall;
use crate::model::call::{Format, MAX_DECODED};

/// Stands for those in a body that cannot be read, and for all past the limit.
const UNKNOWN: &str = "unknown";
const MAX_ACCOUNTS: usize = 100;

/// Twelve digits that stand alone, as in an ARN or a queue's URL. An object's key and bytes name none.
pub(super) fn named_in(call: &HttpCall, service: &str) -> BTreeSet<String> {
    let mut found = BTreeSet::new();
    let mut look = |text: &str| {
        // The last part of a UUID may be all digits.
        let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '-');
        for word in words.filter(|word| is_account(word)) {
            found.insert(if found.len() < MAX_ACCOUNTS { word } else { UNKNOWN }.to_owned());
        }
    };
    for (name, value) in &call.headers {
        if name.as_str().contains("account") || value.as_bytes().starts_with(b"arn:") {
            look(&String::from_utf8_lossy(value.as_bytes()));
        }
    }
    if service == "s3" {
        return found;
    }
    look(call.host.as_str());
    look(&percent_decode_str(&call.path_and_query()).decode_utf8_lossy());
    // An item's data names none either, and a table elsewhere takes an ARN.
    let in_body = |text: &str| match service {
        "dynamodb" => text.split(':').filter(|part| is_account(part)).for_each(&mut look),
        _ => look(text),
    };
    if look_in_body(call, in_body).is_none() {
        found.insert(UNKNOWN.into());
    }
    found
}

fn look_in_body(call: &HttpCall, mut look: impl FnMut(&str)) -> Option<()> {
    if let Some(json) = cbor::body_as_json(call) {
        look(&json);
        return Some(());
    }
    let reading = call.read_body(MAX_DECODED);
    let text = str::from_utf8(reading.whole(MAX_DECODED).ok()?).ok()?;
    match (call.content_type().format(), reading.json()) {
        _ if text.is_empty() => {}
        (Some(Format::Form), _) => look(&percent_decode_str(text).decode_utf8_lossy()),
        (_, Ok(json)) => {
            look(text);
            let escaped = json.root().strings().filter(|it| it.text().contains('\\'));
            escaped.for_each(|it| look(&it.to_text()));
        }
        _ if text.starts_with('<') && !text.contains("&#") => look(text),
        _ => return None,
    }
    Some(())
}
