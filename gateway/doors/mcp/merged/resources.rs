//! Resources at `/mcp`. Their URIs also come back inside results, so they are never rewritten: a
//! URI goes to the server that lists it.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::join_all;

use super::Merged;
use super::lists::list;
use crate::base::json::{Json, Object};
use crate::base::text;
use crate::doors::mcp::incoming::Head;
use crate::doors::mcp::session::ServerActors;
use crate::model::{Door, McpAction};
use crate::net::mcp::protocol::Era;

/// How long one server may keep the others' resources waiting.
const PATIENCE: Duration = Duration::from_secs(10);
const LISTING_LASTS: Duration = Duration::from_mins(1);
const MOST_TEMPLATES: usize = 1000;
const LONGEST_TEMPLATE: usize = 1000;

/// A kind of list: its method, the member with its items, and each item's key.
type Kind = (&'static str, &'static str, &'static str);
const RESOURCES: Kind = ("resources/list", "resources", "uri");
const TEMPLATES: Kind = ("resources/templates/list", "resourceTemplates", "uriTemplate");

/// What a server listed to one actor.
pub struct Listed {
    read: Instant,
    /// It did not answer in time, and is not waited for again until this is old.
    is_silent: bool,
    uris: HashSet<blake3::Hash>,
    templates: Vec<String>,
    schemes: HashSet<blake3::Hash>,
}

fn hash(text: &str) -> blake3::Hash {
    blake3::hash(text.as_bytes())
}

fn scheme(uri: &str) -> blake3::Hash {
    hash(uri.split(':').next().unwrap_or_default())
}

/// Any text may stand for each `{variable}`.
fn fits(template: &str, uri: &str) -> bool {
    let mut pieces = template.split('{').map(|piece| piece.rsplit('}').next().unwrap_or_default());
    let rest = uri.strip_prefix(pieces.next().unwrap_or_default());
    let Some(last) = pieces.next_back() else { return rest == Some("") };
    let middle = rest.and_then(|rest| rest.strip_suffix(last));
    middle
        .and_then(|middle| pieces.try_fold(middle, |rest, piece| Some(rest.split_once(piece)?.1)))
        .is_some()
}

impl Listed {
    /// Higher is surer. Tools' results link to resources that no list has.
    ///
    /// A listed URI does not beat a template, or any server could take another's reads.
    fn claim_to(&self, uri: &str) -> u8 {
        let is_listed = self.uris.contains(&hash(uri))
            || self.templates.iter().any(|template| template == uri || fits(template, uri));
        if is_listed { 2 } else { self.schemes.contains(&scheme(uri)).into() }
    }
}

impl<'a> Merged<'a> {
    /// The servers that have resources, and on which the actor could be allowed one of `actions`.
    fn servers_with_resources(&self, actions: &[McpAction]) -> Vec<&'a ServerActors> {
        let offers = |actors: &&ServerActors| {
            let name = &actors.server.name;
            self.rules.pins(name).is_some_and(|pins| pins.resources)
                && actions.iter().any(|action| self.could_permit(name, action))
        };
        self.servers().filter(offers).collect()
    }

    /// Each item with its key. A server that does not answer has none.
    async fn ask(
        &self,
        actors: &'a ServerActors,
        era: Era,
        (method, member, key): Kind,
    ) -> Option<Vec<(String, Json)>> {
        let part = self.part(actors);
        let (client, requester) = (part.client(), self.context(&part).requester());
        let ask = async || {
            let connection = client.connect(requester, era).await.ok()?;
            let items = client.list_all(requester, &connection, method, member).await;
            // It may simply have no such list.
            connection.is_alive().then(|| items.unwrap_or_default())
        };
        let twice = async {
            let had_session = client.live().is_some();
            match ask().await {
                None if had_session => ask().await,
                asked => asked,
            }
        };
        let keyed = |item: Json| {
            let members = Object::of(&item)
                .filter(|it| it.spells(&[key]).is_ok() && it.text("name").is_some());
            Some((members?.read(key)?, item))
        };
        Some(
            tokio::time::timeout(PATIENCE, twice)
                .await
                .ok()??
                .into_iter()
                .filter_map(keyed)
                .collect(),
        )
    }

    pub async fn list_resources(&self, head: &Head<'_>) -> Json {
        let kind = if head.method == RESOURCES.0 { RESOURCES } else { TEMPLATES };
        let read = |uri: &str| McpAction::ReadResource { uri: uri.into() };
        let servers = self.servers_with_resources(&[read("")]);
        let asked = Vec::from_iter(servers.iter().map(|actors| self.ask(actors, head.era, kind)));
        let answers = join_all(asked).await;
        let mut shown = Vec::new();
        for (actors, items) in servers.iter().zip(&answers) {
            let name = &actors.server.name;
            let items = items.iter().flatten();
            let items =
                items.filter(|(uri, _)| kind == TEMPLATES || self.could_permit(name, &read(uri)));
            shown.extend(items.map(|(_, item)| &**item));
        }
        list(kind.1, shown)
    }

    async fn listed(
        &self,
        actors: &'a ServerActors,
        era: Era,
        since: Duration,
    ) -> Option<Arc<Listed>> {
        let state = actors.of(self.actor);
        let known = state.resources.lock().clone();
        let lasts = |listed: &Listed| if listed.is_silent { LISTING_LASTS } else { since };
        if known.as_ref().is_some_and(|listed| listed.read.elapsed() < lasts(listed)) {
            return known;
        }
        let asked = Instant::now();
        let lists = async {
            Some((self.ask(actors, era, RESOURCES).await?, self.ask(actors, era, TEMPLATES).await?))
        };
        // A server that is down keeps its URIs, so that no other is sent them.
        let Some((resources, templates)) = lists.await else {
            if asked.elapsed() >= PATIENCE {
                let (uris, templates, schemes) = known
                    .as_deref()
                    .map(|it| (it.uris.clone(), it.templates.clone(), it.schemes.clone()))
                    .unwrap_or_default();
                let silent =
                    Listed { read: Instant::now(), is_silent: true, uris, templates, schemes };
                *state.resources.lock() = Some(silent.into());
            }
            return known;
        };
        let templates = templates.into_iter().map(|(template, _)| template);
        let templates = Vec::from_iter(
            templates.filter(|it| it.len() <= LONGEST_TEMPLATE).take(MOST_TEMPLATES),
        );
        let uris = || resources.iter().map(|(uri, _)| uri);
        let listed = Arc::new(Listed {
            read: Instant::now(),
            is_silent: false,
            uris: uris().map(|uri| hash(uri)).collect(),
            schemes: uris().chain(&templates).map(|uri| scheme(uri)).collect(),
            templates,
        });
        *state.resources.lock() = Some(listed.clone());
        Some(listed)
    }

    /// An error says why the URI leads to no one server.
    pub async fn server_of_resource(
        &self,
        uri: &str,
        era: Era,
    ) -> Result<&'a ServerActors, String> {
        let servers = self.servers_with_resources(&[
            McpAction::ReadResource { uri: String::new() },
            McpAction::SubscribeResource { uri: String::new() },
            McpAction::Complete { name: String::new() },
        ]);
        if let [only] = servers[..] {
            return Ok(only);
        }
        self.door
            .gateway
            .check_standing(Door::Mcp, self.actor)
            .await
            .map_err(|it| it.reason.clone())?;
        let mut best = Vec::new();
        // What is remembered decides only if it lists the URI, which may otherwise be new.
        for since in [LISTING_LASTS, Duration::from_secs(1)] {
            let asked =
                Vec::from_iter(servers.iter().map(|actors| self.listed(actors, era, since)));
            let claims =
                join_all(asked).await.into_iter().map(|it| it.map_or(0, |it| it.claim_to(uri)));
            let claims = Vec::from_iter(claims.zip(&servers));
            let surest = claims.iter().map(|(claim, _)| *claim).max().unwrap_or(0).max(1);
            best = claims
                .into_iter()
                .filter(|(claim, _)| *claim == surest)
                .map(|(_, it)| *it)
                .collect();
            if surest > 1 {
                break;
            }
        }
        let uri = text::shorten(uri, 200);
        match best[..] {
            [only] => Ok(only),
            [] => {
                Err(format!("No server that this actor may read from lists the resource {uri:?}."))
            }
            _ => {
                let names =
                    Vec::from_iter(best.iter().map(|actors| &*actors.server.name)).join(", ");
                Err(format!(
                    "The resource {uri:?} could be any of these servers': {names}. Ask one at /mcp/<name>."
                ))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_template_takes_any_text_for_its_variables() {
        assert!(fits("db://{table}/rows/{id}.json", "db://a/b/rows/7.json"));
        assert!(fits("file:///{+path}", "file:///a/b"));
        assert!(fits("a://fixed", "a://fixed"));
        assert!(!fits("a://fixed", "a://fixed/more"));
        assert!(!fits("db://{table}/rows/{id}", "db://a/columns/7"));
        assert!(!fits("a:{x}:a", "a:a"));
    }
}
