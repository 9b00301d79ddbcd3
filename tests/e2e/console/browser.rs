//! Headless Chromium, driven through `browser.js`.

use std::process::Stdio;

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{ChildStdin, ChildStdout};

use super::Account;
use super::account::PASSWORD;
use crate::harness::{Gate, PATIENCE, tools};

/// Dropping it closes the driver's input, at which the driver closes Chromium.
pub struct Browser {
    steps: ChildStdin,
    answers: Lines<BufReader<ChildStdout>>,
}

impl Browser {
    pub fn start(gate: &Gate) -> Self {
        Self::at(&format!("http://{}", gate.console()))
    }

    pub fn at(console: &str) -> Self {
        let mut node = tools::node("browser");
        node.arg(tools::source("tests/e2e/console/browser.js"));
        node.arg(console).arg(PATIENCE.as_millis().to_string());
        node.envs(std::env::vars_os().filter(|(name, _)| name == "TOLLHOUSE_SCREENSHOTS"));
        node.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(false);
        let driver = node.spawn().unwrap();
        let answers = BufReader::new(driver.stdout.unwrap()).lines();
        Self { steps: driver.stdin.unwrap(), answers }
    }

    pub async fn signed_in(gate: &Gate, account: &Account) -> Self {
        let mut browser = Self::start(gate);
        browser.sign_in(account).await;
        browser
    }

    /// Forgets whoever was signed in, and signs in with the form.
    pub async fn sign_in(&mut self, account: &Account) {
        self.run("await page.goto('about:blank'); await page.context().clearCookies()").await;
        self.goto("/").await;
        self.fill("Name", &account.name).await;
        self.fill("Password", PASSWORD).await;
        self.click("Sign in").await;
        self.wait_for("Waiting for a decision").await;
    }

    /// Runs the body of an async function that has Playwright's `page`. A step fails if it throws,
    /// or if the page has thrown an error or broken its content security policy.
    pub async fn run(&mut self, script: &str) -> Value {
        self.steps.write_all(format!("{}\n", json!(script)).as_bytes()).await.unwrap();
        let answer = tokio::time::timeout(PATIENCE * 3, self.answers.next_line()).await;
        let answer = answer.expect("the browser hangs").unwrap().expect("the browser has gone");
        let mut answer: Value = serde_json::from_str(&answer).unwrap();
        assert!(answer["error"].is_null(), "{script}\n{}", answer["error"].as_str().unwrap());
        answer["value"].take()
    }

    pub async fn goto(&mut self, path: &str) {
        self.run(&format!("await page.goto({})", json!(path))).await;
    }

    /// Clicks the button or link with exactly this name.
    pub async fn click(&mut self, name: &str) {
        let named = json!({ "name": name, "exact": true });
        let found =
            format!("page.getByRole('button', {named}).or(page.getByRole('link', {named}))");
        self.run(&format!("await {found}.first().click(); await page.waitForLoadState()")).await;
    }

    /// Types into the first box whose label has this text.
    pub async fn fill(&mut self, label: &str, text: &str) {
        self.run(&format!("await page.getByLabel({}).first().fill({})", json!(label), json!(text)))
            .await;
    }

    /// Presses each of these keys, which have spaces between.
    pub async fn press(&mut self, keys: &str) {
        let keys = json!(keys.split(' ').collect::<Vec<_>>());
        let press = format!("for (const key of {keys}) await page.keyboard.press(key)");
        self.run(&format!("await page.waitForLoadState(); {press}")).await;
    }

    pub async fn wait_for(&mut self, text: &str) {
        let found = format!("page.getByText({}).filter({{ visible: true }})", json!(text));
        self.run(&format!("await {found}.first().waitFor()")).await;
    }

    pub async fn text(&mut self) -> String {
        self.run("return page.innerText('body')").await.as_str().unwrap().to_owned()
    }

    /// Makes the window a phone's.
    pub async fn on_phone(&mut self) {
        self.run("await page.setViewportSize({ width: 360, height: 740 })").await;
    }

    /// How far down the page the first visible element with this text is, in pixels.
    pub async fn depth_of(&mut self, text: &str) -> f64 {
        let found = format!("page.getByText({}).filter({{ visible: true }}).first()", json!(text));
        self.depth(&found).await
    }

    /// The same for a Playwright locator.
    pub async fn depth(&mut self, locator: &str) -> f64 {
        // A live update can replace the element between finding it and measuring it.
        let script = format!(
            "for (let tries = 0; tries < 5; tries++) {{
                const box = await {locator}.boundingBox();
                if (box) return box.y;
            }}
            throw new Error('it is not visible');"
        );
        self.run(&script).await.as_f64().unwrap()
    }

    /// Checks the page, light on a desktop and dark at 360 px: axe-core finds nothing serious, and
    /// nothing sticks out sideways.
    pub async fn check_accessibility(&mut self) {
        assert_eq!(self.run("return inEachView(findings)").await, json!([]));
    }

    pub async fn check(&mut self, name: &str) {
        self.screenshot(name).await;
        self.check_accessibility().await;
    }

    /// Saves both views, if `TOLLHOUSE_SCREENSHOTS` names a folder.
    pub async fn screenshot(&mut self, name: &str) {
        self.run(&format!("await screenshots({})", json!(name))).await;
    }
}
