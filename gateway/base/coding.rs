//! Undoes a `Content-Encoding` piece by piece, in bounded memory.

use brotli::enc::StandardAlloc;
use brotli::{BrotliDecompressStream, BrotliResult, BrotliState};
use bytes::{Buf, Bytes};
use flate2::{Decompress, FlushDecompress, Status};
use http::HeaderMap;
use http::header::CONTENT_ENCODING;
use zstd::stream::raw::{self, DParameter, Operation};

const PIECE: usize = 32 << 10;

/// Far more than any real encoder writes without output.
const LONGEST_SILENCE: u64 = 1 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Coding {
    Identity,
    Gzip,
    Deflate,
    Brotli,
    Zstd,
}

/// The bytes are not in the coding that they claim, or are cut short.
#[derive(Debug, PartialEq, Eq)]
pub struct Damaged;

pub struct Decoder {
    coding: Coding,
    /// `None` before, between and after the frames of the stream.
    frame: Option<Frame>,
    input: Bytes,
    buffer: Vec<u8>,
    /// The last piece filled the buffer, so more may be waiting inside the frame.
    brimming: bool,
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

impl Coding {
    pub fn named(name: &str) -> Option<Self> {
        Some(match name.trim().to_ascii_lowercase().as_str() {
            // S3's signed chunks leave the bytes in each as they are.
            "" | "identity" | "aws-chunked" => Self::Identity,
            "gzip" | "x-gzip" => Self::Gzip,
            "deflate" => Self::Deflate,
            "br" => Self::Brotli,
            "zstd" => Self::Zstd,
            _ => return None,
        })
    }

    /// `None` for an unknown coding, or for one on top of another.
    pub fn of(headers: &HeaderMap) -> Option<Self> {
        let mut values = headers.get_all(CONTENT_ENCODING).iter();
        match (values.next(), values.next()) {
            (None, _) => Some(Self::Identity),
            (Some(only), None) => Self::named(only.to_str().ok()?),
            _ => None,
        }
    }
}

impl Decoder {
    pub fn new(coding: Coding) -> Self {
        let (input, buffer) = (Bytes::new(), Vec::new());
        Self { coding, frame: None, input, buffer, brimming: false, consumed: 0, accounted: 0 }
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
        self.buffer.resize(PIECE, 0);
        while self.brimming || !self.input.is_empty() {
            let frame = match &mut self.frame {
                Some(frame) => frame,
                none => none.insert(Frame::new(self.coding)?),
            };
            let draining = self.brimming;
            let step = frame.step(if draining { &[] } else { &self.input }, &mut self.buffer)?;
            self.input.advance(step.read);
            self.consumed += step.read as u64;
            self.brimming = step.written == PIECE && !step.ended;
            if step.ended {
                self.frame = None;
            }
            if !self.brimming && (step.written > 0 || step.ended || draining) {
                self.accounted = self.consumed;
            }
            if step.written > 0 {
                return Ok(self.buffer.get(..step.written).map(Bytes::copy_from_slice));
            }
            let stuck = step.read == 0 && !draining && !step.ended;
            if stuck || self.consumed - self.accounted > LONGEST_SILENCE {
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
        self.frame.is_none()
    }
}

impl Frame {
    fn new(coding: Coding) -> Result<Self, Damaged> {
        Ok(match coding {
            Coding::Identity => return Err(Damaged),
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
                let (read, written) = (flate.total_in(), flate.total_out());
                let status = flate.decompress(input, output, FlushDecompress::None);
                Ok(Step {
                    ended: status.map_err(|_| Damaged)? == Status::StreamEnd,
                    read: (flate.total_in() - read) as usize,
                    written: (flate.total_out() - written) as usize,
                })
            }
            Self::Brotli(state) => {
                let (mut read, mut written) = (0, 0);
                let (mut left, mut room) = (input.len(), output.len());
                let result = BrotliDecompressStream(
                    &mut left,
                    &mut read,
                    input,
                    &mut room,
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
                let (read, written) = (status.bytes_read, status.bytes_written);
                Ok(Step { read, written, ended: status.remaining == 0 })
            }
        }
    }
}
