//! One stream of notifications for all servers. Each server's part runs as it would alone.

use std::collections::{BTreeMap, BTreeSet};
use std::pin::pin;

use bytes::Bytes;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use http::StatusCode;
use serde_json::json;
use tokio::sync::{mpsc, watch};

use super::route::not_found;
use super::{Merged, MergedSession};
use crate::base::heavy;
use crate::base::json::{Object, raw};
use crate::doors::mcp::housekeeping::only_meta;
use crate::doors::mcp::incoming::Head;
use crate::doors::mcp::request::McpRequest;
use crate::doors::mcp::session::ServerActors;
use crate::doors::mcp::streams::{LISTS, follow, resumed_from, stream_end};
use crate::doors::mcp::subscriptions::{Filter, last_result};
use crate::doors::mcp::{Rejection, ResponseWriter};
use crate::model::Door;
use crate::net::mcp::envelope::{Message, request_line};
use crate::net::mcp::protocol::{ACKNOWLEDGED, SUBSCRIPTION, TOOLS_CHANGED};
use crate::policy::Rules;

/// Tells a client of the lists that a reload has changed.
struct Reloads {
    rules: watch::Receiver<std::sync::Arc<Rules>>,
    /// The hashes of the rules and of the tools that it last heard of.
    told: (String, blake3::Hash),
}

impl<'a> Merged<'a> {
    /// A legacy session's GET.
    pub async fn get(
        &self,
        session: &MergedSession,
        writer: &mut ResponseWriter<'_>,
    ) -> Result<(), Rejection> {
        let gateway = &self.door.gateway;
        if let Some(position) = resumed_from(writer)? {
            let backlog = self.used_parts().find_map(|part| part.session?.backlog(position.serial));
            follow(gateway, self.actor, backlog, writer, position).await;
            return Ok(());
        }
        if let Err(refusal) = gateway.check_standing(Door::Mcp, self.actor).await {
            writer.end(refusal.status()).await;
            return Ok(());
        }
        let mut reloads = self.reloads().await;
        writer.heartbeat().await;
        let (sender, mut messages) = mpsc::channel(1);
        let mut used = session.used.subscribe();
        let mut open = BTreeSet::new();
        let mut branches = FuturesUnordered::new();
        let mut end = pin!(stream_end(gateway, self.actor, Some(&session.ended)));
        while !writer.is_abandoned() {
            let names = used.borrow_and_update().clone();
            for actors in names.iter().filter_map(|name| self.server(name)) {
                if open.insert(&actors.server.name) {
                    branches.push(self.listen_to(actors, sender.clone()));
                }
            }
            tokio::select! {
                () = &mut end => break,
                _ = used.changed() => {}
                Ok(()) = reloads.rules.changed() => {
                    self.announce(&mut reloads, writer, &LISTS, Object::default()).await;
                }
                Some(line) = messages.recv() => writer.send(None, &line).await,
                // The server's next call opens its stream again.
                Some(name) = branches.next() => {
                    open.remove(name);
                    session.used.send_if_modified(|used| used.remove(name));
                }
                event = writer.next_event() => writer.handle(event).await,
            }
        }
        drop(messages);
        branches.count().await;
        writer.close().await;
        Ok(())
    }

    /// Gives the server's name once its stream has ended.
    async fn listen_to(
        &self,
        actors: &'a ServerActors,
        messages: mpsc::Sender<Bytes>,
    ) -> &'a String {
        let part = self.part(actors);
        let writer = &mut ResponseWriter::branch(messages);
        let mut request = McpRequest::new(
            self.context(&part),
            writer,
            part.session.as_deref(),
            Head::of_stream(),
        );
        let _ = request.session_stream(raw(&json!({"after": null}))).await;
        &actors.server.name
    }

    /// The modern `subscriptions/listen`. Only the servers of its URIs hear of it.
    pub async fn subscribe(
        &self,
        writer: &mut ResponseWriter<'_>,
        head: &Head<'_>,
        params: &Object<'_>,
    ) -> Result<(), Rejection> {
        let mut filter = Filter::read(params, writer)?;
        let mut by_server = BTreeMap::new();
        for uri in filter.uris.take().unwrap_or_default() {
            let actors = self.server_of_resource(&uri, head.era).await.map_err(not_found)?;
            by_server.entry(&actors.server.name).or_insert((actors, Vec::new())).1.push(uri);
        }
        let (sender, mut messages) = mpsc::channel::<Bytes>(1);
        let mut branches = FuturesUnordered::new();
        for (actors, uris) in by_server.into_values() {
            let mut own = only_meta(params);
            Filter { uris: Some(uris), ..Filter::default() }.write(&mut own);
            branches.push(self.subscribe_to(actors, head, own, sender.clone()));
        }
        let addressed = || {
            let mut params = Object::default();
            params.set("_meta", &json!({SUBSCRIPTION: head.id}));
            params
        };
        let mut reloads = self.reloads().await;
        let mut end = pin!(stream_end(&self.door.gateway, self.actor, None));
        let mut last = last_result(head.id).line().into();
        // How many servers have yet to agree. `None` once the client has been told.
        let mut awaited = Some(branches.len());
        while !writer.is_abandoned() {
            if awaited.take_if(|count| *count == 0).is_some() {
                let mut agreed = addressed();
                filter.write(&mut agreed);
                writer.send(None, request_line(None, ACKNOWLEDGED, &raw(&agreed)).as_bytes()).await;
            }
            tokio::select! {
                () = &mut end => break,
                Ok(()) = reloads.rules.changed(), if awaited.is_none() => {
                    self.announce(&mut reloads, writer, &filter.lists, addressed()).await;
                }
                Some(line) = messages.recv() => match (Message::from_server(&line, 0), &mut awaited) {
                    (Ok(Message::Request(first)), Some(count)) if first.method == ACKNOWLEDGED => {
                        let agreed = Filter::read(&Object::of(&first.params).unwrap_or_default(), writer);
                        let uris = agreed.ok().and_then(|it| it.uris).unwrap_or_default();
                        filter.uris.get_or_insert_default().extend(uris);
                        *count -= 1;
                    }
                    (Ok(Message::Request(_)), Some(_)) => {}
                    (Ok(Message::Request(_)), None) => writer.send(None, &line).await,
                    // One server has refused or ended it. The client subscribes again if it wants to.
                    _ => {
                        last = line;
                        break;
                    }
                },
                Some(()) = branches.next() => {}
                event = writer.next_event() => writer.handle(event).await,
            }
        }
        drop(messages);
        branches.count().await;
        writer.finish(StatusCode::OK, last).await;
        Ok(())
    }

    async fn subscribe_to(
        &self,
        actors: &'a ServerActors,
        head: &Head<'_>,
        params: Object<'_>,
        messages: mpsc::Sender<Bytes>,
    ) {
        let part = self.part(actors);
        let writer = &mut ResponseWriter::branch(messages);
        let head = Head { progress_token: None, ..*head };
        let _ = McpRequest::new(self.context(&part), writer, None, head).subscribe(&params).await;
    }

    async fn reloads(&self) -> Reloads {
        let mut rules = self.door.gateway.watch_rules();
        rules.mark_changed();
        Reloads { rules, told: (self.rules.hash().into(), self.hash_of_tools().await) }
    }

    async fn hash_of_tools(&self) -> blake3::Hash {
        heavy::run(&self.actor.id, self.weight(), || {
            blake3::hash(self.list_tools().get().as_bytes())
        })
        .await
    }

    async fn announce(
        &self,
        reloads: &mut Reloads,
        writer: &mut ResponseWriter<'_>,
        lists: &[(&str, &str)],
        params: Object<'_>,
    ) {
        let rules = reloads.rules.borrow_and_update().clone();
        if rules.hash() == reloads.told.0 {
            return;
        }
        let now = Merged { rules, session: None, page: self.page.clone(), ..*self };
        let told = (now.rules.hash().into(), now.hash_of_tools().await);
        let (_, tools_before) = std::mem::replace(&mut reloads.told, told);
        for (_, changed) in lists {
            if *changed != TOOLS_CHANGED || tools_before != reloads.told.1 {
                writer.send(None, request_line(None, changed, &raw(&params)).as_bytes()).await;
            }
        }
    }
}
