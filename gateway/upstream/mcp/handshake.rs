//! Finding a server's era, and opening a conversation in it again whenever that is lost.

use std::sync::Arc;

use http::HeaderValue;
use serde_json::json;
use serde_json::value::RawValue;

use super::is_unusable;
use super::{Answer, Client, Connection, Requester, unreachable, unusable};
use crate::base::json::{Json, Object, raw};
use crate::base::text;
use crate::model::{Code, Delivery, Refusal};
use crate::net::mcp::envelope::Response;
use crate::net::mcp::protocol::Era;
use crate::net::mcp::protocol::{
    self, APP_TYPE, APPS, CAPABILITIES, CLIENT_INFO, LAST_LEGACY, LEGACY, MODERN, VERSION,
};
use crate::pipeline::Permit;

/// A few servers still answer with it, and the TypeScript SDK takes it.
const FIRST_DRAFT: &str = "2024-10-07";

type Opened = Result<(Arc<Connection>, Option<Permit>), Refusal>;

/// Some servers offer a tool only to clients that can answer it, and every tool needs a pin.
fn own_capabilities(requester: Requester) -> serde_json::Value {
    match requester {
        Requester::Agent(..) => json!({}),
        Requester::Operator(_) => {
            json!({
                "sampling": {},
                "elicitation": {"form": {}, "url": {}},
                "roots": {},
                "tasks": {"requests": {"sampling": {"createMessage": {}}, "elicitation": {"create": {}}}},
                "extensions": {APPS: {"mimeTypes": [APP_TYPE]}},
            })
        }
    }
}

/// The parameters of a request that the gateway makes by itself.
pub(super) fn own_params(requester: Requester, era: Era) -> Json {
    let capabilities = own_capabilities(requester);
    let info = protocol::own_info();
    let meta = json!({VERSION: MODERN, CAPABILITIES: capabilities, CLIENT_INFO: info});
    raw(&if era.is_modern() { json!({"_meta": meta}) } else { json!({}) })
}

/// The result of a request that had to succeed.
pub(super) fn result<'a>(method: &str, response: &'a Response) -> Result<Object<'a>, Refusal> {
    match &response.body {
        Ok(result) => Object::of(result)
            .ok_or_else(|| unusable(format!("The server's result for {method} is not an object."))),
        Err(error) => {
            let error = text::shorten(error.get(), 500);
            Err(unusable(format!("The server refused {method}: {error}")))
        }
    }
}

impl Client {
    /// Takes up a session that began elsewhere, from the version and the id that it settled on.
    pub fn restore(&self, hello: Json, settled: Option<(String, Option<String>)>) {
        self.hello.lock().get_or_insert(hello);
        if let Some((version, session)) = settled {
            let header = |text: String| HeaderValue::try_from(text).ok();
            let version = header(version);
            let session = session.and_then(header);
            self.current.store(Some(Arc::new(Connection {
                version,
                session,
                ..Default::default()
            })));
        }
    }

    pub fn live(&self) -> Option<Arc<Connection>> {
        self.current.load_full().filter(|connection| connection.is_alive())
    }

    /// The same, after any handshake that is under way.
    pub async fn settled(&self) -> Option<Arc<Connection>> {
        let _opening = self.opening.lock().await;
        self.live()
    }

    /// The live connection, or a new one: in the client's own era, if the server has both.
    pub async fn connect(
        &self,
        requester: Requester<'_>,
        era: Era,
    ) -> Result<Arc<Connection>, Refusal> {
        match self.live() {
            Some(connection) => Ok(connection),
            None => Box::pin(self.reconnect(requester, era)).await,
        }
    }

    async fn reconnect(
        &self,
        requester: Requester<'_>,
        era: Era,
    ) -> Result<Arc<Connection>, Refusal> {
        let _opening = self.opening.lock().await;
        if let Some(connection) = self.live() {
            return Ok(connection);
        }
        let hello = self.hello.lock().clone();
        // Without a session to keep, an HTTP server is best spoken to without one.
        if era.is_modern() || hello.is_none() && !self.server.is_stdio() {
            match self.probe(requester, &own_params(requester, Era::Modern)).await {
                Err(refusal) if is_unusable(&refusal) => {}
                opened => return opened.map(|(connection, _)| connection).map_err(not_sent),
            }
        }
        let hello = hello.unwrap_or_else(|| {
            raw(&json!({
                "protocolVersion": LAST_LEGACY,
                "capabilities": own_capabilities(requester),
                "clientInfo": protocol::own_info(),
            }))
        });
        Ok(self.either_era(requester, &hello).await?.0)
    }

    /// A legacy client's `initialize`. An actor's sessions share one stdio process, which hears it
    /// again only if it differs.
    pub async fn greet(&self, requester: Requester<'_>, hello: &RawValue) -> Opened {
        let _opening = self.opening.lock().await;
        let terms = |hello| {
            let hello = Object::of(hello).unwrap_or_default();
            ["protocolVersion", "capabilities"].map(|name| hello.read::<serde_json::Value>(name))
        };
        let before = self.hello.lock().replace(hello.to_owned());
        let Some(live) = self.live() else { return self.either_era(requester, hello).await };
        if !live.era.is_modern() && before.as_deref().map(terms) != Some(terms(hello)) {
            match self.initialize(requester, hello).await {
                Err(refusal) if is_unusable(&refusal) => {}
                opened => return opened,
            }
        }
        Ok((live, None))
    }

    /// A modern client's `server/discover`. Its refusal is "unusable" if the server is not modern.
    pub async fn probe(&self, requester: Requester<'_>, params: &RawValue) -> Opened {
        if self.live().is_some_and(|live| !live.era.is_modern()) {
            return Err(unusable("The server speaks an earlier version."));
        }
        if !self.server.is_stdio() {
            return self.discover(requester, params).await;
        }
        // A legacy process may ignore a method that it does not know, or even die of it.
        let limit = self.server.limits().connect.0;
        match tokio::time::timeout(limit, self.discover(requester, params)).await {
            Ok(Err(refusal)) if refusal.delivery == Some(Delivery::Unknown) => {
                Err(unusable(&refusal.reason))
            }
            Ok(opened) => opened,
            Err(_) => Err(unusable("The server did not answer server/discover.")),
        }
    }

    async fn either_era(&self, requester: Requester<'_>, hello: &RawValue) -> Opened {
        match self.initialize(requester, hello).await {
            Err(refusal) if is_unusable(&refusal) => {
                let modern = self.discover(requester, &own_params(requester, Era::Modern)).await;
                modern.map_err(|_| not_sent(refusal))
            }
            opened => opened.map_err(not_sent),
        }
    }

    async fn discover(&self, requester: Requester<'_>, params: &RawValue) -> Opened {
        let answer = self.ask(requester, &Connection::modern(), "server/discover", params).await?;
        let greeting = result("server/discover", &answer.response)?;
        let versions: Vec<String> = greeting.read("supportedVersions").unwrap_or_default();
        if !versions.iter().any(|version| version == MODERN) {
            return Err(unusable(format!("The server does not speak version {MODERN}.")));
        }
        let greeting = raw(&greeting);
        let opened =
            Arc::new(Connection { greeting, process: answer.process, ..Connection::modern() });
        if self.live().is_none() {
            self.current.store(Some(opened.clone()));
        }
        Ok((opened, answer.permit))
    }

    async fn initialize(&self, requester: Requester<'_>, hello: &RawValue) -> Opened {
        let answer = self.ask(requester, &Connection::default(), "initialize", hello).await?;
        let greeting = result("initialize", &answer.response)?;
        let chosen = greeting.text("protocolVersion").unwrap_or_default();
        let Some(version) =
            LEGACY.into_iter().chain([FIRST_DRAFT]).find(|version| *version == chosen)
        else {
            let chosen = text::shorten(&chosen, 40);
            return Err(unusable(format!("The server chose the unknown version {chosen:?}.")));
        };
        let greeting = raw(&greeting);
        let version = Some(HeaderValue::from_static(version));
        let Answer { session, process, permit, .. } = answer;
        let opened = Connection { version, session, greeting, process, ..Connection::default() };
        self.notify(requester, &opened, "notifications/initialized", raw(&Object::default()))
            .await?;
        let opened = Arc::new(opened);
        self.current.store(Some(opened.clone()));
        Ok((opened, permit))
    }
}

/// A refusal of the housekeeping before a call, which itself was therefore never sent.
pub(super) fn not_sent(refusal: Refusal) -> Refusal {
    match refusal.code {
        _ if !refusal.may_have_been_sent() => refusal,
        Code::NotConnected => Refusal::new(refusal.code, &refusal.reason),
        _ => unreachable(&refusal.reason).after(refusal.retry_after),
    }
}
