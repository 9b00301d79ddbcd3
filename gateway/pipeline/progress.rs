//! How far a forwarded call has got. Its ending follows from that alone, whichever door it took.

use crate::base::heavy;
use http::HeaderMap;
use jiff::Timestamp;

use super::recorder::BodyRecorder;
use crate::model::Tokens;
use crate::model::call::Reading;
use crate::model::{Captured, Code, Delivery, Ending, Outcome, Refusal, Reply, now};

const REPLY_END: usize = 4 << 10;
/// How much of a compressed reply is decoded to find its tokens.
const MAX_DECODED: usize = 8 << 20;

#[derive(Default)]
pub(super) struct Progress {
    pub stage: Stage,
    /// The request's body, if it streamed past after the decision.
    pub request: Option<BodyRecorder>,
    pub reply: Option<ReplySoFar>,
    /// When all of the reply had come. Whatever the agent does because of it is later.
    pub answered: Option<Timestamp>,
    pub caller_left: bool,
    pub delivered: bool,
    /// For a prompt, the last bytes of its reply. They state its tokens, and the log may keep only the first.
    pub reply_end: Option<Vec<u8>>,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    #[default]
    NotSent,
    /// Some of it may have left.
    Sent,
    /// The answer has begun.
    Answering,
    Answered(Ending),
}

pub(super) struct ReplySoFar {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: ReplyBody,
}

pub(super) enum ReplyBody {
    Streaming(BodyRecorder),
    Whole(Captured),
}

impl Stage {
    /// How a call ends that `cause` stops at this stage.
    pub fn ending(self, cause: &Refusal) -> Ending {
        use Code::{Throttled, Unavailable, Unreachable, UpstreamFailed, UpstreamTimeout};
        match (self, cause.code) {
            (
                Self::NotSent,
                Unreachable | Unavailable | Throttled | UpstreamFailed | UpstreamTimeout,
            ) => Ending::Unreachable,
            (Self::NotSent, _) => Ending::Blocked,
            (Self::Answered(ending), _) => ending,
            // An answer came whole, and could not be used.
            _ if cause.delivery == Some(Delivery::Sent) => Ending::Failed,
            (Self::Sent, _) => Ending::Unknown,
            (Self::Answering, _) => Ending::Aborted,
        }
    }
}

impl Progress {
    pub fn mark_answered(&mut self, ending: Ending) {
        self.stage = Stage::Answered(ending);
        self.answered = Some(now());
    }

    pub fn note_reply(&mut self, chunk: &[u8]) {
        let Some(end) = &mut self.reply_end else { return };
        end.extend_from_slice(chunk.split_at(chunk.len().saturating_sub(REPLY_END)).1);
        if end.len() > 2 * REPLY_END {
            end.drain(..end.len() - REPLY_END);
        }
    }

    /// `cause` is why the call stopped, unless it was answered in full.
    pub fn into_outcome(self, cause: Option<&Refusal>) -> Outcome {
        let ending = match (self.stage, cause) {
            (Stage::Answered(ending), _) => ending,
            (stage, Some(cause)) => stage.ending(cause),
            (stage, None) => return self.into_outcome(Some(&abandoned(stage))),
        };
        let reply = self.reply.map(|ReplySoFar { status, headers, body }| {
            let body = match body {
                ReplyBody::Streaming(recorder) => recorder.finish(),
                ReplyBody::Whole(captured) => captured,
            };
            Reply { status, headers, body }
        });
        Outcome {
            ending,
            detail: cause.map(|cause| cause.reason.clone()),
            sent: self.request.map(BodyRecorder::finish),
            reply,
            delivered: self.delivered,
        }
    }
}

fn abandoned(stage: Stage) -> Refusal {
    let reason = match stage {
        Stage::NotSent => "The call was abandoned before it was sent.",
        _ => "The call was abandoned.",
    };
    Refusal::upstream_failed(reason)
}

/// `end` is the reply's last bytes as they were sent.
pub(super) fn tokens(reply: &Reply, end: &[u8]) -> Option<Tokens> {
    let kept = &reply.body.kept.0;
    let is_coded = reply.headers.contains_key(http::header::CONTENT_ENCODING);
    // A stream of events shrinks to about a twentieth. The work must stay in proportion to the reply.
    let limit = (kept.len() * if is_coded { 100 } else { 1 }).min(MAX_DECODED);
    heavy::off_worker(limit, || {
        let reading = Reading::new(&reply.headers, kept, limit);
        let is_needed = !reply.body.is_whole() && !reading.is_decompressed();
        Tokens::in_reply(reading.bytes(), if is_needed { end } else { &[] })
    })
}
