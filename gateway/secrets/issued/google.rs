//! Google's access tokens: from a service account's key, or by workload identity federation.

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::json;
use url::Url;

use super::oauth::exchange_fields;
use super::{Context, Issued, check_tls, sign_with_rsa, time_until};
use crate::base::config::FilePath;
use crate::identity::Actor;
use crate::secrets::grant;

const ALL_OF_CLOUD: &str = "https://www.googleapis.com/auth/cloud-platform";
const STS: &str = "https://sts.googleapis.com/v1/token";

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// A service account's key, as Google's console saves it.
    pub key_file: Option<FilePath>,
    /// `//iam.googleapis.com/projects/…/providers/…`.
    provider: Option<String>,
    /// Whom the federated identity then acts as.
    service_account: Option<String>,
    #[serde(default)]
    scopes: Vec<String>,
}

#[derive(Deserialize)]
struct KeyFile {
    client_email: String,
    private_key: String,
    private_key_id: Option<String>,
    token_uri: Url,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Impersonation {
    access_token: String,
    expire_time: Timestamp,
}

impl Config {
    pub(super) fn is_federated(&self) -> bool {
        self.provider.is_some()
    }

    fn scopes(&self) -> Vec<&str> {
        if self.scopes.is_empty() {
            vec![ALL_OF_CLOUD]
        } else {
            self.scopes.iter().map(String::as_str).collect()
        }
    }

    /// Its token endpoint, and the assertion for it.
    fn signed_by_key(&self, context: &Context, file: &FilePath) -> Result<(Url, String), String> {
        let key: KeyFile = serde_json::from_str(&context.read(file)?)
            .map_err(|_| "`key_file` is not a service account's key in JSON")?;
        check_tls("token_uri", &key.token_uri)?;
        let now = Timestamp::now().as_second();
        let claims = json!({
            "iss": key.client_email, "aud": key.token_uri, "scope": self.scopes().join(" "), "iat": now, "exp": now + 3600,
        });
        Ok((key.token_uri, sign_with_rsa(&key.private_key, key.private_key_id, &claims)?))
    }

    pub(super) fn check(&self, context: &Context) -> Result<(), String> {
        match (&self.key_file, &self.provider, &self.service_account) {
            (Some(file), None, None) => self.signed_by_key(context, file).map(drop),
            (None, Some(provider), _) if provider.starts_with("//iam.googleapis.com/") => Ok(()),
            (None, Some(_), _) => Err("`provider` must start with //iam.googleapis.com/".into()),
            _ => Err("give either `key_file`, or `provider` and perhaps `service_account`".into()),
        }
    }

    pub(super) async fn fetch(&self, context: &Context, actor: Option<&Actor>) -> Issued {
        if let Some(file) = &self.key_file {
            let (url, assertion) = self.signed_by_key(context, file)?;
            let fields = [
                ("grant_type", "urn:ietf:params:oauth:grant-type:jwt-bearer"),
                ("assertion", &assertion),
            ];
            return context.grant(grant::request(None, &url, &fields)).await;
        }
        let provider = self.provider.as_deref().unwrap_or_default();
        let assertion = context.assertion(actor, &format!("https:{provider}"))?;
        // Acting as a service account takes the widest scope, and the narrower ones come after.
        let scope = if self.service_account.is_some() {
            ALL_OF_CLOUD.into()
        } else {
            self.scopes().join(" ")
        };
        let fields =
            [exchange_fields(&assertion), vec![("audience", provider), ("scope", &scope)]].concat();
        let sts = Url::parse(STS).map_err(|error| error.to_string())?;
        let federated = context.grant(grant::request(None, &sts, &fields)).await?;
        let Some(account) = &self.service_account else { return Ok(federated) };
        let url = format!(
            "https://iamcredentials.googleapis.com/v1/projects/-/serviceAccounts/{account}:generateAccessToken"
        );
        let request = context
            .client
            .post(url)
            .bearer_auth(federated.0)
            .json(&json!({ "scope": self.scopes() }));
        let Impersonation { access_token, expire_time } = context.ask(request).await?;
        Ok((access_token, time_until(expire_time)))
    }
}
