//! `tollhouse.toml`. Each module declares its own section, and this one reads the file.

mod values;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::ops::Range;
use std::path::{Path, PathBuf};

use miette::{Diagnostic, NamedSource, Report, SourceSpan};
use secrecy::SecretString;
use serde::Deserialize;
use toml::Spanned;

use crate::{approval, audit, console, egress, identity, limits, mcp, policy, sandbox};
pub use values::{FilePath, Name, Period, Size, Template, Wait};

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    state: Option<FilePath>,
    policies: Option<FilePath>,
    database: Option<Spanned<Template>>,
    pub listen: Listen,
    pub issuer: Vec<Spanned<identity::IssuerConfig>>,
    pub approval: approval::Config,
    pub audit: audit::Config,
    pub console: console::Config,
    pub egress: egress::Config,
    pub effect: Vec<Spanned<policy::EffectEntry>>,
    pub route: BTreeMap<Name, egress::RouteConfig>,
    pub mcp: BTreeMap<Name, Spanned<mcp::ServerConfig>>,
    pub credential: Vec<Spanned<egress::secrets::CredentialConfig>>,
    pub agent: BTreeMap<String, sandbox::AgentConfig>,
    pub limits: limits::Config,
    #[serde(skip)]
    source: Source,
    #[serde(skip)]
    named: Vec<FilePath>,
}

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Listen {
    pub agents: SocketAddr,
    pub console: SocketAddr,
}

#[derive(Default)]
struct Source {
    file: PathBuf,
    text: String,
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

impl Config {
    pub fn load(file: &Path) -> miette::Result<Self> {
        let text = std::fs::read_to_string(file).map_err(|error| {
            miette::miette!(
                help = "Write one with `tollhouse init`, or name yours with --config.",
                "cannot read {}: {error}",
                file.display()
            )
        })?;
        let file = std::path::absolute(file).map_err(Report::from_err)?;
        Self::parse(file, text)
    }

    pub fn parse(file: PathBuf, text: String) -> miette::Result<Self> {
        let source = Source { file, text };
        let parsed = toml::from_str::<Self>(&source.text);
        let named = values::NAMED.take();
        match parsed {
            Ok(config) => Ok(Self { source, named, ..config }),
            Err(error) => Err(source.error(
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
        self.source.error(Some(span), message, remedy)
    }

    pub fn file(&self) -> &Path {
        &self.source.file
    }

    /// The folder that paths in the file are relative to.
    pub fn folder(&self) -> &Path {
        self.source.file.parent().unwrap_or(Path::new("."))
    }

    pub fn resolve(&self, path: &FilePath) -> PathBuf {
        self.folder().join(&path.0)
    }

    /// Every file and folder that the config names for the gateway's own use.
    pub fn named_files(&self) -> Vec<PathBuf> {
        let issuers = self.issuer.iter().flat_map(|issuer| issuer.get_ref().files(self));
        let secrets = self.credential.iter().flat_map(|entry| entry.get_ref().files(self));
        self.named.iter().map(|path| self.resolve(path)).chain(issuers).chain(secrets).collect()
    }

    pub fn state(&self) -> PathBuf {
        self.state.as_ref().map_or(self.folder().join(".tollhouse"), |path| self.resolve(path))
    }

    pub fn policies(&self) -> PathBuf {
        self.policies.as_ref().map_or(self.folder().join("policies"), |path| self.resolve(path))
    }

    /// The PostgreSQL URL, or `None` for the embedded store.
    pub fn database(&self) -> miette::Result<Option<SecretString>> {
        use secrecy::ExposeSecret;
        let Some(database) = &self.database else { return Ok(None) };
        let url = self.expand(database)?;
        if !["postgres://", "postgresql://"].iter().any(|s| url.expose_secret().starts_with(s)) {
            return Err(self.error(
                database.span(),
                "`database` is not a PostgreSQL URL",
                "Write postgres://user@host/name, or remove the key to use the embedded store.",
            ));
        }
        Ok(Some(url))
    }

    /// Fills in a value's `${VARIABLES}`, pointing at it if one is unset.
    pub fn expand(&self, template: &Spanned<Template>) -> miette::Result<SecretString> {
        template.get_ref().expand().map_err(|error| {
            self.error(template.span(), error, "Set it in the gateway's environment.")
        })
    }
}

impl Source {
    fn error(
        &self,
        span: Option<Range<usize>>,
        message: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Report {
        FileError::report(&self.file.to_string_lossy(), &self.text, span, message, remedy)
    }
}

// The text may hold secrets.
impl std::fmt::Debug for Source {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.file.fmt(f)
    }
}

impl Default for Listen {
    fn default() -> Self {
        Self { agents: ([127, 0, 0, 1], 8700).into(), console: ([127, 0, 0, 1], 8701).into() }
    }
}
