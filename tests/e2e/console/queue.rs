//! The queue and votes, in Chromium.

use serde_json::json;

use super::{approve_in_chromium, held, holding};
use crate::harness::Upstream;

#[tokio::test]
async fn a_call_approved_in_the_browser_runs() {
    let api = Upstream::tls("api.test").await;
    let gate = holding(&api).start().await;
    let agent = gate.agent("coder").await;
    let pay = || agent.post(api.url("/pay")).json(&json!({ "amount": 140 }));
    let hold = held(pay()).await;

    let seen = approve_in_chromium(&gate, &hold).await;
    for fact in ["https://api.test/pay", "amount", "140", "coder-1", "This cannot be undone."] {
        assert!(seen.contains(fact), "{fact} is not in {seen}");
    }
    api.assert_untouched();
    assert_eq!(pay().send().await.unwrap().status(), 200);
    assert_eq!(api.seen().len(), 1);
}
