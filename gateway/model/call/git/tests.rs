use std::io::Write;

use http::header::CONTENT_ENCODING;

use super::*;
use crate::model::Body;
use crate::model::{Code, Payload, Scheme};

const PUSH: &str = "/Acme/app.git/git-receive-pack";

fn call(method: Method, target: &str, body: Vec<u8>) -> HttpCall {
    let (path, query) = target.split_once('?').map_or((target, None), |(p, q)| (p, Some(q.into())));
    HttpCall {
        method,
        scheme: Scheme::Https,
        host: "git.test".parse().unwrap(),
        port: 443,
        path: path.parse().unwrap(),
        query,
        headers: HeaderMap::new(),
        body: Body::Whole(Payload(body.into())),
        route: None,
        websocket: false,
        repositories: Default::default(),
        reading: Default::default(),
        redacted: Default::default(),
        message: false,
        api: None,
        findings: Default::default(),
    }
}

fn post(body: Vec<u8>) -> HttpCall {
    call(Method::POST, PUSH, body)
}

fn command(old: &str, new: &str, rest: &str) -> String {
    format!("{} {} {rest}", old.repeat(40), new.repeat(40))
}

fn names(call: &HttpCall) -> Vec<String> {
    read(call).unwrap().unwrap().commands.updates.into_iter().map(|update| update.name).collect()
}

fn signed(signature: &[&str]) -> Vec<u8> {
    let update = command("1", "2", "refs/heads/main\n");
    let start = ["push-cert\0 report-status", "certificate version 0.1\n", "nonce 7\n", "\n"];
    let begin = [update.as_str(), "-----BEGIN PGP SIGNATURE-----\n"];
    section([&start[..], &begin, signature, &["push-cert-end\n"]].concat())
}

#[test]
fn reads_shallow_lines_deletions_options_and_long_ids() {
    let zero = "0".repeat(64);
    let id = "A".repeat(64);
    let commands = section([
        format!("shallow {id}\n"),
        format!("{zero} {id} refs/heads/é\0 report-status push-options object-format=sha256"),
        format!("{id} {zero} refs/tags/v1\n"),
    ]);
    let call = post([commands, section(["ci.skip"]), b"PACK\xff".to_vec()].concat());
    let git = read(&call).unwrap().unwrap();
    assert_eq!((git.operation, git.repository.as_str()), (Operation::Push, "acme/app"));
    assert_eq!(names(&call), ["refs/heads/é", "refs/tags/v1"]);
    assert!(git.deletes() && git.commands.updates[0].creates());
    assert_eq!(git.commands.options, ["ci.skip"]);
}

#[test]
fn listings_fetches_and_probes_change_nothing() {
    for (method, target, operation) in [
        (Method::GET, "/acme/app/info/refs?service=git-upload-pack", Operation::Fetch),
        (Method::GET, "/acme/app.git/.git/info/refs?service=git-receive-pack", Operation::Push),
        (Method::POST, "/acme/app.git/git-upload-pack", Operation::Fetch),
        (Method::POST, "/acme/%61pp/git-%72eceive-pack", Operation::Push),
    ] {
        let mut call = call(method, target, b"0000".into());
        let service = if operation == Operation::Fetch { "upload" } else { "receive" };
        let kind = format!("application/x-git-{service}-pack-request");
        call.headers.insert(CONTENT_TYPE, kind.parse().unwrap());
        let git = Git { operation, repository: "acme/app".into(), commands: Commands::default() };
        assert_eq!(read(&call), Ok(Some(git)), "{target}");
        assert_eq!(push_identity(&call), None);
    }
    assert_eq!(read(&call(Method::GET, "/docs/git-receive-pack", Vec::new())), Ok(None));
    assert_eq!(read(&call(Method::POST, "/v1/messages", Vec::new())), Ok(None));
}

#[test]
fn every_prefix_of_a_streamed_push_asks_for_more_or_reads_the_same() {
    let plain = section([command("1", "2", "refs/heads/a\0"), command("1", "2", "refs/heads/b")]);
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    gzip.write_all(&plain).unwrap();
    for (body, coding) in [(plain, None), (gzip.finish().unwrap(), Some("gzip"))] {
        let mut call = post(body.clone());
        call.headers.extend(coding.map(|coding| (CONTENT_ENCODING, coding.parse().unwrap())));
        assert_eq!(names(&call), ["refs/heads/a", "refs/heads/b"]);
        let whole = read(&call);
        for length in 0..body.len() {
            call.body = Body::Streamed(Payload(body[..length].to_vec().into()));
            assert!([&whole, &Err(Unreadable::NeedsBody)].contains(&&read(&call)), "{length}");
        }
    }
}

#[test]
fn a_path_alone_does_not_make_a_post_a_read() {
    const FETCH: &str = "application/x-git-upload-pack-request";
    let is_git = |target: &str, kind: &str, body: Vec<u8>| {
        let mut call = call(Method::POST, target, body);
        call.headers.insert(CONTENT_TYPE, kind.parse().unwrap());
        read(&call).is_ok()
    };
    let listing = || section(["command=ls-refs\n"]);
    assert!(is_git("/a/git-upload-pack", FETCH, listing()));
    assert!(!is_git("/a/git-upload-pack", "application/json", listing()));
    assert!(!is_git("/a/git-upload-pack?delete=1", FETCH, listing()));
    assert!(!is_git("/a/git-upload-pack", FETCH, br#"{"title":"a"}"#.to_vec()));
    assert!(!is_git("/a/git-upload-pack", FETCH, b"0000&title=a".to_vec()));
    assert!(!is_git("/a/git-receive-pack", "application/json", b"0000".to_vec()));
}

#[test]
fn a_certificate_carries_the_updates() {
    let call = post(signed(&["\n", "abc\n", "-----END PGP SIGNATURE-----\n"]));
    assert_eq!(names(&call), ["refs/heads/main"]);
}

#[test]
fn what_servers_might_read_differently_is_an_error() {
    let main = command("1", "2", "refs/heads/main");
    let bodies = [
        Vec::new(),
        b"zzzz".to_vec(),
        [b"0000".to_vec(), section([&main])].concat(),
        section([&main, &main]),
        section([format!("{main}\n{main}")]),
        section([main.clone(), command("1", "2", "refs/heads/a\0 push-options")]),
        section([command("1", "2", "HEAD")]),
        section([command("1", "2", "refs/heads//main")]),
        section([command("1", "2", "refs/heads/x/../main")]),
        section([command("1", "g", "refs/heads/main")]),
        signed(&[&command("1", "0", "refs/heads/b\n")]),
        signed(&["-----BEGIN PGP SIGNATURE-----\n"]),
        signed(&["abc"]),
    ];
    let paths = [
        "/a/git-receive-pack/",
        "/a/GIT-receive-pack",
        "/a%2Fgit-receive-pack",
        "//a/git-receive-pack",
    ];
    let odd_paths = paths.map(|path| call(Method::POST, path, section([&main])));
    let mut brotli = post(section([&main]));
    brotli.headers.insert(CONTENT_ENCODING, "br".parse().unwrap());
    for call in bodies.map(post).into_iter().chain(odd_paths).chain([brotli]) {
        assert!(matches!(read(&call), Err(Malformed(_))), "{call:?}");
    }
}

#[test]
fn a_push_is_known_by_its_updates_and_options_and_not_its_pack() {
    let identity = |new: &str, option: &str, pack: &str| {
        let commands = section([command("1", new, "refs/heads/main\0push-options")]);
        push_identity(&post([commands, section([option]), pack.into()].concat())).unwrap()
    };
    assert_eq!(identity("2", "a", "PACK1"), identity("2", "a", "PACK2"));
    assert_ne!(identity("2", "a", "PACK"), identity("3", "a", "PACK"));
    assert_ne!(identity("2", "a", "PACK"), identity("2", "b", "PACK"));
}

#[test]
fn a_refusal_rejects_each_ref_with_or_without_side_band() {
    let refusal = Refusal::new(Code::Denied, "No\nway.");
    let reply = |capabilities: &str| {
        let body = section([command("1", "2", &format!("refs/heads/main\0{capabilities}"))]);
        refusal_reply(&post(body), &refusal).map(|reply| reply.body.kept.0.to_vec())
    };
    let line = format!("ng refs/heads/main {}\n", refusal.message().replace('\n', "<U+000A>"));
    let report = format!("000eunpack ok\n{:04x}{line}0000", line.len() + 4);
    assert_eq!(reply("report-status").unwrap(), report.as_bytes());
    let banded = format!("{:04x}\x01{report}0000", report.len() + 5);
    assert_eq!(reply("report-status-v2 side-band-64k").unwrap(), banded.as_bytes());
    assert_eq!(reply("side-band-64k"), None);
}
