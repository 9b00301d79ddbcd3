//! How templates write an agent's text, times and numbers.

use std::fmt::{self, Display, Write};

use askama::filters::{Escaper, Html, HtmlSafe};
use jiff::Timestamp;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

pub use super::once::field as once;
pub use crate::base::text::{sentence, thousands as count};
pub use crate::present::hold::span;
use crate::present::lookalikes::{self, Glyph};
use crate::present::padding;

/// Markup that the console made, which a template does not escape again.
pub struct Markup(pub(super) String);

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
    for (piece, padding) in padding::split(text) {
        for (run, is_right_to_left) in lookalikes::directions(piece) {
            // Nor the numbers that follow them.
            html += if is_right_to_left {
                r#"<bdi class="rtl" title="Written from right to left">"#
            } else {
                ""
            };
            lookalikes::glyphs(run).for_each(|glyph| write_glyph(&mut html, glyph, kept));
            html += if is_right_to_left { "</bdi>" } else { "" };
        }
        if let Some(padding) = padding {
            let line = if padding.breaks_line && kept.contains(&'\n') { "\n" } else { "" };
            let _ = write!(html, r#"{line}<span class="blank">{padding}</span>{line}"#);
        }
    }
    Markup(html + "</bdi>")
}

fn write_glyph(html: &mut String, glyph: Glyph, kept: &[char]) {
    let _ = match glyph {
        Glyph::Hidden(c) if kept.contains(&c) => html.write_char(c),
        Glyph::Plain(c) => Html.write_escaped_char(html, c),
        Glyph::Space(c) => {
            write!(html, r#"<span class="space" title="U+{:04X}">{c}</span>"#, u32::from(c))
        }
        Glyph::Hidden(c) => {
            let class = if "\r\n\t".contains(c) { "blank" } else { "unseen" };
            write!(html, r#"<span class="{class}">U+{:04X}</span>"#, u32::from(c))
        }
        Glyph::Lookalike(c) => {
            write!(html, r#"<span class="alike">{c}<small>U+{:04X}</small></span>"#, u32::from(c))
        }
    };
}

/// A moment in UTC.
pub fn time(time: &Timestamp) -> Markup {
    let shown = time.strftime("%Y-%m-%d %H:%M:%S UTC");
    Markup(format!(r#"<time datetime="{time:.3}">{shown}</time>"#))
}

/// The same with the day only in its title, where a page has many.
pub fn clock(time: &Timestamp) -> Markup {
    let (exact, shown) = (time.strftime("%Y-%m-%d %H:%M:%S UTC"), time.strftime("%H:%M:%S"));
    Markup(format!(r#"<time datetime="{time:.3}" title="{exact}">{shown}</time>"#))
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

/// Text as one segment of a path, or one value of a query.
pub fn in_url(text: impl AsRef<str>) -> String {
    const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
    utf8_percent_encode(text.as_ref(), ESCAPED).to_string()
}
