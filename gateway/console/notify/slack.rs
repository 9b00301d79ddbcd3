//! Messages for a Slack incoming webhook. They link to the hold: nobody votes from a summary.

use std::time::Duration;

use serde_json::{Value, json};

use crate::base::text;
use crate::model::HoldEvent;
use crate::present::hold::View;
use crate::present::lookalikes::annotated;

/// An incoming webhook takes one message a second.
pub const INTERVAL: Duration = Duration::from_secs(1);

/// Slack refuses a text of over 3,000 characters, and escaping makes one into five at most.
const MAX_TEXT_CHARS: usize = 580;

pub fn message(event: HoldEvent, view: &View, link: &str) -> Value {
    let title = match event {
        HoldEvent::Pending => "A call needs approval",
        HoldEvent::Reminder => "A call is still waiting for approval",
        HoldEvent::Approved => "A call was approved",
        HoldEvent::Rejected => "A call was rejected",
        HoldEvent::Expired => "A held call expired",
    };
    let user = &view.subject;
    let person = user.person.as_ref().map(|person| format!(", for {person}")).unwrap_or_default();
    let asker = annotated(&format!("Asked by {} ({}){person}", user.agent, user.actor));
    let needs = view.needs.iter().map(|need| {
        let reason = need.reason.as_deref().unwrap_or_default();
        let cast = need.counted();
        format!("{}: {reason} {cast} of {} from {}.", need.rule, need.quorum, need.group)
    });
    let rejecter = view.rejected_by.iter().map(|name| format!("Rejected by {name}."));
    let facts = [asker].into_iter().chain(rejecter).chain(view.reason.clone()).chain(needs);
    // A context block takes ten elements, and the hold's page has the rest.
    let facts: Vec<_> = facts.take(10).map(|fact| plain(&fact)).collect();
    let heading = format!("*{title}*  <{link}|Open {}>", view.id);
    json!({
        // This shows in notifications, and Slack reads it as markup.
        "text": format!("{title}: {}", view.id),
        "unfurl_links": false,
        "blocks": [
            { "type": "section", "text": { "type": "mrkdwn", "text": heading } },
            { "type": "section", "text": plain(&view.headline()) },
            { "type": "context", "elements": facts },
        ],
    })
}

/// Text in which Slack finds no markup, mention or emoji.
fn plain(text: &str) -> Value {
    let text = text::line(text);
    let text = text::shorten(&text, MAX_TEXT_CHARS);
    let text = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    json!({ "type": "plain_text", "text": text, "emoji": false })
}
