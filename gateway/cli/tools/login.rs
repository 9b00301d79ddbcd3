//! `tollhouse tools login` and `logout`.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::Query;
use miette::{IntoDiagnostic, Result, WrapErr, bail, miette};
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use url::Url;

use crate::app::Config;
use crate::base::text;
use crate::cli::output::print;
use crate::cli::own_log::with_log;
use crate::keys::State;
use crate::pipeline::Operator;
use crate::upstream::mcp::{Callback, Consent, OAuth};

const TIME_TO_SIGN_IN: Duration = Duration::from_mins(15);

async fn sign_in_of(config: &Config, name: &str) -> Result<Arc<OAuth>> {
    let oauth = config.server(name).await?.oauth.clone();
    oauth.ok_or_else(|| {
        miette!(
            help = "Give it its keys in `env`.",
            "{name} is a stdio server, which has no sign-in"
        )
    })
}

pub async fn login(operator: &Operator, config: &Config, name: &str) -> Result<()> {
    let oauth = sign_in_of(config, name).await?;
    if !oauth.needs_person() {
        bail!(
            help = format!("Try it with `tollhouse tools list {name}`."),
            "{name} has a `grant` that needs no sign-in"
        );
    }
    let state = State::current_or_new(&config.store()).await?;
    let (listener, redirect) = listen(oauth.callback()).await?;
    let signed_in = async {
        let consent = oauth.begin(operator.into(), "", BTreeSet::new(), &redirect).await?;
        print(format_args!("Open this link, and sign in:\n\n  {}\n", consent.link));
        print("If your browser is on another machine, paste here the address at which it ends up.");
        let answer = tokio::time::timeout(TIME_TO_SIGN_IN, answer(listener, &consent)).await;
        let callback = answer.map_err(|_| miette!("nobody signed in within 15 minutes"))??;
        with_log(config, &state, async |log| oauth.finish(log, "", consent, &callback).await).await
    };
    let scopes = signed_in.await.wrap_err_with(|| format!("cannot sign in to {name}"))?;
    let scopes = Vec::from_iter(scopes).join(" ");
    let scopes = if scopes.is_empty() {
        scopes
    } else {
        format!(", with the scopes {}", text::line(&scopes))
    };
    let users = match oauth.is_personal() {
        true => {
            "Only `tollhouse tools` uses this account. Each person connects their own in the console."
        }
        false => "Every agent that the rules let use it will act as this account.",
    };
    print(format_args!("Signed in to {name}{scopes}. {users}\nNext: tollhouse tools pin {name}"));
    Ok(())
}

async fn listen(configured: Option<&Url>) -> Result<(TcpListener, Url)> {
    let port = configured.and_then(Url::port_or_known_default).unwrap_or(0);
    let host =
        configured.and_then(Url::host_str).filter(|it| *it != "localhost").unwrap_or("127.0.0.1");
    let listener = TcpListener::bind(format!("{host}:{port}")).await.into_diagnostic();
    let listener =
        listener.wrap_err_with(|| format!("cannot listen on {host}:{port} for the browser"))?;
    let own = format!("http://{}/callback", listener.local_addr().into_diagnostic()?);
    Ok((listener, configured.cloned().map_or_else(|| own.parse().into_diagnostic(), Ok)?))
}

/// From the browser, or pasted. What another page or program sends is passed over.
async fn answer(listener: TcpListener, consent: &Consent) -> Result<Callback> {
    let (sender, mut answers) = mpsc::channel(8);
    let pasted = sender.clone();
    // A thread of its own, since a read of standard input cannot be given up.
    std::thread::spawn(move || {
        for line in std::io::stdin().lines().map_while(Result::ok) {
            if let Some(Query(callback)) =
                line.trim().parse().ok().and_then(|it| Query::try_from_uri(&it).ok())
            {
                let _ = pasted.blocking_send(callback);
            }
        }
    });
    let take = async move |Query(callback): Query<Callback>| {
        let _ = sender.send(callback).await;
        "Tollhouse has the answer. Go back to the terminal."
    };
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(take)).into_future());
    while let Some(callback) = answers.recv().await {
        if consent.is_answered_by(&callback) {
            return Ok(callback);
        } else if !callback.state.is_empty() {
            eprintln!("That answer belongs to another sign-in. Use the link above.");
        }
    }
    bail!("there was no answer")
}

pub async fn logout(config: &Config, name: &str, person: Option<&str>) -> Result<()> {
    let oauth = sign_in_of(config, name).await?;
    let state = State::current(&config.store()).await?;
    let whose = person.map(str::to_lowercase).unwrap_or_default();
    let ended = with_log(config, &state, async |log| oauth.disconnect(log, &whose, None).await);
    print(match ended.await? {
        None => bail!("{} has no sign-in to {name}", person.unwrap_or("the gateway")),
        Some(true) => format!("Signed out of {name}, and its provider has revoked the tokens."),
        Some(false) => format!(
            "Signed out of {name}. Its provider has not confirmed that, so remove Tollhouse there too."
        ),
    });
    Ok(())
}
