//! OAuth's client credentials (RFC 6749) and token exchange (RFC 8693).

use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use url::Url;

use super::{Context, Issued, check_tls};
use crate::base::config::Template;
use crate::identity::Actor;
use crate::secrets::grant::{self, Client, ClientAuth};
use crate::secrets::source::expand;
use crate::secrets::vault::Owner;

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ClientConfig {
    token_url: Url,
    client_id: Template,
    client_secret: Template,
    scope: Option<String>,
    audience: Option<String>,
    /// RFC 8707.
    resource: Option<String>,
    #[serde(default)]
    client_auth: ClientAuth,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ExchangeConfig {
    token_url: Url,
    client_id: Option<Template>,
    client_secret: Option<Template>,
    scope: Option<String>,
    audience: Option<String>,
    resource: Option<String>,
    #[serde(default)]
    client_auth: ClientAuth,
    /// The assertion's `aud`, where the server wants another than its token endpoint's URL.
    assertion_audience: Option<String>,
}

fn read_client(
    context: &Context,
    id: &Template,
    secret: Option<&Template>,
    auth: ClientAuth,
) -> Result<Client, String> {
    let folder = context.file.folder();
    let id = expand(id, folder)?.text.expose_secret().into();
    let Some(secret) = secret else { return Ok(Client { id, secret: None, auth }) };
    let expanded = expand(secret, folder)?;
    let client = Client { id, secret: Some(expanded.text.expose_secret().into()), auth };
    let mut secrets = expanded.into_secrets()?;
    secrets.extend(client.secrets().map(SecretString::from));
    context.vault.learn(Owner::Credential(context.index), secrets);
    Ok(client)
}

fn wanted(values: [&Option<String>; 3]) -> impl Iterator<Item = (&'static str, &str)> {
    ["scope", "audience", "resource"]
        .into_iter()
        .zip(values.map(|it| it.as_deref().unwrap_or_default()))
}

pub(super) fn exchange_fields(assertion: &str) -> Vec<(&'static str, &str)> {
    vec![
        ("grant_type", "urn:ietf:params:oauth:grant-type:token-exchange"),
        ("subject_token", assertion),
        ("subject_token_type", "urn:ietf:params:oauth:token-type:jwt"),
        ("requested_token_type", "urn:ietf:params:oauth:token-type:access_token"),
    ]
}

impl ClientConfig {
    pub fn templates(&self) -> [&Template; 2] {
        [&self.client_id, &self.client_secret]
    }

    fn client(&self, context: &Context) -> Result<Client, String> {
        read_client(context, &self.client_id, Some(&self.client_secret), self.client_auth)
    }

    pub(super) fn check(&self, context: &Context) -> Result<(), String> {
        check_tls("token_url", &self.token_url).and(self.client(context).map(drop))
    }

    pub(super) async fn fetch(&self, context: &Context) -> Issued {
        let mut fields = vec![("grant_type", "client_credentials")];
        fields.extend(wanted([&self.scope, &self.audience, &self.resource]));
        context.grant(self.client(context)?.request(&self.token_url, &fields)).await
    }
}

impl ExchangeConfig {
    pub fn templates(&self) -> impl Iterator<Item = &Template> {
        self.client_id.iter().chain(&self.client_secret)
    }

    fn client(&self, context: &Context) -> Result<Option<Client>, String> {
        match (&self.client_id, self.client_secret.as_ref()) {
            (Some(id), secret) => read_client(context, id, secret, self.client_auth).map(Some),
            (None, Some(_)) => Err("`client_secret` needs `client_id`".into()),
            (None, None) => Ok(None),
        }
    }

    pub(super) fn check(&self, context: &Context) -> Result<(), String> {
        check_tls("token_url", &self.token_url).and(self.client(context).map(drop))
    }

    pub(super) async fn fetch(&self, context: &Context, actor: Option<&Actor>) -> Issued {
        let audience = self.assertion_audience.as_deref().unwrap_or(self.token_url.as_str());
        let assertion = context.assertion(actor, audience)?;
        let mut fields = exchange_fields(&assertion);
        fields.extend(wanted([&self.scope, &self.audience, &self.resource]));
        context
            .grant(grant::request(self.client(context)?.as_ref(), &self.token_url, &fields))
            .await
    }
}
