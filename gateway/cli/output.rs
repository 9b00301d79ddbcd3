//! What commands print.

use std::fmt::Display;
use std::io::{IsTerminal, Write};

use miette::{IntoDiagnostic, MietteHandlerOpts, Result};
use serde::Serialize;
use tracing_subscriber::EnvFilter;

use crate::base::text;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

/// Sets up diagnostics and error reports, both on standard error.
pub fn install(format: LogFormat) {
    // Wrapping would break paths and names that people and scripts search for.
    let _ = miette::set_hook(Box::new(|_| {
        Box::new(MietteHandlerOpts::new().wrap_lines(false).build())
    }));
    // Libraries log requests' contents, so they are silent unless asked.
    let filter =
        EnvFilter::try_from_env("TOLLHOUSE_LOG").unwrap_or_else(|_| "tollhouse=info".into());
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr);
    match format {
        LogFormat::Text => {
            logs.with_target(false).with_ansi(std::io::stderr().is_terminal()).init()
        }
        LogFormat::Json => logs.json().flatten_event(true).init(),
    }
}

/// How a command prints its result.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OutputFormat {
    Text,
    Json,
}

impl OutputFormat {
    /// From a command's `--json`.
    pub fn from_flag(json: bool) -> Self {
        if json { Self::Json } else { Self::Text }
    }
}

/// Prints a line. If the reader has gone, as `head` does, the command ends quietly.
pub fn print(line: impl Display) {
    if let Err(error) = writeln!(std::io::stdout(), "{line}") {
        if error.kind() != std::io::ErrorKind::BrokenPipe {
            eprintln!("cannot write the output: {error}");
        }
        std::process::exit(141);
    }
}

/// Prints an agent's text under a label. The bar keeps it from passing for the gateway's own words.
pub fn print_passage(indent: &str, label: &str, text: &str) {
    print(format_args!("{indent}{}:", text::line(label)));
    // Standard output is flushed at each print, so a long passage is printed at once.
    let lines = Vec::from_iter(text::block(text).lines().map(|line| format!("{indent}| {line}")));
    if !lines.is_empty() {
        print(lines.join("\n"));
    }
}

/// Prints one object on one line, with hidden characters escaped so that a terminal shows them.
pub fn json(value: &impl Serialize) -> Result<()> {
    print(escape_hidden(&serde_json::to_string(value).into_diagnostic()?));
    Ok(())
}

/// The same for a listing's object that has its id under another name.
pub fn json_with_id<T: Serialize>(id: &str, value: &T) -> Result<()> {
    #[derive(Serialize)]
    struct Listed<'a, T> {
        id: &'a str,
        #[serde(flatten)]
        value: &'a T,
    }
    json(&Listed { id, value })
}

/// A line of JSON, with its hidden characters as `\u` escapes.
pub fn escape_hidden(json: &str) -> String {
    let mut line = String::new();
    for c in json.chars() {
        if !text::is_hidden(c) {
            line.push(c);
        } else {
            line.extend(c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
        }
    }
    line
}

/// Prints aligned columns, the first row being their titles. Cells may hold an agent's text.
pub fn table<const N: usize>(titles: [&str; N], rows: impl IntoIterator<Item = [String; N]>) {
    let rows = rows.into_iter().map(|row| row.map(|cell| text::line(&cell).into_owned()));
    let rows: Vec<_> = std::iter::once(titles.map(str::to_owned)).chain(rows).collect();
    let mut widths = [0; N];
    for row in &rows {
        for (width, cell) in widths.iter_mut().zip(row) {
            *width = cell.chars().count().clamp(*width, 1000);
        }
    }
    for row in &rows {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  "));
        print(cells.collect::<String>().trim_end());
    }
}
