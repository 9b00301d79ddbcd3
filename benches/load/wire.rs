//! Just enough HTTP/1.1.

use bytes::{Buf, Bytes, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::Result;

pub trait Io: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Io for T {}

pub struct Wire {
    pub stream: Box<dyn Io>,
    unread: BytesMut,
}

/// A message, with the start of its body and the length of all of it.
pub struct Message {
    pub line: Bytes,
    pub body: Vec<u8>,
    pub length: u64,
    pub closes: bool,
}

impl Wire {
    pub fn new(stream: impl Io + 'static) -> Self {
        Self { stream: Box::new(stream), unread: BytesMut::new() }
    }

    pub async fn send(&mut self, bytes: &[u8]) -> Result<()> {
        self.stream.write_all(bytes).await?;
        Ok(self.stream.flush().await?)
    }

    pub async fn receive(&mut self) -> Result<Message> {
        let line = self.line().await?;
        let mut message = Message { line, body: Vec::new(), length: 0, closes: false };
        let (mut length, mut chunked) = (0, false);
        while let Some((name, value)) = str::from_utf8(&self.line().await?)?.split_once(':') {
            let is = |wanted: &str| name.eq_ignore_ascii_case(wanted);
            if is("content-length") {
                length = value.trim().parse()?;
            }
            chunked |= is("transfer-encoding");
            message.closes |= is("connection") && value.trim() == "close";
        }
        self.body(&mut message, length).await?;
        while chunked {
            let length = usize::from_str_radix(str::from_utf8(&self.line().await?)?, 16)?;
            self.body(&mut message, length).await?;
            self.line().await?;
            chunked = length > 0;
        }
        Ok(message)
    }

    async fn line(&mut self) -> Result<Bytes> {
        loop {
            if let Some(end) = memchr::memchr(b'\n', &self.unread) {
                return Ok(self.unread.split_to(end + 1).freeze().slice(..end.saturating_sub(1)));
            }
            self.fill(2048).await?;
        }
    }

    async fn body(&mut self, message: &mut Message, mut left: usize) -> Result<()> {
        while left > 0 {
            if self.unread.is_empty() {
                self.fill(left.clamp(2048, 256 << 10)).await?;
            }
            let taken = left.min(self.unread.len());
            if message.body.len() < 8192 {
                message.body.extend_from_slice(self.unread.get(..taken).unwrap_or_default());
            }
            self.unread.advance(taken);
            message.length += taken as u64;
            left -= taken;
        }
        Ok(())
    }

    async fn fill(&mut self, room: usize) -> Result<()> {
        self.unread.reserve(room);
        match self.stream.read_buf(&mut self.unread).await? {
            0 => Err("the connection closed".into()),
            _ => Ok(()),
        }
    }
}
