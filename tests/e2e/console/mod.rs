//! The console, its API and its notifications. Other areas use the helpers too.

mod access;
mod account;
mod api;
mod browser;
mod calls;
mod forms;
mod hostile;
mod notify;
mod overview;
mod pages;
mod people;
mod queue;
mod sso;
mod states;

pub use account::{Account, Session};
pub use api::remotely;
pub use browser::Browser;

use crate::harness::{Gate, HOLD_IRREVERSIBLE, PERMIT_ALL, Setup, Upstream, problem};

const QUORUM_OF_TWO: &str = r#"
@id("all") permit (principal, action, resource);
@id("refund") @approval("finance") @quorum("2") forbid (principal, action, resource);"#;

/// Approves a hold as a new member of `approvers`, and returns its page as they saw it.
pub async fn approve_in_chromium(gate: &Gate, hold: &str) -> String {
    let name = format!("approver-of-{hold}");
    let account = Account::add(gate, &name, &["approver"], &["approvers"]).await;
    let mut browser = Browser::signed_in(gate, &account).await;
    browser.run(&format!("await page.click('#{hold} a')")).await;
    browser.wait_for("Nothing has been sent.").await;
    let seen = browser.text().await;
    browser.click("Approve").await;
    browser.wait_for(&format!("Approved by {name}")).await;
    seen
}

/// A gateway that holds whatever cannot be undone, in front of `api`.
pub fn holding(api: &Upstream) -> Setup {
    Gate::new().policy(PERMIT_ALL).policy(HOLD_IRREVERSIBLE).upstream(api)
}

/// Sends a call that is held, and returns the hold's id.
pub async fn held(request: reqwest::RequestBuilder) -> String {
    problem(request.send().await.unwrap(), 428).await["hold"].as_str().unwrap().to_owned()
}

/// The path of the link that `serve` printed.
fn first_link(gate: &Gate) -> String {
    regex::Regex::new(r"/welcome/\w+").unwrap().find(&gate.stdout()).unwrap().as_str().into()
}

/// What people did, oldest first, each as its action and who did it.
async fn admin_actions(gate: &Gate) -> Vec<String> {
    let records = gate.records("admin").await;
    let told = records.iter().filter_map(|record| {
        match (record["action"].as_str()?, record["by"].as_str()) {
            ("read_content", _) => None,
            (action, Some(by)) => Some(format!("{action} {by}")),
            (action, None) => action.starts_with("sign_in").then(|| action.into()),
        }
    });
    told.collect()
}
