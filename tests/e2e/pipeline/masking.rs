//! How much of a stream is held back says nothing about a secret.
//!
//! Each test sends two streams that end in a guess at the secret's start, one right and one wrong.
//! While the sender waits, the same number of bytes must have come through on both.

use std::io;
use std::sync::Arc;

use axum::body::Bytes;
use futures::{Stream, StreamExt};
use parking_lot::Mutex;
use tokio::io::AsyncRead;
use tokio::sync::mpsc;
use tokio_rustls::TlsAcceptor;
use tokio_util::io::ReaderStream;
use tokio_util::task::AbortOnDropHandle;

use super::scene::permitting;
use super::{Door, test_doors};
use crate::egress::raw::{Raw, RawServer};
use crate::harness::{Gate, Upstream, eventually, server_tls};

const SECRET: &str = "key-7Qm2V.9pL4sT8wZ1nB6cR3";
const RIGHT: &str = "key-7Qm2V.";
const WRONG: &str = "key-7Qm2W.";

/// `api.test` is sent the credential, and `other.test` is not.
const HOSTS: [&str; 2] = ["api.test", "other.test"];

const REPLY_HEAD: &str = "HTTP/1.1 200 OK\r\nContent-Type: text/plain\r\nConnection: close\r\n\
                          Transfer-Encoding: chunked\r\n\r\n";

struct Guessing {
    gate: Gate,
    token: String,
    server: RawServer,
    /// Answers the calls by which a test lets the gateway catch up.
    echo: Upstream,
}

/// The bytes that have come out of one stream so far.
struct Arrived {
    bytes: Arc<Mutex<Vec<u8>>>,
    _reader: AbortOnDropHandle<()>,
}

impl Arrived {
    fn from_stream<E>(stream: impl Stream<Item = Result<Bytes, E>> + Send + 'static) -> Self {
        let bytes = Arc::new(Mutex::new(Vec::new()));
        let filled = bytes.clone();
        let reader = tokio::spawn(stream.for_each(move |piece| {
            filled.lock().extend(piece.unwrap_or_default());
            std::future::ready(())
        }));
        Self { bytes, _reader: AbortOnDropHandle::new(reader) }
    }

    fn from_reader(reader: impl AsyncRead + Send + 'static) -> Self {
        Self::from_stream(ReaderStream::new(reader))
    }

    fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes.lock()).into_owned()
    }

    /// How much of the filler and the guess came, leaving out the framing around it.
    fn count(&self) -> usize {
        let text = self.text();
        let last_line = text.rsplit_once("~\n").map_or("", |(_, rest)| rest);
        let guess = (0..=RIGHT.len()).rev().find(|length| {
            [RIGHT, WRONG].iter().any(|guess| last_line.contains(guess.split_at(*length).0))
        });
        text.matches('~').count() + guess.unwrap_or_default()
    }

    async fn begins(self) -> Self {
        eventually("the stream to begin", async || (self.count() > 0).then_some(())).await;
        self
    }
}

/// What comes before a guess. It is longer than anything that may be held back.
fn filler() -> String {
    format!("{}\n", "~".repeat(63)).repeat(128)
}

fn chunk(data: &str) -> String {
    format!("{:x}\r\n{data}\r\n", data.len())
}

impl Guessing {
    async fn start() -> Self {
        let server = RawServer::new().await;
        let echo = Upstream::plain("echo.test").await;
        let mut setup = permitting().upstream(&echo).env("KEY", SECRET);
        for host in HOSTS {
            let route = format!("route.{}.url = 'https://{host}'", host.replace('.', "-"));
            setup = setup.host(host, server.address()).config(&route);
        }
        let credential = "[[credential]]\nhost = 'api.test'\nvalue = 'Bearer ${KEY}'";
        let gate = setup.config(credential).start().await;
        let token = gate.token("coder", "coder-1").await;
        Self { gate, token, server, echo }
    }

    fn request(&self, door: Door, method: http::Method, host: &str) -> reqwest::RequestBuilder {
        let proxied = self.gate.proxied(&self.token);
        let client = match door {
            Door::ProxyHttp1 => proxied.http1_only(),
            Door::ProxyHttp2 => proxied.http2_prior_knowledge(),
            _ => {
                let route = self.gate.url(&format!("/route/{}/", host.replace('.', "-")));
                return self.gate.direct(&self.token).request(method, route);
            }
        };
        client.build().unwrap().request(method, format!("https://{host}/"))
    }

    /// The server's end of the next connection, after the head of its request.
    async fn accept(&self, host: &str) -> Raw {
        let mut tls = server_tls(host);
        tls.alpn_protocols = vec![b"http/1.1".to_vec()];
        let secured = TlsAcceptor::from(Arc::new(tls)).accept(self.server.accept().await.0);
        let mut server = Raw::new(secured.await.unwrap());
        let has_credential = server.read().await.head.contains(&SECRET.to_lowercase());
        assert_eq!(has_credential, host == "api.test");
        server
    }

    /// The server's end of a reply, and what the agent has of it, once its filler has begun to arrive.
    async fn reply(&self, door: Door, host: &str) -> (Raw, Arrived) {
        let serve = async {
            let mut server = self.accept(host).await;
            server.send(REPLY_HEAD.to_owned() + &chunk(&filler())).await;
            server
        };
        let request = self.request(door, http::Method::GET, host).send();
        let (response, server) = tokio::join!(request, serve);
        (server, Arrived::from_stream(response.unwrap().bytes_stream()).begins().await)
    }

    /// Both ends of an open WebSocket: the agent's, then the server's.
    async fn websocket(&self, host: &str) -> (Raw, Raw) {
        let upgrade = "Connection: upgrade\r\nUpgrade: websocket\r\n\r\n";
        let mut agent = Raw::inside(&self.gate, host, &self.token, "http/1.1").await;
        agent.send(format!("GET / HTTP/1.1\r\nHost: {host}\r\n{upgrade}")).await;
        let mut server = self.accept(host).await;
        server.send(format!("HTTP/1.1 101 Switching Protocols\r\n{upgrade}")).await;
        agent.read().await.is(101);
        (agent, server)
    }

    /// What was sent before these calls has been dealt with by the time that they are done.
    async fn let_gateway_catch_up(&self) {
        let client = self.gate.proxied(&self.token).build().unwrap();
        for _ in 0..10 {
            assert_eq!(client.get(self.echo.url("/")).send().await.unwrap().status(), 200);
        }
    }

    /// `streams` are the right guess and the wrong one.
    async fn assert_alike(&self, host: &str, streams: &[Arrived]) {
        self.let_gateway_catch_up().await;
        // A pause may have released the earlier guess, and not yet the later one.
        let alike = async || (streams[0].count() == streams[1].count()).then_some(());
        eventually(&format!("both guesses to be treated alike, on {host}"), alike).await;
    }
}

async fn a_reply_is_held_back_alike(door: Door) {
    let scene = Guessing::start().await;
    for host in HOSTS {
        let mut servers = Vec::new();
        let mut replies = Vec::new();
        for guess in [RIGHT, WRONG] {
            let (mut server, reply) = scene.reply(door, host).await;
            server.send(chunk(guess)).await;
            replies.push(reply);
            servers.push(server);
        }
        scene.assert_alike(host, &replies).await;
    }
}
test_doors!(a_reply_is_held_back_alike: ProxyHttp1, ProxyHttp2, Route);

async fn a_secret_in_two_pieces_is_still_masked(door: Door) {
    let scene = Guessing::start().await;
    for host in HOSTS {
        let (mut server, reply) = scene.reply(door, host).await;
        server.send(chunk(RIGHT)).await;
        scene.let_gateway_catch_up().await;
        server
            .send(chunk(&format!("{} end", SECRET.strip_prefix(RIGHT).unwrap())) + &chunk(""))
            .await;
        let has_ended = |text: &String| text.ends_with(" end");
        let text = eventually("the end", async || Some(reply.text()).filter(has_ended)).await;
        // A pause releases the start only from a host that is sent no credential.
        let hidden = if host == "api.test" { SECRET.len() } else { SECRET.len() - RIGHT.len() };
        assert!(text.ends_with(&format!("{} end", "*".repeat(hidden))), "{host}: {text}");
    }
}
test_doors!(a_secret_in_two_pieces_is_still_masked: ProxyHttp1, ProxyHttp2, Route);

async fn an_upload_is_held_back_alike(door: Door) {
    let scene = Guessing::start().await;
    for host in HOSTS {
        let mut open_calls = Vec::new();
        let mut uploads = Vec::new();
        for guess in [RIGHT, WRONG] {
            let (feed, mut pieces) = mpsc::channel::<io::Result<Bytes>>(2);
            let body = futures::stream::poll_fn(move |context| pieces.poll_recv(context));
            let request = scene.request(door, http::Method::POST, host);
            let call = tokio::spawn(request.body(reqwest::Body::wrap_stream(body)).send());
            // A long binary start makes the gateway decide, and stream the rest.
            feed.send(Ok(vec![0; 128 << 10].into())).await.unwrap();
            let upload = Arrived::from_reader(scene.accept(host).await.0);
            feed.send(Ok(filler().into())).await.unwrap();
            uploads.push(upload.begins().await);
            feed.send(Ok(guess.into())).await.unwrap();
            open_calls.push((feed, AbortOnDropHandle::new(call)));
        }
        scene.assert_alike(host, &uploads).await;
    }
}
test_doors!(an_upload_is_held_back_alike: ProxyHttp1, ProxyHttp2, Route);

/// The start of a text frame, with room for a guess after `payload`. A client's frame has a mask key.
fn unfinished_frame(payload: &str, mask_key: Option<[u8; 4]>) -> Vec<u8> {
    let length = u16::try_from(payload.len() + 100).unwrap();
    let mut frame = vec![0x81, if mask_key.is_some() { 0xfe } else { 0x7e }];
    frame.extend(length.to_be_bytes());
    frame.extend(mask_key.into_iter().flatten());
    frame.extend(payload.bytes());
    frame
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_servers_frame_is_held_back_alike() {
    let scene = Guessing::start().await;
    for host in HOSTS {
        let mut servers = Vec::new();
        let mut frames = Vec::new();
        for guess in [RIGHT, WRONG] {
            let (agent, mut server) = scene.websocket(host).await;
            server.send(unfinished_frame(&filler(), None)).await;
            frames.push(Arrived::from_reader(agent.0).begins().await);
            server.send(guess).await;
            servers.push(server);
        }
        scene.assert_alike(host, &frames).await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn an_agents_frame_is_held_back_alike() {
    let scene = Guessing::start().await;
    for host in HOSTS {
        let mut agents = Vec::new();
        let mut frames = Vec::new();
        for guess in [RIGHT, WRONG] {
            let (mut agent, server) = scene.websocket(host).await;
            // A key of zeros leaves the payload as it is.
            agent.send(unfinished_frame(&filler(), Some([0; 4]))).await;
            frames.push(Arrived::from_reader(server.0).begins().await);
            agent.send(guess).await;
            agents.push(agent);
        }
        scene.assert_alike(host, &frames).await;
    }
}
