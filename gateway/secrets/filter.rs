//! What a streamed body passes through: nothing, a mask, or a watch that cuts it.

use std::collections::{BTreeSet, VecDeque};

use bytes::Bytes;

use super::mask::Masker;
use super::scan::{Leak, Scanner};
use crate::base::coding::{Coding, Damaged, Decoder};
use crate::model::{Code, Refusal};

/// Passes a stream on, holding back only what could be the start of a secret.
#[derive(Default)]
pub struct Filter {
    work: Work,
    ended: bool,
}

enum Work {
    Pass(Option<Bytes>),
    Mask(Box<(Decoder, Masker)>),
    Watch(Box<Watch>),
}

/// Passes the bytes on as they came, each once what it decodes to is known to be clean.
struct Watch {
    side: Side,
    decoder: Decoder,
    scanner: Scanner,
    held: VecDeque<Bytes>,
    /// Pairs of a decoded length and the input that it accounts for, not yet known to be clean.
    marks: VecDeque<(u64, u64)>,
    decoded: u64,
    clean: u64,
    cleared: u64,
    passed: u64,
}

pub(super) enum Side {
    /// With the findings that policy has already decided on.
    Request(BTreeSet<String>),
    /// From a host that is sent a credential.
    Reply,
    /// From any other host. What it sends need not decode, since it has no secret to echo.
    StrangersReply,
}

impl Default for Work {
    fn default() -> Self {
        Self::Pass(None)
    }
}

impl Filter {
    /// Gives the body decoded and masked.
    pub(super) fn mask(coding: Coding, masker: Masker) -> Self {
        Self { work: Work::Mask(Box::new((Decoder::new(coding), masker))), ended: false }
    }

    /// Gives the body unchanged, and fails before a secret in it has passed.
    pub(super) fn watch(side: Side, coding: Coding, scanner: Scanner) -> Self {
        let watch = Watch {
            side,
            decoder: Decoder::new(coding),
            scanner,
            held: VecDeque::new(),
            marks: VecDeque::new(),
            decoded: 0,
            clean: 0,
            cleared: 0,
            passed: 0,
        };
        Self { work: Work::Watch(Box::new(watch)), ended: false }
    }

    /// Takes in a piece of the stream. Drain [`Self::pull`] before the next.
    pub fn push(&mut self, chunk: Bytes) {
        match &mut self.work {
            _ if chunk.is_empty() => {}
            Work::Pass(ready) => *ready = Some(chunk),
            Work::Mask(mask) => mask.0.push(chunk),
            Work::Watch(watch) => {
                watch.held.push_back(chunk.clone());
                watch.decoder.push(chunk);
            }
        }
    }

    /// Says that the stream has ended. Drain [`Self::pull`] once more.
    pub fn finish(&mut self) {
        self.ended = true;
    }

    /// The next bounded piece that is safe to send, or `None` until more is pushed. No piece is
    /// empty.
    pub fn pull(&mut self) -> Result<Option<Bytes>, Refusal> {
        match &mut self.work {
            Work::Pass(ready) => Ok(ready.take()),
            Work::Watch(watch) => watch.pull(self.ended),
            Work::Mask(mask) => {
                let (decoder, masker) = &mut **mask;
                while let Some(piece) = decoder.pull().map_err(|Damaged| unreadable_reply())? {
                    let ready = masker.feed(piece);
                    if !ready.is_empty() {
                        return Ok(Some(ready));
                    }
                }
                if self.ended && !decoder.is_complete() {
                    return Err(unreadable_reply());
                }
                Ok(self.ended.then(|| masker.rest()).filter(|rest| !rest.is_empty()))
            }
        }
    }
}

impl Watch {
    fn pull(&mut self, ended: bool) -> Result<Option<Bytes>, Refusal> {
        while self.passed == self.cleared {
            if !self.advance(ended)? {
                return Ok(None);
            }
        }
        let Some(front) = self.held.front_mut() else { return Ok(None) };
        let piece = front.split_to((self.cleared - self.passed).min(front.len() as u64) as usize);
        self.held.pop_front_if(|front| front.is_empty());
        self.passed += piece.len() as u64;
        Ok(Some(piece))
    }

    /// Scans one more piece, and says whether it got any further.
    fn advance(&mut self, ended: bool) -> Result<bool, Refusal> {
        let piece = match (self.decoder.pull(), &self.side) {
            (Ok(piece), _) => piece,
            (Err(Damaged), Side::StrangersReply) => return Ok(self.stop_decoding()),
            (Err(Damaged), Side::Reply) => return Err(unreadable_reply()),
            (Err(Damaged), Side::Request(_)) => {
                let reason = "The body is not in its Content-Encoding, so it was cut short.";
                return Err(Refusal::new(Code::BadRequest, reason));
            }
        };
        if let Some(piece) = &piece {
            let doubtful = self.scanner.feed(piece);
            self.decoded += piece.len() as u64;
            self.clean = self.decoded.saturating_sub(self.judge(doubtful)? as u64);
        } else if ended {
            let last = self.scanner.finish(&[]);
            self.judge(last)?;
            self.cleared = self.passed + self.held_length();
            return Ok(self.cleared > self.passed);
        }
        let accounted = self.decoder.accounted();
        if accounted > self.marks.back().map_or(self.cleared, |(_, input)| *input) {
            self.marks.push_back((self.decoded, accounted));
        }
        while let Some((_, input)) = self.marks.pop_front_if(|(decoded, _)| *decoded <= self.clean)
        {
            self.cleared = input;
        }
        Ok(piece.is_some() || self.cleared > self.passed)
    }

    fn held_length(&self) -> u64 {
        self.held.iter().map(|chunk| chunk.len() as u64).sum()
    }

    /// Starts afresh on what is held, as if the stream had no coding.
    fn stop_decoding(&mut self) -> bool {
        let held = Bytes::from(self.held.make_contiguous().concat());
        self.held = [held.clone()].into();
        self.decoder = Decoder::new(Coding::Identity);
        self.decoder.push(held);
        self.marks.clear();
        (self.decoded, self.clean, self.cleared, self.passed) = (0, 0, 0, 0);
        true
    }

    fn judge<T>(&self, scanned: Result<T, Leak>) -> Result<T, Refusal> {
        let Side::Request(decided) = &self.side else {
            let reason = "The reply holds a credential, and could not be masked as it is encoded.";
            return scanned.map_err(|_| Refusal::new(Code::UpstreamFailed, reason));
        };
        let scanned = scanned.map_err(|leak| leak.refusal("body, which was cut short,"))?;
        match self.scanner.kinds().find(|kind| !decided.contains(*kind)) {
            None => Ok(scanned),
            Some(kind) => Err(Refusal::new(
                Code::Leak,
                format!("The body was cut short before what looks like a secret ({kind})."),
            )),
        }
    }
}

pub(super) fn unreadable_reply() -> Refusal {
    let reason =
        "The reply's Content-Encoding cannot be undone, so secrets cannot be masked in it.";
    Refusal::new(Code::UpstreamFailed, reason)
}
