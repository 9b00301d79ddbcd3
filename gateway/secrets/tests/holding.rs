//! What a stream holds back, and when it lets go.

use base64::prelude::{BASE64_STANDARD, Engine};
use proptest::prelude::*;

use super::*;
use crate::secrets::holdback::WINDOW;
use crate::secrets::websocket::Frames;

const BINARY: (&str, &str) = ("content-type", "application/octet-stream");
const GRPC: (&str, &str) = ("content-type", "application/grpc+proto");

/// As long as [`SECRET`], with which it shares no start.
const OTHER_SECRET: &str = "k1-another.value_of~that+size";

fn knowing(secret: &str) -> Arc<Secrets> {
    let secrets = load("[[credential]]\nhost = 'api.test'\nvalue = 'not-the-one'").unwrap();
    secrets.vault.learn(Owner::McpServers, vec![secret.into()]);
    secrets
}

fn reply(secrets: &Secrets, host: &str, pairs: &[(&str, &str)]) -> Filter {
    filter(secrets, host, &mut headers(pairs)).unwrap()
}

fn upload(secrets: &Secrets, pairs: &[(&str, &str)]) -> Filter {
    secrets.upload_filter(&actor("coder"), &headers(pairs), &Default::default())
}

/// What comes out at once when `chunk` goes in.
fn push(filter: &mut Filter, chunk: &[u8]) -> Vec<u8> {
    let mut passed = Vec::new();
    filter.push(Bytes::copy_from_slice(chunk));
    drain(filter, &mut passed).unwrap();
    passed
}

/// What comes out when the source says nothing for an hour of the test's clock.
async fn pause(filter: &mut Filter) -> Result<Vec<u8>, Refusal> {
    let silence = std::future::pending::<Result<_, ()>>();
    let _ = tokio::time::timeout(Duration::from_hours(1), filter.fill(silence)).await;
    let mut passed = Vec::new();
    drain(filter, &mut passed).map(|()| passed)
}

fn grpc_message(payload: &[u8]) -> Vec<u8> {
    [&[0][..], &(payload.len() as u32).to_be_bytes(), payload].concat()
}

fn split<'a>(mut body: &'a [u8], sizes: &[usize]) -> Vec<&'a [u8]> {
    let chunks = sizes.iter().cycle().map_while(|size| {
        body.split_off(..body.len().min(*size)).filter(|chunk| !chunk.is_empty())
    });
    chunks.collect()
}

/// Everything that leaves, chunk by chunk, on each path that `text` can take.
fn observe(secrets: &Secrets, text: &[u8], coding: &str, sizes: &[usize]) -> Vec<Vec<u8>> {
    let mut seen = Vec::new();
    let coded = ("content-encoding", coding);
    for (kind, plain) in [
        (("content-type", "text/plain"), text.to_vec()),
        (BINARY, text.to_vec()),
        (GRPC, split(text, &[40]).into_iter().flat_map(grpc_message).collect()),
    ] {
        let chunks = encode(coding, &split(&plain, sizes));
        for mut filter in [
            reply(secrets, "api.test", &[kind, coded]),
            reply(secrets, "other.test", &[kind, coded]),
            upload(secrets, &[kind, coded]),
        ] {
            seen.extend(chunks.iter().map(|chunk| push(&mut filter, chunk)));
        }
    }
    let frame = [&[0x82, 126][..], &(text.len() as u16).to_be_bytes(), text].concat();
    let mut up = Frames::new(|| Ok(upload(secrets, &[])));
    let mut down = Frames::new(|| secrets.decoding_filter(&mut HeaderMap::new()));
    for chunk in split(&frame, sizes).into_iter().map(Bytes::copy_from_slice) {
        seen.push(up.feed(chunk.clone()).unwrap().into());
        seen.push(down.feed(chunk).unwrap().into());
    }
    seen
}

/// Guesses at either secret that stop short, among other text.
fn guesses() -> impl Strategy<Value = Vec<u8>> {
    let spellings = [disguises(SECRET), disguises(OTHER_SECRET)].concat();
    let guess = (prop::sample::select(spellings), 1..SECRET.len() - 1)
        .prop_map(|(spelling, length)| [b" ", &spelling.as_bytes()[..length]].concat());
    let filler = prop::sample::select(vec![b"\n".to_vec(), b"\0 ".to_vec(), vec![b'.'; 300]]);
    prop::collection::vec(prop_oneof![3 => guess, 1 => filler], 1..8).prop_map(|all| all.concat())
}

#[test]
fn what_leaves_and_when_is_the_same_whatever_the_secret() {
    let first = knowing(SECRET);
    let second = knowing(OTHER_SECRET);
    let config = crate::base::seeded::cases(64);
    let codings = prop::sample::select(&CODINGS[..]);
    let sizes = prop::collection::vec(1..40_usize, 1..5);
    proptest!(config, |(text in guesses(), coding in codings, sizes in sizes)| {
        let seen = observe(&first, &text, coding, &sizes);
        prop_assert_eq!(seen, observe(&second, &text, coding, &sizes));
    });
}

#[test]
fn a_secret_of_several_lines_or_windows_never_leaves_in_part() {
    let key = noise(150);
    let (first_line, second_line) = key.split_at(75);
    let armour = format!("-----BEGIN {} KEY-----\n", "TEST");
    let pem = format!("{armour}{first_line}\r\n{second_line}\nend");
    let encoded = BASE64_STANDARD.encode(&key);
    let mime = encoded.as_bytes().chunks(76).collect::<Vec<_>>().join(&b"\r\n"[..]);
    let long = noise(3 * WINDOW);
    let uuids =
        "3f2b8c1e-7a4d-4e9b-b6c2-91d05e7f8a33\n5c9e1a7b-2d64-4f08-a3e1-c47b90d2e6f5".to_owned();
    for (secret, echo, public, sizes) in [
        (&pem, pem.as_bytes(), armour.as_str(), [1, 7, 100]),
        (&key, &mime, "", [1, 7, 77]),
        (&uuids, uuids.as_bytes(), "", [1, 7, 37]),
        (&long, long.as_bytes(), "", [1000, WINDOW, WINDOW + 1]),
    ] {
        let secrets = knowing(secret);
        for size in sizes {
            let (masked, ending) = run(reply(&secrets, "api.test", &[]), echo, size);
            assert_eq!((masked.len(), ending), (echo.len(), Ok(())));
            assert!(masked[public.len()..].iter().all(|byte| b"*\r\n".contains(byte)), "{size}");

            let (passed, ending) = run(upload(&secrets, &[]), echo, size);
            assert!(ending.is_err() && public.as_bytes().starts_with(&passed), "{size}");
        }
    }
    let another_key = format!("{armour}{second_line}\n");
    assert_eq!(knowing(&pem).mask(another_key.clone().into()), another_key);
}

#[test]
fn a_start_that_could_be_guessed_is_no_match() {
    let key = noise(150);
    let guess = BASE64_STANDARD.encode(&key.as_bytes()[..57]) + "\nAAAA\n";
    let public = "{\n  \"type\": \"service_account\",\n  \"project_id\": \"acme-prod\",\n";
    let file = format!("{public}  \"key\": \"{key}\"\n}}");
    for (secret, guess) in [(&key, &*guess), (&file, public)] {
        let secrets = knowing(secret);
        assert_eq!(secrets.mask(guess.to_owned().into()), guess);
        assert_eq!(run(upload(&secrets, &[]), guess.as_bytes(), 7), (guess.into(), Ok(())));
    }
}

#[test]
fn only_the_window_of_a_long_line_is_held() {
    let mut filter = reply(&secrets(), "api.test", &[]);
    assert_eq!(push(&mut filter, &[b'a'; WINDOW]), b"");
    assert_eq!(push(&mut filter, b"bcd"), b"aaa");
    assert_eq!(push(&mut filter, b".\rnext").len(), WINDOW + 2);
}

#[tokio::test(start_paused = true)]
async fn a_grpc_message_leaves_as_it_ends_and_no_sooner() {
    let secrets = secrets();
    let messages = [grpc_message(b""), grpc_message(b"a\nZq7/mark")];
    for mut filter in [reply(&secrets, "other.test", &[GRPC]), upload(&secrets, &[GRPC])] {
        for message in &messages {
            let (start, end) = message.split_at(message.len() - 1);
            assert_eq!(push(&mut filter, start), b"");
            assert_eq!(pause(&mut filter).await.unwrap(), b"");
            assert_eq!(push(&mut filter, end), *message);
        }
        // A stream that is labelled wrongly does not stall.
        assert_eq!(push(&mut filter, b"ping"), b"");
        assert_eq!(pause(&mut filter).await.unwrap(), b"ping");
    }
}

#[tokio::test(start_paused = true)]
async fn a_pause_releases_only_what_may_await_an_answer() {
    let secrets = secrets();
    let gzip = ("content-encoding", "gzip");
    let sized = ("content-length", "99");
    let plain = &b"Zq7/mark"[..];
    let compressed = &encode("gzip", &[plain])[0][..];
    for (mut filter, chunk, released) in [
        (reply(&secrets, "api.test", &[]), plain, &[][..]),
        (reply(&secrets, "api.test", &[gzip]), compressed, &[]),
        (reply(&secrets, "api.test", &[BINARY, sized]), plain, &[]),
        (reply(&secrets, "api.test", &[BINARY]), plain, &[]),
        (reply(&secrets, "api.test", &[BINARY, gzip]), compressed, &[]),
        (reply(&secrets, "other.test", &[]), plain, plain),
        (reply(&secrets, "other.test", &[gzip]), compressed, compressed),
        (upload(&secrets, &[]), plain, plain),
    ] {
        assert_eq!(push(&mut filter, chunk), b"");
        assert_eq!(pause(&mut filter).await.unwrap(), released);
    }
}

#[tokio::test(start_paused = true)]
async fn a_steady_stream_without_line_breaks_keeps_moving() {
    let secrets = secrets();
    for mut filter in [reply(&secrets, "other.test", &[]), upload(&secrets, &[])] {
        let mut words = tokio::time::interval(Duration::from_millis(30));
        let mut sent = 0;
        let mut passed = Vec::new();
        while sent < 100 {
            let next = async {
                words.tick().await;
                sent += 1;
                Ok::<_, ()>(Some(Bytes::from("word ")))
            };
            filter.fill(next).await.unwrap();
            drain(&mut filter, &mut passed).unwrap();
            let waiting = sent - passed.len() / "word ".len();
            assert!((1..=8).contains(&waiting), "{waiting} of {sent} words wait");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_search_goes_on_across_a_pause() {
    let secrets = secrets();
    let (start, end) = SECRET.as_bytes().split_at(5);

    let mut masking = reply(&secrets, "other.test", &[]);
    push(&mut masking, start);
    assert_eq!(pause(&mut masking).await.unwrap(), start);
    push(&mut masking, end);
    assert_eq!(pause(&mut masking).await.unwrap(), vec![b'*'; end.len()]);

    let mut scanning = upload(&secrets, &[]);
    push(&mut scanning, start);
    assert_eq!(pause(&mut scanning).await.unwrap(), start);
    scanning.push(Bytes::copy_from_slice(end));
    assert!(scanning.pull().is_err());
}

#[tokio::test(start_paused = true)]
async fn a_pause_does_not_release_a_well_known_token() {
    let mut filter = upload(&secrets(), &[]);
    let token = format!("glpat-{}", noise(20).replace(['+', '/'], "a"));
    assert_eq!(push(&mut filter, token.as_bytes()), b"");
    assert_eq!(pause(&mut filter).await.unwrap_err().code, crate::model::Code::Leak);
}

#[test]
fn padding_behind_held_bytes_is_not_queued_without_bound() {
    let skippable_frame = [&[0x50, 0x2a, 0x4d, 0x18, 0, 0, 1, 0][..], &[0; 1 << 16]].concat();
    let body = [encode("zstd", &[b"held"]).concat(), skippable_frame.repeat(20)].concat();
    let filter = upload(&secrets(), &[("content-encoding", "zstd")]);
    assert!(run(filter, &body, 1 << 16).1.is_err());
}
