//! What a request asks of an API that the gateway knows. It is read once, and recorded with the call.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{aws, kubernetes};

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Api {
    Aws(aws::Request),
    Kubernetes(kubernetes::Request),
}

impl Api {
    /// Its attribute of `context`.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Aws(_) => "aws",
            Self::Kubernetes(_) => "kubernetes",
        }
    }

    /// The members that have one value.
    pub fn members(&self) -> Vec<(&'static str, &str)> {
        match self {
            Self::Aws(request) => request.members(),
            Self::Kubernetes(request) => request.members(),
        }
    }

    /// As rules read it. What they see one at a time is under `each`.
    pub fn facts(&self) -> Value {
        let members = self.members().into_iter().map(|(name, value)| (name.into(), value.into()));
        let mut facts = Map::from_iter(members);
        if let Self::Aws(request) = self {
            let each = request.accounts.iter().map(|account| json!({ "account": account }));
            facts.insert("each".into(), each.collect());
        }
        facts.into()
    }

    /// Such as `s3 DeleteBucket logs`. It holds the agent's text.
    pub fn headline(&self) -> String {
        match self {
            Self::Aws(request) => request.headline(),
            Self::Kubernetes(request) => request.headline(),
        }
    }
}
