//! Undoes a `Content-Encoding`: piece by piece in bounded memory, or for a whole body.

use brotli_decompressor::{BrotliDecompressStream, BrotliResult, BrotliState, StandardAlloc};
use bytes::{Buf, Bytes};
use flate2::{Decompress, FlushDecompress, Status};
use http::HeaderMap;
use http::header::CONTENT_ENCODING;
use zstd::stream::raw::{self, DParameter, Operation};

use super::aws_chunked::Chunks;

const PIECE: usize = 32 << 10;

/// Far more than any real encoder writes without output.
const MAX_INPUT_WITHOUT_OUTPUT: u64 = 1 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Coding {
    Identity,
    Gzip,
    Deflate,
    Brotli,
    Zstd,
    /// Only of requests. S3 may name it for a reply that does not have it.
    AwsChunked,
}

/// All that a message's `Content-Encoding` headers say.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Encoding {
    Plain(Coding),
    /// Only S3 undoes this framing, so such a body is scanned but not parsed.
    AwsChunked,
    /// An unknown coding, or one on top of another.
    Unsupported,
}

/// As much of a body as could be decoded.
#[derive(Debug)]
pub struct Decoded {
    pub bytes: Bytes,
    pub fault: Option<Fault>,
}

/// Why decoded bytes are not the body that every server would read. It completes "the body …".
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    #[error("has a Content-Encoding other than one of gzip, deflate, br and zstd")]
    Unsupported,
    #[error("is aws-chunked, a Content-Encoding other than one of gzip, deflate, br and zstd")]
    AwsChunked,
    #[error("does not fit its Content-Encoding")]
    Damaged,
    #[error("does not fit its Content-Encoding: it ends too soon")]
    Unfinished,
    /// Servers disagree on whether it belongs to the body.
    #[error("does not fit its Content-Encoding: it has a second compressed stream")]
    SecondStream,
    #[error("is over {0} bytes once decoded (limits.body)")]
    TooLong(usize),
}

/// The bytes are not in the coding that they claim, or are cut short.
#[derive(Debug, PartialEq, Eq)]
pub struct Damaged;

pub struct Decoder {
    coding: Coding,
    /// `None` before, between and after the frames of the stream.
    frame: Option<Frame>,
    frames_begun: u64,
    chunks: Chunks,
    input: Bytes,
    buffer: Vec<u8>,
    /// The last piece filled the buffer, so more may be waiting inside the frame.
    output_pending: bool,
    consumed: u64,
    accounted: u64,
}

enum Frame {
    Flate(Decompress),
    Brotli(Box<BrotliState<StandardAlloc, StandardAlloc, StandardAlloc>>),
    Zstd { decoder: raw::Decoder<'static>, wanted: usize },
}

struct Step {
    read: usize,
    written: usize,
    ended: bool,
}

impl Encoding {
    pub fn of(headers: &HeaderMap) -> Self {
        let values = headers.get_all(CONTENT_ENCODING).iter();
        let names = values.flat_map(|value| value.as_bytes().split(|byte| *byte == b','));
        let mut applied =
            names.map(Self::named).filter(|one| *one != Self::Plain(Coding::Identity));
        match (applied.next(), applied.next()) {
            (None, _) => Self::Plain(Coding::Identity),
            (Some(only), None) => only,
            _ => Self::Unsupported,
        }
    }

    fn named(name: &[u8]) -> Self {
        match name.trim_ascii().to_ascii_lowercase().as_slice() {
            b"" | b"identity" => Self::Plain(Coding::Identity),
            b"gzip" | b"x-gzip" => Self::Plain(Coding::Gzip),
            b"deflate" => Self::Plain(Coding::Deflate),
            b"br" => Self::Plain(Coding::Brotli),
            b"zstd" => Self::Plain(Coding::Zstd),
            b"aws-chunked" => Self::AwsChunked,
            _ => Self::Unsupported,
        }
    }

    pub fn is_compressed(self) -> bool {
        matches!(self, Self::Plain(coding) if coding != Coding::Identity)
    }

    /// What to undo before the bytes are scanned.
    fn coding(self) -> Option<Coding> {
        match self {
            Self::Plain(coding) => Some(coding),
            Self::AwsChunked => Some(Coding::Identity),
            Self::Unsupported => None,
        }
    }
}

impl Coding {
    pub fn named(name: &str) -> Option<Self> {
        Encoding::named(name.as_bytes()).coding()
    }

    /// What to undo before a body is scanned. `None` for an unknown coding, or for one on top of
    /// another.
    pub fn of(headers: &HeaderMap) -> Option<Self> {
        Encoding::of(headers).coding()
    }
}

/// Stops soon after `limit` bytes. What is not compressed is given back as it is.
pub fn decode(encoding: Encoding, sent: &Bytes, limit: usize) -> Decoded {
    let fault = match encoding {
        Encoding::Plain(Coding::Identity) => None,
        Encoding::Plain(coding) => return decompress(coding, sent, limit),
        Encoding::AwsChunked => match decompress(Coding::AwsChunked, sent, usize::MAX) {
            Decoded { fault: Some(Fault::Damaged), .. } => Some(Fault::AwsChunked),
            Decoded { bytes, .. } => return Decoded { bytes, fault: Some(Fault::AwsChunked) },
        },
        Encoding::Unsupported => Some(Fault::Unsupported),
    };
    Decoded { bytes: sent.clone(), fault }
}

fn decompress(coding: Coding, sent: &Bytes, limit: usize) -> Decoded {
    let mut decoder = Decoder::new(coding);
    decoder.push(sent.clone());
    let mut bytes = Vec::new();
    let fault = loop {
        match decoder.pull() {
            Ok(Some(piece)) => bytes.extend_from_slice(&piece),
            Ok(None) if !decoder.is_complete() => break Some(Fault::Unfinished),
            Ok(None) => break (decoder.frames_begun > 1).then_some(Fault::SecondStream),
            Err(Damaged) => break Some(Fault::Damaged),
        }
        if bytes.len() > limit {
            break Some(Fault::TooLong(limit));
        }
    };
    Decoded { bytes: bytes.into(), fault }
}

impl Decoder {
    pub fn new(coding: Coding) -> Self {
        Self {
            coding,
            frame: None,
            frames_begun: 0,
            chunks: Chunks::default(),
            input: Bytes::new(),
            buffer: Vec::new(),
            output_pending: false,
            consumed: 0,
            accounted: 0,
        }
    }

    /// Drain [`Self::pull`] before the next.
    pub fn push(&mut self, chunk: Bytes) {
        self.input = chunk;
    }

    /// The next piece, which is never empty, or `None` until more is pushed.
    pub fn pull(&mut self) -> Result<Option<Bytes>, Damaged> {
        if self.coding == Coding::Identity {
            self.accounted += self.input.len() as u64;
            return Ok(Some(std::mem::take(&mut self.input)).filter(|piece| !piece.is_empty()));
        }
        if self.coding == Coding::AwsChunked {
            let before = self.input.len();
            let piece = self.chunks.pull(&mut self.input)?;
            self.accounted += (before - self.input.len()) as u64;
            return Ok(piece);
        }
        self.buffer.resize(PIECE, 0);
        while self.output_pending || !self.input.is_empty() {
            let frame = match &mut self.frame {
                Some(frame) => frame,
                none => {
                    self.frames_begun += 1;
                    none.insert(Frame::new(self.coding)?)
                }
            };
            let draining = self.output_pending;
            let step = frame.step(if draining { &[] } else { &self.input }, &mut self.buffer)?;
            self.input.advance(step.read);
            self.consumed += step.read as u64;
            self.output_pending = step.written == PIECE && !step.ended;
            if step.ended {
                self.frame = None;
            }
            if !self.output_pending && (step.written > 0 || step.ended || draining) {
                self.accounted = self.consumed;
            }
            if step.written > 0 {
                return Ok(self.buffer.get(..step.written).map(Bytes::copy_from_slice));
            }
            let stuck = step.read == 0 && !draining && !step.ended;
            if stuck || self.consumed - self.accounted > MAX_INPUT_WITHOUT_OUTPUT {
                return Err(Damaged);
            }
        }
        Ok(None)
    }

    /// How many bytes of input hold nothing beyond the pieces pulled so far.
    pub fn accounted(&self) -> u64 {
        self.accounted
    }

    /// Whether the stream may end here.
    pub fn is_complete(&self) -> bool {
        self.frame.is_none() && (self.coding != Coding::AwsChunked || self.chunks.has_ended())
    }
}

impl Frame {
    fn new(coding: Coding) -> Result<Self, Damaged> {
        Ok(match coding {
            Coding::Identity | Coding::AwsChunked => return Err(Damaged),
            Coding::Gzip => Self::Flate(Decompress::new_gzip(15)),
            Coding::Deflate => Self::Flate(Decompress::new(true)),
            // The strict form keeps to the standard's window of 16 MiB.
            Coding::Brotli => {
                let heap = StandardAlloc::default;
                Self::Brotli(Box::new(BrotliState::new_strict(heap(), heap(), heap())))
            }
            // RFC 9659 allows a window of 8 MiB.
            Coding::Zstd => {
                let mut decoder = raw::Decoder::new().map_err(|_| Damaged)?;
                decoder.set_parameter(DParameter::WindowLogMax(23)).map_err(|_| Damaged)?;
                Self::Zstd { decoder, wanted: 1 }
            }
        })
    }

    fn step(&mut self, input: &[u8], output: &mut [u8]) -> Result<Step, Damaged> {
        match self {
            Self::Flate(flate) => {
                let read = flate.total_in();
                let written = flate.total_out();
                let status = flate.decompress(input, output, FlushDecompress::None);
                Ok(Step {
                    ended: status.map_err(|_| Damaged)? == Status::StreamEnd,
                    read: (flate.total_in() - read) as usize,
                    written: (flate.total_out() - written) as usize,
                })
            }
            Self::Brotli(state) => {
                let mut read = 0;
                let mut written = 0;
                let mut input_left = input.len();
                let mut output_left = output.len();
                let result = BrotliDecompressStream(
                    &mut input_left,
                    &mut read,
                    input,
                    &mut output_left,
                    &mut written,
                    output,
                    &mut 0,
                    state,
                );
                match result {
                    BrotliResult::ResultFailure => Err(Damaged),
                    BrotliResult::ResultSuccess => Ok(Step { read, written, ended: true }),
                    _ => Ok(Step { read, written, ended: false }),
                }
            }
            // Given one block at a time, it never takes in part of the next along with output.
            Self::Zstd { decoder, wanted } => {
                let block = input.get(..*wanted).unwrap_or(input);
                let status = decoder.run_on_buffers(block, output).map_err(|_| Damaged)?;
                *wanted = status.remaining;
                Ok(Step {
                    read: status.bytes_read,
                    written: status.bytes_written,
                    ended: status.remaining == 0,
                })
            }
        }
    }
}
