//! A hold, a session and a server's process each belong to one actor, agent and person.

use serde_json::{Value, json};

use super::agent::Agent;
use super::scene::{Scene, holding, permitting};
use super::{Door, test_doors};
use crate::harness::{Setup, problem};
use crate::identity::signer::Signer;
use crate::mcp::Era;

/// Callers with the same actor id as `Scene::agent`, and another agent or person.
const STRANGERS: [&[&str]; 3] = [
    &["--agent", "intern", "--for", "alice"],
    &["--agent", "payer", "--for", "bob"],
    &["--agent", "payer"],
];

const RENEWED: &[&str] = &["--agent", "payer", "--for", "alice", "--ttl", "2h"];

async fn a_stranger_does_not_join_a_hold(door: Door) {
    let scene = Scene::start(door, holding()).await;
    let hold = scene.agent().await.call().await.hold();
    assert_eq!(scene.agent_with(RENEWED).await.call().await.hold(), hold);
    for options in STRANGERS {
        assert_ne!(scene.agent_with(options).await.call().await.hold(), hold, "{options:?}");
    }
    assert_eq!(scene.gate.pending().await.len(), 1 + STRANGERS.len());
    assert_eq!(scene.arrivals(), 0);
}
test_doors!(a_stranger_does_not_join_a_hold:
    ProxyHttp1, ProxyHttp2, Route, Tunnel, WebSocket, McpHttp, McpStdio);

async fn a_stranger_does_not_spend_an_approval(door: Door) {
    let scene = Scene::start(door, holding()).await;
    let hold = scene.approved(&scene.agent().await).await;
    for options in STRANGERS {
        let refusal = scene.agent_with(options).await.retry(&hold).await.refusal();
        let resumes =
            matches!(door, Door::RouteResume | Door::McpHttpResume | Door::McpStdioResume);
        assert_eq!(refusal.facts["code"], if resumes { "not_found" } else { "pending" });
    }
    assert_eq!(scene.arrivals(), 0);
    scene.agent_with(RENEWED).await.retry(&hold).await.assert_paid();
    assert_eq!(scene.arrivals(), 1);
}
test_doors!(a_stranger_does_not_spend_an_approval:
    ProxyHttp1, ProxyHttp2, Route, RouteResume, Tunnel, WebSocket,
    McpHttp, McpHttpResume, McpStdio, McpStdioResume);

async fn a_stranger_cannot_read_a_hold(door: Door) {
    let scene = Scene::start(door, holding()).await;
    let hold = scene.agent().await.call().await.hold();
    assert_eq!(scene.agent_with(RENEWED).await.hold_status(&hold).await["state"], "pending");
    for options in STRANGERS {
        problem(scene.agent_with(options).await.ask_after(&hold).await, 404).await;
    }
    assert_eq!(scene.arrivals(), 0);
}
test_doors!(a_stranger_cannot_read_a_hold: Route, McpHttp);

async fn a_stranger_cannot_use_a_session(door: Door) {
    let scene = Scene::start(door, permitting()).await;
    let session = scene.agent().await.rpc().speaking(Era::Legacy).await.session;
    let call_in_session = async |options: &[&str]| {
        let mut rpc = scene.agent_with(options).await.rpc();
        rpc.session = session.clone();
        let call = rpc.build("tools/call", json!({"name": "pay", "arguments": {}}));
        let response = call.send().await.unwrap();
        let status = response.status();
        response.bytes().await.unwrap();
        status
    };
    for options in STRANGERS {
        assert_eq!(call_in_session(options).await, 404, "{options:?}");
    }
    assert_eq!(scene.arrivals(), 0);
    assert_eq!(call_in_session(RENEWED).await, 200);
    assert_eq!(scene.arrivals(), 1);
}
test_doors!(a_stranger_cannot_use_a_session: McpHttp, McpStdio);

/// The gateway greets a server once for each process or session that it opens there.
async fn a_stranger_gets_its_own_connection_to_a_server(door: Door) {
    let scene = Scene::start(door, permitting()).await;
    let greetings = || scene.messages_of("initialize").len();
    scene.agent().await.call().await.assert_paid();
    let mut expected = greetings();
    scene.agent_with(RENEWED).await.call().await.assert_paid();
    assert_eq!(greetings(), expected);
    for options in STRANGERS {
        scene.agent_with(options).await.call().await.assert_paid();
        expected += 1;
        assert_eq!(greetings(), expected, "{options:?}");
    }
}
test_doors!(a_stranger_gets_its_own_connection_to_a_server: McpHttp, McpStdio);

/// Trusts an issuer whose tokens all have one `sub`, and name their person in `email`.
fn trusting(key: &Signer, setup: Setup) -> Setup {
    let issuer = "[[issuer]]\nurl = 'https://idp.test'\njwks = 'keys.json'\nperson = 'email'";
    setup.file("keys.json", json!({"keys": [key.jwk()]}).to_string()).config(issuer)
}

fn token_for(key: &Signer, email: Value) -> String {
    key.sign(json!({"iss": "https://idp.test", "sub": "assistant", "email": email}))
}

async fn people_behind_one_outside_identity_share_no_approval(door: Door) {
    let key = Signer::ec("key");
    let scene = Scene::start(door, trusting(&key, holding())).await;
    let run_for = |email: &str| Agent::new(&scene.gate, door, token_for(&key, email.into()));
    let hold = scene.approved(&run_for("alice@corp.test")).await;
    assert_ne!(run_for("bob@corp.test").call().await.hold(), hold);
    assert_eq!(scene.arrivals(), 0);
    run_for("alice@corp.test").call().await.assert_paid();
}
test_doors!(people_behind_one_outside_identity_share_no_approval: ProxyHttp1, Route, McpHttp);

async fn a_token_without_the_person_claim_is_refused(door: Door) {
    let key = Signer::ec("key");
    let scene = Scene::start(door, trusting(&key, permitting())).await;
    let nameless = token_for(&key, Value::Null);
    let before = scene.contacts();
    let (request, status) = match door {
        // Over plain HTTP a client can read the proxy's refusal.
        Door::ProxyHttp1 => {
            (scene.gate.proxied(&nameless).build().unwrap().get("http://api.test/"), 407)
        }
        Door::Route => (scene.gate.direct(&nameless).get(scene.gate.url("/route/api/")), 401),
        _ => (Agent::new(&scene.gate, door, nameless).rpc().build("tools/list", json!({})), 401),
    };
    let response = request.send().await.unwrap();
    assert_eq!(response.status(), status);
    assert!(response.text().await.unwrap().contains("email"), "the refusal names the claim");
    assert_eq!(scene.contacts(), before);
    let named = token_for(&key, "alice@corp.test".into());
    Agent::new(&scene.gate, door, named).call().await.assert_paid();
}
test_doors!(a_token_without_the_person_claim_is_refused: ProxyHttp1, Route, McpHttp, McpStdio);

#[tokio::test]
async fn a_token_without_the_person_claim_opens_no_tunnel() {
    let key = Signer::ec("key");
    let scene = Scene::start(Door::Tunnel, trusting(&key, permitting())).await;
    let run_for = |email| Agent::new(&scene.gate, Door::Tunnel, token_for(&key, email));
    assert_eq!(run_for(Value::Null).call().await.refusal().status, 407);
    assert_eq!(scene.contacts(), 0);
    run_for("alice@corp.test".into()).call().await.assert_paid();
}
