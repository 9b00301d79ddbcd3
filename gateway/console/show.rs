//! How templates write an agent's text, times and numbers.

use std::fmt::{self, Display, Write};

use askama::filters::{Escaper, Html, HtmlSafe};
use jiff::Timestamp;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

pub use crate::present::hold::span;
use crate::present::lookalikes::{self, Glyph};

/// Markup that this module made, which a template does not escape again.
pub struct Markup(String);

impl HtmlSafe for Markup {}

impl Display for Markup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// One line of an agent's text, with hidden and look-alike characters marked.
pub fn text(text: impl Display) -> Markup {
    marked(&text.to_string(), &[])
}

/// The same for a `<pre>`, keeping line feeds and tabs.
pub fn block(text: impl Display) -> Markup {
    marked(&text.to_string(), &['\n', '\t'])
}

fn marked(text: &str, kept: &[char]) -> Markup {
    // Right-to-left letters must not reorder the console's own words around them.
    let mut html = String::from(r#"<bdi dir="ltr">"#);
    for glyph in lookalikes::glyphs(text) {
        let _ = match glyph {
            Glyph::Hidden(c) if kept.contains(&c) => html.write_char(c),
            Glyph::Plain(c) => Html.write_escaped_char(&mut html, c),
            Glyph::Hidden(c) => {
                let class = if "\r\n\t".contains(c) { "blank" } else { "unseen" };
                write!(html, r#"<span class="{class}">U+{:04X}</span>"#, u32::from(c))
            }
            Glyph::Lookalike(c) => {
                write!(
                    html,
                    r#"<span class="alike">{c}<small>U+{:04X}</small></span>"#,
                    u32::from(c)
                )
            }
        };
    }
    Markup(html + "</bdi>")
}

/// A moment in UTC.
pub fn time(time: &Timestamp) -> Markup {
    let shown = time.strftime("%Y-%m-%d %H:%M:%S UTC");
    Markup(format!(r#"<time datetime="{time:.3}">{shown}</time>"#))
}

/// The time since or until a moment, such as `4 min`. The script keeps it current.
pub fn distance(time: &Timestamp) -> Markup {
    let seconds = time.duration_since(Timestamp::now()).as_secs();
    let exact = time.strftime("%Y-%m-%d %H:%M:%S UTC");
    let shown = span(seconds.abs());
    Markup(format!(
        r#"<time datetime="{time:.3}" title="{exact}" data-seconds="{seconds}">{shown}</time>"#
    ))
}

/// A count with its thousands set apart.
pub fn count(count: impl Display) -> String {
    let digits: Vec<_> = count.to_string().chars().collect();
    let groups: Vec<String> = digits.rchunks(3).rev().map(String::from_iter).collect();
    groups.join(",")
}

/// Text as one segment of a path, or one value of a query.
pub fn in_url(text: impl AsRef<str>) -> String {
    const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
    utf8_percent_encode(text.as_ref(), ESCAPED).to_string()
}

/// An error's message with a capital and a full stop.
pub fn sentence(message: &impl Display) -> String {
    let message = message.to_string();
    let mut rest = message.trim_end_matches('.').chars();
    let first: String = rest.next().into_iter().flat_map(char::to_uppercase).collect();
    format!("{first}{}.", rest.as_str())
}
