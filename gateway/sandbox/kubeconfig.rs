//! A kubeconfig with no secret, which sends kubectl to the gateway.

use serde_json::{Value, json};

use crate::net;

/// The first cluster by name is the current one.
pub(super) fn text(egress: &net::Config, gateway: &str, ca_file: &str) -> String {
    let clusters = egress.kubernetes.iter().map(|(name, cluster)| {
        // By the variables alone, Go would not use a proxy for a cluster on loopback.
        let server = cluster.url.url.as_str().trim_end_matches('/');
        json!({ "name": name.as_str(), "cluster": { "server": server, "proxy-url": gateway, "certificate-authority": ca_file } })
    });
    let contexts = egress.kubernetes.iter().map(|(name, cluster)| {
        let context =
            json!({ "cluster": name.as_str(), "user": "agent", "namespace": cluster.namespace });
        json!({ "name": name.as_str(), "context": context })
    });
    let config = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": Value::from_iter(clusters),
        "contexts": Value::from_iter(contexts),
        "current-context": egress.kubernetes.keys().next().map(|name| name.as_str()),
        // With none, kubectl asks for a name and password.
        "users": [{ "name": "agent", "user": { "token": "placeholder" } }],
    });
    format!("{config:#}\n")
}
