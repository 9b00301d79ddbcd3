//! A held call runs once, however its client comes back for it.

use serde_json::{Value, json};

use super::client::Messages;
use super::mock::{result, said};
use super::{
    Era, Mock, Rpc, assert_reason, dispositions, ending, hold, holding, pinned, refusal, text,
};
use crate::harness::{Gate, HOLD_IRREVERSIBLE, PERMIT_ALL, eventually};

const PAID: &str = r#"pay {"amount":10}"#;

async fn pay(rpc: &Rpc) -> Value {
    rpc.call("pay", json!({"amount": 10})).await
}

async fn resume(rpc: &Rpc, hold: &str) -> Value {
    rpc.call("tollhouse_resume", json!({"hold": hold})).await
}

/// Has `pay` ask twice for input, and finish on its third round.
fn ask_twice(mock: &Mock) {
    mock.on("tools/call", |request| {
        let ask = json!({"sure": {"method": "elicitation/create", "params": {"message": "Sure?"}}});
        let next = match request["params"]["requestState"].as_str() {
            None => "one",
            Some("one") => "two",
            Some(state) => return Some(result(request, said(&format!("paid after {state}")))),
        };
        let round =
            json!({"resultType": "input_required", "inputRequests": ask, "requestState": next});
        Some(result(request, round))
    });
}

async fn taking_tasks(gate: &Gate, actor: &str) -> Rpc {
    let mut rpc = Rpc::bare(gate, "bank", actor).await;
    rpc.capabilities =
        Some(json!({"elicitation": {}, "extensions": {"io.modelcontextprotocol/tasks": {}}}));
    rpc
}

#[tokio::test]
async fn a_waiting_call_shows_progress_and_proceeds_when_approved() {
    let mock = Mock::new(Era::Legacy).await;
    let setup = mock.behind(Gate::new()).policy(PERMIT_ALL).policy(HOLD_IRREVERSIBLE);
    let gate = pinned(setup.config("approval.wait = '1h'")).await;
    let rpc = Rpc::new(&gate, Era::Legacy).await;
    let params = json!({"name": "pay", "arguments": {"amount": 10}, "_meta": {"progressToken": 5}});
    let mut messages = rpc.open("tools/call", params).await;
    let progress = messages.next().await.unwrap();
    assert_eq!(progress["params"]["progressToken"], 5);
    let hold = gate.pending().await[0]["id"].as_str().unwrap().to_owned();
    assert!(
        progress["params"]["message"].as_str().unwrap().contains(&hold) && mock.calls().is_empty()
    );
    gate.approve(&hold).await;
    assert_eq!(text(&messages.response().await), PAID);
    assert_eq!(mock.calls().len(), 1);
}

#[tokio::test]
async fn an_approval_is_for_one_call_of_one_actor_once() {
    let mock = Mock::new(Era::Modern).await;
    let gate = holding(&mock).await;
    let rpc = Rpc::new(&gate, Era::Modern).await;
    let other = Rpc::bare(&gate, "bank", "coder-2").await;
    let pending = pay(&rpc).await;
    let id = hold(&pending);
    assert!(pending["result"]["content"][0]["text"].as_str().unwrap().contains("tollhouse_resume"));
    assert_eq!(hold(&resume(&rpc, &id).await), id);
    gate.approve(&id).await;
    assert_ne!(hold(&rpc.call("pay", json!({"amount": 1000})).await), id);
    assert_ne!(hold(&pay(&other).await), id);
    refusal(&resume(&other, &id).await, "not_found");
    refusal(&rpc.call("tollhouse_resume", json!({})).await, "bad_request");
    assert!(mock.calls().is_empty());
    let retries =
        (0..20).map(async |n| if n % 2 == 0 { pay(&rpc).await } else { resume(&rpc, &id).await });
    let responses = futures::future::join_all(retries).await;
    let ran: Vec<_> =
        responses.iter().filter(|r| r["result"]["isError"] != true).map(text).collect();
    assert_eq!((ran, mock.calls().len()), (vec![PAID], 1));
    refusal(&resume(&rpc, &id).await, "spent");
}

#[tokio::test]
async fn an_approved_call_outlives_the_gateway_and_both_sessions() {
    let mock = Mock::new(Era::Legacy).await;
    let mut gate = holding(&mock).await;
    let rpc = Rpc::new(&gate, Era::Legacy).await;
    let [first, second] = [hold(&pay(&rpc).await), hold(&rpc.call("pay", json!({})).await)];
    gate.kill();
    mock.state.lock().sessions.clear();
    gate.start_again().await;
    gate.approve(&first).await;
    assert_eq!(text(&pay(&rpc).await), PAID);
    gate.approve(&second).await;
    assert_eq!(text(&resume(&Rpc::new(&gate, Era::Modern).await, &second).await), "pay {}");
    assert_eq!(mock.calls().len(), 2);
}

#[tokio::test]
async fn a_result_that_its_caller_missed_is_kept_for_it() {
    let mock = Mock::new(Era::Legacy).await;
    let gate = holding(&mock).await;
    let (rpc, mut streams) = (Rpc::new(&gate, Era::Legacy).await, mock.streams("tools/call"));
    let id = hold(&pay(&rpc).await);
    gate.approve(&id).await;
    let params = json!({"name": "tollhouse_resume", "arguments": {"hold": id}});
    let _left = Messages::from(rpc.build_with_id(json!("x"), "tools/call", params)).await;
    let stream = streams.recv().await.unwrap();
    rpc.send(json!({"method": "notifications/cancelled", "params": {"requestId": "x"}})).await;
    stream.finish(said("paid")).await;
    assert_eq!(ending(&gate, "bank/pay").await, "completed");
    assert_eq!(text(&pay(&rpc).await), "paid");
    assert_ne!(hold(&pay(&rpc).await), id);
    assert_eq!((mock.calls().len(), mock.seen("notifications/cancelled").len()), (1, 0));
}

#[tokio::test]
async fn one_approval_covers_each_later_round_once() {
    let mock = Mock::new(Era::Modern).await;
    ask_twice(&mock);
    let mut gate = holding(&mock).await;
    let rpc = Rpc::new(&gate, Era::Modern).await;
    let other = Rpc::bare(&gate, "bank", "coder-2").await.speaking(Era::Modern).await;
    let answer = async |rpc: &Rpc, amount: u32, round: &Value| {
        let params = json!({
            "name": "pay",
            "arguments": {"amount": amount},
            "inputResponses": {"sure": {"action": "accept"}},
            "requestState": round["result"]["requestState"],
        });
        rpc.request("tools/call", params).await
    };
    gate.approve(&hold(&pay(&rpc).await)).await;
    let first = pay(&rpc).await;
    assert_reason(&answer(&rpc, 1000, &first).await, "bad_request", "another call");
    assert_eq!(answer(&other, 10, &first).await["error"]["code"], -32602);
    let second = answer(&rpc, 10, &first).await;
    gate.stop().await;
    gate.start_again().await;
    assert_eq!(text(&answer(&rpc, 10, &second).await), "paid after two");
    for round in [&first, &second] {
        refusal(&answer(&rpc, 10, round).await, "spent");
    }
    // The server's own state, which an agent may guess, carries no approval.
    hold(&answer(&rpc, 10, &json!({"result": {"requestState": "two"}})).await);
    assert_eq!(mock.calls().len(), 3);
    assert_eq!(dispositions(&gate, "elicit").await, ["forwarded", "forwarded"]);
}

#[tokio::test]
async fn a_hold_is_a_task_for_a_client_that_takes_tasks() {
    let mock = Mock::new(Era::Modern).await;
    let mut gate = holding(&mock).await;
    let rpc = taking_tasks(&gate, "coder-1").await;
    let discovered = rpc.request("server/discover", json!({})).await;
    assert!(
        discovered["result"]["capabilities"]["extensions"]["io.modelcontextprotocol/tasks"]
            .is_object()
    );
    let task = pay(&rpc).await["result"].clone();
    assert_eq!((&task["resultType"], &task["status"]), (&json!("task"), &json!("working")));
    let named = json!({"taskId": task["taskId"]});
    gate.kill();
    gate.start_again().await;
    assert_eq!(rpc.request("tasks/get", named.clone()).await["result"]["status"], "working");
    gate.approve(gate.pending().await[0]["id"].as_str().unwrap()).await;
    let stolen = taking_tasks(&gate, "coder-2").await.request("tasks/get", named.clone()).await;
    assert_eq!(stolen["error"]["code"], -32602);
    for _ in 0..2 {
        let done = &rpc.request("tasks/get", named.clone()).await["result"];
        assert_eq!((&done["status"], text(done)), (&json!("completed"), PAID));
    }

    let named = json!({"taskId": rpc.call("pay", json!({})).await["result"]["taskId"]});
    let id = gate.pending().await[0]["id"].as_str().unwrap().to_owned();
    gate.cli(&["approvals", "reject", &id, "--reason", "Not today."]).await.ok();
    assert_reason(&rpc.request("tasks/get", named).await["result"], "rejected", "Not today.");

    let named = json!({"taskId": rpc.call("pay", json!({"amount": 2})).await["result"]["taskId"]});
    gate.approve(gate.pending().await[0]["id"].as_str().unwrap()).await;
    let waiting =
        json!({"taskId": rpc.call("pay", json!({"amount": 3})).await["result"]["taskId"]});
    for task in [&named, &waiting] {
        rpc.request("tasks/cancel", task.clone()).await;
    }
    assert!(gate.pending().await.is_empty());
    let story = gate.cli(&["runs", "coder-1"]).await.ok();
    assert!(story.contains("withdrawn") && story.contains("Its agent withdrew it."), "{story}");
    gate.kill();
    gate.start_again().await;
    assert_eq!(rpc.request("tasks/get", named).await["result"]["status"], "cancelled");
    assert_eq!(mock.calls().len(), 1);
}

#[tokio::test]
async fn a_holds_task_passes_on_requests_for_input() {
    let mock = Mock::new(Era::Modern).await;
    ask_twice(&mock);
    let gate = holding(&mock).await;
    let rpc = taking_tasks(&gate, "coder-1").await;
    let id = pay(&rpc).await["result"]["taskId"].clone();
    gate.approve(gate.pending().await[0]["id"].as_str().unwrap()).await;
    let done = eventually("the task to end", async || {
        let task = rpc.request("tasks/get", json!({"taskId": id})).await["result"].clone();
        if task["status"] == "input_required" {
            assert_eq!(task["inputRequests"]["sure"]["params"]["message"], "Sure?");
            let input = json!({"taskId": id, "inputResponses": {"sure": {"action": "accept"}}});
            assert_eq!(
                rpc.request("tasks/update", input).await["result"]["resultType"],
                "complete"
            );
        }
        (task["status"] == "completed").then_some(task)
    });
    assert_eq!(text(&done.await), "paid after two");
    assert_eq!(mock.calls().len(), 3);
}

#[tokio::test]
async fn a_servers_own_task_is_its_actors_alone() {
    let mock = Mock::new(Era::Modern).await;
    mock.on("tools/call", |request| {
        Some(result(request, json!({"resultType": "task", "taskId": "t1"})))
    });
    mock.on("tasks/get", |request| {
        Some(result(request, json!({"taskId": "t1", "status": "working"})))
    });
    let gate = holding(&mock).await;
    let (rpc, other) = (taking_tasks(&gate, "coder-1").await, taking_tasks(&gate, "coder-2").await);
    let id = rpc.call("read", json!({})).await["result"]["taskId"].clone();
    for id in [&id, &json!("t1")] {
        assert_eq!(
            other.request("tasks/get", json!({"taskId": id})).await["error"]["code"],
            -32602
        );
    }
    assert!(mock.seen("tasks/get").is_empty());
    assert_eq!(rpc.request("tasks/get", json!({"taskId": id})).await["result"]["taskId"], id);
    assert_eq!(mock.seen("tasks/get")[0]["params"]["taskId"], "t1");
}
