//! What a streamed body passes through: nothing, a masker, or a scanner that cuts it short.

use std::collections::BTreeSet;
use std::time::Duration;

use bytes::Bytes;
use http::HeaderMap;
use tokio::time::{Instant, timeout_at};

use super::content_type::framing;
use super::holdback::{Holdback, OnPause};
use super::mask::Masker;
use super::scan::Scanner;
use super::scanned_stream::{ScannedStream, Side};
use crate::base::coding::{Coding, Damaged, Decoder};
use crate::model::{Code, Refusal};

/// How long bytes wait for the rest of their line, where a pause releases them.
const PAUSE: Duration = Duration::from_millis(100);

/// Passes a stream on, but for an end in which a secret could be starting.
///
/// Drain [`Self::pull`], then call [`Self::fill`], and repeat until [`Self::is_finished`].
#[derive(Default)]
pub struct Filter {
    mode: Mode,
    source: SourceState,
    /// When the bytes that are held have waited for a whole pause. It outlives a cancelled `fill`.
    pause_at: Option<Instant>,
}

enum Mode {
    Pass(Option<Bytes>),
    Mask(Box<MaskedStream>),
    Scan(Box<ScannedStream>),
}

#[derive(Default, Clone, Copy, PartialEq, Eq)]
pub(super) enum SourceState {
    #[default]
    Flowing,
    Paused,
    Ended,
}

struct MaskedStream {
    decoder: Decoder,
    masker: Masker,
}

impl Default for Mode {
    fn default() -> Self {
        Self::Pass(None)
    }
}

impl Filter {
    /// Gives the body decoded and masked.
    pub(super) fn masking(coding: Coding, masker: Masker) -> Self {
        let stream = MaskedStream { decoder: Decoder::new(coding), masker };
        Self { mode: Mode::Mask(stream.into()), ..Self::default() }
    }

    /// For a request's body, whose sender may be waiting for an answer to what it has sent.
    pub(super) fn upload(
        headers: &HeaderMap,
        coding: Coding,
        scanner: Scanner,
        findings: BTreeSet<String>,
    ) -> Self {
        let holdback = Holdback::new(framing(headers), OnPause::Release);
        Self::scanning(Side::Request(findings), coding, scanner, holdback)
    }

    /// Gives the body unchanged, and fails before a secret in it has passed.
    pub(super) fn scanning(
        side: Side,
        coding: Coding,
        scanner: Scanner,
        holdback: Holdback,
    ) -> Self {
        let stream = ScannedStream::new(side, coding, scanner, holdback);
        Self { mode: Mode::Scan(stream.into()), ..Self::default() }
    }

    /// Waits for the source's next chunk, its end (`None`) or a pause, and takes that in.
    ///
    /// A pause drops `next_chunk`, so that must be safe to cancel. Then this is too.
    pub async fn fill<E>(
        &mut self,
        next_chunk: impl Future<Output = Result<Option<Bytes>, E>>,
    ) -> Result<(), E> {
        let next = match self.pause_deadline() {
            Some(deadline) => timeout_at(deadline, next_chunk).await,
            None => Ok(next_chunk.await),
        };
        match next {
            Ok(Ok(Some(chunk))) => self.push(chunk),
            Ok(Ok(None)) => self.finish(),
            Ok(Err(error)) => return Err(error),
            Err(_elapsed) => {
                self.source = SourceState::Paused;
                self.pause_at = None;
            }
        }
        Ok(())
    }

    /// Takes in a piece of the stream. Drain [`Self::pull`] before the next.
    pub fn push(&mut self, chunk: Bytes) {
        if chunk.is_empty() {
            return;
        }
        self.source = SourceState::Flowing;
        match &mut self.mode {
            Mode::Pass(ready) => *ready = Some(chunk),
            Mode::Mask(stream) => stream.decoder.push(chunk),
            Mode::Scan(stream) => stream.push(chunk),
        }
    }

    /// Says that the stream has ended. Drain [`Self::pull`] once more.
    pub fn finish(&mut self) {
        self.source = SourceState::Ended;
    }

    /// Whether the stream has ended, so that `None` from [`Self::pull`] is final.
    pub fn is_finished(&self) -> bool {
        self.source == SourceState::Ended
    }

    /// The next bounded piece that is safe to send, or `None` until more is taken in. No piece is
    /// empty.
    pub fn pull(&mut self) -> Result<Option<Bytes>, Refusal> {
        match &mut self.mode {
            Mode::Pass(ready) => Ok(ready.take()),
            Mode::Mask(stream) => stream.pull(self.source).map_err(|Damaged| unreadable_reply()),
            Mode::Scan(stream) => stream.pull(self.source),
        }
    }

    /// New chunks do not put it off, or a steady stream with no line breaks would never leave.
    fn pause_deadline(&mut self) -> Option<Instant> {
        let holdback = match &mut self.mode {
            Mode::Pass(_) => return None,
            Mode::Mask(stream) => stream.masker.holdback(),
            Mode::Scan(stream) => stream.holdback(),
        };
        if !holdback.releases_on_pause() {
            self.pause_at = None;
        } else if self.pause_at.is_none() {
            holdback.start_waiting();
            self.source = SourceState::Flowing;
            self.pause_at = Some(Instant::now() + PAUSE);
        }
        self.pause_at
    }
}

impl MaskedStream {
    fn pull(&mut self, source: SourceState) -> Result<Option<Bytes>, Damaged> {
        while let Some(piece) = self.decoder.pull()? {
            let ready = self.masker.feed(piece);
            if !ready.is_empty() {
                return Ok(Some(ready));
            }
        }
        let released = match source {
            SourceState::Flowing => return Ok(None),
            SourceState::Paused => self.masker.release_waited(),
            SourceState::Ended if !self.decoder.is_complete() => return Err(Damaged),
            SourceState::Ended => self.masker.release(),
        };
        Ok(Some(released).filter(|released| !released.is_empty()))
    }
}

pub(super) fn unreadable_reply() -> Refusal {
    let reason =
        "The reply's Content-Encoding cannot be undone, so secrets cannot be masked in it.";
    Refusal::new(Code::UpstreamFailed, reason)
}
