//! One credential: where it may go, and its value just now.

use std::path::PathBuf;
use std::sync::Arc;

use http::header::AUTHORIZATION;
use http::{HeaderName, HeaderValue};

use super::Destination;
use super::aws::Signer;
use super::config::{CredentialConfig, Header, Kind, Prefix};
use super::issued::{Context, Tokens};
use super::scope::Scope;
use super::sign_in::SignIn;
use super::source::{Expanded, SecretHeader, expand};
use super::vault::{Owner, Vault};
use super::{Secrets, Settings};
use crate::base::config::Template;
use crate::identity::Actor;
use crate::model::run::{LentCredential, LentSecret};
use crate::model::{Code, Host, Refusal};
use crate::net;

pub struct Credential {
    scope: Scope,
    header: HeaderName,
    ranges: bool,
    value: Value,
}

enum Value {
    Fixed(HeaderValue),
    /// Read for each call, so that a rotation counts at once.
    FromFiles(HeaderSource),
    Issued(Box<Tokens>),
    SignIn(Arc<SignIn>),
}

/// How to build a header whose secrets are in the environment or in files.
struct HeaderSource {
    template: HeaderTemplate,
    folder: PathBuf,
    owner: Owner,
    vault: Arc<Vault>,
}

enum HeaderTemplate {
    Header(Template),
    Basic(Template, Option<Template>),
}

impl Secrets {
    /// Takes in the config's credential at `index`.
    pub(super) fn add(
        &mut self,
        settings: &Settings,
        index: usize,
        entry: &toml::Spanned<CredentialConfig>,
    ) -> miette::Result<()> {
        let (file, span, entry) = (&settings.network.file, entry.span(), entry.get_ref());
        let error = |[cause, remedy]: [&str; 2]| {
            file.error(
                span.clone(),
                format!("the credential for {}: {cause}", entry.host()),
                remedy,
            )
        };
        let unusable = |cause: String| {
            error([
                &cause,
                "Give a secret as ${VARIABLE} or ${file:PATH}; see docs/credentials.md.",
            ])
        };
        let scope = Scope::of(entry, &settings.endpoints).map_err(error)?;
        let clusters = settings.network.egress.kubernetes.values().map(|it| &it.url.origin);
        let ports =
            Vec::from_iter(clusters.filter(|it| it.host == *entry.host()).map(|it| it.port));
        if entry.host.port.or(entry.port).is_none() && !ports.is_empty() && !ports.contains(&443) {
            return Err(error([
                "the cluster on this host is not on port 443",
                "Add its port to `host`.",
            ]));
        }
        let context = || -> miette::Result<_> {
            let (vault, assertions) = (self.vault.clone(), self.assertions.clone());
            Ok(Context {
                client: settings.network.own_client()?,
                file: file.clone(),
                index,
                vault,
                assertions,
            })
        };
        let from_template = |template| -> Result<Value, String> {
            let (folder, owner) = (file.folder().to_owned(), Owner::Credential(index));
            let source = HeaderSource { template, folder, owner, vault: self.vault.clone() };
            let value = source.read()?;
            let rotates = !entry.files(file).is_empty();
            Ok(if rotates { Value::FromFiles(source) } else { Value::Fixed(value) })
        };
        let value = match entry.kind().map_err(error)? {
            Kind::Value(value) => from_template(HeaderTemplate::Header(value)),
            Kind::Basic(user, password) => from_template(HeaderTemplate::Basic(user, password)),
            Kind::Issued(source) => {
                Tokens::new(*source, context()?).map(|it| Value::Issued(it.into()))
            }
            Kind::Aws(config) => {
                let signer = Signer::new(*config, scope, context()?).map_err(unusable)?;
                self.signers.push(signer);
                return Ok(());
            }
        };
        let header = entry.header.as_ref().map_or(AUTHORIZATION, |header| header.0.clone());
        let credential =
            Credential { scope, header, ranges: entry.ranges, value: value.map_err(unusable)? };
        self.credentials.push(credential);
        Ok(())
    }
}

/// The cause goes to the operator alone.
pub(super) fn unusable(host: &Host, cause: &str) -> Refusal {
    tracing::error!("the credential for {host} is unusable: {cause}");
    let refusal = Refusal::new(
        Code::Unavailable,
        format!("The gateway cannot get its credential for {host}."),
    );
    match cause.contains("token endpoint") {
        true => refusal
            .noting("Its token endpoint is down or has refused, and the gateway's log says which."),
        false => refusal,
    }
}

impl Credential {
    pub fn lent(
        lent: LentCredential,
        owner: Owner,
        vault: &Arc<Vault>,
        network: &net::Settings,
    ) -> Result<Self, String> {
        let LentCredential { host, path, header, secret } = lent;
        let whole = |text: String| Expanded { text: text.into(), parts: Vec::new() };
        let fixed = |header: SecretHeader| {
            vault.learn(owner, header.secrets);
            Value::Fixed(header.value)
        };
        let value = match secret {
            LentSecret::Value { prefix, token } => {
                SecretHeader::header(whole(prefix + &token)).map(fixed)
            }
            LentSecret::Basic { username, password } => {
                SecretHeader::basic(whole(username), Some(whole(password))).map(fixed)
            }
            LentSecret::File { prefix, file } => {
                let client = network.own_client().map_err(|error| error.to_string())?;
                let (vault, failure) = (vault.clone(), None.into());
                let sign_in = SignIn { file, prefix, client, owner, vault, failure };
                // This has its secrets masked from now on. If it fails, so does each call that needs it.
                drop(sign_in.read());
                Ok(Value::SignIn(sign_in.into()))
            }
        };
        Ok(Self {
            value: value.map_err(|why| format!("the credential for {host}: {why}"))?,
            scope: Scope::over_tls(host, path.map(Prefix::try_from).transpose()?),
            header: Header::try_from(header)?.0,
            ranges: false,
        })
    }

    pub fn host(&self) -> &Host {
        &self.scope.host
    }

    pub fn header(&self) -> &HeaderName {
        &self.header
    }

    pub fn allows_ranges(&self) -> bool {
        self.ranges
    }

    pub fn covers(&self, to: &Destination<'_>) -> bool {
        self.scope.covers(to)
    }

    /// Notes that the upstream called its value invalid.
    pub fn rejected(&self, actor: Option<&Actor>) {
        if let Value::Issued(tokens) = &self.value {
            tokens.renew_soon(actor);
        }
    }

    pub async fn value(&self, to: &Destination<'_>) -> Result<HeaderValue, Refusal> {
        let value = match &self.value {
            Value::Fixed(value) => Ok(value.clone()),
            Value::FromFiles(source) => source.read(),
            Value::Issued(tokens) => Box::pin(tokens.value(to)).await,
            Value::SignIn(sign_in) => Box::pin(sign_in.value()).await,
        };
        value.map_err(|cause| match (&self.value, unusable(self.host(), &cause)) {
            // Its operator is the person at the agent's terminal.
            (Value::SignIn(_), refusal) => refusal.noting("Sign in again outside the sandbox."),
            (_, refusal) => refusal,
        })
    }
}

impl HeaderSource {
    fn read(&self) -> Result<HeaderValue, String> {
        let expand = |template| expand(template, &self.folder);
        let SecretHeader { value, secrets } = match &self.template {
            HeaderTemplate::Header(value) => SecretHeader::header(expand(value)?),
            HeaderTemplate::Basic(user, pass) => {
                SecretHeader::basic(expand(user)?, pass.as_ref().map(expand).transpose()?)
            }
        }?;
        self.vault.learn(self.owner, secrets);
        Ok(value)
    }
}
