//! No secret survives the masker, which keeps lengths, gives the same however its input is split,
//! and holds back the same whatever the secret is.

#![no_main]
#![expect(dead_code, reason = "the gateway uses the rest")]

#[path = "../../gateway/secrets/holdback.rs"]
mod holdback;
#[path = "../../gateway/secrets/mask.rs"]
mod mask;
#[path = "../../gateway/secrets/matcher.rs"]
mod matcher;
#[path = "../../gateway/secrets/spellings.rs"]
mod spellings;
#[path = "../../gateway/secrets/vault.rs"]
mod vault;

use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use holdback::{Framing, Holdback, OnPause};
use mask::Masker;
use vault::{Owner, Vault};

const LONGEST_TEXT: usize = 32 << 10;

struct Secret {
    vault: Arc<Vault>,
    spellings: Vec<String>,
}

/// Made once, since building a matcher takes far longer than a run.
static SECRETS: LazyLock<[Secret; 6]> = LazyLock::new(|| {
    [
        "Zq7/marker+Key&9f3b?e1d07c>a5".to_owned(),
        "abababab".to_owned(),
        "pässwörd \"with\" <marks>".to_owned(),
        // Its base64 is broken into lines.
        digits(130),
        format!("{}\n{}\r\nend", digits(20), digits(40)),
        // Its wider spellings are longer than the window.
        digits(1500),
    ]
    .map(Secret::new)
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [choice, first_size, second_size, script @ ..] = input else { return };
    let secret = &SECRETS[usize::from(*choice) % SECRETS.len()];
    let other = &SECRETS[(usize::from(*choice) + 1) % SECRETS.len()];
    let text = compose(script, secret);
    // Longer texts get longer chunks, to keep runs fast.
    let scale = 1 + text.len() / 256;
    let sizes = [first_size, second_size].map(|size| usize::from(*size) * scale + 1);

    let pieces = stream(secret, Framing::Lines, &text, sizes);
    let output = pieces.concat();
    assert_eq!(output.len(), text.len());
    assert!(output.iter().zip(&text).all(|(got, sent)| got == sent || *got == b'*'));
    for spelling in &secret.spellings {
        assert_eq!(memchr::memmem::find(&output, spelling.as_bytes()), None);
    }
    let whole = mask::masked(secret.vault.matcher().as_ref().unwrap(), &text);
    assert_eq!(output, whole.unwrap_or_else(|| text.clone()));

    let framing = if *choice < 128 { Framing::Lines } else { Framing::Grpc };
    let lengths =
        |secret| Vec::from_iter(stream(secret, framing, &text, sizes).iter().map(Bytes::len));
    assert_eq!(lengths(secret), lengths(other));
});

impl Secret {
    fn new(text: String) -> Self {
        let vault = Arc::new(Vault::default());
        vault.learn(Owner::McpServers, vec![text.as_str().into()]);
        Self { vault, spellings: spellings::spellings(&text) }
    }
}

fn digits(length: usize) -> String {
    (length..)
        .flat_map(|number| (number * 7919).to_string().into_bytes())
        .take(length)
        .map(char::from)
        .collect()
}

/// Chance seldom spells a secret, so `0xff` inserts a spelling, and `0xfe` the start of one.
fn compose(mut script: &[u8], secret: &Secret) -> Vec<u8> {
    let spelling =
        |which: u8| secret.spellings[usize::from(which) % secret.spellings.len()].as_bytes();
    let mut text = Vec::new();
    while text.len() < LONGEST_TEXT {
        script = match script {
            [] => break,
            [0xff, which, rest @ ..] => {
                text.extend(spelling(*which));
                rest
            }
            [0xfe, which, share, rest @ ..] => {
                let whole = spelling(*which);
                text.extend(&whole[..whole.len() * usize::from(*share) / 256]);
                rest
            }
            [byte, rest @ ..] => {
                text.push(*byte);
                rest
            }
        };
    }
    text
}

/// What comes out for each chunk, and at the end.
fn stream(secret: &Secret, framing: Framing, text: &[u8], sizes: [usize; 2]) -> Vec<Bytes> {
    let mut masker = Masker::new(secret.vault.clone(), Holdback::new(framing, OnPause::Keep));
    let mut rest = Bytes::copy_from_slice(text);
    let mut pieces = Vec::new();
    for size in sizes.into_iter().cycle() {
        if rest.is_empty() {
            break;
        }
        pieces.push(masker.feed(rest.split_to(size.min(rest.len()))));
    }
    pieces.push(masker.release());
    pieces
}
