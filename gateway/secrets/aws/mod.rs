//! `[credential.aws]`: signs a permitted request again, with keys that the agent never sees.

mod role;
mod sigv4;

use std::sync::Arc;

use aws_credential_types::Credentials;
use http::HeaderMap;
use secrecy::ExposeSecret;
use serde::Deserialize;
use url::Url;

use super::Destination;
use super::issued::cache::{self, Cache};
use super::issued::{Context, check_tls};
use super::scope::Scope;
use super::source::expand;
use super::vault::Owner;
use crate::base::config::Template;
use crate::identity::Actor;
use crate::model::HttpCall;
use crate::model::call::aws::{self, DOMAINS, Endpoint, PLACEHOLDER_KEY};

const DEFAULT_REGION: &str = "us-east-1";
/// A shorter id, as other servers allow, may be an ordinary word.
const KEY_ID_LENGTH: usize = 16;

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    access_key_id: Option<Template>,
    secret_access_key: Option<Template>,
    session_token: Option<Template>,
    /// Assumed for each actor.
    role: Option<String>,
    /// Assumes the role in place of keys, as a pod on EKS does.
    web_identity_token: Option<Template>,
    /// For STS, and as the sandbox's default.
    region: Option<String>,
    sts_url: Option<Url>,
    /// What an endpoint that is not AWS's own serves. The default is S3.
    services: Option<Vec<String>>,
}

pub struct Signer {
    config: Config,
    scope: Scope,
    context: Context,
    sessions: Cache<Arc<Credentials>>,
}

impl Config {
    pub fn templates(&self) -> impl Iterator<Item = &Template> {
        [
            &self.access_key_id,
            &self.secret_access_key,
            &self.session_token,
            &self.web_identity_token,
        ]
        .into_iter()
        .flatten()
    }

    pub fn describe(&self) -> String {
        self.role.as_ref().map_or("AWS keys".into(), |role| format!("the AWS role {role}"))
    }

    fn region(&self) -> &str {
        self.region.as_deref().unwrap_or(DEFAULT_REGION)
    }

    pub fn placeholders(&self) -> Vec<(&'static str, String)> {
        let variables = [
            ("AWS_ACCESS_KEY_ID", PLACEHOLDER_KEY),
            ("AWS_SECRET_ACCESS_KEY", "placeholder"),
            ("AWS_EC2_METADATA_DISABLED", "true"),
            ("AWS_REGION", self.region()),
            ("AWS_DEFAULT_REGION", self.region()),
        ];
        variables.map(|(name, value)| (name, value.into())).into()
    }
}

impl Signer {
    pub fn new(config: Config, scope: Scope, context: Context) -> Result<Self, String> {
        config.sts_url.iter().try_for_each(|url| check_tls("sts_url", url))?;
        if config.role.as_ref().is_some_and(|role| !role.starts_with("arn:")) {
            return Err(
                "`role` must be an ARN, such as \"arn:aws:iam::123456789012:role/agents\"".into()
            );
        }
        if DOMAINS.contains(&scope.host.as_str()) && !aws::is_region(config.region()) {
            return Err(format!("{:?} is not a region, such as \"eu-west-1\"", config.region()));
        }
        if config.services.is_some() && DOMAINS.contains(&scope.host.as_str()) {
            return Err(
                "`services` is for other endpoints than AWS's own, where policy narrows them"
                    .into(),
            );
        }
        let signer = Self { sessions: Cache::new(&context.vault), config, scope, context };
        let Config { role, web_identity_token, secret_access_key, .. } = &signer.config;
        match (web_identity_token, role, secret_access_key) {
            (None, ..) => signer.own_keys().map(drop),
            (Some(token), Some(_), None) => expand(token, signer.context.file.folder()).map(drop),
            _ => Err("`web_identity_token` goes with `role`, in place of keys".into()),
        }?;
        Ok(signer)
    }

    /// `None` unless it signs for this destination. One that is not AWS's own has no service yet.
    pub fn endpoint(&self, to: &Destination) -> Option<Endpoint> {
        let endpoint = match self.scope.host.as_str() {
            domain if DOMAINS.contains(&domain) => Endpoint::of(to.host, domain),
            _ => (*to.host == self.scope.host).then(Endpoint::default),
        };
        endpoint.filter(|_| self.scope.covers_but_for_host(to))
    }

    /// `None` if the agent did not sign it. An error is a sentence for the agent.
    pub fn read(
        &self,
        call: &HttpCall,
        mut endpoint: Endpoint,
    ) -> Result<Option<aws::Request>, String> {
        let Some(scope) = aws::Scope::of(call)? else { return Ok(None) };
        if endpoint.service.is_empty() {
            let is_served = self
                .config
                .services
                .as_ref()
                .map_or(scope.service == "s3", |all| all.contains(&scope.service));
            if !is_served {
                return Err(format!(
                    "The signature is for {}, which is not among the `services` of this host's credential.",
                    scope.service
                ));
            }
            endpoint.service.clone_from(&scope.service);
        }
        aws::Request::read(call, endpoint, scope).map(Some)
    }

    /// Read for each call, so that a rotation counts at once.
    fn own_keys(&self) -> Result<Credentials, String> {
        let Config {
            access_key_id: Some(id), secret_access_key: Some(secret), session_token, ..
        } = &self.config
        else {
            return Err("it needs `access_key_id` and `secret_access_key`".into());
        };
        let read = |template| expand(template, self.context.file.folder());
        let (id, secret, token) =
            (read(id)?, read(secret)?, session_token.as_ref().map(read).transpose()?);
        let token = token.map(|it| it.text.expose_secret().into());
        let keys = Credentials::new(
            id.text.expose_secret(),
            secret.text.expose_secret(),
            token,
            None,
            "config",
        );
        secret.into_secrets()?;
        self.learn(Owner::Credential(self.context.index), &keys);
        Ok(keys)
    }

    fn learn(&self, owner: Owner, keys: &Credentials) {
        let id = Some(keys.access_key_id()).filter(|id| id.len() >= KEY_ID_LENGTH);
        let secrets = [id, Some(keys.secret_access_key()), keys.session_token()];
        self.context.vault.learn(owner, secrets.into_iter().flatten().map(Into::into).collect());
    }

    async fn keys(&self, actor: Option<&Actor>) -> Result<Arc<Credentials>, String> {
        let Some(role) = &self.config.role else { return self.own_keys().map(Arc::new) };
        let owner = cache::owner(self.context.index, actor);
        let assume = async {
            let (keys, lifetime) = self.assume(role, actor).await?;
            self.learn(owner, &keys);
            Ok((Arc::new(keys), lifetime))
        };
        self.sessions.get(owner, assume).await
    }

    /// `target` is the path and the query as they are sent.
    pub async fn sign(
        &self,
        actor: Option<&Actor>,
        call: &HttpCall,
        target: &str,
        headers: &mut HeaderMap,
    ) -> Result<(), String> {
        let request = call.aws().ok_or("the call was not read as one for AWS")?;
        let url = format!("{}://{}{target}", call.scheme.as_str(), call.authority());
        let unsigned = sigv4::Unsigned {
            method: call.method.as_str(),
            url: &url,
            body: (!call.body.is_streamed()).then(|| &call.body.bytes()[..]),
            region: &request.region,
            service: &request.signing_name,
        };
        unsigned.sign(&*self.keys(actor).await?, headers)
    }
}
