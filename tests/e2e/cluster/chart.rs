//! The Helm chart, on a real API server and as a running gateway.

use std::os::unix::fs::symlink;

use serde_json::{Value, json};

use super::api_server::ApiServer;
use super::kubernetes::{Controller, caller};
use super::sidecar::Sidecar;
use super::{hold_of, tool};
use crate::harness::{Gate, PERMIT_ALL, Ran, Setup, Upstream, client, problem, run, tools};
use crate::identity::authority::Authority;
use crate::identity::callers;

pub async fn render(release: &str, args: &[&str]) -> Ran {
    let mut helm = tool("helm");
    helm.args(["template", release, "--namespace=tollhouse"]);
    run(helm.arg(tools::source("deploy/helm/tollhouse")).args(args)).await
}

fn find<'a>(objects: &'a Value, key: &str, value: &Value) -> &'a Value {
    let found = objects.as_array().unwrap().iter().find(|object| object[key] == *value);
    found.unwrap_or_else(|| panic!("nothing has the {key} {value}"))
}

/// Lays out a pod's volumes under `pod/` as the kubelet does, links and all.
fn mount(setup: &Setup, pod: &Value, sources: &Value) {
    for mount in pod["containers"][0]["volumeMounts"].as_array().unwrap() {
        let at = format!("pod{}", mount["mountPath"].as_str().unwrap());
        let volume = find(&pod["volumes"], "name", &mount["name"]);
        let source =
            volume["configMap"]["name"].as_str().or(volume["secret"]["secretName"].as_str());
        match (source.map(|name| &sources[name]), mount["subPath"].as_str()) {
            (None, _) => std::fs::create_dir_all(setup.path(&at)).unwrap(),
            (Some(files), Some(name)) => setup.write(&at, files[name].as_str().unwrap()),
            (Some(files), None) => {
                for (name, content) in files.as_object().unwrap() {
                    setup.write(&format!("{at}/..first/{name}"), content.as_str().unwrap());
                    symlink(format!("..data/{name}"), setup.path(&format!("{at}/{name}"))).unwrap();
                }
                symlink("..first", setup.path(&format!("{at}/..data"))).unwrap();
            }
        }
    }
}

#[tokio::test]
async fn the_chart_is_valid_and_a_gateway_starts_from_what_it_renders() {
    let (server, api) = (ApiServer::shared().await, Upstream::tls("api.test").await);
    let setup = Gate::new().with_database().await;
    let values = json!({
        "sandboxes": { "api": server.url },
        "service": { "clusterIP": "10.96.0.87" },
        "config": format!("[egress]\nhosts.'api.test' = '{}'\n", api.address),
    });
    setup.write("values.json", values.to_string());
    let values = format!("--values={}", setup.path("values.json").display());
    let objects = json!(server.apply(&render("tollhouse", &[&values]).await.ok()).await);
    let of_kind = |kind: &str| find(&objects, "kind", &kind.into());
    let pod = &of_kind("Deployment")["spec"]["template"]["spec"];
    let container = &pod["containers"][0];

    let authority = Authority::root();
    let leaf = authority.server(&setup.agents().ip().to_string());
    let starter = std::fs::read_to_string(tools::source("policies/starter.cedar")).unwrap();
    let sources = json!({
        "tollhouse-config": of_kind("ConfigMap")["data"],
        "tollhouse-state": { "root.key": hex::encode(tollhouse::base::random::random::<32>()) },
        "tollhouse-tls": { "tls.crt": leaf.chain, "tls.key": leaf.key },
        "tollhouse-policies": { "starter.cedar": starter, "own.cedar": PERMIT_ALL },
    });
    mount(&setup, pod, &sources);
    let account = "pod/var/run/secrets/kubernetes.io/serviceaccount";
    let token = format!("-n tollhouse {}", pod["serviceAccountName"].as_str().unwrap());
    setup.write(&format!("{account}/token"), server.token(&token).await);
    setup.write(&format!("{account}/ca.crt"), &server.ca);

    // Only its paths and addresses are moved. With no PostgreSQL at hand, it uses SQLite.
    let file = find(&container["env"], "name", &"TOLLHOUSE_CONFIG".into())["value"].as_str();
    let config = std::fs::read_to_string(setup.path(&format!("pod{}", file.unwrap()))).unwrap();
    let config = config.replace("= \"/", "= \"pod/");
    let mut config: toml::Table =
        config.replace("0.0.0.0", &setup.agents().ip().to_string()).parse().unwrap();
    let database = setup.database().clone();
    if !database.is_postgres() {
        config.remove("database");
    }
    let variable = container["env"][1]["name"].as_str().unwrap();
    let setup = setup.config(&config.to_string()).env(variable, &database.url);
    let gate = setup.file("listener-ca.pem", authority.pem()).start().await;

    for probe in ["startupProbe", "livenessProbe", "readinessProbe"] {
        let get = &container[probe]["httpGet"];
        let port = &find(&container["ports"], "name", &get["port"])["containerPort"];
        let url = format!("http://{}:{port}{}", gate.agents().ip(), get["path"].as_str().unwrap());
        assert_eq!(client(&[]).build().unwrap().get(url).send().await.unwrap().status(), 200);
    }
    let controller = Controller::new(&server).await;
    let sandbox = controller.sandbox("charted", None).await;
    let sidecar =
        Sidecar::start(&gate, &controller.pod("charted", Some(&sandbox)).await, &[]).await;
    let read = sidecar.agent().get(api.url("/")).send().await.unwrap();
    assert_eq!(read.text().await.unwrap(), "ok GET /");
    hold_of(sidecar.agent().delete(api.url("/")).send().await.unwrap()).await;
    assert_eq!(callers(&gate).await, [caller(&sandbox), caller(&sandbox)]);

    let elsewhere = server.token(&format!("{token} --audience=tollhouse")).await;
    let elsewhere = Sidecar::start(&gate, &elsewhere, &[]).await;
    let refused =
        problem(elsewhere.agent().get("http://api.test/").send().await.unwrap(), 407).await;
    assert!(refused["reason"].to_string().contains("namespace` is not the required"), "{refused}");

    // Sandboxes are let out to these very pods and port, and only that port lets them in.
    let out = &server.get("-n agents networkpolicy only-tollhouse").await["spec"]["egress"][0];
    let labels = &of_kind("Deployment")["spec"]["template"]["metadata"]["labels"];
    let selector = out["to"][0]["podSelector"]["matchLabels"].as_object().unwrap();
    assert!(selector.iter().all(|(key, value)| labels[key] == *value), "{labels}");
    assert_eq!(out["ports"][0]["port"], gate.agents().port());
    let from = json!([{ "namespaceSelector": { "matchLabels": { "kubernetes.io/metadata.name": "agents" } } }]);
    assert_eq!(
        of_kind("NetworkPolicy")["spec"]["ingress"],
        json!([{ "from": from, "ports": out["ports"] }])
    );
}

#[tokio::test]
async fn empty_values_admit_nobody_and_misspelt_ones_are_refused() {
    let server = ApiServer::shared().await;
    let options = [
        "--set-json=sandboxes.namespaces=[]",
        "--set=replicas=1,policies.tools=pins,secrets.environment={upstreams},podAnnotations.a=b",
        r#"--set-json=env=[{"name":"A","value":"b"}]"#,
        r#"--set-json=volumes=[{"name":"more","emptyDir":{}}]"#,
        r#"--set-json=volumeMounts=[{"name":"more","mountPath":"/more"}]"#,
    ];
    let objects = json!(server.apply(&render("closed", &options).await.ok()).await);
    let policy = &find(&objects, "kind", &"NetworkPolicy".into())["spec"];
    assert_eq!((&policy["policyTypes"], &policy["ingress"]), (&json!(["Ingress"]), &Value::Null));
    assert!(!objects.to_string().contains("[[issuer]]"));

    let said = render("misspelt", &["--set=networkPolicy.consoles=x"]).await.failed();
    assert!(said.contains("consoles"), "{said}");
}
