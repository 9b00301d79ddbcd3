//! Writing a body, in either direction and either protocol, while its session goes on reading.

use std::collections::VecDeque;
use std::future::{pending, poll_fn};
use std::time::Duration;

use bytes::Bytes;
use h2::SendStream;
use http::HeaderMap;

use super::wire::Wire;

/// Past this many queued bytes, the writer waits for the reader.
const FULL: usize = 64 << 10;

pub struct BodyWriter {
    to: Stream,
    queued: usize,
}

enum Stream {
    H1 {
        wire: Wire,
        chunked: bool,
    },
    H2 {
        stream: SendStream<Bytes>,
        queue: VecDeque<Bytes>,
        end: Option<End>,
    },
    /// The head ended the message, or the reader has gone.
    Closed,
}

enum End {
    Plain,
    Trailers(HeaderMap),
}

/// The reader has gone.
pub struct Gone;

impl BodyWriter {
    pub fn h1(wire: Wire) -> Self {
        Self { to: Stream::H1 { wire, chunked: false }, queued: 0 }
    }

    pub fn h1_chunked(wire: Wire) -> Self {
        Self { to: Stream::H1 { wire, chunked: true }, queued: 0 }
    }

    pub fn h2(stream: SendStream<Bytes>) -> Self {
        Self { to: Stream::H2 { stream, queue: VecDeque::new(), end: None }, queued: 0 }
    }

    pub fn closed() -> Self {
        Self { to: Stream::Closed, queued: 0 }
    }

    pub fn push(&mut self, chunk: Bytes) {
        self.queued += chunk.len();
        match &mut self.to {
            _ if chunk.is_empty() => {}
            Stream::H1 { wire, chunked: true } => {
                wire.queue(&[format!("{:x}\r\n", chunk.len()).as_bytes(), &chunk, b"\r\n"]);
            }
            Stream::H1 { wire, chunked: false } => wire.queue_owned(chunk),
            Stream::H2 { queue, .. } => queue.push_back(chunk),
            Stream::Closed => {}
        }
    }

    pub fn is_full(&self) -> bool {
        self.queued >= FULL
    }

    /// Queues the end of the body.
    pub fn end(&mut self, trailers: Option<HeaderMap>) {
        match &mut self.to {
            Stream::H1 { wire, chunked: true } => {
                wire.queue(&[b"0\r\n"]);
                for (name, value) in trailers.iter().flatten() {
                    wire.queue(&[name.as_ref(), b": ", value.as_bytes(), b"\r\n"]);
                }
                wire.queue(&[b"\r\n"]);
            }
            Stream::H2 { end, .. } => *end = Some(trailers.map_or(End::Plain, End::Trailers)),
            Stream::H1 { chunked: false, .. } | Stream::Closed => {}
        }
    }

    /// Sends what is queued. Safe to cancel.
    pub async fn flush(&mut self) -> Result<(), Gone> {
        match &mut self.to {
            Stream::H1 { wire, .. } => wire.send().await.map_err(|_| Gone)?,
            Stream::H2 { stream, queue, end } => flush_h2(stream, queue, end).await?,
            Stream::Closed => {}
        }
        self.queued = 0;
        Ok(())
    }

    /// The same, taking a reader that stalls for `limit` to have gone.
    pub async fn flush_within(&mut self, limit: Duration) -> Result<(), Gone> {
        tokio::time::timeout(limit, self.flush()).await.unwrap_or(Err(Gone))
    }

    /// Resolves if the reader cancels an HTTP/2 stream.
    pub async fn cancelled(&mut self) -> Gone {
        match &mut self.to {
            Stream::H2 { stream, .. } => drop(poll_fn(|cx| stream.poll_reset(cx)).await),
            _ => pending().await,
        }
        Gone
    }

    /// Breaks off an HTTP/2 stream. An HTTP/1 body is broken off by closing its connection.
    pub fn abort(&mut self) {
        if let Stream::H2 { stream, .. } = &mut self.to {
            stream.send_reset(h2::Reason::INTERNAL_ERROR);
        }
    }
}

async fn flush_h2(
    stream: &mut SendStream<Bytes>,
    queue: &mut VecDeque<Bytes>,
    end: &mut Option<End>,
) -> Result<(), Gone> {
    loop {
        let is_last = queue.len() == 1;
        let Some(chunk) = queue.front_mut() else { break };
        stream.reserve_capacity(chunk.len());
        while stream.capacity() == 0 {
            poll_fn(|cx| stream.poll_capacity(cx)).await.ok_or(Gone)?.map_err(|_| Gone)?;
        }
        let part = chunk.split_to(stream.capacity().min(chunk.len()));
        let mut ends = false;
        if chunk.is_empty() {
            queue.pop_front();
            ends = end.take_if(|end| is_last && matches!(end, End::Plain)).is_some();
        }
        stream.send_data(part, ends).map_err(|_| Gone)?;
    }
    match end.take() {
        Some(End::Plain) => stream.send_data(Bytes::new(), true).map_err(|_| Gone),
        Some(End::Trailers(trailers)) => stream.send_trailers(trailers).map_err(|_| Gone),
        None => Ok(()),
    }
}
