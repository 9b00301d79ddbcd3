//! The attributes of the context that have no members.

use cedar_policy_core::ast::Value;

use super::{Facts, Known, PolicyRequest, Unknown, construct, evaluate};
use crate::policy::rule::Source;

fn set_of<'t>(texts: impl IntoIterator<Item = &'t String>) -> Value {
    Value::set_of_lits(texts.into_iter().map(|text| text.as_str().into()), None)
}

impl<'a, 'c: 'a> Facts<'a, 'c> {
    pub(super) fn simple(&mut self, source: Source) -> Known<Option<Value>> {
        if let Some((_, known)) = self.simple.iter().find(|(other, _)| *other == source) {
            return known.clone();
        }
        let value = self.compute(source);
        self.simple.push((source, value.clone()));
        value
    }

    pub fn operation(&mut self) -> Known<&'a str> {
        self.operation
            .get_or_insert_with(|| self.rules.effects.operation(self.question.call))
            .clone()
    }

    fn compute(&mut self, source: Source) -> Known<Option<Value>> {
        let PolicyRequest { call, time, history, .. } = self.question;
        let http = call.as_http();
        let action = call.as_mcp().map(|mcp| &mcp.action);
        Ok(match source {
            Source::Effect => Some(evaluate::effect(self.effect.clone()?)),
            Source::Uri => self.target(action.and_then(|action| action.uri()))?,
            Source::Name => self.target(action.and_then(|action| action.name()))?,
            Source::Scheme => http.map(|http| http.scheme.as_str().into()),
            Source::Path => {
                Some(http.map(|http| http.path.normal()).unwrap_or_default().as_ref().into())
            }
            Source::Operation => Some(self.operation()?.into()),
            Source::Port => call.address().map(|(_, port)| i64::from(port).into()),
            _ if self.hypothetical => return Err(Unknown::Pending),
            Source::Time => construct("datetime", &format!("{time:.3}")),
            Source::Findings => Some(set_of(call.findings())),
            Source::Redacted => Some(set_of(call.redacted())),
            Source::History => {
                self.consulted = true;
                self.read_labels = true;
                Some(set_of(&history.labels))
            }
            Source::HasCardNumber => Some(self.has_card_number()?.into()),
            _ if Source::DESTINATIONS.contains(&source) => {
                Some(set_of(&self.destination_set(source)?))
            }
            _ => None,
        })
    }

    /// In a hypothetical call an empty URI or name stands for any, as for a resource template.
    fn target(&self, target: Option<&str>) -> Known<Option<Value>> {
        match target {
            Some("") if self.hypothetical => Err(Unknown::Pending),
            _ => Ok(target.map(Value::from)),
        }
    }
}
