//! The attributes of the context that have no members.

use cedar_policy_core::ast::Value;

use super::node::{self, Node};
use super::{Facts, Known, Question, Unknown, construct, evaluate, failed, json};
use crate::model::{Call, McpAction, McpCall};
use crate::policy::destinations::{self, Destination};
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

    fn compute(&mut self, source: Source) -> Known<Option<Value>> {
        use McpAction::{Complete, GetPrompt, ReadResource, SubscribeResource};
        let Question { call, time, history, .. } = self.question;
        Ok(match (source, call) {
            (Source::Effect, _) => Some(evaluate::effect(self.effect.clone()?)),
            (
                Source::Uri,
                Call::Mcp(McpCall {
                    action: ReadResource { uri: target } | SubscribeResource { uri: target },
                    ..
                }),
            )
            | (
                Source::Name,
                Call::Mcp(McpCall {
                    action: GetPrompt { name: target } | Complete { name: target },
                    ..
                }),
            ) => {
                // An empty one stands for any, as for a resource template, which has no URI yet.
                if self.hypothetical && target.is_empty() {
                    return Err(Unknown::Pending);
                }
                Some(target.as_str().into())
            }
            (Source::Scheme, Call::Http(http)) => Some(http.scheme.as_str().into()),
            (Source::Path, Call::Http(http)) => Some(http.path.normal().as_ref().into()),
            (Source::Port, Call::Http(http)) => Some(i64::from(http.port).into()),
            (Source::Port, Call::Tunnel(tunnel)) => Some(i64::from(tunnel.port).into()),
            (Source::Path, _) => Some("".into()),
            (Source::Uri | Source::Name | Source::Scheme | Source::Port, _) => None,
            _ if self.hypothetical => return Err(Unknown::Pending),
            (Source::Time, _) => construct("datetime", &format!("{time:.3}")),
            (Source::Findings, Call::Http(http)) => Some(set_of(&http.findings)),
            (Source::Findings, Call::Mcp(mcp)) => Some(set_of(&mcp.findings)),
            (Source::Findings, Call::Tunnel(_)) => Some(set_of([])),
            (Source::History, _) => {
                (self.consulted, self.read_labels) = (true, true);
                Some(set_of(&history.labels))
            }
            (Source::Destinations, _) => {
                Some(set_of(self.destinations()?.iter().map(Destination::text)))
            }
            (Source::Strangers, _) => {
                let granted = destinations::Known::granted(self.question.actor);
                let mut all = self.destinations()?;
                all.retain(|one| !self.rules.known.covers(one) && !granted.covers(one));
                Some(set_of(all.iter().map(Destination::text)))
            }
            _ => None,
        })
    }

    /// What the destination arguments name, and the hosts of links in any argument.
    fn destinations(&mut self) -> Known<Vec<Destination>> {
        let fields = self.addressed_by.clone()?;
        let mut found = Vec::new();
        for field in &fields {
            for node in self.find_all(field)? {
                let node = self.tree.node(node);
                let list = node.text().err().map(|_| node.elements());
                let list = list.transpose().map_err(|flaw| failed(field, flaw))?;
                let nodes = list.as_deref().unwrap_or(std::slice::from_ref(node));
                for node in nodes.iter().filter(|node| !node.is_null()) {
                    let text = node.text().map_err(|flaw| failed(field, flaw))?;
                    found.extend(Destination::parse(&text));
                }
            }
        }
        for source in [Source::Args, Source::Query].into_iter().filter(|_| !fields.is_empty()) {
            match self.root(source)?.map(|root| self.tree.node(root)) {
                Some(Node::Json(json)) => {
                    for text in json::strings(json) {
                        destinations::add_links(
                            &text.map_err(|flaw| failed("args", flaw))?,
                            &mut found,
                        );
                    }
                }
                Some(Node::Form(pairs)) => {
                    pairs.iter().for_each(|pair| destinations::add_links(&pair.value, &mut found));
                }
                _ => {}
            }
        }
        if found.len() > destinations::MOST {
            return Err(failed("destinations", node::too_many()));
        }
        Ok(found)
    }
}
