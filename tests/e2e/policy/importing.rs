//! `policy import openapi`.

use serde_json::json;
use tempfile::TempDir;

use super::*;
use crate::harness::{Setup, run, tools};

const SHOP: &str = r##"
openapi: 3.1.0
info: { title: Shop, version: "1" }
servers: [{ url: "https://api.test/v1" }]
paths:
  /orders:
    get: { operationId: listOrders, tags: [orders] }
    post:
      operationId: createOrder
      tags: [orders]
      summary: Place an order
      requestBody:
        content: { application/json: { schema: { $ref: "#/components/schemas/Order" } } }
  /orders/{id}:
    get: { operationId: getOrder, tags: [orders] }
    delete: { operationId: deleteOrder, tags: [orders] }
  /orders/{id}/cancel:
    get: { operationId: cancelOrder, tags: [orders] }
components:
  schemas:
    Order:
      type: object
      required: [amount]
      properties:
        amount: { type: integer }
        email: { type: string, format: email }
        parent: { $ref: "#/components/schemas/Order" }
"##;
const IMPORT: [&str; 4] = ["policy", "import", "openapi", "api.yaml"];

fn pack_file(setup: &Setup, name: &str) -> String {
    std::fs::read_to_string(setup.path("policies/apis/shop").join(name)).unwrap()
}

#[tokio::test]
async fn reads_pass_changes_wait_and_what_is_not_described_is_denied() {
    for by in ["operation", "tag"] {
        let api = Upstream::tls("api.test").await;
        let setup = Gate::new().upstream(&api).file("api.yaml", SHOP);
        let imported = setup.cli(&[&IMPORT[..], &["--by", by]].concat()).await.ok();
        assert_says(&imported, &["5 operations", "2 pass, and 3 wait"]);
        setup.cli(&["policy", "check", "--strict"]).await.ok();
        assert_says(&setup.cli(&["policy", "test", "--strict"]).await.ok(), &["5 passed"]);

        let gate = setup.start().await;
        let agent = gate.agent("clerk").await;
        let order = json!({ "amount": 7, "email": "a@example.com" });
        for (request, expected) in [
            (agent.post(api.url("/v1/orders")).json(&order), 428),
            (agent.get(api.url("/v1/orders/7/cancel")), 428),
            (agent.get(api.url("/v1/orders/7%2Fcancel")), 403),
            (agent.get(api.url("/v1/orders/7/secrets")), 403),
            (agent.get(api.url("/v1/orders/7?_method=DELETE")), 428),
            (agent.put(api.url("/v1/orders/7")), 403),
            (agent.get(api.url("/orders")), 403),
        ] {
            let described = format!("{request:?}");
            assert_eq!(status(request).await, expected, "{described}");
        }
        api.assert_untouched();
        let queue = Value::from(gate.pending().await).to_string();
        assert_says(&queue, &["Place an order (POST /v1/orders): amount 7"]);
        assert_eq!(status(agent.get(api.url("/v1/orders/7"))).await, 200);
    }
}

#[tokio::test]
async fn a_parameter_with_slashes_does_not_take_in_the_operations_below_it() {
    let document = r"
openapi: 3.0.0
info: { title: Shop, version: '1' }
servers: [{ url: 'https://api.test' }]
paths:
  /branches/{name}:
    parameters: &name [{ name: name, in: path, x-multi-segment: true }]
    get: { operationId: getBranch }
  /branches/{name}/reset:
    parameters: *name
    get: { operationId: resetBranch }
";
    let api = Upstream::tls("api.test").await;
    let setup = Gate::new().upstream(&api).file("api.yaml", document);
    setup.cli(&IMPORT).await.ok();
    setup.cli(&["policy", "check", "--strict"]).await.ok();
    let gate = setup.start().await;
    let agent = gate.agent("clerk").await;
    assert_eq!(status(agent.get(api.url("/branches/fix/a/reset"))).await, 428);
    api.assert_untouched();
    assert_eq!(status(agent.get(api.url("/branches/fix/a"))).await, 200);
}

#[tokio::test]
async fn importing_again_keeps_edits_and_shows_what_is_new() {
    let setup = Gate::new().file("api.yaml", SHOP);
    setup.cli(&IMPORT).await.ok();
    assert_says(&setup.cli(&IMPORT).await.ok(), &["Nothing is new"]);
    let permits = pack_file(&setup, "policy.cedar");
    let kept = permits.split("\n\n").filter(|rule| !rule.contains("deleteOrder"));
    let permits = Vec::from_iter(kept).join("\n\n");
    let effects =
        pack_file(&setup, "effects.toml").replace("is = \"irreversible\"", "is = \"write\"");
    setup.write("policies/apis/shop/policy.cedar", &permits);
    setup.write("policies/apis/shop/effects.toml", &effects);

    let later = SHOP
        .replace("/orders/{id}/cancel", "/refunds")
        .replace("get: { operationId: cancelOrder", "post: { operationId: refund");
    setup.write("api.yaml", later.replace("{id}", "{number}"));
    let again = setup.cli(&IMPORT).await.ok();
    assert_says(
        &again,
        &["POST /v1/refunds", "cancelOrder is no longer described", "1 operation "],
    );
    assert!(pack_file(&setup, "effects.toml").starts_with(&effects));
    let now = pack_file(&setup, "policy.cedar");
    assert!(now.starts_with(&permits) && !now.contains("deleteOrder"), "{now}");
}

#[tokio::test]
async fn a_document_reaches_neither_another_packs_paths_nor_another_host() {
    let setup = Gate::new().file("api.yaml", SHOP);
    setup.cli(&IMPORT).await.ok();
    setup.write("api.yaml", SHOP.replace("title: Shop", "title: Shop API"));
    assert_says(&setup.cli(&IMPORT).await.failed(), &["overlaps", "apis/shop/effects.toml"]);

    let server = |url| json!([{ "url": url, "variables": { "a": { "default": "{a}{a}" } } }]);
    let document = json!({
        "openapi": "3.0.0", "info": { "title": "Weather" }, "servers": server("https://weather.test"),
        "paths": {
            "/today": { "get": { "operationId": "getStartOfDay" } },
            "/lists/{id}": { "get": { "operationId": "deleteList" } },
            "/q?action=wipe": { "get": {} },
            "/orders/7/cancel": { "servers": server("https://api.test/v1"), "get": { "operationId": "getIt" } },
        },
    });
    setup.write("api.yaml", document.to_string());
    assert_says(
        &setup.cli(&IMPORT).await.ok(),
        &["https://api.test is left out", "1 pass, and 2 wait"],
    );
}

#[tokio::test]
async fn swagger_in_json_is_read_and_a_remote_reference_is_not_fetched() {
    let elsewhere = Upstream::plain("schemas.test").await;
    let remote = json!({ "$ref": format!("http://{}/order.json", elsewhere.address) });
    let document = json!({
        "swagger": "2.0", "info": { "title": "Shop" }, "host": "api.test", "basePath": "/v1",
        "paths": { "/orders": { "get": {}, "post": { "parameters": [{ "in": "body", "name": "b", "schema": remote }] } } },
    });
    let setup = Gate::new().file("api.yaml", format!("\u{feff}{document:#}").replace('\n', "\r\n"));
    assert_says(&setup.cli(&IMPORT).await.ok(), &["1 pass, and 1 wait", "never read"]);
    elsewhere.assert_untouched();
}

#[tokio::test]
async fn a_broken_document_is_refused_by_its_place_and_writes_nothing() {
    for (document, words) in [
        (SHOP.replace("tags: [orders] }\n    post", "tags: [orders }\n    post"), "7"),
        (SHOP.replace("schemas/Order\" } } }", "schemas/Gone\" } } }"), "Gone"),
        (SHOP.replace("get: { operationId: listOrders, tags: [orders] }", "get: 7"), "orders/get"),
        (SHOP.replace("https://api.test", ""), "--url"),
        ("{\n\"openapi\": \"3.0.0\",\n}".into(), "3"),
        ("<html>".into(), "OpenAPI"),
    ] {
        let setup = Gate::new().file("api.yaml", document);
        assert_says(&setup.cli(&IMPORT).await.failed(), &["api.yaml", words]);
        assert!(!setup.path("policies/apis").exists());
    }
}

#[tokio::test]
async fn three_commands_lead_from_an_empty_folder_to_a_held_write() {
    let api = Upstream::plain("localhost").await;
    let (folder, home) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    std::fs::write(folder.path().join("api.yaml"), SHOP).unwrap();
    let tollhouse = async |args: &[&str]| {
        let mut command = tools::clean(env!("CARGO_BIN_EXE_tollhouse"));
        run(command.current_dir(folder.path()).env("HOME", home.path()).args(args)).await.ok()
    };
    let url = format!("http://{}", api.address);
    tollhouse(&[&IMPORT[..], &["--url", &url]].concat()).await;
    tollhouse(&["policy", "check", "--strict"]).await;
    // Other tests run beside this one, so it takes no default port.
    let config = folder.path().join("tollhouse.toml");
    let written =
        std::fs::read_to_string(&config).unwrap().replace(":8700", ":0").replace(":8701", ":0");
    std::fs::write(&config, format!("approval.wait = '0s'\n{written}")).unwrap();

    let script = format!(
        "for it in GET DELETE; do curl -s --noproxy '' -o /dev/null -w '%{{http_code}} ' -X $it {url}/v1/orders/7; done"
    );
    assert_says(
        &tollhouse(&["run", "--agent", "clerk", "--", "sh", "-c", &script]).await,
        &["200 428"],
    );
    assert_eq!(Vec::from_iter(api.seen().iter().map(|it| it.method.to_string())), ["GET"]);
    assert_says(&tollhouse(&["approvals"]).await, &["DELETE"]);
    let held: Value =
        serde_json::from_str(&tollhouse(&["approvals", "list", "--json"]).await).unwrap();
    tollhouse(&["approvals", "reject", held["id"].as_str().unwrap()]).await;
}
