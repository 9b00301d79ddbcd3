//! A GitHub App's installation tokens, narrowed to named repositories and permissions.

use std::collections::BTreeMap;

use http::header::ACCEPT;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::json;
use url::Url;

use super::{Context, Issued, check_tls, sign_with_rsa, time_until};
use crate::base::config::FilePath;
use crate::model::call::github::is_name;
use crate::secrets::Destination;

const MAX_REPOSITORIES: usize = 500;

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// Its number, or its client id.
    app_id: AppId,
    pub private_key: FilePath,
    repositories: Vec<String>,
    permissions: BTreeMap<String, Level>,
    api_url: Option<Url>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(untagged, expecting = "expected the app's number or its client id")]
enum AppId {
    Number(u64),
    Text(String),
}

#[derive(Debug, Clone, Copy, Deserialize, serde::Serialize)]
#[serde(rename_all = "lowercase")]
enum Level {
    Read,
    Write,
    Admin,
}

#[derive(Deserialize)]
struct Installation {
    id: u64,
}

#[derive(Deserialize)]
struct Token {
    token: String,
    expires_at: Timestamp,
}

pub(super) fn is_for_git(to: &Destination) -> bool {
    let path = to.path.raw();
    ["/info/refs", "/git-upload-pack", "/git-receive-pack"].iter().any(|end| path.ends_with(end))
        || path.contains("/info/lfs/")
}

impl Config {
    /// Their owner, and their names.
    fn repositories(&self) -> Result<(&str, Vec<&str>), String> {
        let all = self
            .repositories
            .iter()
            .map(|it| it.split_once('/').filter(|(a, b)| is_name(a) && is_name(b)));
        let all: Vec<_> =
            all.collect::<Option<_>>().ok_or("write each of `repositories` as \"owner/name\"")?;
        // To GitHub, an empty list would mean all of them.
        let (owner, _) = all
            .first()
            .filter(|_| all.len() <= MAX_REPOSITORIES)
            .ok_or("`repositories` must name 1 to 500")?;
        if !all.iter().all(|(other, _)| other.eq_ignore_ascii_case(owner)) {
            return Err(
                "`repositories` must have one owner, since a token is for one installation".into(),
            );
        }
        Ok((owner, all.iter().map(|(_, name)| *name).collect()))
    }

    /// GitHub takes one that lasts ten minutes at most, and its clock may be behind.
    fn app_token(&self, context: &Context) -> Result<String, String> {
        let now = Timestamp::now().as_second();
        let issuer = match &self.app_id {
            AppId::Number(number) => number.to_string(),
            AppId::Text(text) => text.clone(),
        };
        let claims = json!({ "iss": issuer, "iat": now - 60, "exp": now + 300 });
        sign_with_rsa(&context.read(&self.private_key)?, None, &claims)
    }

    pub(super) fn check(&self, context: &Context) -> Result<(), String> {
        if self.permissions.is_empty() {
            return Err("`permissions` is empty, which GitHub takes for all of the app's".into());
        }
        self.api_url.iter().try_for_each(|url| check_tls("api_url", url))?;
        self.repositories().and(self.app_token(context)).map(drop)
    }

    pub(super) async fn fetch(&self, context: &Context) -> Issued {
        let api = self
            .api_url
            .as_ref()
            .map_or("https://api.github.com", |url| url.as_str().trim_end_matches('/'));
        let (app_token, (owner, names)) = (self.app_token(context)?, self.repositories()?);
        let as_app = |request: reqwest::RequestBuilder| {
            request.bearer_auth(&app_token).header(ACCEPT, "application/vnd.github+json")
        };
        let first = names.first().unwrap_or(&"");
        let lookup = context.client.get(format!("{api}/repos/{owner}/{first}/installation"));
        let found = context.ask(as_app(lookup)).await;
        let Installation { id } = found.map_err(|why| {
            format!("{why}, when asked whether the app is installed on {owner}/{first}")
        })?;
        let request = context.client.post(format!("{api}/app/installations/{id}/access_tokens"));
        let request =
            request.json(&json!({ "repositories": names, "permissions": self.permissions }));
        let Token { token, expires_at } = context.ask(as_app(request)).await?;
        Ok((token, time_until(expires_at)))
    }
}
