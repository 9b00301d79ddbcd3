//! One server, plain and over TLS: an MCP endpoint, an event stream and a large download.

use std::path::Path;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

use crate::Result;
use crate::wire::Wire;

const BULK_MIB: usize = 256;
const EVENTS: usize = 20;

/// Writes its root certificate to `folder`, and prints its plain and TLS ports.
pub async fn serve(folder: &Path) -> Result<()> {
    let mut root = rcgen::CertificateParams::default();
    root.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    root.distinguished_name.push(rcgen::DnType::CommonName, "Benchmark upstream");
    let key = || rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256);
    let (root, key) = (rcgen::CertifiedIssuer::self_signed(root, key()?)?, key()?);
    let leaf = rcgen::CertificateParams::new(["localhost".to_owned()])?.signed_by(&key, &root)?;
    std::fs::write(folder.join("upstream.pem"), root.pem())?;
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let tls = rustls::ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?;
    let tls = TlsAcceptor::from(Arc::new(
        tls.with_no_client_auth().with_single_cert(vec![leaf.into()], key.into())?,
    ));

    let (plain, secure) =
        (TcpListener::bind("127.0.0.1:0").await?, TcpListener::bind("127.0.0.1:0").await?);
    println!("{} {}", plain.local_addr()?.port(), secure.local_addr()?.port());
    loop {
        let ((stream, _), tls) = tokio::select! {
            accepted = plain.accept() => (accepted?, None),
            accepted = secure.accept() => (accepted?, Some(tls.clone())),
        };
        stream.set_nodelay(true)?;
        tokio::spawn(async move {
            match tls {
                Some(tls) => converse(Wire::new(tls.accept(stream).await?)).await,
                None => converse(Wire::new(stream)).await,
            }
        });
    }
}

async fn converse(mut wire: Wire) -> Result<()> {
    let head = |kind: &str, framing: &str| {
        format!("HTTP/1.1 200 OK\r\ncontent-type: {kind}\r\n{framing}\r\n\r\n")
    };
    loop {
        let request = wire.receive().await?;
        if request.line.ends_with(b"/bulk HTTP/1.1") {
            let length = format!("content-length: {}", BULK_MIB << 20);
            wire.send(head("application/octet-stream", &length).as_bytes()).await?;
            let block: Vec<u8> =
                (0..1 << 20).map(|n: u32| (n.wrapping_mul(2_654_435_761) >> 24) as u8).collect();
            for _ in 0..BULK_MIB {
                wire.send(&block).await?;
            }
        } else if [&b"/events HTTP/1.1"[..], b"/messages HTTP/1.1"]
            .iter()
            .any(|it| request.line.ends_with(it))
        {
            wire.send(head("text/event-stream", "transfer-encoding: chunked").as_bytes()).await?;
            for n in 1..=EVENTS {
                let event = format!("data: {{\"text\":\"event {n}\"}}\n\n");
                wire.send(format!("{:x}\r\n{event}\r\n", event.len()).as_bytes()).await?;
            }
            wire.send(b"0\r\n\r\n").await?;
        } else if let Some(reply) = answer(&request.line, &request.body) {
            let length = format!("content-length: {}", reply.len());
            wire.send((head("application/json", &length) + &reply).as_bytes()).await?;
        } else {
            let status =
                if request.line.starts_with(b"POST") { "202 Accepted" } else { "405 Not Allowed" };
            wire.send(format!("HTTP/1.1 {status}\r\ncontent-length: 0\r\n\r\n").as_bytes()).await?;
        }
    }
}

/// A list of a hundred tools, of about the size that popular servers' have.
fn many_tools() -> String {
    let text = |what: &str| serde_json::json!({"type": "string", "description": format!("The {what}, as the list of orders shows it.")});
    let tool = |number: usize| {
        serde_json::json!({
            "name": if number == 0 { "find_order".into() } else { format!("find_order_{number}") },
            "description": format!("Finds orders of kind {number}. ").repeat(8),
            "annotations": {"readOnlyHint": true},
            "inputSchema": {
                "type": "object",
                "properties": {"order": text("order"), "customer": text("customer"), "state": text("state"), "limit": {"type": "integer"}},
                "required": ["order"],
            },
        })
    };
    format!(r#""result":{}"#, serde_json::json!({"tools": Vec::from_iter((0..100).map(tool))}))
}

fn answer(line: &[u8], request: &[u8]) -> Option<String> {
    #[derive(Deserialize)]
    struct Request<'a> {
        #[serde(borrow)]
        id: &'a RawValue,
        method: &'a str,
    }
    // Only the start of a large request is kept, and its parameters come last.
    let start =
        || Some([request.get(..memchr::memmem::find(request, br#","params""#)?)?, b"}"].concat());
    let start = (request.len() >= 8192).then(start).flatten();
    let Request { id, method } =
        serde_json::from_slice(start.as_deref().unwrap_or(request)).ok()?;
    static MANY: std::sync::LazyLock<String> = std::sync::LazyLock::new(many_tools);
    let outcome = match method {
        "tools/list" if line.starts_with(b"POST /many/") => &MANY,
        "tools/call" => r#""result":{"content":[{"type":"text","text":"Order 123 has shipped."}]}"#,
        "initialize" => {
            r#""result":{"protocolVersion":"2025-11-25","capabilities":{"tools":{}},"serverInfo":{"name":"orders","version":"1"}}"#
        }
        "tools/list" => {
            r#""result":{"tools":[{"name":"find_order","annotations":{"readOnlyHint":true},"inputSchema":{"type":"object","properties":{"order":{"type":"string"},"limit":{"type":"integer"}}}}]}"#
        }
        _ => r#""error":{"code":-32601,"message":"Method not found"}"#,
    };
    Some(format!(r#"{{"jsonrpc":"2.0","id":{id},{outcome}}}"#))
}
