//! The admin's pages for accounts and groups.

use std::collections::{BTreeMap, BTreeSet};

use askama::Template;
use axum::extract::{Path, State};
use axum::response::{IntoResponse, Redirect};
use axum::routing::{get, post};
use axum::{Form, Router};
use serde::Deserialize;

use super::page::{Layout, Page, Problem, Secret, render, render_with};
use super::session::{Admin, SignedIn};
use super::{App, show, welcome_url};
use crate::accounts::{AccountError, Change};
use crate::approval::Voter;
use crate::model::{Person, Role};

pub fn routes() -> Router<App> {
    Router::new()
        .route("/people", get(list).post(add))
        .route("/people/{name}", get(page).post(change))
        .route("/people/{name}/link", post(link))
        .route("/people/{name}/lock", post(lock))
}

#[derive(Template)]
#[template(path = "people.html")]
struct PeoplePage<'a> {
    layout: Layout,
    people: &'a [Person],
    /// Who can vote in each group.
    groups: BTreeMap<&'a str, Vec<&'a str>>,
    /// The groups that rules ask for.
    asked: BTreeSet<&'a str>,
    /// What the form for a new account starts with.
    person: Person,
}

#[derive(Template)]
#[template(path = "person.html")]
struct PersonPage {
    layout: Layout,
    /// The version of the account that the form is based on.
    seen: String,
    person: Person,
}

/// A ticked box sends its name, and an empty one nothing.
#[derive(Deserialize)]
struct PersonForm {
    name: Option<String>,
    approver: Option<String>,
    auditor: Option<String>,
    member: Option<String>,
    admin: Option<String>,
    /// Missing, as the roles are, where single sign-on decides them.
    groups: Option<String>,
    aliases: Option<String>,
    seen: Option<String>,
}

#[derive(Deserialize)]
struct DisableForm {
    disabled: bool,
}

impl PersonForm {
    fn as_typed(&self, person: Person) -> Person {
        let Change { roles, groups, aliases, .. } = self.change();
        Person {
            roles: roles.unwrap_or(person.roles),
            groups: groups.unwrap_or(person.groups),
            aliases: aliases.unwrap_or(person.aliases),
            ..person
        }
    }

    fn change(&self) -> Change {
        let ticked =
            Role::ALL.into_iter().zip([&self.approver, &self.auditor, &self.admin, &self.member]);
        let roles = ticked.filter_map(|(role, tick)| tick.as_ref().map(|_| role)).collect();
        Change {
            roles: self.groups.is_some().then_some(roles),
            groups: self.groups.as_deref().map(Change::names),
            aliases: self.aliases.as_deref().map(Change::names),
            disabled: None,
            seen: self.seen.clone(),
        }
    }
}

fn purpose(role: &Role) -> &'static str {
    match role {
        Role::Approver => "votes on its groups' holds, and may freeze",
        Role::Auditor => "reads the log and every hold",
        Role::Admin => "manages people, freezes and thaws",
        Role::Member => "only connects their own accounts for their agents",
    }
}

async fn list(State(app): State<App>, user: SignedIn<Admin>) -> Page {
    let roles = [Role::Approver].into();
    let groups = Voter::host().groups.into_iter().collect();
    show_list(&app, &user, Person { roles, groups, ..Person::default() }, None).await
}

async fn show_list(
    app: &App,
    user: &SignedIn<Admin>,
    person: Person,
    problem: Option<&Problem>,
) -> Page {
    let people = app.people.all().await?;
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for person in people.iter().filter(|person| !person.disabled) {
        for group in person.groups.iter().filter(|group| person.votes_in(group)) {
            groups.entry(group.as_str()).or_default().push(person.name.as_str());
        }
    }
    let layout = user.layout("People").with_problem(problem);
    let rules = app.services.rules.current();
    let asked = rules.approval_groups().collect();
    render_with(problem, &PeoplePage { layout, people: &people, groups, asked, person })
}

async fn add(State(app): State<App>, user: SignedIn<Admin>, Form(input): Form<PersonForm>) -> Page {
    let name = input.name.as_deref().unwrap_or_default();
    match app.people.add(name, input.change(), &user.person.name).await {
        Ok(link) => show_link(&app, &user, name, &link),
        Err(error) => {
            let typed = input.as_typed(Person { name: name.into(), ..Person::default() });
            show_list(&app, &user, typed, Some(&error.into())).await
        }
    }
}

async fn page(State(app): State<App>, user: SignedIn<Admin>, Path(name): Path<String>) -> Page {
    let person = app.people.named(&name).await?;
    render(&PersonPage { layout: user.layout(&person.name), seen: person.version(), person })
}

async fn change(
    State(app): State<App>,
    user: SignedIn<Admin>,
    Path(name): Path<String>,
    Form(input): Form<PersonForm>,
) -> Page {
    if let Err(error) = app.people.change(&name, input.change(), &user.person.name).await {
        let stored = app.people.named(&name).await?;
        let (seen, person) = match error {
            AccountError::Conflict => (stored.version(), stored),
            _ => (input.seen.clone().unwrap_or_default(), input.as_typed(stored)),
        };
        let problem = Problem::from(error);
        return problem.on(&PersonPage {
            seen,
            layout: user.layout(&person.name).with_problem(Some(&problem)),
            person,
        });
    }
    Ok(Redirect::to("/people").into_response())
}

async fn lock(
    State(app): State<App>,
    user: SignedIn<Admin>,
    Path(name): Path<String>,
    Form(DisableForm { disabled }): Form<DisableForm>,
) -> Page {
    let change = Change { disabled: Some(disabled), ..Change::default() };
    app.people.change(&name, change, &user.person.name).await?;
    Ok(Redirect::to("/people").into_response())
}

async fn link(State(app): State<App>, user: SignedIn<Admin>, Path(name): Path<String>) -> Page {
    let link = app.people.new_link(&name, &user.person.name).await?;
    show_link(&app, &user, &name, &link)
}

fn show_link(app: &App, user: &SignedIn<Admin>, name: &str, link: &str) -> Page {
    render(&Secret {
        layout: user.layout(format!("A link for {name}")),
        advice: "Send it to them alone. It sets their password, works once, and lasts three days.",
        secret: welcome_url(&app.url, link),
        back: "/people",
    })
}
