//! The pipeline on a real store, with no door and no upstream.

use std::pin::pin;

use http::{HeaderMap, Method, StatusCode};
use tempfile::TempDir;

use super::*;
use crate::approval::{Ballot, Choice, Voter};
use crate::audit::{self, Reader, Search};
use crate::keys::State;
use crate::model::{
    Body, Code, Content, Delivery, Door, Ending, HoldState, HttpCall, Outcome, Principal, Scheme,
};
use crate::policy::{Settings, Snapshot};
use crate::secrets;

const RULES: &str = r#"
    @id("all") permit (principal, action, resource);
    @id("pay") @approval("approvers") forbid (principal, action == Action::"POST", resource);
    @id("once") @budget("1") @window("1h") forbid (principal, action == Action::"POST", resource);
"#;

struct Fixture {
    gateway: Arc<Gateway>,
    actor: Arc<Actor>,
    _folder: TempDir,
}

fn actor(agent: &str) -> Arc<Actor> {
    let principal = Principal::imagined(agent, Vec::new(), Default::default());
    Arc::new(Actor::for_test(Principal { id: "run-1".into(), ..principal }, None))
}

fn call(method: Method) -> Call {
    Call::Http(HttpCall {
        method,
        scheme: Scheme::Https,
        host: "api.test".parse().unwrap(),
        port: 443,
        path: "/".parse().unwrap(),
        query: None,
        headers: HeaderMap::new(),
        body: Body::empty(),
        route: None,
        websocket: false,
        findings: Default::default(),
        repositories: Default::default(),
        reading: Default::default(),
        redacted: Default::default(),
        message: false,
        api: None,
    })
}

fn store_lost() -> Refusal {
    Refusal::new(Code::Unavailable, "The gateway has lost its store.")
}

impl Fixture {
    async fn new(rules: &str) -> Self {
        let (store, folder) = store::tests::temporary();
        let state = State::create(&store).await.unwrap();
        let limits = Limits { commit: "60s".parse().unwrap(), ..Limits::default() };
        let approval = approval::Config::default();
        let log = Log::open(&state, &audit::Config::default(), &limits);
        let shutdown = Shutdown::default();
        let files = [("test.cedar".to_owned(), rules.to_owned())].into();
        let snapshot = Snapshot { files, settings: Settings::default() };
        let unchanged: RuleSource =
            Arc::new(|in_force| Ok(RuleFiles { rules: in_force.clone(), ceiling: None }));
        let secrets = secrets::Settings {
            server_keys: Vec::new(),
            credentials: &[],
            endpoints: Vec::new(),
            of_servers: Vec::new(),
            network: &Default::default(),
        };
        let parts = Parts {
            identity: Identity::new(state.keys.clone(), Vec::new(), Default::default()),
            rules: LiveRules::start(
                RuleFiles { rules: snapshot, ceiling: None },
                unchanged,
                &log,
                &shutdown,
            )
            .await
            .unwrap(),
            holds: Holds::new(&state, &log, &approval, &limits),
            freezes: Freezes::watch(&state.store, limits.commit.0, &shutdown).await.unwrap(),
            secrets: Secrets::load(&secrets).unwrap(),
            memory: MemoryBudget::new(&limits),
            telemetry: Telemetry::start().unwrap(),
            recording: None,
            limits,
            approval,
            log,
            shutdown,
        };
        Self {
            gateway: Gateway::start(parts).await.unwrap(),
            actor: actor("clerk"),
            _folder: folder,
        }
    }

    async fn admit(&self, actor: &Arc<Actor>, method: Method) -> Result<Permit, Refusal> {
        match self.gateway.admit(actor, call(method), &mut NoCaller).await? {
            Admitted::Forward(permit) => Ok(permit),
            Admitted::Stored(_) => panic!("no reply was stored"),
        }
    }

    async fn permit(&self, method: Method) -> Permit {
        self.admit(&self.actor, method).await.unwrap()
    }

    async fn held(&self, actor: &Arc<Actor>) -> String {
        let refusal = self.admit(actor, Method::POST).await.err().unwrap();
        assert_eq!(refusal.code, Code::Pending);
        refusal.hold.clone().unwrap()
    }

    async fn approved(&self) -> String {
        let hold = self.held(&self.actor).await;
        let ballot = Ballot {
            hold: &hold,
            digest: None,
            voter: &Voter::host(),
            choice: Choice::Approve(Default::default()),
        };
        self.gateway.parts.holds.vote(ballot).await.unwrap();
        hold
    }

    async fn hold(&self, id: &str) -> Hold {
        self.gateway.parts.holds.get(id).await.unwrap().unwrap()
    }

    /// Stops the gateway, and reads every outcome in its log.
    async fn outcomes(self) -> Vec<Arc<Outcome>> {
        self.gateway.seal().await.unwrap();
        let mut reader = Reader::open(self.gateway.parts.log.state()).await.unwrap();
        let mut search = Search::of_actor("run-1");
        let mut outcomes = Vec::new();
        while let Some(stored) = search.next(&mut reader).await.unwrap() {
            if let Some(Content::Outcome(outcome)) = reader.content(&stored).await.unwrap() {
                outcomes.push(outcome);
            }
        }
        outcomes
    }
}

#[tokio::test]
async fn a_dropped_permit_records_how_far_its_call_got() {
    let fixture = Fixture::new(RULES).await;
    drop(fixture.permit(Method::GET).await);
    fixture.permit(Method::GET).await.mark_sent();
    let streaming = fixture.permit(Method::GET).await;
    streaming.begin_reply(StatusCode::OK, HeaderMap::new());
    streaming.release(b"so far").await.unwrap();
    drop(streaming);

    let outcomes = fixture.outcomes().await;
    let endings: Vec<_> = outcomes.iter().map(|outcome| outcome.ending).collect();
    assert_eq!(endings, [Ending::Unreachable, Ending::Unknown, Ending::Aborted]);
    assert_eq!(outcomes[2].reply.as_ref().unwrap().body.kept.0, "so far");
}

#[tokio::test]
async fn only_a_call_that_never_left_is_told_to_try_again() {
    let fixture = Fixture::new(RULES).await;
    let unsent = fixture.permit(Method::GET).await.fail(store_lost()).await;
    assert_eq!(unsent.delivery, Some(Delivery::NotSent));
    assert_eq!(unsent.status(), 503);

    let permit = fixture.permit(Method::GET).await;
    permit.mark_sent();
    let sent = permit.fail(store_lost()).await;
    assert_eq!(sent.delivery, Some(Delivery::Unknown));
    assert_eq!(sent.status(), 502);
    assert_eq!(sent.retry_after(), None);
    assert_eq!(fixture.outcomes().await.len(), 2);
}

#[tokio::test]
async fn a_call_that_never_left_keeps_its_approval_its_expiry_and_its_budget() {
    let fixture = Fixture::new(RULES).await;
    let id = fixture.approved().await;
    let expires = fixture.hold(&id).await.expires;
    fixture.permit(Method::POST).await.fail(store_lost()).await;
    let hold = fixture.hold(&id).await;
    assert_eq!(hold.state, HoldState::Approved);
    assert_eq!(hold.expires, expires);

    let permit = fixture.permit(Method::POST).await;
    assert_eq!(permit.hold(), Some(id.as_str()));
    permit.mark_sent();
    permit.fail(store_lost()).await;
    assert_eq!(fixture.hold(&id).await.state, HoldState::Unknown);
    let again = fixture.admit(&fixture.actor, Method::POST).await.err().unwrap();
    assert_eq!(again.rule.as_deref(), Some("once"));
}

#[tokio::test]
async fn a_restored_approval_takes_the_place_of_a_hold_that_a_repeat_opened() {
    let fixture = Fixture::new(&RULES.replace(r#"@budget("1")"#, r#"@budget("9")"#)).await;
    let first = fixture.approved().await;
    let permit = fixture.permit(Method::POST).await;
    let repeat = fixture.held(&fixture.actor).await;
    permit.fail(store_lost()).await;
    assert_eq!(fixture.hold(&first).await.state, HoldState::Approved);
    assert_eq!(fixture.hold(&repeat).await.state, HoldState::Expired);
}

#[tokio::test]
async fn another_agent_with_the_same_actor_id_has_holds_of_its_own() {
    let fixture = Fixture::new(RULES).await;
    let id = fixture.approved().await;
    let other = actor("intern");
    assert_ne!(fixture.held(&other).await, id);
    let refusal = fixture.gateway.own_hold(Door::Route, &other, &id).await.unwrap_err();
    assert_eq!(refusal.code, Code::NotFound);
}

#[tokio::test]
async fn the_end_of_the_drain_revokes_an_open_call() {
    let fixture = Fixture::new(RULES).await;
    let permit = fixture.permit(Method::GET).await;
    fixture.gateway.shutdown().end_calls(Duration::ZERO).await;
    let endless = std::future::pending::<Result<(), Refusal>>();
    let refusal = permit.unless_revoked(pin!(endless)).await.unwrap_err();
    assert!(refusal.reason.contains("limits.drain"), "{refusal}");
}
