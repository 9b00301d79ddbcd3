//! A byte stream that Pingora's sessions can own while the gateway still reads and writes it.
//!
//! Pingora's HTTP/1 sessions do one thing at a time, lose bytes that they read ahead, and send a
//! head apart from its body. A [`Wire`] is shared, takes bytes back, and gathers small writes.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering};
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes, BytesMut};
use futures::FutureExt;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};

/// Writes are gathered up to this size, which is one TLS record.
const GATHERED: usize = 16 << 10;
/// The most that is read ahead at once. With less, a raw stream spends its time in system calls.
const READ_AHEAD: usize = 64 << 10;

pub trait Io: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Io for T {}

/// Clones share one stream, and must be used from one task at a time.
#[derive(Clone)]
pub struct Wire {
    shared: Arc<Mutex<Shared>>,
    id: i32,
}

struct Shared {
    io: Box<dyn Io>,
    unread: Bytes,
    unsent: BytesMut,
    corked: bool,
    stalled: bool,
}

impl Wire {
    pub fn new(io: impl Io) -> Self {
        static NEXT: AtomicI32 = AtomicI32::new(0);

        let shared = Shared {
            io: Box::new(io),
            unread: Bytes::new(),
            unsent: BytesMut::new(),
            corked: false,
            stalled: false,
        };
        Self { shared: Arc::new(Mutex::new(shared)), id: NEXT.fetch_add(1, Ordering::Relaxed) }
    }

    /// Tells it from every other wire of this process.
    pub fn number(&self) -> i32 {
        self.id
    }

    /// Puts bytes back, to be read before any others.
    pub fn unread(&self, bytes: Bytes) {
        let unread = &mut self.shared.lock().unread;
        *unread = if unread.is_empty() { bytes } else { [bytes, unread.clone()].concat().into() };
    }

    /// Keeps all that is written, flushed or not, until [`Self::send`].
    pub fn cork(&self) {
        self.shared.lock().corked = true;
    }

    pub fn queue(&self, parts: &[&[u8]]) {
        let unsent = &mut self.shared.lock().unsent;
        unsent.reserve(parts.iter().map(|part| part.len()).sum());
        parts.iter().for_each(|part| unsent.extend_from_slice(part));
    }

    /// Like [`Self::queue`], and with no copy if nothing else waits.
    pub fn queue_owned(&self, bytes: Bytes) {
        let unsent = &mut self.shared.lock().unsent;
        if unsent.is_empty() { *unsent = bytes.into() } else { unsent.extend_from_slice(&bytes) }
    }

    /// Sends what is queued. Safe to cancel.
    pub async fn send(&mut self) -> io::Result<()> {
        self.shared.lock().corked = false;
        self.flush().await
    }

    /// Whether the last write is still waiting for the peer to read.
    pub fn is_stalled(&self) -> bool {
        self.shared.lock().stalled
    }

    /// Waits for the next bytes and leaves them unread. They are empty if the stream has ended.
    pub async fn peek(&self) -> Bytes {
        poll_fn(|cx| {
            let mut shared = self.shared.lock();
            if shared.unread.is_empty() {
                ready!(shared.poll_read_ahead(cx));
            }
            Poll::Ready(shared.unread.clone())
        })
        .await
    }

    /// Whether nothing waits to be read, not even the end of the stream.
    pub fn is_quiet(&self) -> bool {
        tokio::task::unconstrained(self.peek()).now_or_never().is_none()
    }

    /// Resolves when the peer has closed its side. What it sends meanwhile stays unread.
    pub async fn closed(&self) {
        poll_fn(|cx| {
            let mut shared = self.shared.lock();
            while shared.unread.len() < GATHERED {
                if !ready!(shared.poll_read_ahead(cx)) {
                    return Poll::Ready(());
                }
            }
            Poll::Pending
        })
        .await;
    }

    /// Takes the bytes that have come, waiting for some. An idle wire holds no buffer.
    pub async fn receive(&self) -> Bytes {
        self.peek().await;
        std::mem::take(&mut self.shared.lock().unread)
    }
}

impl Shared {
    /// Gives false at the end of the stream.
    fn poll_read_ahead(&mut self, cx: &mut Context) -> Poll<bool> {
        let mut space = [std::mem::MaybeUninit::uninit(); READ_AHEAD];
        let mut buffer = ReadBuf::uninit(&mut space);
        let read = ready!(Pin::new(&mut self.io).poll_read(cx, &mut buffer));
        self.unread = [&self.unread, buffer.filled()].concat().into();
        Poll::Ready(read.is_ok() && !buffer.filled().is_empty())
    }

    fn poll_drain(&mut self, cx: &mut Context) -> Poll<io::Result<()>> {
        while !self.unsent.is_empty() {
            match ready!(Pin::new(&mut self.io).poll_write(cx, &self.unsent))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => self.unsent.advance(written),
            }
        }
        self.unsent = BytesMut::new();
        Poll::Ready(Ok(()))
    }
}

impl AsyncRead for Wire {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context, to: &mut ReadBuf) -> Poll<io::Result<()>> {
        let mut shared = self.shared.lock();
        if !shared.unread.is_empty() {
            let count = shared.unread.len().min(to.remaining());
            to.put_slice(&shared.unread.split_to(count));
            return Poll::Ready(Ok(()));
        }
        Poll::Ready(match ready!(Pin::new(&mut shared.io).poll_read(cx, to)) {
            // Many peers end TLS without saying so. HTTP's own framing shows a body cut short.
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(()),
            read => read,
        })
    }
}

impl AsyncWrite for Wire {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let mut shared = self.shared.lock();
        if shared.corked || shared.unsent.len() + bytes.len() <= GATHERED {
            shared.unsent.extend_from_slice(bytes);
            return Poll::Ready(Ok(bytes.len()));
        }
        shared.stalled = true;
        ready!(shared.poll_drain(cx))?;
        Pin::new(&mut shared.io).poll_write(cx, bytes)
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        let mut shared = self.shared.lock();
        if !shared.corked {
            shared.stalled = true;
            ready!(shared.poll_drain(cx))?;
            ready!(Pin::new(&mut shared.io).poll_flush(cx))?;
            shared.stalled = false;
        }
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        let mut shared = self.shared.lock();
        ready!(shared.poll_drain(cx))?;
        Pin::new(&mut shared.io).poll_shutdown(cx)
    }
}

impl std::fmt::Debug for Wire {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "wire {}", self.id)
    }
}
