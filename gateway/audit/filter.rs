//! What to look for in the log.

use std::ops::Range;
use std::time::Duration;

use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};

use crate::base::config::Period;
use crate::model::{Entry, Event, Record, Verdict};
use crate::store::log::{Prefilter, SortKey, start_of};

const KINDS: [&str; 16] = [
    "decision",
    "refused",
    "outcome",
    "hold",
    "vote",
    "grant",
    "evidence",
    "run_start",
    "files",
    "run_end",
    "admin",
    "drift",
    "rules",
    "erased",
    "heartbeat",
    "sealed",
];

#[derive(Debug, Clone, Default, PartialEq, clap::Args)]
#[command(next_help_heading = "Filters")]
pub struct Filter {
    /// One running instance of an agent
    #[arg(long, value_name = "ID")]
    pub actor: Option<String>,
    /// Every actor of this agent
    #[arg(long, value_name = "NAME")]
    pub agent: Option<String>,
    /// The person for whom the agent acted
    #[arg(long, value_name = "NAME")]
    pub person: Option<String>,
    /// From a day in UTC (2026-11-01), an instant (2026-11-01T09:00:00Z) or a while ago (2h)
    #[arg(long, value_name = "WHEN", value_parser = Filter::since)]
    pub since: Option<Timestamp>,
    /// To the end of a day, or to an instant or a while ago
    #[arg(long, value_name = "WHEN", value_parser = Filter::until)]
    pub until: Option<Timestamp>,
    /// Calls to this host or MCP server
    #[arg(long, value_name = "NAME")]
    pub host: Option<String>,
    /// Calls of this tool, as TOOL or SERVER/TOOL
    #[arg(long, value_name = "NAME")]
    pub tool: Option<String>,
    /// Decisions and votes under this rule
    #[arg(long, value_name = "ID")]
    pub rule: Option<String>,
    /// Decisions with this verdict: allow, hold or deny
    #[arg(long, value_parser = Filter::verdict)]
    pub verdict: Option<Verdict>,
    /// This person's votes
    #[arg(long, value_name = "NAME")]
    pub approver: Option<String>,
    /// The records of one hold
    #[arg(long, value_name = "ID")]
    pub hold: Option<String>,
    /// Records of this kind
    #[arg(long, value_parser = KINDS)]
    pub kind: Option<String>,
    /// Records whose content holds this text, in any letter case
    #[arg(long, value_name = "TEXT")]
    pub text: Option<String>,
}

/// With `is_end`, a day, or a minute or a second as pages print them, is taken to its end.
fn parse_time(text: &str, is_end: bool) -> Result<Timestamp, String> {
    let text = text.trim();
    let in_utc = || {
        let civil = text.to_uppercase();
        let civil = civil.trim_end_matches("UTC").trim_end();
        let seconds = match civil.matches(':').count() {
            _ if !is_end || civil.contains('.') => 0,
            0 => 86_400,
            1 => 60,
            _ => 1,
        };
        let start = TimeZone::UTC.to_timestamp(civil.parse().ok()?).ok()?;
        start.checked_add(Duration::from_secs(seconds)).ok()
    };
    let ago = || {
        let period = SignedDuration::try_from(text.parse::<Period>().ok()?.0).ok()?;
        Timestamp::now().checked_sub(period).ok()
    };
    text.parse().ok().or_else(in_utc).or_else(ago).ok_or_else(|| {
        format!("{text:?} is not a time such as 2026-11-01, 2026-11-01T09:00:00Z or 2h")
    })
}

fn is(wanted: Option<&String>, test: impl FnOnce(&str) -> bool) -> bool {
    wanted.is_none_or(|wanted| test(wanted))
}

impl Filter {
    pub fn actor(id: &str) -> Self {
        Self { actor: Some(id.into()), ..Self::default() }
    }

    pub fn since(text: &str) -> Result<Timestamp, String> {
        parse_time(text, false)
    }

    pub fn until(text: &str) -> Result<Timestamp, String> {
        parse_time(text, true)
    }

    /// An empty period would pass for one in which nothing happened.
    pub fn check_period(since: Option<Timestamp>, until: Option<Timestamp>) -> Result<(), String> {
        match since.zip(until).filter(|(since, until)| since > until) {
            Some((since, until)) => Err(format!(
                "the period begins at {since:.0}, which is after its end at {until:.0}"
            )),
            None => Ok(()),
        }
    }

    pub fn verdict(text: &str) -> Result<Verdict, String> {
        serde_json::from_value(text.to_lowercase().into())
            .map_err(|_| format!("{text:?} is not allow, hold or deny"))
    }

    /// The record that `by` read content within this filter. The text searched for is left out,
    /// since it may be the very thing that is later erased.
    pub fn reading(&self, by: &str) -> Entry {
        Entry::admin("read_content", Some(by), Some(self.actor.as_deref().unwrap_or("*")))
    }

    fn host_name(&self) -> Option<&str> {
        self.host.as_deref().map(|host| host.trim_end_matches('.'))
    }

    /// Whether the record is in the period and on the timeline asked for.
    pub fn covers(&self, record: &Record) -> bool {
        let subject = record.subject.as_ref();
        self.since.is_none_or(|since| record.time >= since)
            && self.until.is_none_or(|until| record.time < until)
            && is(self.actor.as_ref(), |id| subject.is_some_and(|s| s.actor == id))
            && is(self.agent.as_ref(), |name| subject.is_some_and(|s| s.agent == name))
            && is(self.person.as_ref(), |name| {
                subject
                    .and_then(|s| s.person.as_ref())
                    .is_some_and(|p| p.eq_ignore_ascii_case(name))
            })
            && is(self.kind.as_ref(), |kind| record.event.kind() == kind)
    }

    /// Whether the event is about the host, tool, rule, verdict, approver and hold asked for.
    pub fn describes(&self, event: &Event) -> bool {
        let decided = event.decided();
        let (rules, approver) = match event {
            Event::Decision(decided) => {
                ([&decided.rules[..], &decided.permits, &decided.grants], None)
            }
            Event::Vote { rules, approver, .. } => ([&rules[..], &[], &[]], Some(approver)),
            _ => ([&[][..]; 3], None),
        };
        let is_tool = |action: &str, name: &str| {
            action.split_once('/').map_or(action.eq_ignore_ascii_case(name), |(_, tool)| {
                [action, tool].contains(&name)
            })
        };
        self.host_name().is_none_or(|h| event.resource().is_some_and(|r| r.eq_ignore_ascii_case(h)))
            && is(self.tool.as_ref(), |name| decided.is_some_and(|d| is_tool(&d.action, name)))
            && is(self.rule.as_ref(), |id| rules.into_iter().flatten().any(|rule| rule == id))
            && self.verdict.is_none_or(|verdict| decided.is_some_and(|d| d.verdict == verdict))
            && is(self.approver.as_ref(), |n| approver.is_some_and(|a| a.eq_ignore_ascii_case(n)))
            && is(self.hold.as_ref(), |id| event.hold() == Some(id))
    }

    /// Pieces of JSON that every matching leaf contains, so that few others are checked and parsed.
    pub(super) fn prefilter(&self) -> Prefilter {
        let json = |text: &String| serde_json::Value::from(&**text).to_string();
        let field = |name, value: &Option<_>| Some(format!("\"{name}\":{}", json(value.as_ref()?)));
        let present = |name, wanted: bool| wanted.then(|| format!("\"{name}\":"));
        let covering = [
            field("agent", &self.agent),
            field("kind", &self.kind),
            present("person", self.person.is_some()),
        ];
        let describing = [
            present("resource", self.host.is_some()),
            self.tool.as_ref().and_then(|tool| Some(json(tool).strip_prefix('"')?.to_owned())),
            self.rule.as_ref().map(json),
            self.verdict.map(|verdict| format!("\"verdict\":{}", serde_json::json!(verdict))),
            present("approver", self.approver.is_some()),
            field("hold", &self.hold),
        ];
        let with =
            |more: &[Option<String>]| covering.iter().chain(more).flatten().cloned().collect();
        let any_of = match (&self.approver, &self.text) {
            // A vote is also found by what its call has.
            (Some(_), _) => vec![with(&[present("approver", true), field("hold", &self.hold)])],
            (None, Some(_)) => {
                vec![with(&describing), with(&[field("kind", &Some("outcome".into()))])]
            }
            (None, None) => vec![with(&describing)],
        };
        Prefilter { actor: self.actor.clone(), any_of }
    }

    /// The places between which its period's records lie.
    pub(super) fn period(&self) -> Range<SortKey> {
        // A record's time is whole milliseconds, and the limit may lie between two.
        let until = self.until.map_or(i64::MAX, |until| until.as_millisecond() + 1);
        start_of(self.since.map_or(i64::MIN, |since| since.as_millisecond()))..start_of(until)
    }
}
