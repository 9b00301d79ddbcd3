use std::collections::BTreeSet;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::*;
use crate::model::{Body, Call, Code, HttpCall, McpAction, McpCall, Payload};

fn call(host: &str, query: &str, pairs: &[(&str, &str)], body: impl Into<Vec<u8>>) -> Call {
    Call::Http(HttpCall {
        method: http::Method::POST,
        scheme: Scheme::Https,
        host: host.parse().unwrap(),
        port: 443,
        path: "/".parse().unwrap(),
        query: Some(query.into()),
        headers: headers(pairs),
        body: Body::Whole(Payload(body.into().into())),
        route: None,
        websocket: false,
        repositories: Default::default(),
        reading: Default::default(),
        redacted: Default::default(),
        message: false,
        api: None,
        findings: BTreeSet::new(),
    })
}

fn inspected(secrets: &Secrets, mut call: Call) -> Result<HttpCall, Code> {
    secrets.inspect(&actor("coder"), &mut call).map_err(|refusal| refusal.code)?;
    let Call::Http(http) = call else { panic!() };
    Ok(http)
}

/// Put together here, so that no scanner takes this file for a leak.
fn samples() -> Vec<(&'static str, String)> {
    let letters = noise(600).replace(['+', '/'], "");
    let some = |length| letters.chars().take(length).collect::<String>();
    let alphabetic: String = letters.chars().filter(char::is_ascii_alphabetic).take(34).collect();
    vec![
        ("anthropic-key", format!("sk-ant-api03-{}AA", some(93))),
        ("aws-access-key", format!("AKIA{}", "QW3RT7YUIOPLKJ2H")),
        ("aws-secret-key", format!("aws_secret_access_key = {}", some(40))),
        ("github-token", format!("ghp_{}", some(36))),
        ("github-token", format!("github_pat_{}_{}", some(22), some(59))),
        ("gitlab-token", format!("glpat-{}", some(20))),
        ("google-api-key", format!("AIza{}", some(35))),
        ("huggingface-token", format!("hf_{alphabetic}")),
        ("npm-token", format!("npm_{}", some(36))),
        ("openai-key", format!("sk-proj-{}T3BlbkFJ{}", some(74), some(74))),
        ("private-key", format!("-----BEGIN {} KEY-----\\n{}", "OPENSSH PRIVATE", some(70))),
        ("pypi-token", format!("pypi-AgEIcHlwaS5vcmc{}", some(90))),
        ("slack-token", format!("xoxb-{0}-{0}-{1}", "1234567890123", some(24))),
        ("stripe-key", format!("sk_live_{}", some(24))),
    ]
}

#[test]
fn own_secrets_are_refused_in_every_place_and_spelling() {
    let secrets = secrets();
    for secret in [SECRET, TOKEN].into_iter().flat_map(disguises) {
        let mut calls = vec![
            call("other.test", &format!("q={secret}"), &[], ""),
            call("api.test", "", &[("cookie", &format!("a={secret}"))], ""),
        ];
        for coding in CODINGS {
            let body = encode(coding, &[format!("[\"{secret}\"]").as_bytes()]).concat();
            calls.push(call("other.test", "", &[("content-encoding", coding)], body));
        }
        for call in calls {
            assert_eq!(inspected(&secrets, call).err(), Some(Code::Leak), "{secret}");
        }
    }
    let half_escaped = TOKEN.replace('U', "%55").replace('X', "%58");
    let lines =
        BASE64_STANDARD.encode(TOKEN).as_bytes().chunks(76).collect::<Vec<_>>().join(&b'\n');
    for call in [call("a.test", &half_escaped, &[], ""), call("a.test", "", &[], lines)] {
        assert_eq!(inspected(&secrets, call).err(), Some(Code::Leak));
    }
}

#[test]
fn a_piece_of_the_token_is_refused_in_an_otherwise_short_mcp_message() {
    let secrets = secrets();
    let piece = TOKEN.split_at(TOKEN.len() - 21).1;
    let inspect = |text: &str| {
        let mut call = Call::Mcp(McpCall {
            server: "s".into(),
            method: "ping".into(),
            action: McpAction::Housekeeping,
            params: serde_json::value::to_raw_value(&serde_json::json!({"a": text})).unwrap(),
            findings: BTreeSet::new(),
        });
        secrets.inspect(&actor("coder"), &mut call).err().map(|refusal| refusal.code)
    };
    for spelling in spellings::spellings(piece) {
        assert_eq!(inspect(&spelling), Some(Code::Leak), "{spelling}");
    }
    assert_eq!(inspect(piece.split_at(1).1), None);
}

#[test]
fn json_escapes_hide_nothing() {
    let secrets = secrets();
    let escaped = |text: &str| {
        let escapes: String = text.bytes().map(|byte| format!("\\u{byte:04x}")).collect();
        inspected(&secrets, call("a.test", "", &[], format!("[\"{escapes}\"]")))
    };
    assert_eq!(escaped(SECRET).err(), Some(Code::Leak));
    assert_eq!(escaped(TOKEN).err(), Some(Code::Leak));
    assert_eq!(escaped(&samples()[3].1).unwrap().findings, ["github-token".to_owned()].into());
}

#[test]
fn other_tollhouse_tokens_do_not_leave_either() {
    let secrets = secrets();
    let token = |issuer: &str| {
        let claims = format!(r#"{{"iss":"{issuer}","exp":99999999999}}"#);
        format!(
            "eyJhbGciOiJIUzI1NiJ9.{}.c2ln",
            base64::prelude::BASE64_URL_SAFE_NO_PAD.encode(claims)
        )
    };
    for (issuer, passes) in [("tollhouse", false), ("https://idp.test", true)] {
        let bearer = format!("Bearer {}", token(issuer));
        let in_header = inspected(&secrets, call("a.test", "", &[("authorization", &bearer)], ""));
        assert_eq!(in_header.unwrap().headers.contains_key("authorization"), passes);
        assert_eq!(inspected(&secrets, call("a.test", "", &[], token(issuer))).is_ok(), passes);
    }
}

#[test]
fn a_placeholder_for_a_key_is_removed() {
    let secrets = secrets();
    let basic = format!("Basic {}", BASE64_STANDARD.encode(format!("me:{TOKEN}")));
    for (host, name, value) in [
        ("other.test", "x-api-key", TOKEN.to_owned()),
        ("other.test", "authorization", format!("Bearer {TOKEN}")),
        ("other.test", "authorization", basic),
        ("api.test", "authorization", format!("Bearer {}", samples()[0].1)),
    ] {
        let http = inspected(&secrets, call(host, "", &[(name, &value), ("a", "b")], "")).unwrap();
        assert_eq!((http.headers, http.findings.len()), (headers(&[("a", "b")]), 0));
    }
}

#[test]
fn well_known_formats_are_findings() {
    let secrets = secrets();
    for (kind, sample) in samples() {
        let escaped =
            percent_encoding::utf8_percent_encode(&sample, percent_encoding::NON_ALPHANUMERIC);
        let basic = format!("Basic {}", BASE64_STANDARD.encode(format!("me:{sample}")));
        for call in [
            call("a.test", &format!("q={escaped}"), &[], ""),
            call("a.test", "", &[("authorization", &basic)], ""),
            call("a.test", "", &[], format!("{{\"text\":\"see\\n{sample}\"}}")),
        ] {
            assert_eq!(inspected(&secrets, call).unwrap().findings, [kind.to_owned()].into());
        }
    }
    for coding in ["gzip", "compress"] {
        let http = inspected(&secrets, call("a.test", "", &[("content-encoding", coding)], "abc"));
        assert_eq!(http.unwrap().findings, ["unreadable-body".to_owned()].into());
    }
}

#[test]
fn ordinary_work_is_no_finding() {
    let secrets = secrets();
    let id = &samples()[1].1;
    for text in [
        format!("X-Amz-Credential={id}%2F20260101%2Fus-east-1%2Fs3%2Faws4_request"),
        format!("AWSAccessKeyId={id}&Expires=1&Signature=abc"),
        format!("AWS4-HMAC-SHA256 Credential={id}/20260101/us-east-1/s3/aws4_request"),
        format!("ghp_{} and AKIAIOSFODNN7{}", "x".repeat(36), "EXAMPLE"),
        format!("A key starts with -----BEGIN {} KEY----- and ends alike.", "RSA PRIVATE"),
        "a risk-free task-list-with-a-rather-long-name, npm_config_registry, sk_live_...".into(),
        format!("{0}AIza{0}", noise(50_000).replace(['+', '/'], "")),
    ] {
        let http = inspected(&secrets, call("a.test", &text, &[("a", &text)], text.clone()));
        assert_eq!(http.unwrap().findings, BTreeSet::new(), "{text}");
    }
}

#[test]
fn a_stream_is_cut_before_a_match_leaves() {
    let secrets = secrets();
    let upload = |coding, decided: &[&str]| {
        let decided = decided.iter().map(|kind| (*kind).to_owned()).collect();
        secrets.upload_filter(&actor("coder"), &headers(&[("content-encoding", coding)]), &decided)
    };
    let own = [SECRET, TOKEN].map(|secret| ("", secret.to_owned()));
    for (kind, secret) in samples().into_iter().chain(own) {
        let (start, end) = secret.as_bytes().split_at(secret.len() / 2);
        let revealing = secret.get(secret.len() - 12..secret.len() - 4).unwrap();
        for (coding, after) in
            [("identity", ""), ("identity", " more"), ("gzip", ""), ("zstd", " ")]
        {
            let body =
                encode(coding, &["word ".repeat(20).as_bytes(), start, end, after.as_bytes()]);
            for chunk in [3, 64] {
                let (got, ending) = run(upload(coding, &[]), &body.concat(), chunk);
                assert_eq!(ending.unwrap_err().code, Code::Leak, "{secret}");
                assert!(!salvage(coding, got).contains(revealing), "{coding} by {chunk}: {secret}");
            }
            if !kind.is_empty() {
                assert_eq!(
                    run(upload(coding, &[kind]), &body.concat(), 64),
                    (body.concat(), Ok(()))
                );
            }
        }
    }
}
