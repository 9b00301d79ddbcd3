//! agent-sandbox pods, by their real projected tokens and owner references.

use std::sync::Arc;

use serde_json::{Value, json};

use super::api_server::ApiServer;
use super::sidecar::Sidecar;
use super::{chart, hold_of};
use crate::harness::{Gate, HOLD_IRREVERSIBLE, Upstream, eventually, problem, tools};
use crate::identity::authority::{over_tls, with_tls};
use crate::identity::callers;

const CODER: &str = r#"permit (principal == Agent::"kubernetes:agents/coder", action, resource);"#;

/// Does by hand what agent-sandbox's controllers do with `deploy/sandbox`.
pub struct Controller {
    server: Arc<ApiServer>,
    pool: Value,
    pod_template: Value,
}

fn name(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap()
}

fn owned_by(owner: &Value) -> Value {
    json!([{ "apiVersion": owner["apiVersion"], "kind": owner["kind"], "name": name(owner),
        "uid": owner["metadata"]["uid"], "controller": true }])
}

pub fn caller(owner: &Value) -> String {
    let uid = owner["metadata"]["uid"].as_str().unwrap();
    format!("kubernetes:agents/{}/{uid} as kubernetes:agents/coder", name(owner))
}

impl Controller {
    pub async fn new(server: &Arc<ApiServer>) -> Self {
        let template = server.get("-n agents sandboxtemplate coder").await;
        let pool = server.get("-n agents sandboxwarmpool coder").await;
        Self { server: server.clone(), pool, pod_template: template["spec"]["podTemplate"].clone() }
    }

    async fn make(
        &self,
        api: &str,
        kind: &str,
        name: &str,
        by: Option<&Value>,
        spec: Value,
    ) -> Value {
        let owners = by.map_or(json!([]), owned_by);
        let metadata = json!({ "name": name, "namespace": "agents", "ownerReferences": owners });
        let object = json!({ "apiVersion": api, "kind": kind, "metadata": metadata, "spec": spec });
        self.server.apply(&object.to_string()).await.remove(0)
    }

    pub async fn sandbox(&self, name: &str, owner: Option<&Value>) -> Value {
        let spec = json!({ "podTemplate": self.pod_template });
        self.make("agents.x-k8s.io/v1beta1", "Sandbox", name, owner, spec).await
    }

    /// Makes a claim, and moves a pooled sandbox under it.
    async fn claim(&self, claim: &str, sandbox: &str) -> Value {
        let (api, spec) =
            ("extensions.agents.x-k8s.io/v1beta1", json!({ "warmPoolRef": { "name": "coder" } }));
        let claim = self.make(api, "SandboxClaim", claim, None, spec).await;
        let patch = json!({ "metadata": { "ownerReferences": owned_by(&claim) } });
        let patch = format!("-n agents patch sandbox {sandbox} --type=merge -p {patch}");
        self.server.kubectl(&patch).await.ok();
        claim
    }

    /// Makes the template's pod, and returns the token that its sidecar would find.
    pub async fn pod(&self, name: &str, owner: Option<&Value>) -> String {
        let spec = &self.pod_template["spec"];
        self.make("v1", "Pod", name, owner, spec.clone()).await;
        let projected = &spec["volumes"][0]["projected"]["sources"][0]["serviceAccountToken"];
        let audience = projected["audience"].as_str().unwrap();
        let bound = format!("--bound-object-kind=Pod --bound-object-name={name}");
        self.server.token(&format!("-n agents coder --audience={audience} {bound}")).await
    }

    async fn delete(&self, object: &str) {
        self.server.kubectl(&format!("-n agents delete --wait=false {object}")).await.ok();
    }
}

/// A gateway that has only the rights that the chart gives to the release `release`.
async fn gateway(server: &ApiServer, release: &str, api: &Upstream) -> Gate {
    server.apply(&chart::render(release, &["--show-only=templates/rbac.yaml"]).await.ok()).await;
    let issuer = format!(
        "[[issuer]]\nkind = 'kubernetes'\napi = '{}'\napi_ca = 'api.pem'\napi_token = 'api.token'\n\
         recheck = '50ms'",
        server.url
    );
    let setup = with_tls(Gate::new()).config(&issuer).file("api.pem", &server.ca);
    let setup = setup.file("api.token", server.token(&format!("-n tollhouse {release}")).await);
    setup.policy(CODER).policy(HOLD_IRREVERSIBLE).upstream(api).start().await
}

async fn await_refusal(agent: &reqwest::Client, url: &str, cause: &str) {
    let said = async || agent.get(url).send().await.unwrap().text().await.unwrap();
    eventually(cause, async || said().await.contains(cause).then_some(())).await;
}

#[tokio::test]
async fn claims_are_actors_and_a_held_call_runs_once_after_its_pod_is_made_again() {
    let (server, api) = (ApiServer::shared().await, Upstream::tls("api.test").await);
    let (gate, controller) =
        (gateway(&server, "resume", &api).await, Controller::new(&server).await);
    let pooled = async |name| {
        let sandbox = controller.sandbox(name, Some(&controller.pool)).await;
        let sidecar = Sidecar::start(&gate, &controller.pod(name, Some(&sandbox)).await, &[]).await;
        (sandbox, sidecar)
    };
    let ((sandbox, first), (_, second)) = (pooled("coder-a").await, pooled("coder-b").await);
    await_refusal(&first.agent(), "http://api.test/", "has not been claimed").await;
    let claims =
        [controller.claim("one", "coder-a").await, controller.claim("two", "coder-b").await];
    let delete = async |sidecar: &Sidecar| {
        let send = async || sidecar.agent().delete(api.url("/orders/7")).send().await.ok();
        eventually("the claim to be seen", send).await
    };

    let hold = hold_of(delete(&first).await).await;
    assert_ne!(hold_of(delete(&second).await).await, hold);
    controller.delete("pod coder-a").await;
    gate.approve(&hold).await;
    assert_ne!(hold_of(delete(&second).await).await, hold);
    let resumed =
        Sidecar::start(&gate, &controller.pod("coder-a", Some(&sandbox)).await, &[]).await;
    await_refusal(&first.agent(), "http://api.test/", "pod has been deleted").await;
    api.assert_untouched();

    assert_eq!(delete(&resumed).await.text().await.unwrap(), "ok DELETE /orders/7");
    assert_ne!(hold_of(delete(&resumed).await).await, hold);
    assert_eq!(api.seen().len(), 1);
    assert_eq!(callers(&gate).await, [0, 1, 1, 0, 0].map(|n| caller(&claims[n])));
}

#[tokio::test]
async fn a_token_without_a_live_sandbox_behind_it_is_refused() {
    let (server, api) = (ApiServer::shared().await, Upstream::tls("api.test").await);
    let (gate, controller) =
        (gateway(&server, "refuse", &api).await, Controller::new(&server).await);
    let alone = controller.sandbox("alone", None).await;
    let claimed = controller.sandbox("claimed", Some(&controller.pool)).await;
    controller.claim("gone", "claimed").await;
    controller.delete("sandboxclaim gone").await;

    let cases = [
        (server.token("-n agents coder").await, "another audience"),
        (server.token("-n agents coder --audience=tollhouse").await, "not bound to a pod"),
        (controller.pod("stray", None).await, "does not belong to a Sandbox"),
        (controller.pod("posing", Some(&alone)).await, "does not belong to a Sandbox"),
        (controller.pod("claimed", Some(&claimed)).await, "SandboxClaim has been deleted"),
    ];
    for (token, cause) in &cases {
        let response = over_tls(&gate, token).get("http://api.test/").send().await;
        let reason = problem(response.unwrap(), 407).await["reason"].to_string();
        assert!(reason.contains(cause), "{cause}: {reason}");
    }
    api.assert_untouched();
    assert_eq!(gate.records("refused").await.len(), cases.len());

    let agent = over_tls(&gate, &controller.pod("alone", Some(&alone)).await);
    assert_eq!(agent.get(api.url("/")).send().await.unwrap().text().await.unwrap(), "ok GET /");
    assert_eq!(callers(&gate).await, [caller(&alone)]);
    // These calls go through the tunnel that is already open.
    let own = std::fs::read_to_string(gate.path("api.token")).unwrap();
    gate.write("api.token", "withdrawn");
    await_refusal(&agent, &api.url("/"), "could not be asked").await;
    gate.write("api.token", own);
    controller.delete("pod alone").await;
    await_refusal(&agent, &api.url("/"), "pod has been deleted").await;
}

/// `ApiServer::shared` has applied them, and the other tests make pods from the template.
#[tokio::test]
async fn the_manifests_are_valid_and_keep_the_agent_from_the_token_and_the_network() {
    let server = ApiServer::shared().await;
    let text = std::fs::read_to_string(tools::source("deploy/sandbox/template.yaml")).unwrap();
    let misspelt = server.try_apply(&text.replace("hostAliases:", "hostAlias:")).await.failed();
    assert!(misspelt.contains("hostAlias"), "{misspelt}");

    let template = &server.apply(&text).await[0]["spec"];
    let pod = &template["podTemplate"]["spec"];
    assert_eq!(pod["automountServiceAccountToken"], false);
    assert!(!pod["containers"].to_string().contains("identity"));
    let policy = &server.get("-n agents networkpolicy only-tollhouse").await["spec"];
    assert_eq!(policy["egress"], template["networkPolicy"]["egress"]);
    assert_eq!(policy["egress"].as_array().unwrap().len(), 1);
}
