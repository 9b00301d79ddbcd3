//! Accounts, and a signed-in client that is no browser.

use http::header::{COOKIE, ORIGIN, SET_COOKIE};
use reqwest::{Client, RequestBuilder, Response};

use crate::harness::{Gate, client};

pub const PASSWORD: &str = "a password for tests";

pub struct Account {
    pub name: String,
}

pub struct Session {
    client: Client,
    console: String,
    pub cookie: String,
}

impl Account {
    /// Adds an account from the terminal, and sets its password through its link.
    pub async fn add(gate: &Gate, name: &str, roles: &[&str], groups: &[&str]) -> Self {
        let (roles, groups) = (roles.join(","), groups.join(","));
        let link =
            gate.cli(&["users", "add", name, "--role", &roles, "--group", &groups]).await.ok();
        let path = url::Url::parse(link.trim()).unwrap().path().to_owned();
        Session::stranger(gate).enter(&path, &[("password", PASSWORD)]).await;
        Self { name: name.into() }
    }

    pub async fn session(&self, gate: &Gate) -> Session {
        let form = [("name", &*self.name), ("password", PASSWORD)];
        Session::stranger(gate).enter("/sign-in", &form).await
    }

    pub async fn token(&self, gate: &Gate) -> String {
        gate.cli(&["users", "token", &self.name]).await.ok().trim().to_owned()
    }
}

impl Session {
    pub fn stranger(gate: &Gate) -> Self {
        let console = format!("http://{}", gate.console());
        Self { client: client(&[]).build().unwrap(), console, cookie: String::new() }
    }

    /// Sends a form that signs in.
    pub async fn enter(mut self, path: &str, form: &[(&str, &str)]) -> Self {
        let response = self.post(path, form).await;
        let cookie = response.headers().get(SET_COOKIE).cloned();
        assert_eq!(response.status(), 303, "{}", response.text().await.unwrap());
        self.cookie = cookie.unwrap().to_str().unwrap().split(';').next().unwrap().into();
        self
    }

    pub fn request(&self, method: http::Method, path: &str) -> RequestBuilder {
        self.client.request(method, format!("{}{path}", self.console)).header(COOKIE, &self.cookie)
    }

    pub async fn get(&self, path: &str) -> Response {
        self.request(http::Method::GET, path).send().await.unwrap()
    }

    /// A page's HTML, after checking that it loaded.
    pub async fn page(&self, path: &str) -> String {
        let response = self.get(path).await;
        let (status, html) = (response.status(), response.text().await.unwrap());
        assert_eq!(status, 200, "{path}: {html}");
        html
    }

    pub async fn post(&self, path: &str, form: &[(&str, &str)]) -> Response {
        let request = self.request(http::Method::POST, path).header(ORIGIN, &self.console);
        request.form(form).send().await.unwrap()
    }
}
