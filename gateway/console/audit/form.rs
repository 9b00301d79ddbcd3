//! A search as a form and a URL hold it.

use serde::Deserialize;

use crate::audit::Filter;
use crate::present::runs::{parsed, period};
use crate::present::story::find::Query;

#[derive(Debug, Default, Clone, Deserialize)]
#[serde(default)]
pub struct FilterForm {
    pub text: String,
    pub since: String,
    pub until: String,
    pub actor: String,
    pub agent: String,
    pub person: String,
    pub host: String,
    pub tool: String,
    pub rule: String,
    pub approver: String,
    pub hold: String,
    pub verdict: String,
    /// Two numbers of seconds, such as `60-600`.
    pub waited: String,
    pub routine: String,
}

fn non_empty(text: &str) -> Option<String> {
    Some(text.trim().to_owned()).filter(|text| !text.is_empty())
}

impl FilterForm {
    /// The boxes that take a name, as label, field and value.
    pub fn names(&self) -> [(&'static str, &'static str, &str); 8] {
        [
            ("Actor", "actor", &self.actor),
            ("Agent", "agent", &self.agent),
            ("Acting for", "person", &self.person),
            ("Host or server", "host", &self.host),
            ("Tool or method", "tool", &self.tool),
            ("Rule", "rule", &self.rule),
            ("Approver", "approver", &self.approver),
            ("Hold", "hold", &self.hold),
        ]
    }

    pub fn pairs(&self) -> impl Iterator<Item = (&str, &str)> {
        let rest = [
            ("text", &self.text),
            ("since", &self.since),
            ("until", &self.until),
            ("verdict", &self.verdict),
            ("waited", &self.waited),
            ("routine", &self.routine),
        ];
        let names = self.names().into_iter().map(|(_, name, value)| (name, value));
        names.chain(rest.map(|(name, value)| (name, value.as_str())))
    }

    pub fn query(&self) -> Result<Query, String> {
        let [since, until] = period(&self.since, &self.until)?;
        let filter = Filter {
            actor: non_empty(&self.actor),
            agent: non_empty(&self.agent),
            person: non_empty(&self.person),
            since,
            until,
            host: non_empty(&self.host),
            tool: non_empty(&self.tool),
            rule: non_empty(&self.rule),
            approver: non_empty(&self.approver),
            hold: non_empty(&self.hold),
            text: non_empty(&self.text),
            ..Filter::default()
        };
        let wanted = parsed(&self.verdict, |text| {
            text.parse()
                .map_err(|_| format!("{text:?} is not a verdict, such as allow, hold or deny"))
        })?;
        let waited = parsed(&self.waited, |text| {
            let range = text
                .split_once('-')
                .and_then(|(from, to)| Some(from.parse().ok()?..to.parse().ok()?));
            range.ok_or_else(|| format!("{text:?} is not a wait in seconds, such as 60-600"))
        })?;
        Ok(Query { filter, wanted, waited, with_routine: !self.routine.is_empty() })
    }
}
