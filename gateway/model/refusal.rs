//! Why a call was not carried out. One code serves the response and the record.

use http::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Delivery;
use super::call::{ModelApi, aws};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    /// No valid workload identity. The proxy door answers 407 in place of 401.
    Unauthenticated,
    Denied,
    Pending,
    Rejected,
    Expired,
    /// The hold's call was already sent.
    Spent,
    Frozen,
    /// Stopped by the network guard.
    Blocked,
    /// The request carries a secret of the gateway's, or the agent's token.
    Leak,
    /// Malformed or ambiguous.
    BadRequest,
    Misdirected,
    NotFound,
    TooLarge,
    HeadersTooLarge,
    UnsupportedMedia,
    RequestTimeout,
    Throttled,
    /// The gateway cannot record, verify or buffer the call just now.
    Unavailable,
    /// The upstream could not be reached, so nothing was sent.
    Unreachable,
    /// The request was sent and no usable answer came.
    UpstreamFailed,
    UpstreamTimeout,
    /// The server wants a sign-in, and the gateway has none that serves this caller.
    NotConnected,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{}", self.message())]
pub struct Refusal(Box<Facts>);

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Facts {
    pub code: Code,
    /// The cause, as a sentence.
    pub reason: String,
    /// The rule that decided, or null if none did.
    pub rule: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hold: Option<String>,
    pub record: Option<String>,
    /// For a call that was let through: whether it reached the upstream.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub delivery: Option<Delivery>,
    /// The seconds for which the upstream asked to be left alone.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retry_after: Option<u32>,
}

const CHECK: &str = "It may have taken effect. Check before you repeat it.";

impl Code {
    /// The status, the title, and what the agent should do next.
    fn meaning(self) -> (u16, &'static str, &'static str) {
        const ASK: &str = "Do not retry or work around this. If it is needed, ask the operator.";
        const FIX: &str = "Correct the request and send it again.";
        const LESS: &str = "Send less, or ask the operator to raise the limit.";
        const LATER: &str = "Nothing was sent. Wait a moment and try again.";
        match self {
            Self::Unauthenticated => (
                401,
                "Not identified",
                "Present a valid token, such as one from `tollhouse token`.",
            ),
            Self::Denied => (403, "Denied by policy", ASK),
            Self::Pending => (
                428,
                "Not executed: awaiting approval",
                "A person has been asked. Repeat the identical call later, or resume it by the \
                 hold's id; it then runs once. A changed call needs a new approval.",
            ),
            Self::Rejected => (403, "Rejected by an approver", "Do not repeat this call."),
            Self::Expired => (410, "The hold has expired", "Make the call again to ask anew."),
            Self::Spent => (409, "The approval was already used", CHECK),
            Self::Frozen => (403, "Frozen by an operator", "Stop, and wait for the operator."),
            Self::Blocked => (403, "Blocked by the network guard", ASK),
            Self::Leak => (403, "Stopped a secret from leaving", "Send it without the secret."),
            Self::BadRequest => (400, "Malformed or ambiguous request", FIX),
            Self::Misdirected => (421, "Wrong host for this connection", FIX),
            Self::NotFound => (404, "Not found", FIX),
            Self::TooLarge => (413, "Too large", LESS),
            Self::HeadersTooLarge => (431, "Headers too large", LESS),
            Self::UnsupportedMedia => (415, "Unsupported content type", FIX),
            Self::RequestTimeout => (408, "The request came too slowly", FIX),
            Self::Throttled => (429, "Over a limit", LATER),
            Self::Unavailable => (503, "The gateway is unavailable", LATER),
            Self::Unreachable => (502, "The upstream is unreachable", LATER),
            Self::UpstreamFailed => (502, "The upstream gave no usable answer", CHECK),
            Self::UpstreamTimeout => (504, "The upstream did not answer in time", CHECK),
            Self::NotConnected => (
                403,
                "No account is connected",
                "Tell the person that you work for. Only a person can sign in.",
            ),
        }
    }
}

impl std::ops::Deref for Refusal {
    type Target = Facts;

    fn deref(&self) -> &Facts {
        &self.0
    }
}

/// What a client expects of a refusal: mostly, of its `error` field.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ErrorShape {
    Model(ModelApi),
    /// With a `message`, as most SDKs read it. Stripe's fails on text.
    Object,
    /// As npm and its kin print it.
    Text,
    /// The whole is a `Status`, whose `message` kubectl prints.
    Kubernetes,
    Aws(aws::ErrorFormat),
}

impl ErrorShape {
    pub fn media_type(self) -> &'static str {
        match self {
            Self::Object | Self::Text => "application/problem+json",
            Self::Model(_) | Self::Kubernetes => "application/json",
            Self::Aws(format) => format.media_type(),
        }
    }
}

impl Refusal {
    pub fn new(code: Code, reason: impl Into<String>) -> Self {
        let reason = reason.into();
        Self(Box::new(Facts {
            code,
            reason,
            rule: None,
            hold: None,
            record: None,
            delivery: None,
            retry_after: None,
        }))
    }

    /// Says how far the call got, and replaces a code whose advice would contradict that.
    pub fn with_delivery(mut self, delivery: Delivery) -> Self {
        use Code::{
            Throttled, Unauthenticated, Unavailable, Unreachable, UpstreamFailed, UpstreamTimeout,
        };
        self.0.code = match (delivery, self.code) {
            (Delivery::NotSent, UpstreamFailed | UpstreamTimeout) => Unreachable,
            (Delivery::NotSent, code) => code,
            // Clients repeat a call that is answered in one of these ways.
            (_, Unauthenticated | Unavailable | Throttled | Unreachable) => UpstreamFailed,
            (_, code) => code,
        };
        self.0.delivery = Some(delivery);
        self
    }

    /// Adds a sentence to the reason.
    pub fn noting(mut self, sentence: &str) -> Self {
        self.0.reason = format!("{} {sentence}", self.reason);
        self
    }

    /// Whether repeating the call could make it take effect twice.
    pub fn may_have_been_sent(&self) -> bool {
        matches!(self.delivery, Some(Delivery::Sent | Delivery::Unknown))
    }

    pub fn upstream_failed(reason: impl Into<String>) -> Self {
        Self::new(Code::UpstreamFailed, reason)
    }

    pub fn after(mut self, seconds: Option<u32>) -> Self {
        self.0.retry_after = seconds;
        self
    }

    pub fn by_rule(mut self, rule: Option<&str>) -> Self {
        self.0.rule = rule.map(str::to_owned);
        self
    }

    pub fn on_hold(mut self, hold: impl ToString) -> Self {
        self.0.hold = Some(hold.to_string());
        self
    }

    pub fn recorded(mut self, record: impl ToString) -> Self {
        self.0.record = Some(record.to_string());
        self
    }

    pub fn status(&self) -> StatusCode {
        StatusCode::from_u16(self.code.meaning().0).unwrap_or(StatusCode::FORBIDDEN)
    }

    /// Seconds for a `Retry-After` header.
    pub fn retry_after(&self) -> Option<u32> {
        match self.code {
            _ if self.may_have_been_sent() => None,
            Code::Pending => Some(10),
            Code::Throttled | Code::Unavailable => Some(1),
            _ => None,
        }
    }

    /// The title and the advice. Neither denies or invites a repeat of a call that may have run.
    fn wording(&self) -> (&'static str, &'static str) {
        let (_, title, next) = self.code.meaning();
        match self.code {
            _ if !self.may_have_been_sent() => (title, next),
            Code::Pending => ("The call was sent, and what it led to awaits approval", CHECK),
            Code::Denied | Code::Blocked | Code::Rejected | Code::Frozen | Code::NotConnected => {
                (title, next)
            }
            _ => (title, CHECK),
        }
    }

    /// What happened and what to do next, in words that a model can act on.
    pub fn message(&self) -> String {
        let (title, next) = self.wording();
        let names = [("rule", &self.rule), ("hold", &self.hold), ("record", &self.record)]
            .into_iter()
            .filter_map(|(what, id)| Some(format!("{what} {}", id.as_ref()?)))
            .collect::<Vec<_>>();
        let names =
            if names.is_empty() { String::new() } else { format!(" ({})", names.join(", ")) };
        let stop = if self.reason.ends_with(['.', '?', '!']) { "" } else { "." };
        let mut message = format!("Tollhouse: {title}{names}. {}{stop} {next}", self.reason);
        if self.may_have_been_sent() && next != CHECK {
            message = format!("{message} {CHECK}");
        }
        message
    }

    fn model_error(&self, api: ModelApi, status: u16, message: &str) -> Value {
        let (kind, google_status) = match status {
            401 | 407 => ("authentication_error", "UNAUTHENTICATED"),
            403 | 428 => ("permission_error", "PERMISSION_DENIED"),
            429 => ("rate_limit_error", "RESOURCE_EXHAUSTED"),
            500.. => ("api_error", "UNAVAILABLE"),
            _ => ("invalid_request_error", "INVALID_ARGUMENT"),
        };
        match api {
            ModelApi::Anthropic => json!({ "type": kind, "message": message }),
            ModelApi::OpenAi => {
                json!({ "type": kind, "message": message, "code": self.code, "param": null })
            }
            ModelApi::Gemini => {
                json!({ "code": status, "message": message, "status": google_status })
            }
        }
    }

    /// The body of a response with the given status.
    pub fn problem(&self, status: StatusCode, shape: ErrorShape) -> Vec<u8> {
        #[derive(Serialize)]
        struct Problem<'a> {
            title: &'a str,
            status: u16,
            detail: &'a str,
            /// The same, under the name that clients of GitHub and others print.
            message: &'a str,
            error: Value,
            #[serde(skip_serializing_if = "Option::is_none")]
            r#type: Option<&'a str>,
            #[serde(flatten)]
            facts: &'a Facts,
        }
        let (title, _) = self.wording();
        let status = status.as_u16();
        let message = &self.message();
        let error = match shape {
            ErrorShape::Model(api) => self.model_error(api, status, message),
            ErrorShape::Object => json!({ "message": message, "code": self.code }),
            ErrorShape::Text => message.as_str().into(),
            ErrorShape::Aws(format) => {
                return format.body(&format!("Tollhouse{:?}", self.code), message);
            }
            ErrorShape::Kubernetes => {
                // With one of its own reasons, kubectl would print words of its own or try again.
                let reason = format!("Tollhouse{:?}", self.code);
                let status = json!({
                    "kind": "Status", "apiVersion": "v1", "status": "Failure", "code": status, "reason": reason, "message": message,
                });
                return status.to_string().into();
            }
        };
        let r#type = (shape == ErrorShape::Model(ModelApi::Anthropic)).then_some("error");
        let problem =
            Problem { title, status, detail: message, message, error, r#type, facts: self };
        let mut body = serde_json::to_vec(&problem).unwrap_or_default();
        body.push(b'\n');
        body
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_that_may_have_run_is_never_told_to_repeat() {
        for code in [Code::Pending, Code::BadRequest, Code::Leak, Code::TooLarge, Code::Throttled] {
            let message = Refusal::new(code, "Why.").with_delivery(Delivery::Unknown).message();
            assert!(message.ends_with(&format!("Why. {CHECK}")), "{message}");
            assert!(!message.contains("Not executed"), "{message}");
        }
    }
}
