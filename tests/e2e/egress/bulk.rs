//! Bodies far larger than memory would allow, made as they are sent.

use std::convert::Infallible;
use std::sync::LazyLock;
use std::time::Duration;

use aws_lc_rs::digest::{Context, SHA256};
use axum::Router;
use axum::body::{Body, Bytes};
use axum::routing::get;
use futures::{Stream, StreamExt};
use http::Version;
use tokio::sync::watch;

use super::{h1_server, h2_server, open_gate};
use crate::harness::Gate;

const BLOCK: usize = 1_000_000;

/// Blocks of noise, each unlike the others. The hash of all comes through `hashed`.
fn noise(
    blocks: u32,
    hashed: watch::Sender<String>,
) -> impl Stream<Item = Result<Bytes, Infallible>> {
    static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let step =
            |state: &u64| Some(state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1));
        std::iter::successors(Some(1), step).map(|state| (state >> 56) as u8).take(BLOCK).collect()
    });
    let mut hash = Context::new(&SHA256);
    futures::stream::iter(1..=blocks).map(move |number| {
        let block = [&number.to_be_bytes(), &NOISE[4..]].concat();
        hash.update(&block);
        if number == blocks {
            hashed.send_replace(hex::encode(hash.clone().finish()));
        }
        Ok(block.into())
    })
}

async fn hash_of<E: std::fmt::Debug>(body: impl Stream<Item = Result<Bytes, E>>) -> String {
    let fold = async |mut hash: Context, chunk: Result<Bytes, E>| {
        hash.update(&chunk.unwrap());
        hash
    };
    hex::encode(body.fold(Context::new(&SHA256), fold).await.finish())
}

/// A figure of the process's status, in kB.
fn memory(gate: &Gate, figure: &str) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", gate.pid())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(figure)).unwrap();
    line.split_whitespace().next().unwrap().parse().unwrap()
}

/// Downloads this many blocks and uploads half as many, with one version of HTTP on both sides.
async fn transfer(blocks: u32, version: Version) {
    let (hashed, sent) = watch::channel(String::new());
    let served = hashed.clone();
    let download = async move || Body::from_stream(noise(blocks, served));
    let upload = async |body: Body| hash_of(body.into_data_stream()).await;
    let app = Router::new().route("/", get(download).put(upload)).fallback("warm");
    let is_h2 = version == Version::HTTP_2;
    let api =
        if is_h2 { h2_server("api.test", app).await } else { h1_server("api.test", app).await };
    let gate = open_gate(&api).await;
    let agent =
        gate.proxied(&gate.token("coder", "coder-1").await).timeout(Duration::from_mins(30));
    let agent = if is_h2 { agent } else { agent.http1_only() }.build().unwrap();
    assert_eq!(agent.get(api.url("/warm")).send().await.unwrap().version(), version);
    let before = memory(&gate, "VmRSS:");

    let received = hash_of(agent.get(api.url("/")).send().await.unwrap().bytes_stream()).await;
    assert_eq!(received, *sent.borrow());
    let upload = agent.put(api.url("/")).header("content-type", "application/octet-stream");
    let answer = upload.body(reqwest::Body::wrap_stream(noise(blocks / 2, hashed))).send().await;
    assert_eq!(answer.unwrap().text().await.unwrap(), *sent.borrow());

    let grown = memory(&gate, "VmHWM:") - before;
    println!("over {version:?} the gateway grew by {grown} kB");
    assert!(grown * 1024 < 50_000_000, "the gateway grew by {grown} kB");
    assert_eq!(gate.outcomes(3).await[1]["bytes"], u64::from(blocks) * BLOCK as u64);
}

#[tokio::test]
async fn gigabytes_pass_both_ways_in_little_memory() {
    transfer(2_000, Version::HTTP_11).await;
}

#[tokio::test]
async fn so_do_large_bodies_over_http2() {
    transfer(200, Version::HTTP_2).await;
}
