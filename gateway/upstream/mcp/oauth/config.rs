//! `[mcp.<name>.oauth]`.

use std::path::PathBuf;

use serde::Deserialize;
use url::Url;

use crate::base::config::{ConfigFile, FilePath, Template};
use crate::net::is_secure;
use crate::secrets::files_in;

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct OAuthConfig {
    pub account: Account,
    pub grant: GrantKind,
    /// The only authorization server that it may name.
    pub issuer: Option<String>,
    pub client_id: Option<Template>,
    pub client_secret: Option<Template>,
    /// A PEM file, in place of a secret.
    pub private_key: Option<FilePath>,
    /// The URL of a client ID metadata document.
    pub client_metadata: Option<Url>,
    pub scopes: Vec<String>,
    /// Where `tollhouse tools login` is answered, for a provider that wants it exactly.
    pub callback: Option<Url>,
    /// A JWT that says who the gateway is, or with `idp` a person's ID token.
    pub assertion: Option<Template>,
    pub idp: Option<IdentityProvider>,
}

/// Whose account agents use.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Account {
    #[default]
    Gateway,
    Person,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GrantKind {
    /// A person signs in.
    #[default]
    AuthorizationCode,
    ClientCredentials,
    JwtBearer,
}

/// For enterprise-managed authorization: it trades the `assertion` for one that the server takes.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct IdentityProvider {
    pub token_url: Url,
    pub client_id: Template,
    pub client_secret: Option<Template>,
}

impl OAuthConfig {
    pub fn needs_person(&self) -> bool {
        self.grant == GrantKind::AuthorizationCode
    }

    pub fn templates(&self) -> impl Iterator<Item = &Template> {
        let of_idp =
            self.idp.iter().flat_map(|idp| idp.client_secret.iter().chain([&idp.client_id]));
        [&self.client_id, &self.client_secret, &self.assertion].into_iter().flatten().chain(of_idp)
    }

    /// The files that its secrets are read from, which no sandbox may see.
    pub fn files(&self, config: &ConfigFile) -> Vec<PathBuf> {
        self.templates().flat_map(files_in).map(|file| config.folder().join(file)).collect()
    }

    /// Says what is wrong with it, if anything.
    pub fn fault(&self) -> Option<&'static str> {
        let has_secret = self.client_secret.is_some() || self.private_key.is_some();
        let is_jwt = self.grant == GrantKind::JwtBearer;
        let is_loopback = |url: &Url| url.scheme() == "http" && is_secure(url);
        let faults = [
            (
                (has_secret || is_jwt) && self.issuer.is_none(),
                "needs `issuer`, so that its secret goes only to the authorization server that you mean",
            ),
            (
                self.issuer.as_ref().is_some_and(|it| Url::parse(it).is_err()),
                "has an `issuer` that is no URL",
            ),
            ((has_secret || !self.needs_person()) && self.client_id.is_none(), "needs `client_id`"),
            (
                self.account == Account::Person && !self.needs_person(),
                "has account = \"person\", for which each person signs in, so it takes no `grant`",
            ),
            (
                self.grant == GrantKind::ClientCredentials && !has_secret,
                "needs `client_secret` or `private_key`",
            ),
            (
                self.private_key.is_some() && (self.needs_person() || self.client_secret.is_some()),
                "takes `private_key` only with a `grant`, and in place of `client_secret`",
            ),
            (
                is_jwt != self.assertion.is_some(),
                "takes `assertion` exactly when grant = \"jwt_bearer\"",
            ),
            (self.idp.is_some() && !is_jwt, "takes `idp` only with grant = \"jwt_bearer\""),
            (
                self.idp.as_ref().is_some_and(|idp| !is_secure(&idp.token_url)),
                "has an `idp` without TLS",
            ),
            (
                self.client_metadata
                    .as_ref()
                    .is_some_and(|url| url.scheme() != "https" || url.path() == "/"),
                "has a `client_metadata` that is not an https:// URL with a path",
            ),
            (
                self.callback.as_ref().is_some_and(|url| !is_loopback(url)),
                "has a `callback` that is not like http://localhost:3118/callback",
            ),
        ];
        faults.into_iter().find_map(|(is_wrong, fault)| is_wrong.then_some(fault))
    }
}
