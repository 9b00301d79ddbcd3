//! Calls to AWS and to clusters. The config says which those are, and they are read before the decision.

use http::HeaderMap;

use super::aws::Signer;
use super::credential::unusable;
use super::{Destination, Secrets};
use crate::identity::Actor;
use crate::model::call::aws::{self, CONTENT_HASH, Endpoint, ErrorFormat};
use crate::model::call::{Api, kubernetes};
use crate::model::{Call, Code, ErrorShape, HttpCall, Refusal};

impl Secrets {
    /// The first that fits.
    pub(super) fn signer(&self, to: &Destination) -> Option<(&Signer, Endpoint)> {
        self.signers.iter().find_map(|signer| Some((signer, signer.endpoint(to)?)))
    }

    fn endpoint_of(&self, actor: &Actor, call: &HttpCall) -> Option<(&Signer, Endpoint)> {
        self.signer(&Destination::of(call, actor)).filter(|_| !call.websocket)
    }

    pub(super) fn read_api(&self, actor: &Actor, call: &mut HttpCall) -> Result<(), Refusal> {
        let refused = |reason| Refusal::new(Code::BadRequest, reason);
        if call.api.is_some() {
            return Ok(());
        }
        if let Some((cluster, path)) = self.network.egress.cluster_of(call) {
            let request =
                kubernetes::Request::read(cluster.as_str(), call, &path).map_err(refused)?;
            call.api = Some(Api::Kubernetes(request).into());
        } else if let Some((signer, endpoint)) = self.endpoint_of(actor, call)
            && let Some(request) = signer.read(call, endpoint).map_err(refused)?
        {
            aws::remove_signature(&mut call.headers);
            call.api = Some(Api::Aws(request).into());
        }
        Ok(())
    }

    /// Whether all of its body must be at hand. Only S3 takes a stated hash in its place.
    pub fn signs_body(&self, actor: &Actor, call: &Call) -> bool {
        let Some(http) = call.as_http().filter(|it| self.endpoint_of(actor, it).is_some()) else {
            return false;
        };
        let scope = aws::Scope::of(http).ok().flatten();
        let is_upload = http.method == http::Method::PUT && http.headers.contains_key(CONTENT_HASH);
        scope.is_some_and(|scope| scope.service != "s3" || !is_upload)
    }

    pub fn error_shape(&self, actor: &Actor, call: &Call) -> Option<ErrorShape> {
        let http = call.as_http()?;
        if self.network.egress.cluster_of(http).is_some() {
            return Some(ErrorShape::Kubernetes);
        }
        let (_, endpoint) = self.endpoint_of(actor, http)?;
        let signed_for = aws::Scope::of(http).ok().flatten().map(|scope| scope.service);
        let service = Some(endpoint.service).filter(|it| !it.is_empty()).or(signed_for);
        Some(ErrorShape::Aws(ErrorFormat::of(http, service.as_deref().unwrap_or("s3"))))
    }

    /// Last of all, since a signature covers the headers and lasts only minutes.
    pub async fn sign(
        &self,
        to: &Destination<'_>,
        call: &HttpCall,
        target: &str,
        headers: &mut HeaderMap,
    ) -> Result<(), Refusal> {
        let signed = match self.signer(to) {
            Some((signer, _)) => signer.sign(to.actor, call, target, headers).await,
            None => Err("the config no longer has it".into()),
        };
        signed.map_err(|cause| unusable(to.host, &cause))
    }
}
