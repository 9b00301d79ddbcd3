//! GraphQL mutations under the GitHub pack, whose ids the gateway looks up.

use axum::routing::post;
use axum::{Json, Router};
use serde_json::{Value, json};

use super::{only_hold, stand_ins, with_packs_for_acme};
use crate::harness::{Gate, Upstream, run, tools};

const COMMENT: &str =
    "mutation($input: AddCommentInput!) { addComment(input: $input) { clientMutationId } }";

/// An id is its kind and its repository, such as `R_acme/app`.
fn node(id: &Value) -> Value {
    match id.as_str().unwrap().split_once('_') {
        Some(("R", name)) => json!({ "__typename": "Repository", "nameWithOwner": name }),
        Some(("I", name)) => {
            json!({ "__typename": "Issue", "repository": { "nameWithOwner": name } })
        }
        Some(("U", _)) => json!({ "__typename": "User" }),
        Some(("P", _)) => json!({ "__typename": "ProjectV2" }),
        _ => Value::Null,
    }
}

async fn graphql(Json(request): Json<Value>) -> Json<Value> {
    let (query, variables) = (request["query"].as_str().unwrap(), &request["variables"]);
    let data = if query.contains("nodes(ids") {
        json!({ "nodes": Value::from_iter(variables["ids"].as_array().unwrap().iter().map(node)) })
    } else if query.contains("createPullRequest") {
        json!({ "createPullRequest": { "pullRequest": { "id": "PR", "url": "https://github.com/pull/1" } } })
    } else if query.contains("pullRequests") {
        json!({ "repository": { "pullRequests": { "nodes": [] }, "defaultBranchRef": { "name": "main" } } })
    } else {
        let [owner, name] =
            ["owner", "name"].map(|key| variables[key].as_str().unwrap_or_default());
        json!({ "repository": {
            "id": format!("R_{owner}/{name}"), "name": name, "owner": { "login": owner },
            "viewerPermission": "WRITE", "defaultBranchRef": { "name": "main" },
        } })
    };
    Json(json!({ "data": data }))
}

async fn start() -> (Upstream, Gate) {
    let github =
        stand_ins::serve("api.github.com", Router::new().route("/graphql", post(graphql))).await;
    let key = "credential = [{ host = 'api.github.com', value = 'Bearer marker-github-key' }]";
    let gate = with_packs_for_acme("github").await.config(key).upstream(&github).start().await;
    (github, gate)
}

fn mutations(github: &Upstream) -> usize {
    let bodies = github.seen().into_iter().map(|seen| String::from_utf8(seen.body).unwrap());
    bodies.filter(|body| body.contains("mutation")).count()
}

#[tokio::test]
async fn gh_opens_a_pull_request_in_a_named_repository_and_is_held_elsewhere() {
    let (github, gate) = start().await;
    let token = gate.token("coder", "coder-1").await;
    let create = async |repository| {
        let mut gh = gate.sandboxed(tools::installed("gh").join("conda/bin/gh"), &token);
        gh.env("HOME", gate.folder()).env("GH_TOKEN", "placeholder").current_dir(gate.folder());
        gh.envs([("GH_NO_UPDATE_NOTIFIER", "1"), ("GH_TELEMETRY", "0")]);
        gh.args(["pr", "create", "--repo", repository, "--head", "fix", "--base", "main"]);
        run(gh.args(["--title", "Fix", "--body", "Details"])).await
    };
    create("stranger/drop").await.failed();
    assert_eq!(mutations(&github), 0);
    only_hold(&gate, "Run createPullRequest in stranger/drop").await;

    assert_eq!(create("Acme/App").await.ok(), "https://github.com/pull/1\n");
    assert_eq!(mutations(&github), 1);
    let search =
        ["audit", "show", "--json", "--kind", "decision", "--text", "TollhouseRepositories"];
    assert_eq!(gate.cli(&search).await.json().len(), 2, "each lookup is on the record");
    let seen = github.seen();
    assert!(seen.iter().all(|seen| seen.headers["authorization"] == "Bearer marker-github-key"));
}

#[tokio::test]
async fn a_mutation_passes_only_if_every_id_is_known_to_be_the_teams() {
    let (github, gate) = start().await;
    let agent = gate.agent("coder").await;
    let send = async |body: String| {
        let request = agent.post(github.url("/graphql")).header("content-type", "application/json");
        request.body(body).send().await.unwrap().status().as_u16()
    };
    let with =
        |input: Value| json!({ "query": COMMENT, "variables": { "input": input } }).to_string();
    let alone =
        |query: &str| json!({ "query": query, "variables": { "own": "I_acme/app" } }).to_string();
    let own = r#"a: addComment(input: {subjectId: $own}) { clientMutationId }"#;
    let other = r#"b: addComment(input: {subjectId: "I_stranger/drop"}) { clientMutationId }"#;
    for body in [
        with(json!({ "subjectId": "I_stranger/drop" })),
        with(json!({ "subjectId": "unknown" })),
        with(json!({ "subjectId": "U_octocat" })),
        with(json!({ "subjectId": 7, "decoyId": "I_acme/app" })),
        with(json!({ "subjectId": "I_stranger/drop", "decoyId": "I_acme/app" })),
        with(json!({ "subjectId": "I_acme/app", "projectIds": ["P_stranger"] })),
        with(json!({ "subjectId": "I_acme/app", "other": "I_stranger/drop" }))
            .replace("other", "subjectId"),
        alone(&format!("mutation($own: ID!) {{ {own} {other} }}")),
        alone(&format!(
            "mutation($own: ID!) {{ {} }}",
            own.replace("{sub", "{subjectId: \"I_a/b\", sub")
        )),
        alone(&format!(
            "mutation($own: ID!) {{ {own} ...F }} fragment F on Mutation {{ {other} }}"
        )),
        alone(&format!(
            r#"mutation($own: ID!, $id: ID = "I_stranger/drop") {{ {own} b: addComment(input: {{subjectId: $id}}) {{ clientMutationId }} }}"#
        )),
        format!("[{}]", with(json!({ "subjectId": "I_acme/app" }))),
    ] {
        assert!([403, 428].contains(&send(body.clone()).await), "{body}");
    }
    assert_eq!(mutations(&github), 0);
    for body in [
        with(
            json!({ "subjectId": "I_acme/app", "assigneeIds": ["U_octocat"], "clientMutationId": "1" }),
        ),
        alone(&format!("mutation($own: ID!) {{ {own} }}")),
    ] {
        assert_eq!(send(body.clone()).await, 200, "{body}");
    }
    assert_eq!(mutations(&github), 2);
}
