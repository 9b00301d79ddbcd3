//! The reading of a body, the identity of a call, and method overrides.

use std::collections::HashSet;
use std::io::Write;
use std::sync::Arc;

use ::http::Method;

use super::overrides::{BadOverride, OverrideWatch, Overrides};
use super::*;
use crate::base::coding::Fault;
use crate::model::Payload;

const FORM: &str = "application/x-www-form-urlencoded";
const JSON: &str = "application/json";
const MULTIPART: &str = "multipart/form-data; boundary=b";

fn post(media_type: &str, body: impl Into<Vec<u8>>) -> HttpCall {
    let call = HttpCall {
        method: Method::POST,
        scheme: Scheme::Https,
        host: "api.test".parse().unwrap(),
        port: 443,
        path: "/".parse().unwrap(),
        query: None,
        headers: Default::default(),
        body: Body::Whole(Payload(body.into().into())),
        route: None,
        websocket: false,
        findings: Default::default(),
        repositories: Default::default(),
        reading: Default::default(),
        redacted: Default::default(),
        message: false,
        api: None,
    };
    if media_type.is_empty() { call } else { with(call, "content-type", media_type) }
}

fn with(mut call: HttpCall, name: &'static str, value: &str) -> HttpCall {
    call.headers.append(name, value.parse().unwrap());
    call
}

fn streamed(call: HttpCall) -> HttpCall {
    HttpCall { body: Body::Streamed(Payload(call.body.bytes().clone())), ..call }
}

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::best());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

fn gzipped(media_type: &str, body: Vec<u8>) -> HttpCall {
    with(post(media_type, body), "content-encoding", "gzip")
}

fn multipart(boundary: &str, fields: &[(&str, &str)]) -> String {
    let part = |(name, value): &(&str, &str)| {
        format!(
            "--{boundary}\r\nContent-Disposition: form-data; name=\"{name}\"\r\n\r\n{value}\r\n"
        )
    };
    format!("{}--{boundary}--\r\n", fields.iter().map(part).collect::<String>())
}

fn identity(call: HttpCall) -> blake3::Hash {
    call.identity(&[]).hash()
}

#[track_caller]
fn assert_all_differ(hashes: &[blake3::Hash]) {
    assert_eq!(hashes.iter().collect::<HashSet<_>>().len(), hashes.len());
}

#[test]
fn a_reading_is_shared_by_clones_and_never_stale() {
    let call = gzipped(JSON, gzip("{}"));
    let first = Arc::downgrade(&call.read_body(100));
    assert!(Arc::ptr_eq(&first.upgrade().unwrap(), &call.clone().read_body(100)));
    let other_body = HttpCall { body: Body::Whole(Payload(gzip("[]").into())), ..call.clone() };
    assert_eq!(other_body.read_body(100).whole(100).unwrap(), "[]");
    let other_coding = with(call.clone(), "content-encoding", "br");
    assert_eq!(other_coding.read_body(100).whole(100), Err(Fault::Unsupported));
    let call = Call::Http(call);
    assert!(!serde_json::to_string(&call).unwrap().contains("reading"));
    call.release_reading();
    assert!(first.upgrade().is_none());
}

#[test]
fn each_reader_has_its_own_limit_and_a_swollen_body_is_not_kept() {
    const LENGTH: usize = 1 << 20;
    let call = gzipped(JSON, gzip(&" ".repeat(LENGTH)));
    assert_eq!(call.read_body(10).whole(10), Err(Fault::TooLong(10)));
    let reading = call.read_body(LENGTH);
    assert_eq!(reading.whole(LENGTH).unwrap().len(), LENGTH);
    assert_eq!(call.read_body(10).whole(10), Err(Fault::TooLong(10)));
    assert_eq!(Arc::strong_count(&reading), 1);
}

#[test]
fn spelling_is_no_part_of_a_calls_identity() {
    let same =
        |kind, one: &str, other: &str| identity(post(kind, one)) == identity(post(kind, other));
    assert!(same(JSON, r#"{"a":"é","m":{"x":1,"y":2}}"#, r#"{"m":{"y":2, "x":1},"a":"\u00e9"}"#));
    assert!(same(FORM, "a=1&m[x]=1&m[y]=2&a=2", "m[y]=2&a=1&a=2&m[x]=1"));
    assert_eq!(
        identity(post(MULTIPART, multipart("b", &[("a", "1"), ("c", "2")]))),
        identity(post(
            "multipart/form-data; boundary=z",
            multipart("z", &[("c", "2"), ("a", "1")])
        )),
    );
    for (kind, one, other) in [
        (JSON, r#"{"a":1,"a":2}"#, r#"{"a":2,"a":1}"#),
        (JSON, r#"{"a":1,"A":2}"#, r#"{"A":2,"a":1}"#),
        (JSON, "{a:1,b:2}", "{b:2,a:1}"),
        (FORM, "a=1&a=2", "a=2&a=1"),
        (FORM, "a.b=1&a_b=2", "a_b=2&a.b=1"),
        (FORM, "a=1&a[b]=2", "a[b]=2&a=1"),
        (FORM, "a[][x]=1&a[][y]=2&a[][x]=3", "a[][x]=1&a[][x]=3&a[][y]=2"),
        (FORM, "a=1;b=2&b=3", "b=3&a=1;b=2"),
        (
            MULTIPART,
            &multipart("b", &[("a", "1"), ("a", "2")]),
            &multipart("b", &[("a", "2"), ("a", "1")]),
        ),
    ] {
        assert!(!same(kind, one, other), "{one}");
    }
}

#[test]
fn every_difference_in_a_json_value_matters() {
    let deep = "[".repeat(100_000) + &"]".repeat(100_000);
    let values = r#"1 1.0 "1" [1] [[1]] [1,2] [2,1] [[1],2] [[1,2]] {"a":1} 9007199254740992.0
        9007199254740993.0 null "null" [] {} "\ud800" "\ud801""#;
    let values = values.split_whitespace().chain([deep.as_str()]);
    assert_all_differ(&values.map(|value| identity(post(JSON, value))).collect::<Vec<_>>());
}

#[test]
fn a_header_counts_unless_it_is_routine_and_unread() {
    let of = |name, value, read: &[String]| with(post(JSON, "{}"), name, value).identity(read);
    assert_ne!(of("stripe-account", "1", &[]), of("stripe-account", "2", &[]));
    for name in ["user-agent", "x-stainless-retry-count", "accept-language"] {
        assert_eq!(of(name, "1", &[]), of(name, "2", &[]));
        assert_ne!(of(name, "1", &[name.into()]), of(name, "2", &[name.into()]));
    }
}

#[test]
fn an_mcp_call_is_known_without_its_meta() {
    let of = |params: &str| {
        let call = McpCall {
            server: "bank".into(),
            method: "tools/call".into(),
            action: McpAction::Tool { name: "pay".into() },
            params: serde_json::value::RawValue::from_string(params.into()).unwrap(),
            findings: Default::default(),
        };
        call.identity().hash()
    };
    assert_eq!(
        of(r#"{"name":"pay","arguments":{"a":1,"b":2}}"#),
        of(r#"{"_meta":{"progressToken":7}, "arguments": {"b":2,"a":1}, "name":"pay"}"#),
    );
    assert_eq!(of(r#"{"name":"pay"}"#), of(r#"{"name":"pay","arguments":{ }}"#));
    assert_all_differ(&["{}", r#"{"arguments":{"_meta":1}}"#, r#"{"task":{}}"#].map(of));
}

fn overrides_of(call: &HttpCall) -> Result<Overrides, BadOverride> {
    overrides::read(call, MAX_DECODED)
}

#[test]
fn an_override_is_read_wherever_it_is() {
    for call in [
        with(post("", ""), "x-http-method-override", "delete"),
        with(post("", ""), "x_method_override", "POST, DELETE"),
        HttpCall { query: Some("a=1&%5fmethod=DELETE".into()), ..post("", "") },
        with(post("", ""), "x.http.method.override", "DELETE"),
        post(FORM, "a=1&.METHOD=DELETE"),
        post(&format!("{FORM}; x=utf-7; charset=ISO-8859-1"), "_method=DELETE"),
        post("", "_method=DELETE"),
        post("multipart/form-data", "_method=DELETE"),
        post(MULTIPART, multipart("b", &[("a", "1"), ("_method", "DELETE")])),
        post("application/vnd.api+JSON", "\u{feff}{\"\\u005fmethod\":\"DELETE\"}"),
        gzipped(FORM, gzip(&format!("a={}&_method=DELETE", "x".repeat(100)))),
    ] {
        assert_eq!(overrides_of(&call).unwrap().methods, [Method::DELETE], "{call:?}");
    }
    for call in [
        post(FORM, "payment_method=card&a[_method]=DELETE&b=_method"),
        post(JSON, r#"{"form":{"_method":"DELETE"},"a":"_method"}"#),
        post(MULTIPART, multipart("b", &[("page", r#"<input name="_method" value="PUT">"#)])),
        post("text/plain", "_method=DELETE"),
    ] {
        assert_eq!(overrides_of(&call), Ok(Overrides::default()), "{call:?}");
    }
}

#[test]
fn an_override_that_is_unclear_is_an_error() {
    use BadOverride::{Ambiguous, NeedsBody, NotAMethod, TooMany};
    let part = multipart("b", &[("_method", "DELETE")]);
    let mut named = flate2::GzBuilder::new()
        .filename("&_method=DELETE&")
        .write(Vec::new(), flate2::Compression::fast());
    named.write_all(b"a=1").unwrap();
    for (call, error) in [
        (post(FORM, "_method="), NotAMethod),
        (post(FORM, "_method=CONNECT"), NotAMethod),
        (post(JSON, r#"{"_method":["DELETE"]}"#), NotAMethod),
        (post(FORM, "_method=GET&".repeat(5)), TooMany),
        (post(FORM, "a=1;_method=DELETE"), Ambiguous),
        (post(FORM, "+_method=DELETE"), Ambiguous),
        (post(FORM, "_method[]=DELETE"), Ambiguous),
        (post(JSON, r#"{"_method":"DELETE",}"#), Ambiguous),
        (post(MULTIPART, part.replace("\r\n", "\n")), Ambiguous),
        (post(MULTIPART, part.replace("; name", ";\r\n name")), Ambiguous),
        (post(MULTIPART, part.replace("name=\"_met", "name*0=\"_met\"; name*1=\"")), Ambiguous),
        (post(&format!("{FORM}; charset=utf-16"), "_method=PURGE"), Ambiguous),
        (with(post(FORM, "_method=PURGE"), "content-encoding", "made-up"), Ambiguous),
        (gzipped(FORM, named.finish().unwrap()), Ambiguous),
        (streamed(post(FORM, "_method=DEL")), NeedsBody),
    ] {
        assert_eq!(overrides_of(&call), Err(error), "{call:?}");
    }
}

#[test]
fn a_post_that_cannot_be_read_may_hide_an_override() {
    let coded = |kind, coding| with(post(kind, "a=1"), "content-encoding", coding);

    for call in [
        coded(FORM, "aws-chunked"),
        coded(FORM, "compress"),
        coded(JSON, "gzip, br"),
        coded(MULTIPART, "gzip"),
        gzipped(FORM, [gzip("a=1"), gzip("b=2")].concat()),
        post(JSON, "{\0}\0"),
        post("application/x-www-form-urlencoded; charset=utf-8; Charset=\"ibm037\"", "a=1"),
        post("application/json; charset=UTF-16", "{\0}\0"),
    ] {
        assert!(overrides_of(&call).unwrap().may_hide_more, "{call:?}");
        assert!(!overrides_of(&HttpCall { method: Method::PUT, ..call }).unwrap().may_hide_more);
    }
    assert!(!overrides_of(&coded("image/png", "compress")).unwrap().may_hide_more);
}

/// How many bytes leave before the upload is cut, if it is.
fn cut_at(call: &HttpCall, body: &[u8], piece: usize) -> Option<usize> {
    let mut watch = OverrideWatch::for_call(call).unwrap();
    body.chunks(piece).position(|piece| watch.check(piece).is_err()).map(|count| count * piece)
}

#[test]
fn a_stream_is_cut_before_the_value_of_a_late_override() {
    let long = "x".repeat(700);
    let parts = multipart("b", &[("a", &long), ("_method", "DELETE")]);
    for (kind, body) in [
        (FORM, format!("a={long}&%5Fmethod=DELETE")),
        (FORM, format!("a=1&{}_method=DELETE", "+".repeat(700))),
        (JSON, format!(r#"{{"a":["{long}"],"_method":"DELETE"}}"#)),
        (MULTIPART, parts.replace("; name", &format!("; pad={long}; name"))),
        (MULTIPART, parts),
    ] {
        let honest = body.replace("method", "other");
        for piece in [1, 7, 513, 10_000] {
            let call = streamed(post(kind, ""));
            let cut = cut_at(&call, body.as_bytes(), piece);
            assert!(cut.unwrap() < body.find("DELETE").unwrap(), "{kind} {piece}");
            assert_eq!(cut_at(&call, honest.as_bytes(), piece), None, "{kind} {piece}");
            let call = streamed(gzipped(kind, Vec::new()));
            assert!(cut_at(&call, &gzip(&body), piece).is_some(), "{kind} {piece}");
            assert_eq!(cut_at(&call, &gzip(&honest), piece), None, "{kind} {piece}");
        }
    }
    let nearly = format!("payment_method=card&a={long}");
    assert_eq!(cut_at(&streamed(post(FORM, "")), nearly.as_bytes(), 1), None);
    assert!(OverrideWatch::for_call(&streamed(post("image/png", ""))).is_none());
}
