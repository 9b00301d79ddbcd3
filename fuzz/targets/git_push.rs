//! The push parser never panics, reads the same however much has arrived, and agrees with a
//! lenient reading in the manner of git's own.

#![no_main]

#[expect(dead_code, reason = "the gateway uses the rest")]
#[path = "../../gateway/model/call/git/commands.rs"]
mod commands;

use commands::{Fault, parse};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    check(input);
    // Chance seldom gets a length right, so the input is also cut into packets at each `|`.
    let frame = |data: &[u8]| match data.len() {
        0 => b"0000".to_vec(),
        length => [format!("{:04x}", length + 4).as_bytes(), data].concat(),
    };
    check(&input.split(|byte| *byte == b'|').flat_map(frame).collect::<Vec<_>>());
});

fn check(body: &[u8]) {
    let Ok((commands, rest)) = parse(body) else { return };
    let read = &body[..body.len() - rest.len()];
    assert_eq!(parse(read), Ok((commands.clone(), &[][..])));
    for cut in [0, read.len() / 2, read.len() - 1] {
        assert_eq!(parse(&read[..cut]), Err(Fault::Incomplete));
    }
    let updates = commands.updates.iter().map(|u| format!("{} {} {}", u.old, u.new, u.name));
    let lenient = as_git_reads(read).into_iter().map(|line| line.to_ascii_lowercase());
    assert!(updates.map(|line| line.to_ascii_lowercase()).eq(lenient));
}

/// Every line that `git receive-pack` would take for an update.
fn as_git_reads(mut body: &[u8]) -> Vec<String> {
    let mut packets = std::iter::from_fn(|| {
        let length = usize::from_str_radix(str::from_utf8(&body[..4]).unwrap(), 16).unwrap();
        let data = body.get(4..length)?.split(|byte| *byte == 0).next().unwrap();
        body = &body[length..];
        Some(str::from_utf8(data).unwrap())
    });
    let (mut updates, mut certificate) = (Vec::new(), String::new());
    while let Some(packet) = packets.next() {
        match packet.strip_suffix('\n').unwrap_or(packet) {
            "push-cert" => {
                certificate.extend(packets.by_ref().take_while(|p| *p != "push-cert-end\n"))
            }
            line if line.starts_with("shallow ") => {}
            line => updates.push(line.to_owned()),
        }
    }
    if let Some((_, signed)) = certificate.split_once("\n\n") {
        let (lines, _) = signed.rsplit_once("\n-----BEGIN ").unwrap();
        updates.extend(lines.split('\n').map(str::to_owned));
    }
    updates
}
