//! What every section of the config is made of: checked values, and the file that they came from.

mod values;

use std::ops::Range;
use std::path::{Path, PathBuf};

use miette::{Diagnostic, NamedSource, Report, SourceSpan};
use miette::{GraphicalReportHandler, GraphicalTheme};
use secrecy::SecretString;
use serde::de::DeserializeOwned;
use toml::Spanned;

pub use values::{FilePath, Name, Period, Size, Template, Wait, variable};

/// The config file itself, for resolving relative paths and for errors that point at a line.
#[derive(Default)]
pub struct ConfigFile {
    path: PathBuf,
    text: String,
    named: Vec<FilePath>,
}

/// A mistake in a file, shown with its line and a remedy.
#[derive(Debug, thiserror::Error, Diagnostic)]
#[error("{message}")]
pub struct FileError {
    message: String,
    #[source_code]
    text: NamedSource<String>,
    #[label("here")]
    span: Option<SourceSpan>,
    #[help]
    remedy: String,
}

impl FileError {
    pub fn report(
        file: &str,
        text: &str,
        span: Option<Range<usize>>,
        message: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Report {
        Report::new(Self {
            message: message.into(),
            text: NamedSource::new(file, text.to_owned()),
            span: span.map(Into::into),
            remedy: remedy.into(),
        })
    }
}

/// Ends the message about a variable that a template names.
const UNSET: &str = "is unset or empty";

pub fn is_unset_variable(report: &Report) -> bool {
    report.to_string().ends_with(UNSET)
}

/// A report with its file and line, but with no colours and none of the lines around it, which
/// in the config may hold secrets.
pub fn plain(report: &Report) -> String {
    let handler = GraphicalReportHandler::new_themed(GraphicalTheme::none());
    let mut text = String::new();
    let _ =
        handler.with_wrap_lines(false).with_context_lines(0).render_report(&mut text, &**report);
    text
}

impl ConfigFile {
    /// Reads `text`, the contents of the file at `path`, as a `T`.
    pub fn parse<T: DeserializeOwned>(path: PathBuf, text: String) -> miette::Result<(T, Self)> {
        let parsed = toml::from_str(&text);
        let file = Self { path, text, named: values::NAMED.take() };
        match parsed {
            Ok(sections) => Ok((sections, file)),
            Err(error) => Err(FileError::report(
                &file.path.to_string_lossy(),
                &file.text,
                error.span(),
                error.message(),
                "Correct this line. docs/configuration.md lists every key and its values.",
            )),
        }
    }

    /// An error about the part of the file that a [`Spanned`] value came from.
    pub fn error(
        &self,
        span: Range<usize>,
        message: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Report {
        FileError::report(&self.path.to_string_lossy(), &self.text, Some(span), message, remedy)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The folder that paths in the file are relative to.
    pub fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(Path::new("."))
    }

    pub fn resolve(&self, path: &FilePath) -> PathBuf {
        self.folder().join(&path.0)
    }

    /// Every [`FilePath`] in the file, resolved.
    pub fn named_paths(&self) -> impl Iterator<Item = PathBuf> {
        self.named.iter().map(|path| self.resolve(path))
    }

    /// Fills in a value's `${VARIABLES}`, pointing at it if one is unset.
    pub fn expand(&self, template: &Spanned<Template>) -> miette::Result<SecretString> {
        template.get_ref().expand().map_err(|error| {
            self.error(template.span(), error, "Set it in the gateway's environment.")
        })
    }
}

// The text may hold secrets.
impl std::fmt::Debug for ConfigFile {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.path.fmt(f)
    }
}
