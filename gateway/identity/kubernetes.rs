//! Kubernetes agent-sandbox: from a pod's projected token to the claim that owns the pod.
//!
//! The pods of a warm pool share a service account, and a suspended sandbox comes back as a new
//! pod, so neither names an actor.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use miette::IntoDiagnostic;
use serde::Deserialize;

use super::api::{self, AnswerCache, Api, Files};
use super::issuer::Names;
use super::settings::{ConfigError, IssuerConfig};
use super::{actor, unidentified};
use crate::base::config::{ConfigFile, FilePath};
use crate::model::{Claims, Refusal};

const SERVICE_ACCOUNT_FOLDER: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
const SANDBOXES: &str = "agents.x-k8s.io";
const EXTENSIONS: &str = "extensions.agents.x-k8s.io";

pub(super) struct Kubernetes {
    api: Arc<Api>,
    owners: AnswerCache<Pod>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Pod {
    namespace: String,
    name: String,
    uid: String,
}

#[derive(Deserialize)]
struct Object {
    metadata: Metadata,
    #[serde(default)]
    status: Status,
}

#[derive(Default, Deserialize)]
struct Status {
    phase: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    name: String,
    uid: String,
    deletion_timestamp: Option<String>,
    labels: HashMap<String, String>,
    annotations: HashMap<String, String>,
    owner_references: Vec<Owner>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Owner {
    api_version: String,
    kind: String,
    name: String,
    uid: String,
    #[serde(default)]
    controller: bool,
}

impl Metadata {
    fn controller(&self, group: &str, kind: &str) -> Option<&Owner> {
        let owner = self.owner_references.iter().find(|owner| owner.controller)?;
        let (its_group, _) = owner.api_version.split_once('/')?;
        (its_group == group && owner.kind == kind).then_some(owner)
    }
}

impl Kubernetes {
    pub(super) const URL: &str = "https://kubernetes.default.svc.cluster.local";

    pub(super) fn new(settings: &IssuerConfig, config: &ConfigFile) -> Result<Self, ConfigError> {
        let file = |given: &Option<FilePath>, usual: &str| match given {
            Some(path) => config.resolve(path),
            None => Path::new(SERVICE_ACCOUNT_FOLDER).join(usual),
        };
        let ca = file(&settings.api_ca, "ca.crt");
        let token = file(&settings.api_token, "token");
        let files = Files { ca, token: Some(token), identity: Vec::new() };
        let api = Api::new(settings, "https://kubernetes.default.svc", files)?;
        Ok(Self { api: Arc::new(api), owners: AnswerCache::new(settings) })
    }

    pub(super) fn api(&self) -> Arc<Api> {
        self.api.clone()
    }

    pub(super) async fn names(&self, claims: &Claims) -> Result<Names, Refusal> {
        let actor = self.owner(claims).await?;
        let namespace = actor::name(claims, "/kubernetes.io/namespace")?;
        let account = actor::name(claims, "/kubernetes.io/serviceaccount/name")?;
        let agent = format!("{namespace}/{account}");
        Ok(Names { actor, agent, groups: vec![namespace], person: None })
    }

    /// `<namespace>/<name>/<uid>` of the pod's SandboxClaim, or of a Sandbox that stands alone.
    pub(super) async fn owner(&self, claims: &Claims) -> Result<String, Refusal> {
        let unbound = |_| unidentified("The token is not bound to a pod.");
        let pod = Pod {
            namespace: actor::name(claims, "/kubernetes.io/namespace")?,
            name: actor::name(claims, "/kubernetes.io/pod/name").map_err(unbound)?,
            uid: actor::name(claims, "/kubernetes.io/pod/uid").map_err(unbound)?,
        };
        self.owners.get(&pod, self.follow_owners(&pod)).await
    }

    async fn follow_owners(&self, Pod { namespace, name, uid }: &Pod) -> Result<String, Refusal> {
        let path = ["api", "v1", "namespaces", namespace, "pods", name];
        let pod = self.live("pod", &path, uid).await?;
        if matches!(pod.status.phase.as_deref(), Some("Succeeded" | "Failed")) {
            return Err(unidentified("The token's pod has ended."));
        }
        let fetch = async |group, plural, owner: &Owner| {
            let path = ["apis", group, "v1beta1", "namespaces", namespace, plural, &owner.name];
            self.live(&owner.kind, &path, &owner.uid).await.map(|object| object.metadata)
        };
        let stray = || unidentified("The token's pod does not belong to a Sandbox.");
        let owner = pod.metadata.controller(SANDBOXES, "Sandbox").ok_or_else(stray)?;
        let sandbox = fetch(SANDBOXES, "sandboxes", owner).await?;
        // Whoever makes a pod writes its owner references, so the Sandbox must name it back.
        if sandbox.annotations.get("agents.x-k8s.io/pod-name").unwrap_or(&sandbox.name) != name {
            return Err(stray());
        }
        let pooled = sandbox.controller(EXTENSIONS, "SandboxWarmPool").is_some()
            || sandbox.labels.contains_key("agents.x-k8s.io/warm-pool-sandbox");
        let actor = match sandbox.controller(EXTENSIONS, "SandboxClaim") {
            Some(claim) => fetch(EXTENSIONS, "sandboxclaims", claim).await?,
            None if pooled => return Err(unidentified("The token's pod has not been claimed.")),
            None => sandbox,
        };
        Ok(format!("{namespace}/{}/{}", actor.name, actor.uid))
    }

    /// Names are reused, so an object with another UID means that this one is gone.
    async fn live(&self, kind: &str, path: &[&str], uid: &str) -> Result<Object, Refusal> {
        let object = self.get(path).await.map_err(api::control_plane_failed)?;
        object
            .filter(|it| it.metadata.uid == uid && it.metadata.deletion_timestamp.is_none())
            .ok_or_else(|| unidentified(format!("The token's {kind} has been deleted.")))
    }

    async fn get(&self, path: &[&str]) -> miette::Result<Option<Object>> {
        let request = self.api.request(http::Method::GET, path).await?;
        let response = request.send().await.into_diagnostic()?;
        if response.status() == http::StatusCode::NOT_FOUND {
            return Ok(None);
        }
        let body = api::body(response.error_for_status().into_diagnostic()?).await?;
        serde_json::from_slice(&body).map(Some).into_diagnostic()
    }
}
