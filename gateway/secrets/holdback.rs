//! How much of a stream's end waits for more, since a secret may be starting there.
//!
//! It is decided from the stream's own bytes, and never sees a secret. Holding back only what
//! matches would tell whoever writes the stream that a guess at a secret's first bytes was right.

/// The most that is held back. The matcher finds a longer secret in steps of this length.
pub const WINDOW: usize = 4096;

/// A flags byte, and the message's length in four more.
const GRPC_HEADER: usize = 5;

/// Where a stream's messages end. Nothing before the last such place is held back.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Framing {
    /// At each line break, which serves server-sent events and NDJSON too.
    Lines,
    /// Where each length prefix says, as in gRPC, gRPC-Web and Connect.
    Grpc,
}

/// What happens to the held bytes when the source falls silent.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OnPause {
    /// The source may be waiting for an answer to them.
    Release,
    Keep,
}

pub struct Holdback {
    /// `None` for a stream that is read as lines.
    grpc: Option<GrpcPosition>,
    on_pause: OnPause,
    held: usize,
}

#[derive(Default)]
struct GrpcPosition {
    /// As much of the next message's header as has come.
    header: Vec<u8>,
    /// What the current message still lacks.
    remaining: usize,
}

/// The stream claimed to be gRPC, and is not.
struct NotGrpc;

impl Holdback {
    pub fn new(framing: Framing, on_pause: OnPause) -> Self {
        Self { grpc: (framing == Framing::Grpc).then(GrpcPosition::default), on_pause, held: 0 }
    }

    /// How many bytes at the end of the stream must wait.
    pub fn held(&self) -> usize {
        self.held
    }

    /// Takes in the next piece of the stream.
    pub fn advance(&mut self, piece: &[u8]) {
        let unfinished = match self.last_boundary(piece) {
            Some(boundary) => piece.len() - boundary,
            None => self.held + piece.len(),
        };
        self.held = unfinished.min(WINDOW);
    }

    /// Whether a pause would release something. Nobody awaits an answer to half a gRPC message.
    pub fn releases_on_pause(&self) -> bool {
        self.held > 0 && self.on_pause == OnPause::Release && self.grpc.is_none()
    }

    pub fn release(&mut self) {
        self.held = 0;
    }

    /// Starts again, on a stream of unknown framing.
    pub fn reset(&mut self) {
        *self = Self::new(Framing::Lines, self.on_pause);
    }

    /// The offset just after the last message that ends in `piece`.
    fn last_boundary(&mut self, piece: &[u8]) -> Option<usize> {
        if let Some(grpc) = &mut self.grpc {
            match grpc.last_boundary(piece) {
                Ok(boundary) => return boundary,
                Err(NotGrpc) => self.grpc = None,
            }
        }
        let start = piece.len().saturating_sub(WINDOW);
        memchr::memrchr2(b'\n', b'\r', piece.get(start..)?).map(|at| start + at + 1)
    }
}

impl GrpcPosition {
    fn last_boundary(&mut self, piece: &[u8]) -> Result<Option<usize>, NotGrpc> {
        let mut boundary = None;
        let mut offset = 0;
        while let Some(byte) = piece.get(offset) {
            if self.remaining > 0 {
                let skipped = self.remaining.min(piece.len() - offset);
                self.remaining -= skipped;
                offset += skipped;
            } else {
                self.read_header(*byte)?;
                offset += 1;
            }
            if self.remaining == 0 && self.header.is_empty() {
                boundary = Some(offset);
            }
        }
        Ok(boundary)
    }

    fn read_header(&mut self, byte: u8) -> Result<(), NotGrpc> {
        // Compressed, Connect's last message, and gRPC-Web's trailers.
        const KNOWN_FLAGS: u8 = 0x01 | 0x02 | 0x80;
        if self.header.is_empty() && byte & !KNOWN_FLAGS != 0 {
            return Err(NotGrpc);
        }
        self.header.push(byte);
        if let Some([_flags, length @ ..]) = self.header.first_chunk::<GRPC_HEADER>() {
            self.remaining = u32::from_be_bytes(*length) as usize;
            self.header.clear();
        }
        Ok(())
    }
}

pub fn is_line_break(byte: u8) -> bool {
    matches!(byte, b'\n' | b'\r')
}
