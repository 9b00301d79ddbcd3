//! Takes the data out of S3's `aws-chunked` framing, piece by piece and without copying.

use bytes::{Buf, Bytes};

use super::coding::Damaged;

/// A size with its signature, or a trailer, is far shorter.
const MAX_LINE: usize = 1024;

#[derive(Default)]
pub(super) struct Chunks {
    /// What is still to come of the current chunk.
    left: u64,
    line: Vec<u8>,
    /// The chunk of no bytes has come. The trailers after it are given as they stand.
    has_ended: bool,
}

impl Chunks {
    /// The next piece, or `None` once `input` is used up.
    pub fn pull(&mut self, input: &mut Bytes) -> Result<Option<Bytes>, Damaged> {
        while self.left == 0 && !self.has_ended && !input.is_empty() {
            let end = memchr::memchr(b'\n', input).map_or(input.len(), |at| at + 1);
            if self.line.len() + end > MAX_LINE {
                return Err(Damaged);
            }
            self.line.extend(input.iter().take(end));
            input.advance(end);
            if self.line.ends_with(b"\n") {
                self.read_size()?;
            }
        }
        let length =
            if self.has_ended { input.len() } else { self.left.min(input.len() as u64) as usize };
        self.left = self.left.saturating_sub(length as u64);
        Ok((length > 0).then(|| input.split_to(length)))
    }

    fn read_size(&mut self) -> Result<(), Damaged> {
        let line = std::mem::take(&mut self.line);
        // This is the line break after a chunk's data.
        if line == b"\r\n" {
            return Ok(());
        }
        let Ok(httparse::Status::Complete((_, size))) = httparse::parse_chunk_size(&line) else {
            return Err(Damaged);
        };
        (self.left, self.has_ended) = (size, size == 0);
        Ok(())
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended
    }
}
