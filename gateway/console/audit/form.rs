//! A filter as a form holds it.

use serde::Deserialize;

use crate::audit::Filter;
use crate::console::page::Problem;
use crate::store::log::SortKey;

#[derive(Debug, Default, Clone, PartialEq, Deserialize)]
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
    pub verdict: String,
    pub approver: String,
    /// Where the page before this one ended.
    pub after: String,
}

fn non_empty(text: &str) -> Option<String> {
    Some(text.trim().to_owned()).filter(|text| !text.is_empty())
}

fn parsed<T>(text: &str, parse: fn(&str) -> Result<T, String>) -> Result<Option<T>, Problem> {
    non_empty(text)
        .map(|text| parse(&text))
        .transpose()
        .map_err(|why| Problem::bad_request(why + "."))
}

impl FilterForm {
    /// The boxes that take a name, as label, field and value.
    pub fn names(&self) -> [(&'static str, &'static str, &str); 7] {
        [
            ("Actor", "actor", &self.actor),
            ("Agent", "agent", &self.agent),
            ("Acting for", "person", &self.person),
            ("Host or server", "host", &self.host),
            ("Tool", "tool", &self.tool),
            ("Rule", "rule", &self.rule),
            ("Approver", "approver", &self.approver),
        ]
    }

    pub fn filter(&self) -> Result<Filter, Problem> {
        Ok(Filter {
            actor: non_empty(&self.actor),
            agent: non_empty(&self.agent),
            person: non_empty(&self.person),
            since: parsed(&self.since, Filter::since)?,
            until: parsed(&self.until, Filter::until)?,
            host: non_empty(&self.host),
            tool: non_empty(&self.tool),
            rule: non_empty(&self.rule),
            verdict: parsed(&self.verdict, Filter::verdict)?,
            approver: non_empty(&self.approver),
            text: non_empty(&self.text),
            ..Filter::default()
        })
    }

    pub fn after(&self) -> Option<SortKey> {
        let (time, id) = self.after.split_once('-')?;
        let (log, seq) = id.split_once('-')?;
        Some((time.parse().ok()?, log.into(), seq.parse().ok()?))
    }

    /// The query of the same search, going on after a place.
    pub fn query_after(&self, (time, log, seq): &SortKey) -> String {
        let after = format!("{time}-{log}-{seq}");
        let rest = [
            ("text", &self.text),
            ("since", &self.since),
            ("until", &self.until),
            ("verdict", &self.verdict),
            ("after", &after),
        ];
        let names = self.names().into_iter().map(|(_, name, value)| (name, value));
        let pairs = names.chain(rest.map(|(name, value)| (name, value.as_str())));
        let pairs = pairs.filter(|(_, value)| !value.is_empty());
        form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish()
    }
}
