//! The kill switch.

use askama::Template;
use axum::extract::{Query, State};
use axum::response::{IntoResponse, Redirect};
use axum::routing::{get, post};
use axum::{Form, Router};
use serde::Deserialize;

use super::page::{Layout, Page, Problem, render};
use super::session::{Admin, Operator, SignedIn};
use super::{App, show};
use crate::freeze;
use crate::freeze::Frozen;
use crate::model::{Freeze, Scope};
use crate::store;

pub fn routes() -> Router<App> {
    Router::new().route("/freezes", get(page).post(freeze)).route("/freezes/thaw", post(thaw))
}

#[derive(Template)]
#[template(path = "freezes.html")]
struct FreezesPage {
    layout: Layout,
    freezes: Vec<Freeze>,
    form: FreezeForm,
    may_freeze: bool,
    may_thaw: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct FreezeForm {
    scope: String,
    name: String,
    voided: Option<usize>,
    unseen: bool,
}

impl FreezeForm {
    fn scope(self) -> Result<Scope, Problem> {
        let scope = Scope::from_parts(&self.scope, self.name);
        let scope = scope.ok_or_else(|| Problem::bad_request("Choose what to freeze."))?;
        Ok(freeze::checked(scope)?)
    }
}

async fn page(State(app): State<App>, user: SignedIn, Query(form): Query<FreezeForm>) -> Page {
    render(&FreezesPage {
        layout: Layout { frozen: None, ..user.layout("Freezes") },
        freezes: store::freezes::all(app.store()).await?,
        may_freeze: user.is::<Operator>(),
        may_thaw: user.is::<Admin>(),
        form,
    })
}

async fn freeze(
    State(app): State<App>,
    user: SignedIn<Operator>,
    Form(form): Form<FreezeForm>,
) -> Page {
    let Frozen { voided, unseen } =
        freeze::freeze(&app.services.log, &app.services.holds, &form.scope()?, &user.person.name)
            .await?;
    Ok(Redirect::to(&format!("/freezes?voided={voided}&unseen={unseen}")).into_response())
}

async fn thaw(State(app): State<App>, user: SignedIn<Admin>, Form(form): Form<FreezeForm>) -> Page {
    freeze::thaw(&app.services.log, &form.scope()?, &user.person.name).await?;
    Ok(Redirect::to("/freezes").into_response())
}
