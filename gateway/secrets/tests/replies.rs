use super::*;

#[test]
fn an_echo_is_masked_in_every_spelling_coding_and_chunking() {
    let secrets = secrets();
    for (echo, coding) in disguises(SECRET).iter().flat_map(|echo| CODINGS.map(|c| (echo, c))) {
        let body = encode(coding, &[format!("<{echo}|{echo}>").as_bytes()]).concat();
        for chunk in [1, 2, 7, 31, 4096] {
            let (got, ending) = run(coded(&secrets, "api.test", coding), &body, chunk);
            let got = String::from_utf8(got).unwrap();
            assert_eq!((ending, got.len()), (Ok(()), 2 * echo.len() + 3));
            // Base64 shares its first and last characters with the bytes around the secret.
            let shown = got.replace(['*', '='], "").len() - 3;
            assert!(shown <= 2 * 6, "{coding} by {chunk}: {got}");
            assert!(got.starts_with('<') && got.ends_with('>'), "{got}");
        }
    }
}

#[test]
fn secrets_that_overlap_are_both_masked() {
    let entry = |value| format!("[[credential]]\nhost = 'api.test'\nvalue = '{value}'\n");
    let secrets = load(&(entry("first-shared") + &entry("shared-second"))).unwrap();
    for chunk in [9, 13, 15, 100] {
        let (got, _) =
            run(coded(&secrets, "api.test", "identity"), b"<first-shared-second>", chunk);
        assert_eq!(got, b"<*******************>");
    }
}

#[test]
fn each_event_comes_out_as_it_goes_in() {
    let secrets = secrets();
    let events: [&[u8]; 3] = [b"data: Zq7/mark\n\n", b"{\"a\":\"Zq7/\"}\n", b"data: end\n\n"];
    for coding in CODINGS {
        let mut decoding = coded(&secrets, "api.test", coding);
        let mut scanning = coded(&secrets, "other.test", coding);
        for (event, chunk) in events.iter().zip(encode(coding, &events)) {
            for (filter, wanted) in [(&mut decoding, *event), (&mut scanning, &chunk)] {
                let mut got = Vec::new();
                filter.push(chunk.clone().into());
                drain(filter, &mut got).unwrap();
                assert_eq!(got, wanted, "{coding}");
            }
        }
    }
}

#[test]
fn other_hosts_bodies_keep_their_bytes_unless_they_hold_a_secret() {
    let secrets = secrets();
    let clean = noise(200_000) + &" ".repeat(100_000);
    for coding in &CODINGS[1..] {
        let mut sent = headers(&[("content-encoding", coding), ("content-length", "9")]);
        let body = encode(coding, &[clean.as_bytes()]).concat();
        let (got, ending) = run(filter(&secrets, "other.test", &mut sent).unwrap(), &body, 50_000);
        assert!(got == body && ending.is_ok() && sent.len() == 2, "{coding}");
        assert!(run(coded(&secrets, "api.test", coding), &body, 1 << 20).0 == clean.as_bytes());

        let (start, end) = SECRET.as_bytes().split_at(20);
        let body = encode(coding, &[b"clean ", start, end]).concat();
        for chunk in [1, 5, 4096] {
            let (got, ending) = run(coded(&secrets, "other.test", coding), &body, chunk);
            assert!(ending.is_err() && !salvage(coding, got).contains("Zq7/"), "{coding} {chunk}");
        }
    }
}

#[test]
fn what_cannot_be_decoded_is_refused_only_from_a_host_with_a_credential() {
    let secrets = secrets();
    for coding in ["compress", "gzip, br"] {
        assert!(
            filter(&secrets, "api.test", &mut headers(&[("content-encoding", coding)])).is_err()
        );
        assert_eq!(run(coded(&secrets, "other.test", coding), b"abc", 1), (b"abc".into(), Ok(())));
    }
    let whole = encode("gzip", &[b"text"]).concat();
    for body in [b"not gzip", &whole[..whole.len() - 1]] {
        assert!(run(coded(&secrets, "api.test", "gzip"), body, 3).1.is_err());
        assert_eq!(run(coded(&secrets, "other.test", "gzip"), body, 3), (body.into(), Ok(())));
    }
}

#[test]
fn brotli_that_overruns_its_block_is_damaged_however_it_is_split() {
    let body = hex::decode(concat!(
        "4002000050555555fd23dfe570a6cb4106e0602c88c42431c09d36a222822bd22140da272f6b1820",
        "0108000000000c1e1e1e1e1e1e1e1e1e1e1e321e1e1e1e1e00400100671e1e1e1e00400100670003",
    ))
    .unwrap();
    for chunk in [1, body.len()] {
        assert!(run(coded(&secrets(), "api.test", "br"), &body, chunk).1.is_err(), "{chunk}");
    }
}

#[test]
fn a_bomb_comes_out_in_small_pieces() {
    let secrets = secrets();
    for coding in &CODINGS[1..] {
        let mut filter = coded(&secrets, "api.test", coding);
        filter.push(encode(coding, &[&[0; 1 << 20]]).concat().into());
        let lengths: Vec<_> = std::iter::from_fn(|| Some(filter.pull().unwrap()?.len())).collect();
        assert_eq!(lengths.iter().sum::<usize>(), (1 << 20) - holdback::WINDOW);
        assert_eq!(lengths.iter().max(), Some(&(32 << 10)));
    }
}

#[test]
fn an_echo_in_utf_16_is_masked() {
    let little: Vec<u8> = SECRET.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let big: Vec<u8> = SECRET.encode_utf16().flat_map(u16::to_be_bytes).collect();
    for echo in [little, big] {
        assert!(secrets().mask(echo.into()).iter().all(|byte| b"*\0".contains(byte)));
    }
}

#[test]
fn headers_are_masked() {
    let mut got = headers(&[("x-echo", &format!("a {SECRET} b")), (&hex::encode(SECRET), "1")]);
    secrets().mask_headers(&mut got);
    assert_eq!(got, headers(&[("x-echo", &format!("a {} b", "*".repeat(SECRET.len())))]));
}
