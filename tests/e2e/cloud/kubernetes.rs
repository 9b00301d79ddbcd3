//! kubectl under `run`, against a real API server.

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::json;

use super::*;
use crate::cluster::api_server::ApiServer;
use crate::harness::PERMIT_ALL;

fn behind(setup: Setup, server: &ApiServer) -> Setup {
    let (url, host) = (&server.url, server.url.trim_start_matches("https://"));
    setup.file("cluster.pem", &server.ca).file("token", server.gateways_token()).config(&format!(
        "egress.kubernetes.test = {{ url = '{url}', ca = 'cluster.pem', namespace = 'shop' }}
        [[credential]]\nhost = '{host}'\nvalue = 'Bearer ${{file:token}}'"
    ))
}

const SETTINGS: &str =
    "{apiVersion: v1, kind: ConfigMap, metadata: {name: settings}, data: {a: b}}";

#[tokio::test]
async fn kubectl_reads_and_applies_and_is_held_or_denied_with_the_reason() {
    let server = ApiServer::start().await;
    for setup in [
        "create namespace shop",
        "-n shop create serviceaccount default",
        "-n shop run web --image=web",
        "-n shop create secret generic db --from-literal=a=b",
    ] {
        server.kubectl(setup).await.ok();
    }
    let gate = behind(with_pack("kubernetes"), &server)
        .file("work/settings.yaml", format!("---\n{SETTINGS}"))
        .start()
        .await;
    let mut shell = Shell::start(&gate);
    let seen = shell.ok(
        "kubectl get pods; kubectl get namespaces; kubectl auth can-i list pods
        kubectl get configmaps --watch -o name > watched & kubectl apply -f settings.yaml
        until grep settings watched; do sleep 0.2; done
        kubectl apply --server-side -f settings.yaml; kubectl create configmap second --from-literal=a=b
        cat $KUBECONFIG; env",
    ).await;
    assert_says(&seen, &["web", "kube-system", "yes", "configmap/settings created"]);

    let arrived = server.audit_log().len();
    for (command, words) in [
        ("get secret db -o yaml", "kubernetes-no-secrets"),
        ("get secrets --all-namespaces", "kubernetes-no-secrets"),
        ("get --raw /api/v1/namespaces/shop%2Fsecrets", "kubernetes-no-secrets"),
        ("create token default", "kubernetes-no-tokens"),
        ("get pods --as system:admin", "another user"),
        ("exec web -- id", "awaiting approval"),
        ("delete configmap second --dry-run=server", "awaiting approval"),
        (
            "delete --raw '/api/v1/namespaces/shop/configmaps/second?dryRun=All' -f /dev/null",
            "awaiting approval",
        ),
        (
            "create clusterrolebinding mine --clusterrole=cluster-admin --user=me",
            "awaiting approval",
        ),
        ("run probe --image=probe --privileged -- sh -c id", "awaiting approval"),
        ("create deployment miner --image=miner:1 --replicas=3 -- dig", "awaiting approval"),
    ] {
        assert_says(&shell.failed(&format!("kubectl {command}")).await, &["Tollhouse", words]);
    }
    for event in &server.audit_log()[arrived..] {
        let object = &event["objectRef"];
        // The watch from above is still running.
        if event["verb"] == "watch" && object["resource"] == "configmaps" {
            continue;
        }
        assert!(
            event["verb"] == "get"
                && object["resource"] != "secrets"
                && object["subresource"].is_null(),
            "{event}"
        );
    }
    let mut shown = String::new();
    for hold in gate.pending().await {
        shown += &gate.cli(&["approvals", "show", hold["id"].as_str().unwrap()]).await.ok();
        gate.cli(&["approvals", "reject", hold["id"].as_str().unwrap()]).await.ok();
    }
    let shown =
        Vec::from_iter(shown.split_whitespace()).join(" ").replace(": ", " ").replace('"', "");
    assert_says(
        &shown,
        &[
            "create deployments.apps in shop",
            "spec.replicas 3",
            "containers[0].image miner:1",
            "roleRef.name cluster-admin",
            "privileged:true",
            "pods/exec web",
        ],
    );

    let delete = "kubectl delete configmap settings";
    for _ in 0..2 {
        shell.failed(delete).await;
    }
    let hold = only_hold(&gate).await;
    server.get("-n shop configmap settings").await;
    gate.approve(&hold).await;
    shell.ok(delete).await;
    server.kubectl("-n shop get configmap settings").await.failed();
    assert!(!(seen + &whole_log(&gate).await).contains(&server.gateways_token()));
}

#[tokio::test]
async fn a_request_is_read_as_the_servers_own_audit_log_has_it() {
    let server = ApiServer::start().await;
    let gate = behind(Gate::new().policy(PERMIT_ALL), &server).start().await;
    let (agent, mut random) = (gate.agent("coder").await, StdRng::seed_from_u64(1));
    let choices: [&[&str]; 7] = [
        &[
            "/api/v1",
            "/api/v1",
            "/apis/apps/v1",
            "/apis/x.test/v9",
            "/apis",
            "/api",
            "/other",
            "/%61pi/v1",
        ],
        &["", "", "", "", "/watch", "/proxy"],
        &["", "/namespaces/none", "/namespaces%2Fnone", "/namespaces/none", "/namespaces/watch"],
        &[
            "",
            "/pods",
            "/secrets",
            "/%73ecrets",
            "/deployments",
            "/status",
            "/finalize",
            "/Pods",
            "/pods",
        ],
        &["", "", "/a", "/a%2Fexec", "/a/status", "/a/proxy/b", "/watch"],
        &["", "", "", "/"],
        &[
            "",
            "",
            "watch=1",
            "watch=no",
            "watch=",
            "watch=FALSE",
            "watch=0&watch=1",
            "Watch=1",
            "dryRun=All",
            "%77atch=1&fieldSelector=metadata.name=b",
            "fieldSelector=metadata.name%3D%3Db",
            "fieldSelector=metadata.name!=b",
            "fieldSelector=metadata.name=c,metadata.name=b",
            "fieldSelector=metadata.name=a/b",
        ],
    ];
    for number in 0..600 {
        let parts = choices.map(|all| *all.choose(&mut random).unwrap());
        let method = if random.random() {
            "GET"
        } else {
            ["HEAD", "POST", "PUT", "PATCH", "DELETE"].choose(&mut random).unwrap()
        };
        let url = format!("{}{}?{}&number={number}", server.url, parts[..6].concat(), parts[6]);
        drop(agent.request(method.parse().unwrap(), url).send().await.unwrap());
    }
    let (ours, theirs) = (calls(&gate).await, server.audit_log());
    assert!(ours.len() > 550 && ours.len() == theirs.len(), "{} and {}", ours.len(), theirs.len());
    for (call, event) in ours.iter().zip(theirs) {
        let part = |name| event["objectRef"][name].as_str().unwrap_or_default();
        let expected = json!({
            "cluster": "test", "verb": event["verb"], "group": part("apiGroup"), "resource": part("resource"),
            "subresource": part("subresource"), "namespace": part("namespace"), "name": part("name"),
        });
        assert_eq!(call["api"]["kubernetes"], expected, "{call}");
    }
}

#[tokio::test]
async fn kubectl_says_when_its_cluster_is_not_trusted() {
    let stranger = crate::harness::Upstream::tls("other.test").await;
    let setup = with_pack("kubernetes").host("k8s.test", stranger.address);
    let gate = setup.config("egress.kubernetes.test.url = 'https://k8s.test:6443'").start().await;
    assert_says(
        &Shell::start(&gate).failed("kubectl get pods").await,
        &["TLS with k8s.test:6443 failed"],
    );
    assert!(stranger.seen().is_empty());
}
