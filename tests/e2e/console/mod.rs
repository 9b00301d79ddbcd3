//! The console, its API and its notifications. Other areas use the helpers too.

mod access;
mod account;
mod agents;
mod api;
mod browser;
mod calls;
mod figures;
mod forms;
mod hostile;
mod notify;

mod pages;
mod people;
mod queue;
mod search;
mod sso;
mod states;
mod story;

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

/// Sends a call, and gives its status once the whole reply has come.
pub async fn sent(request: reqwest::RequestBuilder) -> u16 {
    let response = request.send().await.unwrap();
    let status = response.status().as_u16();
    response.bytes().await.unwrap();
    status
}

/// A page's words, with one space between each.
pub fn words(html: &str) -> String {
    let inline = regex::Regex::new(r"</?(a|b|bdi|time)\b[^>]*>").unwrap().replace_all(html, "");
    let text = regex::Regex::new("<[^>]*>").unwrap().replace_all(&inline, " ");
    Vec::from_iter(text.split_whitespace()).join(" ").replace("&#34;", "\"").replace("&#39;", "'")
}

/// Where the link that this key follows leads.
pub fn link_for_key(html: &str, key: char) -> Option<String> {
    let link = regex::Regex::new(&format!(r#"href="([^"]+)" data-key="{key}""#)).unwrap();
    Some(link.captures(html)?[1].replace("&#38;", "&").replace("&amp;", "&"))
}

/// The ids of a page's entries, in order.
fn entry_ids(html: &str) -> Vec<String> {
    let id = regex::Regex::new(r#"<li id="r-([^"]+)""#).unwrap();
    id.captures_iter(html).map(|found| found[1].to_owned()).collect()
}

/// The ids of all that a search finds, on every page.
async fn found(web: &Session, path: &str) -> Vec<String> {
    let (mut ids, mut next) = (Vec::new(), Some(path.to_owned()));
    while let Some(path) = next {
        let html = web.page(&path).await;
        next = link_for_key(&html, 'g');
        if next.is_none() {
            ids.extend(entry_ids(&html));
            next = link_for_key(&html, 'n');
        }
    }
    ids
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
