//! Floods under a memory cap, while another actor goes about its work.

use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use futures::{StreamExt, stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::routing_to;
use crate::console::sent;
use crate::harness::{Gate, Upstream};

const BUDGETS: &str = "limits = { body = '8 MiB', buffered = '64 MiB', content = '1 MiB', \
    connections_unauthenticated = 100, header_time = '3s' }";

const READS_BODIES: &str = r#"@id("small") forbid (principal, action == Action::"PUT", resource)
    when { context.args has amount && context.args.amount > 0 };"#;

/// Sends raw bytes, and returns the status that comes back, or 0 if the connection just ends.
async fn status(gate: &Gate, head: String, body: &[u8]) -> u16 {
    let mut connection = TcpStream::connect(gate.agents()).await.unwrap();
    let (mut reader, mut writer) = connection.split();
    let mut line = [0; 12];
    let write = async {
        let _ = writer.write_all(head.as_bytes()).await;
        let _ = writer.write_all(body).await;
        std::future::pending().await
    };
    let read =
        tokio::select! { read = reader.read_exact(&mut line) => read, never = write => never };
    read.map_or(0, |_| str::from_utf8(&line[9..]).unwrap().parse().unwrap())
}

#[tokio::test]
async fn floods_are_refused_within_the_memory_cap_while_others_are_served() {
    let bank = Upstream::plain("bank.test").await;
    let capped = ["prlimit", "--data=512000000", env!("CARGO_BIN_EXE_tollhouse")];
    let gate =
        routing_to(&bank).policy(READS_BODIES).config(BUDGETS).launched_by(&capped).start().await;
    let token = gate.token("flooder", "flooder-1").await;
    let head = |line: &str, token: &str, more: &str, length: usize| {
        format!(
            "{line} HTTP/1.1\r\nhost: gateway\r\nauthorization: Bearer {token}\r\n\
                 content-type: application/json\r\ncontent-length: {length}\r\n{more}\r\n"
        )
    };
    let flood = async |what: &str,
                       count,
                       at_once,
                       head: &dyn Fn(usize) -> String,
                       body: &[u8],
                       refused: &[u16]| {
        let statuses =
            stream::iter(0..count).map(|n| status(&gate, head(n), body)).buffer_unordered(at_once);
        let statuses: Vec<_> = statuses.collect().await;
        assert!(statuses.iter().all(|status| refused.contains(status)), "{what}: {statuses:?}");
        statuses
    };
    let put = |more: &'static str, length| {
        let (head, token) = (&head, &token);
        move |_| head("PUT /route/bank/flood", token, more, length)
    };
    let large = vec![b' '; 9 << 20];
    let deep = "[".repeat(1 << 20).into_bytes();
    let mut bomb = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::best());
    bomb.write_all(&large).unwrap();
    let bomb = bomb.finish().unwrap().repeat(120);

    let done = AtomicBool::new(false);
    let floods = async {
        // Closed connections count until they are reaped, so a few may meet the limit.
        let strangers = flood(
            "bad tokens",
            2000,
            50,
            &|n| head("GET /route/bank/flood", &format!("t{n}"), "", 0),
            b"",
            &[401, 429],
        )
        .await;
        assert!(strangers.iter().filter(|status| **status == 401).count() > 1800);
        flood(
            "dripped headers",
            400,
            400,
            &|_| "GET / HTTP/1.1\r\nx: ".into(),
            b"",
            &[0, 408, 429],
        )
        .await;
        flood("huge bodies", 60, 30, &put("", 1 << 40), &large, &[413, 429]).await;
        flood("deep bodies", 40, 20, &put("", deep.len()), &deep, &[403, 429]).await;
        flood(
            "bombs",
            20,
            20,
            &put("content-encoding: gzip\r\n", bomb.len()),
            &bomb,
            &[403, 413, 429],
        )
        .await;
        let holds = flood(
            "holds",
            300,
            30,
            &|n| head(&format!("DELETE /route/bank/flood/{n}"), &token, "", 0),
            b"",
            &[428, 429],
        )
        .await;
        assert_eq!(holds.iter().filter(|status| **status == 428).count(), 32);
        done.store(true, Relaxed);
    };
    let bystander = async {
        let agent = gate.direct(&gate.token("reader", "reader-1").await);
        while !done.load(Relaxed) {
            assert_eq!(sent(agent.get(gate.url("/route/bank/work"))).await, 200);
            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
        }
    };
    tokio::join!(bystander, floods);

    let seen = bank.seen();
    assert!(!seen.is_empty() && seen.iter().all(|seen| seen.target == "/work"));
    assert!(super::peak_memory(&gate) < 488);
}
