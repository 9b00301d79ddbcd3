//! A request to AWS, or to a server that speaks its protocols: whose it is, and what it does.

mod accounts;
pub mod cbor;
mod endpoint;
mod operation;
mod s3;
mod signature;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::HttpCall;
pub use endpoint::{DOMAINS, Endpoint, is_region};
pub use signature::{CONTENT_HASH, PLACEHOLDER_KEY, Scope, remove_signature};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Request {
    /// As its endpoint names it.
    pub service: String,
    /// Empty if it is unknown.
    pub operation: String,
    pub region: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bucket: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    /// Where a copy comes from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source_bucket: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source_key: Option<String>,
    /// Those that it names.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub accounts: BTreeSet<String>,
    /// The service as signatures name it.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub signing_name: String,
}

/// How a service's clients expect an error.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ErrorFormat {
    S3,
    Ec2,
    Xml,
    Json,
    Cbor,
}

impl Request {
    pub const MEMBERS: [&str; 3] = ["service", "operation", "region"];
    pub const OPTIONAL_MEMBERS: [&str; 5] =
        ["bucket", "key", "source_bucket", "source_key", "account"];

    /// The scope is the agent's word, so the endpoint says which service it is. An error is a
    /// sentence for the agent.
    pub fn read(call: &HttpCall, endpoint: Endpoint, scope: Scope) -> Result<Self, String> {
        let Scope { region, service: signing_name } = scope;
        let is_for_s3 = endpoint.service.starts_with("s3");
        if is_for_s3 != (signing_name == "s3") {
            return Err(format!(
                "The signature is for {signing_name}, and the host for {}.",
                endpoint.service
            ));
        }
        if let Some(own) = endpoint.region.filter(|own| *own != region) {
            return Err(format!("The signature is for {region}, and the host is in {own}."));
        }
        signature::check_content_hash(call, is_for_s3)?;
        let mut request =
            Self { service: endpoint.service, region, signing_name, ..Self::default() };
        match request.service.as_str() {
            "s3" => s3::read(call, endpoint.bucket, &mut request)?,
            service => request.operation = operation::read(call, service)?,
        }
        request.accounts = accounts::named_in(call, &request.service);
        Ok(request)
    }

    pub(super) fn members(&self) -> Vec<(&'static str, &str)> {
        let always = [&self.service, &self.operation, &self.region].map(Some);
        let values = always.into_iter().chain(
            [&self.bucket, &self.key, &self.source_bucket, &self.source_key].map(Option::as_ref),
        );
        let names = Self::MEMBERS.into_iter().chain(Self::OPTIONAL_MEMBERS);
        names.zip(values).filter_map(|(name, value)| Some((name, value?.as_str()))).collect()
    }

    pub(super) fn headline(&self) -> String {
        let operation =
            if self.operation.is_empty() { "(an unknown operation)" } else { &self.operation };
        let parts = [
            (" ", &self.bucket),
            ("/", &self.key),
            (" from ", &self.source_bucket),
            ("/", &self.source_key),
        ];
        let given = parts.into_iter().filter_map(|(before, part)| Some([before, part.as_ref()?]));
        let accounts: String =
            self.accounts.iter().take(3).map(|it| format!(", account {it}")).collect();
        format!(
            "{} {operation}{} in {}{accounts}",
            self.service,
            given.flatten().collect::<String>(),
            self.region
        )
    }
}

impl ErrorFormat {
    pub fn of(call: &HttpCall, service: &str) -> Self {
        match service {
            "s3" => Self::S3,
            "ec2" => Self::Ec2,
            "route53" | "cloudfront" | "s3-control" => Self::Xml,
            _ if call.content_type().mentions("urlencoded") => Self::Xml,
            _ if call.headers.contains_key("smithy-protocol") => Self::Cbor,
            _ => Self::Json,
        }
    }

    pub fn media_type(self) -> &'static str {
        match self {
            Self::S3 | Self::Ec2 | Self::Xml => "application/xml",
            Self::Json => "application/json",
            Self::Cbor => "application/cbor",
        }
    }

    pub fn body(self, code: &str, message: &str) -> Vec<u8> {
        let escaped = quick_xml::escape::escape(message);
        let error = format!("<Error><Code>{code}</Code><Message>{escaped}</Message></Error>");
        let object = serde_json::json!({ "__type": code, "message": message });
        match self {
            Self::S3 => error.into(),
            Self::Ec2 => format!("<Response><Errors>{error}</Errors></Response>").into(),
            Self::Xml => format!("<ErrorResponse>{error}</ErrorResponse>").into(),
            Self::Json => object.to_string().into(),
            Self::Cbor => {
                let mut body = Vec::new();
                ciborium::into_writer(&object, &mut body).map(|()| body).unwrap_or_default()
            }
        }
    }
}

fn in_two_ways(one: &str, other: &str) -> String {
    format!("The request names its operation in two ways: by {one}, and by {other}.")
}
