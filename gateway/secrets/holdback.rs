//! How much of a stream's end waits for more, since a secret may be starting there.
//!
//! It is decided from the stream's own bytes, and never sees a secret. Holding back only what
//! matches would tell whoever writes the stream that a guess at a secret's first bytes was right.

/// The most that is held back. The matcher finds a longer secret in steps of this length.
pub const WINDOW: usize = 4096;

/// A flags byte, and the message's length in four more.
const GRPC_HEADER: usize = 5;

/// The length at which MIME and the `base64` command break a line.
pub const BASE64_LINE: usize = 76;

/// Where a stream's messages end. Nothing before the last such place is held back.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Framing {
    /// At each line break, which serves server-sent events and NDJSON too.
    Lines,
    /// Where each length prefix says, as in gRPC, gRPC-Web and Connect.
    Grpc,
}

/// What happens to held bytes when the rest of their line is slow to come.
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
    /// How many bytes have come since [`Self::start_waiting`].
    recent: usize,
    /// How many characters of base64 the stream so far ends in.
    base64_run: usize,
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
        let grpc = (framing == Framing::Grpc).then(GrpcPosition::default);
        Self { grpc, on_pause, held: 0, recent: 0, base64_run: 0 }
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
        self.recent = self.recent.saturating_add(piece.len());
        self.base64_run = base64_run(self.base64_run, piece);
    }

    /// Whether a pause would release something. Nobody awaits an answer to half a gRPC message.
    pub fn releases_on_pause(&self) -> bool {
        self.held > 0 && self.on_pause == OnPause::Release && self.grpc.is_none()
    }

    /// Marks what is held now as what the next pause may release.
    pub fn start_waiting(&mut self) {
        self.recent = 0;
    }

    /// Releases what has waited since then, and says whether there was any.
    pub fn release_waited(&mut self) -> bool {
        let before = self.held;
        self.held = before.min(self.recent);
        self.held < before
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
        line_ends(self.base64_run, piece, start).next_back()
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

/// The offsets just after the line breaks of `text`, from `start` on. A break that may only wrap
/// base64 is left out, since a secret could go on after it.
pub fn line_ends(
    earlier_run: usize,
    text: &[u8],
    start: usize,
) -> impl DoubleEndedIterator<Item = usize> {
    let breaks = memchr::memchr2_iter(b'\n', b'\r', text.get(start..).unwrap_or_default());
    let ends_a_line = move |at: &usize| {
        base64_run(earlier_run, text.get(..*at).unwrap_or_default()) < BASE64_LINE
    };
    breaks.map(move |at| start + at).filter(ends_a_line).map(|at| at + 1)
}

/// How many characters of base64 end `text`, but for a last carriage return, up to a full line.
fn base64_run(earlier_run: usize, text: &[u8]) -> usize {
    let text = text.strip_suffix(b"\r").unwrap_or(text);
    let run = text.iter().rev().take(BASE64_LINE).take_while(|byte| is_base64(**byte)).count();
    if run == text.len() { (earlier_run + run).min(BASE64_LINE) } else { run }
}

pub fn is_base64(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'+' | b'/')
}
