//! Links from a number to the calls that it counts.

use std::fmt::Display;

use askama::filters::{Escaper, Html};
use jiff::Timestamp;

use super::show::Markup;

/// A search of the log. Only an auditor may follow one, so for others a number is only text.
#[derive(Clone)]
pub struct Links(Option<Vec<(&'static str, String)>>);

/// The query of a URL, without the values that are empty.
pub fn query<'a>(pairs: impl IntoIterator<Item = (&'a str, impl AsRef<str>)>) -> String {
    let mut query = form_urlencoded::Serializer::new(String::new());
    for (name, value) in pairs.into_iter().filter(|(_, value)| !value.as_ref().is_empty()) {
        query.append_pair(name, value.as_ref());
    }
    query.finish()
}

impl Links {
    pub fn new(is_auditor: bool) -> Self {
        Self(is_auditor.then(Vec::new))
    }

    pub fn with(&self, name: &'static str, value: impl Display) -> Self {
        let mut links = self.clone();
        if let Some(pairs) = &mut links.0 {
            pairs.retain(|(other, _)| *other != name);
            pairs.push((name, value.to_string()));
        }
        links
    }

    pub fn since(&self, time: &Timestamp) -> Self {
        self.with("since", format_args!("{time:.0}"))
    }

    pub fn to(&self, verdict: &str, text: impl Display) -> Markup {
        let mut html = String::new();
        let _ = Html.write_escaped_str(&mut html, &text.to_string());
        let Some(pairs) = self.with("verdict", verdict).0 else { return Markup(html) };
        Markup(format!(r#"<a href="/audit?{}">{html}</a>"#, query(pairs).replace('&', "&amp;")))
    }

    pub fn count(&self, verdict: &str, count: impl Display) -> Markup {
        match super::show::count(count) {
            none if none == "0" => Markup(none),
            count => self.to(verdict, count),
        }
    }
}
