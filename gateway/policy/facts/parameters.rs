//! Many servers merge the query with the body's fields, so a parameter may come in either.

use super::names::Spelling;
use super::node::{Node, NodeId};
use super::{Facts, Known, Unknown, body, failed};
use crate::model::call::overrides::may_be_form;
use crate::policy::rule::{Field, Source, Step};

impl<'a, 'c: 'a> Facts<'a, 'c> {
    pub(super) fn check_not_in_query(&mut self, field: &Field) -> Known<()> {
        if let (Source::Args, Some(step)) = (field.source, field.steps.first())
            && self.question.call.as_http().is_some_and(|http| http.query.is_some())
            && let Some(query) = self.root(Source::Query)?
            && let Node::Form(pairs) = self.tree.node(query)
        {
            self.readings.charge(pairs.len() * 64);
            if pairs.iter().any(|pair| pair.resembles(Step::of(step).name)) {
                return Err(failed(field, "is in the query string, and must be only in the body"));
            }
        }
        Ok(())
    }

    /// If a query parameter is also a field of a form body, gives the form, and where it is read
    /// by a server that ignores the form, one that prefers the query and one that prefers the form.
    pub(super) fn places_of(&mut self, field: &'a Field) -> Known<Option<(NodeId, [NodeId; 3])>> {
        let (Source::Query, Some(step)) = (field.source, field.steps.first()) else {
            return Ok(None);
        };
        let form = self.form().map_err(|unknown| match unknown {
            Unknown::Failed(why) => failed(field, format_args!("may be in the body, which {why}")),
            pending => pending,
        });
        let (Some(form), Some(query)) = (form?, self.root(Source::Query)?) else { return Ok(None) };
        let mut is_in = |place| {
            let member = self.tree.member(place, Step::of(step).name, Spelling::Words);
            member.map(|member| member.is_some()).map_err(|flaw| failed(field, flaw))
        };
        if !is_in(form)? {
            return Ok(None);
        }
        let first_found = if is_in(query)? { query } else { form };
        Ok(Some((form, [query, first_found, form])))
    }

    fn form(&mut self) -> Known<Option<NodeId>> {
        if let Some(known) = &self.form {
            return known.clone();
        }
        let form = self.open_form().map(|node| node.map(|node| self.tree.add(node)));
        self.form.insert(form).clone()
    }

    fn open_form(&self) -> Known<Option<Node<'a>>> {
        let http = self.question.call.as_http().filter(|http| !http.body.is_empty());
        let Some(http) = http.filter(|http| may_be_form(http) || body::is_multipart(http)) else {
            return Ok(None);
        };
        let fields = body::form_fields(http, self.body(http)?, &self.rules.snapshot.settings);
        fields.map(Some).map_err(|why| Unknown::Failed(why.into()))
    }
}
