//! Passes a stream's bytes on as they came, each once what it decodes to is known to be clean.

use std::collections::{BTreeSet, VecDeque};

use bytes::Bytes;

use super::filter::{SourceState, unreadable_reply};
use super::holdback::{Holdback, WINDOW};
use super::scan::{Leak, Scanner};
use crate::base::coding::{Coding, Damaged, Decoder};
use crate::model::{Code, Refusal};

/// No real encoder spends this much input on the few decoded bytes that are held back.
const MAX_PADDING: u64 = 1 << 20;

pub enum Side {
    /// With the findings that policy has already decided on.
    Request(BTreeSet<String>),
    /// From a host that is sent a credential.
    CredentialedReply,
    /// From any other host. What it sends need not decode, since it has no secret to echo.
    OtherReply,
}

pub struct ScannedStream {
    side: Side,
    coding: Coding,
    decoder: Decoder,
    scanner: Scanner,
    holdback: Holdback,
    /// The input that has not been passed on.
    queue: VecDeque<Bytes>,
    progress: Progress,
}

/// Offsets from the start of the stream.
#[derive(Default)]
struct Progress {
    decoded: u64,
    /// The places up to which input can be passed on, once what it decodes to is clean.
    checkpoints: VecDeque<Checkpoint>,
    /// The input that may be passed on.
    cleared: u64,
    /// The input that was.
    passed: u64,
}

/// The first `input` bytes decode to no more than the first `decoded`.
struct Checkpoint {
    input: u64,
    decoded: u64,
}

impl ScannedStream {
    pub fn new(side: Side, coding: Coding, scanner: Scanner, holdback: Holdback) -> Self {
        Self {
            side,
            coding,
            decoder: Decoder::new(coding),
            scanner,
            holdback,
            queue: VecDeque::new(),
            progress: Progress::default(),
        }
    }

    pub fn holdback(&mut self) -> &mut Holdback {
        &mut self.holdback
    }

    pub fn push(&mut self, chunk: Bytes) {
        self.queue.push_back(chunk.clone());
        self.decoder.push(chunk);
    }

    pub fn pull(&mut self, source: SourceState) -> Result<Option<Bytes>, Refusal> {
        while self.progress.ready() == 0 {
            match self.decode() {
                Ok(Some(piece)) => self.scan(&piece)?,
                Ok(None) => {
                    self.settle(source)?;
                    break;
                }
                Err(Damaged) => self.handle_damage()?,
            }
        }
        Ok(self.take_ready())
    }

    fn decode(&mut self) -> Result<Option<Bytes>, Damaged> {
        if self.progress.padding() > MAX_PADDING {
            return Err(Damaged);
        }
        self.decoder.pull()
    }

    fn scan(&mut self, piece: &[u8]) -> Result<(), Refusal> {
        let scanned = self.scanner.feed(piece);
        self.check(scanned)?;
        self.holdback.advance(piece);
        self.progress.decoded += piece.len() as u64;
        // Plain input can be divided anywhere. A bulk chunk waits whole, to stay a single write.
        if self.coding == Coding::Identity && piece.len() <= WINDOW {
            let clean = self.progress.decoded - self.holdback.held() as u64;
            self.progress.cleared = self.progress.cleared.max(clean);
        }
        self.progress.clear(self.decoder.accounted(), self.holdback.held());
        Ok(())
    }

    /// Clears what the source's state allows, once all of its input is scanned.
    fn settle(&mut self, source: SourceState) -> Result<(), Refusal> {
        let releases = match source {
            SourceState::Flowing => false,
            SourceState::Paused => self.holdback.release_waited(),
            SourceState::Ended => {
                self.holdback.release();
                true
            }
        };
        if releases {
            let scanned = self.scanner.flush();
            self.check(scanned)?;
        }
        self.progress.clear(self.decoder.accounted(), self.holdback.held());
        if source == SourceState::Ended {
            let queued: usize = self.queue.iter().map(Bytes::len).sum();
            self.progress.cleared = self.progress.passed + queued as u64;
        }
        Ok(())
    }

    fn take_ready(&mut self) -> Option<Bytes> {
        let ready = self.progress.ready();
        let front = self.queue.front_mut().filter(|_| ready > 0)?;
        let piece = front.split_to(ready.min(front.len() as u64) as usize);
        self.queue.pop_front_if(|front| front.is_empty());
        self.progress.passed += piece.len() as u64;
        Some(piece)
    }

    fn handle_damage(&mut self) -> Result<(), Refusal> {
        match self.side {
            Side::Request(_) => {
                let reason = "The body is not in its Content-Encoding, so it was cut short.";
                Err(Refusal::new(Code::BadRequest, reason))
            }
            Side::CredentialedReply => Err(unreadable_reply()),
            Side::OtherReply => {
                self.stop_decoding();
                Ok(())
            }
        }
    }

    /// Starts afresh on what is queued, as if the stream had no coding.
    fn stop_decoding(&mut self) {
        let queued = Vec::from(std::mem::take(&mut self.queue)).concat();
        self.coding = Coding::Identity;
        self.decoder = Decoder::new(self.coding);
        self.holdback.reset();
        self.progress = Progress::default();
        if !queued.is_empty() {
            self.push(queued.into());
        }
    }

    /// Refuses a leak, and in a request a finding that policy has not seen.
    fn check(&self, scanned: Result<(), Leak>) -> Result<(), Refusal> {
        let Side::Request(decided) = &self.side else {
            let reason = "The reply holds a credential, and could not be masked as it is encoded.";
            return scanned.map_err(|_| Refusal::new(Code::UpstreamFailed, reason));
        };
        scanned.map_err(|leak| leak.refusal("body, which was cut short,"))?;
        match self.scanner.kinds().find(|kind| !decided.contains(*kind)) {
            None => Ok(()),
            Some(kind) => Err(Refusal::new(
                Code::Leak,
                format!("The body was cut short before what looks like a secret ({kind})."),
            )),
        }
    }
}

impl Progress {
    fn ready(&self) -> u64 {
        self.cleared - self.passed
    }

    /// Notes that `accounted` bytes of input are decoded, and clears the input that decodes to
    /// none of the last `held` bytes.
    fn clear(&mut self, accounted: u64, held: usize) {
        if accounted > self.checkpoints.back().map_or(self.cleared, |last| last.input) {
            self.checkpoints.push_back(Checkpoint { input: accounted, decoded: self.decoded });
        }
        let clean = self.decoded - held as u64;
        while let Some(reached) = self.checkpoints.pop_front_if(|next| next.decoded <= clean) {
            self.cleared = self.cleared.max(reached.input);
        }
    }

    /// The queued input that decodes to nothing but held bytes.
    fn padding(&self) -> u64 {
        let ends = self.checkpoints.front().zip(self.checkpoints.back());
        ends.map_or(0, |(first, last)| last.input - first.input)
    }
}
