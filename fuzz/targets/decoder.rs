//! The decoder never panics, gives bounded pieces, reads the same however its input is split, and
//! undoes what real encoders write.

#![no_main]

#[expect(dead_code, reason = "the gateway uses the rest")]
#[path = "../../gateway/base/coding.rs"]
mod coding;

use std::io::Write;

use bytes::Bytes;
use coding::{Coding, Decoder, Encoding};

const CODINGS: [Coding; 5] =
    [Coding::Identity, Coding::Gzip, Coding::Deflate, Coding::Brotli, Coding::Zstd];
const LONGEST_PIECE: usize = 32 << 10;
/// A compression bomb is followed only this far, to keep runs fast.
const LONGEST_OUTPUT: usize = 256 << 10;

#[derive(Debug, PartialEq)]
enum Ending {
    Complete,
    /// Damaged or cut short. Which of the two is noticed first depends on the split.
    Unreadable,
    TooLong,
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [choice, chunk_size, damage_at, damage, data @ ..] = input else { return };
    let coding = CODINGS[usize::from(*choice) % CODINGS.len()];
    let chunk_size = usize::from(*chunk_size) + 1;
    check_splits(coding, data, chunk_size);

    // Repeats carry the text past the end of a piece.
    let text = data.repeat(if *choice >= 240 { 64 } else { 1 });
    let text = &text[..text.len().min(LONGEST_OUTPUT)];
    let mut encoded = encode(coding, text);
    assert_eq!(decode(coding, &encoded, chunk_size), (text.to_vec(), Ending::Complete));

    // Chance seldom spells a header, so a real stream is damaged too.
    if let Some(byte) = encoded.get_mut(usize::from(*damage_at)) {
        *byte ^= damage;
        check_splits(coding, &encoded, chunk_size);
    }
});

fn check_splits(coding: Coding, encoded: &[u8], chunk_size: usize) {
    let (whole, whole_ending) = decode(coding, encoded, usize::MAX);
    let (split, split_ending) = decode(coding, encoded, chunk_size);
    assert!(whole.starts_with(&split) || split.starts_with(&whole));
    assert_eq!(whole_ending == Ending::Complete, split_ending == Ending::Complete);
    if whole_ending == Ending::Complete {
        assert_eq!(whole.len(), split.len());
    }
    let body = coding::decode(Encoding::Plain(coding), &encoded.to_vec().into(), LONGEST_OUTPUT);
    assert_eq!(body.bytes, whole);
    assert!(body.fault.is_some() || whole_ending == Ending::Complete);
}

fn decode(coding: Coding, encoded: &[u8], chunk_size: usize) -> (Vec<u8>, Ending) {
    let mut decoder = Decoder::new(coding);
    let mut output = Vec::new();
    let mut pushed = 0;
    for chunk in encoded.chunks(chunk_size) {
        decoder.push(Bytes::copy_from_slice(chunk));
        pushed += chunk.len() as u64;
        loop {
            let piece = match decoder.pull() {
                Ok(Some(piece)) => piece,
                Ok(None) => break,
                Err(_) => return (output, Ending::Unreadable),
            };
            let longest = if coding == Coding::Identity { chunk.len() } else { LONGEST_PIECE };
            assert!((1..=longest).contains(&piece.len()));
            assert!(decoder.accounted() <= pushed);
            output.extend_from_slice(&piece);
            if output.len() > LONGEST_OUTPUT {
                return (output, Ending::TooLong);
            }
        }
    }
    (output, if decoder.is_complete() { Ending::Complete } else { Ending::Unreadable })
}

/// Flushes halfway, as a server does after an event.
fn encode(coding: Coding, text: &[u8]) -> Vec<u8> {
    let mut encoded = Vec::new();
    let level = flate2::Compression::fast();
    let mut encoder: Box<dyn Write> = match coding {
        Coding::Identity => Box::new(&mut encoded),
        Coding::Gzip => Box::new(flate2::write::GzEncoder::new(&mut encoded, level)),
        Coding::Deflate => Box::new(flate2::write::ZlibEncoder::new(&mut encoded, level)),
        Coding::Brotli => Box::new(brotli::CompressorWriter::new(&mut encoded, 4096, 2, 16)),
        Coding::Zstd => Box::new(zstd::Encoder::new(&mut encoded, 1).unwrap().auto_finish()),
    };
    let (first, second) = text.split_at(text.len() / 2);
    encoder.write_all(first).unwrap();
    encoder.flush().unwrap();
    encoder.write_all(second).unwrap();
    drop(encoder);
    encoded
}
