mod holding;
mod leaks;
mod replies;
mod scope;

use std::collections::BTreeMap;
use std::io::Write;
use std::time::Duration;

use super::*;
use crate::base::config::ConfigFile;
use crate::model::Principal;

const SECRET: &str = "Zq7/marker+Key&9f3b?e1d07c>a5";
const TOKEN: &str =
    "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiJhIn0.Qm9vT3Jp-Z2luYWxfU2lnbmF0dXJlX0Zvcl9UZXN0c18";
const CODINGS: [&str; 5] = ["identity", "gzip", "deflate", "br", "zstd"];

fn load(toml: &str) -> miette::Result<Arc<Secrets>> {
    #[derive(serde::Deserialize)]
    struct Sections {
        #[serde(default)]
        credential: Vec<Spanned<CredentialConfig>>,
        #[serde(default)]
        route: BTreeMap<String, net::RouteConfig>,
    }
    let (sections, file) =
        ConfigFile::parse::<Sections>("/none/tollhouse.toml".into(), toml.into())?;
    Secrets::load(&Settings {
        server_keys: Vec::new(),
        credentials: &sections.credential,
        endpoints: sections.route.values().map(net::RouteConfig::url).collect(),
        of_servers: Vec::new(),
        network: &Arc::new(net::Settings { file: Arc::new(file), ..Default::default() }),
    })
}

fn secrets() -> Arc<Secrets> {
    load(&format!("[[credential]]\nhost = 'api.test'\nvalue = 'Bearer {SECRET}'")).unwrap()
}

fn actor(agent: &str) -> Actor {
    Actor::for_test(Principal::imagined(agent, Vec::new(), Default::default()), Some(TOKEN))
}

fn headers(pairs: &[(&str, &str)]) -> HeaderMap {
    pairs.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect()
}

fn filter(secrets: &Secrets, host: &str, headers: &mut HeaderMap) -> Result<Filter, Refusal> {
    let from = Destination {
        scheme: Scheme::Https,
        host: &host.parse().unwrap(),
        port: 443,
        path: &"/".parse().unwrap(),
        configured: false,
        actor: None,
    };
    secrets.response_filter(&from, headers)
}

fn coded(secrets: &Secrets, host: &str, coding: &str) -> Filter {
    filter(secrets, host, &mut headers(&[("content-encoding", coding)])).unwrap()
}

/// One chunk for each piece, flushed as a server flushes an event, and one for the stream's end.
fn encode(coding: &str, pieces: &[&[u8]]) -> Vec<Vec<u8>> {
    #[derive(Clone, Default)]
    struct Sink(Arc<parking_lot::Mutex<Vec<u8>>>);
    impl Write for Sink {
        fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
            self.0.lock().write(bytes)
        }
        fn flush(&mut self) -> std::io::Result<()> {
            Ok(())
        }
    }
    let sink = Sink::default();
    let mut encoder: Box<dyn Write> = match coding {
        "gzip" => Box::new(flate2::write::GzEncoder::new(sink.clone(), Default::default())),
        "deflate" => Box::new(flate2::write::ZlibEncoder::new(sink.clone(), Default::default())),
        "br" => Box::new(brotli::CompressorWriter::new(sink.clone(), 4096, 1, 18)),
        "zstd" => Box::new(zstd::Encoder::new(sink.clone(), 1).unwrap().auto_finish()),
        _ => Box::new(sink.clone()),
    };
    let mut chunks = Vec::new();
    for piece in pieces {
        encoder.write_all(piece).and_then(|()| encoder.flush()).unwrap();
        chunks.push(std::mem::take(&mut *sink.0.lock()));
    }
    drop(encoder);
    chunks.push(sink.0.lock().clone());
    chunks
}

fn drain(filter: &mut Filter, into: &mut Vec<u8>) -> Result<(), Refusal> {
    while let Some(piece) = filter.pull()? {
        assert!(!piece.is_empty());
        into.extend(piece);
    }
    Ok(())
}

/// What comes out of `filter`, and how it ends.
fn run(mut filter: Filter, body: &[u8], chunk: usize) -> (Vec<u8>, Result<(), Refusal>) {
    let mut passed = Vec::new();
    let pushed = body.chunks(chunk).try_for_each(|chunk| {
        filter.push(Bytes::copy_from_slice(chunk));
        drain(&mut filter, &mut passed)
    });
    filter.finish();
    let ending = pushed.and_then(|()| drain(&mut filter, &mut passed));
    (passed, ending)
}

/// All that a receiver can decode of a stream that was cut short.
fn salvage(coding: &str, passed: Vec<u8>) -> String {
    let mut decoder = crate::base::coding::Decoder::new(Coding::named(coding).unwrap());
    decoder.push(passed.into());
    let pieces: Vec<_> = std::iter::from_fn(|| decoder.pull().unwrap()).collect();
    String::from_utf8(pieces.concat()).unwrap()
}

/// Seeded text in base64's alphabet, which does not compress.
fn noise(length: usize) -> String {
    use base64::prelude::{BASE64_STANDARD, Engine};
    let states = std::iter::successors(Some(7_u64), |state| {
        Some(state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407))
    });
    let bytes: Vec<_> = states.skip(1).map(|state| (state >> 56) as u8).take(length).collect();
    BASE64_STANDARD.encode(bytes).chars().take(length).collect()
}

/// `secret` as other programs write it.
fn disguises(secret: &str) -> Vec<String> {
    use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
    let mut all = vec![
        secret.to_owned(),
        hex::encode(secret),
        hex::encode_upper(secret),
        form_urlencoded::byte_serialize(secret.as_bytes()).collect(),
        secret.replace('/', "\\/"),
    ];
    for before in ["", "a", "ab"] {
        all.push(BASE64_STANDARD.encode(format!("{before}{secret}!")));
        all.push(BASE64_URL_SAFE_NO_PAD.encode(format!("{before}{secret}")));
    }
    all
}
