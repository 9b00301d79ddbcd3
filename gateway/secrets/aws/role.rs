//! Assumes a role in an actor's name, which CloudTrail then shows with each of its calls.

use std::time::Duration;

use aws_credential_types::Credentials;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue};
use jiff::Timestamp;
use secrecy::ExposeSecret;
use serde::Deserialize;

use super::Signer;
use super::sigv4::Unsigned;
use crate::identity::Actor;
use crate::secrets::grant::{self, GrantError};
use crate::secrets::issued::time_until;
use crate::secrets::source::expand;

const MAX_SESSION_NAME: usize = 64;

#[derive(Deserialize)]
struct Response {
    #[serde(rename = "AssumeRoleResult", alias = "AssumeRoleWithWebIdentityResult")]
    result: Assumed,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Assumed {
    credentials: Session,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Session {
    access_key_id: String,
    secret_access_key: String,
    session_token: String,
    expiration: Timestamp,
}

/// An id that STS would refuse is changed, and a hash keeps it apart from others.
fn session_name(id: &str) -> String {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "_+=,.@-".contains(c);
    if (2..=MAX_SESSION_NAME).contains(&id.len()) && id.chars().all(is_allowed) {
        return id.into();
    }
    let start: String = id
        .chars()
        .map(|c| if is_allowed(c) { c } else { '_' })
        .take(MAX_SESSION_NAME - 13)
        .collect();
    format!("{start}-{:.12}", blake3::hash(id.as_bytes()).to_hex().as_str())
}

impl Signer {
    pub(super) async fn assume(
        &self,
        role: &str,
        actor: Option<&Actor>,
    ) -> Result<(Credentials, Duration), String> {
        let (config, region) = (&self.config, self.config.region());
        let domain = if region.starts_with("cn-") { "amazonaws.com.cn" } else { "amazonaws.com" };
        let url = config
            .sts_url
            .as_ref()
            .map_or(format!("https://sts.{region}.{domain}/"), ToString::to_string);
        let token = config
            .web_identity_token
            .as_ref()
            .map(|it| expand(it, self.context.file.folder()))
            .transpose()?;
        let body = form_urlencoded::Serializer::new(String::new())
            .append_pair(
                "Action",
                if token.is_some() { "AssumeRoleWithWebIdentity" } else { "AssumeRole" },
            )
            .append_pair("Version", "2011-06-15")
            .append_pair("RoleArn", role)
            .append_pair("RoleSessionName", &session_name(actor.map_or("tollhouse", |it| &it.id)))
            .extend_pairs(token.as_ref().map(|it| ("WebIdentityToken", it.text.expose_secret())))
            .finish();
        let mut headers = HeaderMap::from_iter([(
            CONTENT_TYPE,
            HeaderValue::from_static("application/x-www-form-urlencoded"),
        )]);
        if token.is_none() {
            let unsigned = Unsigned {
                method: "POST",
                url: &url,
                body: Some(body.as_bytes()),
                region,
                service: "sts",
            };
            unsigned.sign(&self.own_keys()?, &mut headers)?;
        }
        let answer =
            grant::successful_body(self.context.client.post(url).headers(headers).body(body)).await;
        let read = |answer: Vec<u8>| {
            quick_xml::de::from_reader(&answer[..]).map_err(|_| GrantError::NoToken)
        };
        let response: Response = answer
            .and_then(read)
            .map_err(|why| format!("{why}, when asked for the role {role}"))?;
        let Session { access_key_id, secret_access_key, session_token, expiration } =
            response.result.credentials;
        Ok((
            Credentials::new(access_key_id, secret_access_key, Some(session_token), None, "role"),
            time_until(expiration),
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_actor_has_a_session_name_of_its_own_that_sts_takes() {
        let ids = ["run-1", "a", "ci:a/b", "ci:a_b", "é", &"x".repeat(65), &"x".repeat(66)];
        let names = std::collections::BTreeSet::from(ids.map(session_name));
        let valid = regex::Regex::new(r"^(?-u)[\w+=,.@-]{2,64}$").unwrap();
        assert!(
            names.len() == ids.len()
                && names.contains("run-1")
                && names.iter().all(|it| valid.is_match(it)),
            "{names:?}"
        );
    }
}
