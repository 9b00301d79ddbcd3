//! One-line summaries for approvers, such as "Refund 140.00 USD".

use jiff::Timestamp;

use super::Rules;
use super::facts::{Buffers, Facts, PolicyRequest, number};
use super::pattern::{PathPattern, placeholders};
use super::rule::{Field, RuleError};
use crate::base::text;
use crate::model::call::AliasCause;
use crate::model::call::git;
use crate::model::{Call, History, Principal};

/// More than a summary has room for.
const MAX_REFS: usize = 50;

const NO_MINOR_UNIT: [&str; 14] = [
    "BIF", "CLP", "DJF", "GNF", "JPY", "KMF", "KRW", "PYG", "RWF", "VND", "VUV", "XAF", "XOF",
    "XPF",
];
const THREE_PLACES: [&str; 7] = ["BHD", "IQD", "JOD", "KWD", "LYD", "OMR", "TND"];
/// Payment services and ISO 4217 disagree on these, so an amount could be shown 100 times off.
const DISPUTED: [&str; 3] = ["ISK", "MGA", "UGX"];

pub(super) struct Template(Vec<Part>);

enum Part {
    Text(String),
    Host,
    Path,
    Segment(String),
    Field(Field),
    Money { minor_units: Field, currency: Field },
}

fn field(name: &str) -> Result<Field, RuleError> {
    let remedy = "Write {args.NAME}, {query.NAME}, {git.refs}, {graphql.fields}, {host}, {path}, \
        {money args.AMOUNT args.CURRENCY}, or a {name} from the entry's path.";
    let wrong = || RuleError::new(format!("a summary cannot show {{{name}}}"), remedy);
    Field::parse(name).ok().filter(|field| !field.steps.is_empty()).ok_or_else(wrong)
}

fn money(minor_units: &str, currency: &str) -> Option<String> {
    let amount = number::from_text(minor_units, 0)?.exact()?;
    let code = currency.to_uppercase();
    let places = match code.as_str() {
        code if code.len() != 3 || DISPUTED.contains(&code) => return None,
        code if NO_MINOR_UNIT.contains(&code) => 0,
        code if THREE_PLACES.contains(&code) => 3,
        _ => 2,
    };
    Some(format!("{} {code}", number::with_point(amount, places)))
}

impl Template {
    pub fn parse(text: &str, paths: &[PathPattern]) -> Result<Self, RuleError> {
        let mut parts = Vec::new();
        for (literal, inside) in placeholders(text)? {
            parts.push(Part::Text(literal.into()));
            let Some(inside) = inside else { continue };
            parts.push(match inside.split_whitespace().collect::<Vec<_>>().as_slice() {
                [name] if paths.iter().any(|path| path.has(name)) => Part::Segment((*name).into()),
                ["host"] => Part::Host,
                ["path"] => Part::Path,
                ["money", amount, currency] => {
                    Part::Money { minor_units: field(amount)?, currency: field(currency)? }
                }
                _ => Part::Field(field(inside.trim())?),
            });
        }
        Ok(Self(parts))
    }

    pub fn fields(&self) -> impl Iterator<Item = &Field> {
        self.0.iter().flat_map(|part| match part {
            Part::Field(field) => vec![field],
            Part::Money { minor_units, currency } => vec![minor_units, currency],
            _ => Vec::new(),
        })
    }

    /// `None` if the call lacks something that it shows.
    fn fill<'a>(&'a self, facts: &mut Facts<'a, '_>, paths: &[PathPattern]) -> Option<String> {
        let call = facts.question.call;
        let path = call.as_http().map(|http| http.path.normal());
        let mut line = String::new();
        for part in &self.0 {
            let value = match part {
                Part::Text(text) => {
                    line += text;
                    continue;
                }
                Part::Host => call.resource().to_owned(),
                Part::Path => path.as_deref()?.to_owned(),
                Part::Segment(name) => {
                    paths.iter().find_map(|one| one.segment(path.as_deref()?, name))?.to_owned()
                }
                Part::Field(field) => facts.shown(field)?,
                Part::Money { minor_units, currency } => {
                    money(&facts.shown(minor_units)?, &facts.shown(currency)?)?
                }
            };
            // One long value must not push the others out of sight.
            line += &text::shorten(&value, 80);
        }
        Some(line)
    }
}

impl Rules {
    /// One line that tells an approver what is asked. It holds the agent's text.
    pub fn summary(&self, call: &Call) -> String {
        let mut summary = self.summary_as_sent(call);
        let aliases = self.aliases(call).unwrap_or_default();
        for alias in aliases.iter().filter(|alias| alias.cause == AliasCause::Override) {
            let overridden = self.summary_as_sent(&alias.call);
            // It leads, since it is what the server is likely to do.
            summary = format!("{}, sent as: {summary}", text::shorten(&overridden, 200));
        }
        summary
    }

    fn summary_as_sent(&self, call: &Call) -> String {
        let actor = Principal::imagined("", Vec::new(), Default::default());
        let history = History::default();
        let buffers = Buffers::default();
        let question =
            PolicyRequest { actor: &actor, call, time: Timestamp::now(), history: &history };
        let mut facts = Facts::new(self, question, &buffers);
        let mut entries = self.effects.candidates(call);
        entries.retain(|entry| entry.fits_method(call));
        let pinned =
            self.tools.of(call).and_then(|tool| Some((tool.effect, tool.summary.as_ref()?)));
        // Each ref or element gives a line, and only the strictest are shown.
        let mut lines = Vec::new();
        loop {
            let matching = entries.iter().filter(|entry| entry.matches(&mut facts) == Ok(true));
            let mut matching: Vec<_> = matching.collect();
            matching.sort_by_key(|entry| std::cmp::Reverse(entry.is));
            let strictest = matching.first().and_then(|entry| entry.is);
            let of_entry =
                matching.iter().filter(|entry| entry.is == strictest).find_map(|entry| {
                    entry
                        .summaries
                        .iter()
                        .find_map(|template| template.fill(&mut facts, &entry.paths))
                });
            let of_pin = pinned.and_then(|(_, template)| template.fill(&mut facts, &[]));
            let effect = strictest.or(pinned.map(|(effect, _)| effect));
            lines.push((effect.unwrap_or(super::Effect::Irreversible), of_entry.or(of_pin)));
            match facts.next_reading() {
                Ok(true) => {}
                Ok(false) => break,
                Err(_) => return plain_summary(call),
            }
        }
        let strictest = lines.iter().map(|(effect, _)| *effect).max();
        let shown = lines.into_iter().filter(|(effect, _)| Some(*effect) == strictest);
        let Some(mut shown) = shown.map(|(_, line)| line).collect::<Option<Vec<_>>>() else {
            return plain_summary(call);
        };
        shown.dedup();
        shown.join("; ")
    }
}

/// For a call with no template. All pushes to a repository have the same headline.
fn plain_summary(call: &Call) -> String {
    let git = call
        .as_http()
        .and_then(|http| git::read(http).ok()?)
        .filter(|git| !git.commands.updates.is_empty());
    let Some(git) = git.filter(|_| call.api().is_none()) else { return call.headline() };
    let each = git.commands.updates.iter().take(MAX_REFS).map(|update| {
        format!("{} {}", if update.deletes() { "delete" } else { "push" }, update.name)
    });
    format!("In {}/{}: {}", call.resource(), git.repository, Vec::from_iter(each).join(", "))
}
