//! A client of the console's JSON API.

use std::time::Duration;

use miette::{IntoDiagnostic, Result, WrapErr, bail, miette};
use reqwest::{Client, Method, RequestBuilder};
use secrecy::{ExposeSecret, SecretString};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};
use url::Url;

use crate::approval::{Approve, Choice};
use crate::base::text;
use crate::console::api::{HoldList, ReplyText};
use crate::freeze::Frozen;
use crate::model::{Freeze, Scope};
use crate::net::is_secure;
use crate::present::detail::Detail;
use crate::present::grant::GrantView;
use crate::present::hold::View;

/// Not an option, so that it shows in no list of processes.
const TOKEN: &str = "TOLLHOUSE_API_TOKEN";

#[derive(clap::Args)]
pub struct Address {
    /// Act on this console, as the person whose API token is in TOLLHOUSE_API_TOKEN
    #[arg(long, global = true, env = "TOLLHOUSE_CONSOLE", value_name = "URL")]
    console: Option<Url>,
}

pub struct Remote {
    client: Client,
    console: Url,
    token: SecretString,
}

impl Address {
    pub fn remote(self) -> Result<Option<Remote>> {
        let Some(console) = self.console else {
            // Its owner expects to act under their own name.
            if std::env::var_os(TOKEN).is_some_and(|token| !token.is_empty()) {
                bail!(
                    help = format!(
                        "Set TOLLHOUSE_CONSOLE to the console's URL, or unset {TOKEN} to act as `host`."
                    ),
                    "{TOKEN} is set, but no console is named"
                );
            }
            return Ok(None);
        };
        if !is_secure(&console) {
            bail!(
                help = "Use the console's https:// URL.",
                "{console} would get the token in clear"
            );
        }
        let token = std::env::var(TOKEN).map_err(|_| {
            miette!(help = "Make a token on the console's Account page.", "{TOKEN} is not set")
        })?;
        let client = Client::builder().redirect(reqwest::redirect::Policy::none());
        let client = if console.scheme() == "http" { client.no_proxy() } else { client };
        let client = client.timeout(Duration::from_secs(60)).build().into_diagnostic()?;
        Ok(Some(Remote { client, console, token: token.trim().into() }))
    }
}

impl Remote {
    pub async fn pending(&self) -> Result<Vec<View>> {
        let mut views = Vec::new();
        let mut after = Some(String::new());
        while let Some(cursor) = after {
            let request = self.request(Method::GET, &["holds"]).query(&[("after", cursor)]);
            let page: HoldList = send(request).await?;
            views.extend(page.holds);
            after = page.next;
        }
        Ok(views)
    }

    pub async fn unsent(&self) -> Result<Vec<View>> {
        send(self.request(Method::GET, &["unsent"])).await
    }

    pub async fn detail(&self, id: &str) -> Result<Detail> {
        send(self.request(Method::GET, &["holds", id])).await
    }

    pub async fn vote(&self, id: &str, digest: Option<String>, choice: Choice) -> Result<View> {
        let digest = match digest {
            Some(digest) => digest,
            None => self.detail(id).await?.view.digest,
        };
        let (verb, body) = match choice {
            Choice::Approve(Approve { run, grant, note }) => {
                ("approve", json!({ "digest": digest, "run": run, "grant": grant, "note": note }))
            }
            Choice::Reject { reason } => ("reject", json!({ "digest": digest, "reason": reason })),
        };
        send(self.request(Method::POST, &["holds", id, verb]).json(&body)).await
    }

    pub async fn reply(&self, id: &str) -> Result<String> {
        Ok(send::<ReplyText>(self.request(Method::GET, &["holds", id, "reply"])).await?.text)
    }

    pub async fn grants(&self) -> Result<Vec<GrantView>> {
        send(self.request(Method::GET, &["grants"])).await
    }

    pub async fn revoke(&self, id: &str) -> Result<GrantView> {
        send(self.request(Method::POST, &["grants", id, "revoke"])).await
    }

    pub async fn freezes(&self) -> Result<Vec<Freeze>> {
        send(self.request(Method::GET, &["freezes"])).await
    }

    pub async fn freeze(&self, scope: &Scope) -> Result<Frozen> {
        send(self.request(Method::POST, &["freeze"]).json(scope)).await
    }

    pub async fn thaw(&self, scope: &Scope) -> Result<()> {
        send::<IgnoredAny>(self.request(Method::POST, &["thaw"]).json(scope)).await.map(drop)
    }

    pub async fn get<T: DeserializeOwned>(
        &self,
        path: &[&str],
        query: &impl serde::Serialize,
    ) -> Result<T> {
        send(self.request(Method::GET, path).query(query)).await
    }

    fn request(&self, method: Method, path: &[&str]) -> RequestBuilder {
        let mut url = self.console.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.clear().extend(["api", "v1"]).extend(path);
        }
        self.client.request(method, url).bearer_auth(self.token.expose_secret())
    }
}

async fn send<T: DeserializeOwned>(request: RequestBuilder) -> Result<T> {
    let response = request.send().await.into_diagnostic().wrap_err("cannot reach the console")?;
    let status = response.status();
    if !status.is_success() {
        let problem: Value = response.json().await.unwrap_or_default();
        let detail = problem.get("detail").and_then(Value::as_str);
        bail!(
            "the console answered {status}: {}",
            text::line(detail.unwrap_or("is this its URL?"))
        );
    }
    response.json().await.into_diagnostic().wrap_err("cannot read the console's answer")
}
