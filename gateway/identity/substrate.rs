//! Agent Substrate: the certificate that a worker shows for an actor, and the control plane's check.

use miette::{IntoDiagnostic, bail, miette};
use prost::Message;
use serde::Deserialize;
use x509_parser::oid_registry::Oid;

use super::api::{self, AnswerCache, Api, Files};
use super::issuer::Names;
use super::settings::{ConfigError, IssuerConfig, required};
use super::x509::Svid;
use super::{actor, unidentified};
use crate::base::config::ConfigFile;
use crate::model::{Claims, Refusal};

/// Substrate has announced that this number will change.
const EXTENSION: &str = "1.3.6.1.4.1.11129.2.12.2";
const RESUMING: i32 = 1;
const RUNNING: i32 = 2;

pub(super) struct Substrate {
    api: Api,
    extension: Oid<'static>,
    own_name: Option<String>,
    templates: AnswerCache<ActorExtension>,
}

/// The certificate's extension, which is JSON.
#[derive(Clone, PartialEq, Eq, Hash, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ActorExtension {
    atespace: String,
    actor_name: String,
    actor_uid: String,
    /// Only older releases set it. Newer ones say the same in the URI.
    purpose: Option<String>,
}

// The fields of `substrate.ateapi.v1` that are used here.

#[derive(Message)]
struct GetActorRequest {
    #[prost(message, optional, tag = "1")]
    actor: Option<ObjectRef>,
}

#[derive(Message)]
struct ObjectRef {
    #[prost(string, tag = "1")]
    atespace: String,
    #[prost(string, tag = "2")]
    name: String,
}

#[derive(Message)]
struct ActorResource {
    #[prost(message, optional, tag = "1")]
    metadata: Option<ResourceMetadata>,
    #[prost(message, optional, tag = "2")]
    actor_template: Option<ObjectRef>,
    #[prost(message, optional, tag = "5")]
    status: Option<ActorStatus>,
}

#[derive(Message)]
struct ResourceMetadata {
    #[prost(string, tag = "3")]
    uid: String,
}

#[derive(Message)]
struct ActorStatus {
    #[prost(int32, tag = "1")]
    state: i32,
}

impl Substrate {
    pub(super) const DOMAIN: &str = "substrate-actor.local";

    pub(super) fn new(settings: &IssuerConfig, config: &ConfigFile) -> Result<Self, ConfigError> {
        let certificate = required(&settings.api_certificate, "api_certificate")?;
        let identity = [certificate].into_iter().chain(&settings.api_key);
        let files = Files {
            ca: config.resolve(required(&settings.api_ca, "api_ca")?),
            identity: identity.map(|path| config.resolve(path)).collect(),
            token: None,
        };
        let extension =
            settings.extension.as_deref().unwrap_or(EXTENSION).parse().map_err(|_| {
                ConfigError(
                    "`extension` is not an OID".into(),
                    "Write numbers with dots between them.",
                )
            })?;
        Ok(Self {
            api: Api::new(settings, "https://api.ate-system.svc", files)?,
            own_name: settings.own_name.as_deref().map(str::to_ascii_lowercase),
            templates: AnswerCache::new(settings),
            extension,
        })
    }

    pub(super) fn own_name(&self) -> Option<&str> {
        self.own_name.as_deref()
    }

    pub(super) async fn names(
        &self,
        svid: &Svid<'_>,
        claims: &mut Claims,
    ) -> Result<Names, Refusal> {
        let extension = self.extension(svid)?;
        let template = self.template(&extension).await?;
        let ActorExtension { atespace, actor_name: name, actor_uid: uid, .. } = extension;
        let actor = format!("{atespace}/{name}/{uid}");
        let agent = format!("{atespace}/{template}");
        for name in [&actor, &agent] {
            actor::check_name("A Substrate name", name).map_err(unidentified)?;
        }
        let groups = vec![atespace.clone()];
        let said = [("atespace", atespace), ("name", name), ("uid", uid), ("template", template)];
        claims.extend(said.map(|(claim, value)| (claim.into(), value.into())));
        Ok(Names { actor, agent, groups, person: None })
    }

    pub(super) async fn confirm(&self, claims: &Claims) -> Result<(), Refusal> {
        let extension = ActorExtension {
            atespace: actor::name(claims, "atespace")?,
            actor_name: actor::name(claims, "name")?,
            actor_uid: actor::name(claims, "uid")?,
            purpose: None,
        };
        if self.template(&extension).await? != actor::name(claims, "template")? {
            return Err(unidentified("The actor has changed template since it connected."));
        }
        Ok(())
    }

    fn extension(&self, svid: &Svid) -> Result<ActorExtension, Refusal> {
        let extension = svid.certificate.get_extension_unique(&self.extension).ok().flatten();
        let Some(extension) = extension
            .and_then(|extension| serde_json::from_slice::<ActorExtension>(extension.value).ok())
            .filter(|extension| !extension.actor_uid.is_empty())
        else {
            return Err(unidentified("The client certificate needs one valid actor extension."));
        };
        // An actor holds a certificate of its own, as `actor/…`, which must not open a tunnel.
        let segments: Vec<_> = svid.id.path.split('/').collect();
        let named = match (segments.as_slice(), extension.purpose.as_deref()) {
            (["worker-for-actor" | "ateom-for-actor", space, name], None | Some("atunnel"))
            | (["atespace", space, "actor", name], Some("atunnel")) => (*space, *name),
            _ => return Err(unidentified("The client certificate is not one for a tunnel.")),
        };
        if named != (&extension.atespace, &extension.actor_name) {
            return Err(unidentified("The client certificate names two different actors."));
        }
        Ok(ActorExtension { purpose: None, ..extension })
    }

    /// The name of the actor's template, if the actor exists and is on a worker.
    async fn template(&self, extension: &ActorExtension) -> Result<String, Refusal> {
        let ask = async {
            let found = self.get_actor(extension).await.map_err(api::control_plane_failed)?;
            let same = |metadata: &ResourceMetadata| metadata.uid == extension.actor_uid;
            let Some(actor) = found.filter(|actor| actor.metadata.as_ref().is_some_and(same))
            else {
                return Err(unidentified("The certificate's actor has been deleted."));
            };
            if !matches!(actor.status.unwrap_or_default().state, RESUMING | RUNNING) {
                return Err(unidentified("The certificate's actor is not running."));
            }
            Ok(actor.actor_template.unwrap_or_default().name)
        };
        self.templates.get(extension, ask).await
    }

    /// One unary gRPC call. A message follows a byte for compression and four for its length.
    async fn get_actor(&self, extension: &ActorExtension) -> miette::Result<Option<ActorResource>> {
        let atespace = extension.atespace.clone();
        let name = extension.actor_name.clone();
        let message = GetActorRequest { actor: Some(ObjectRef { atespace, name }) }.encode_to_vec();
        let length = u32::try_from(message.len()).into_diagnostic()?;
        let method = ["substrate.ateapi.v1.Control", "GetActor"];
        let request = (self.api.request(http::Method::POST, &method).await?)
            .version(http::Version::HTTP_2)
            .header("content-type", "application/grpc")
            .header("te", "trailers")
            .body([&[0][..], &length.to_be_bytes(), &message].concat());
        let response = request.send().await.and_then(reqwest::Response::error_for_status);
        let response = http::Response::from(response.into_diagnostic()?);
        let (head, body) = response.into_parts();
        let body = http_body_util::Limited::new(body, 4 << 20);
        let body =
            http_body_util::BodyExt::collect(body).await.map_err(|error| miette!("{error}"))?;
        // A call that fails at once has its status among the headers.
        let ending = body.trailers().unwrap_or(&head.headers);
        match ending.get("grpc-status").map(http::HeaderValue::as_bytes) {
            Some(b"0") => {}
            Some(b"5") => return Ok(None),
            _ => bail!(
                "GetActor ended with status {:?}: {:?}",
                ending.get("grpc-status"),
                ending.get("grpc-message")
            ),
        }
        match body.to_bytes().split_first_chunk() {
            Some(([0, _, _, _, _], message)) => {
                ActorResource::decode(message).map(Some).into_diagnostic()
            }
            _ => bail!("GetActor's answer is empty or compressed"),
        }
    }
}
