//! The kill switch.

use askama::Template;
use axum::extract::{Query, State};
use axum::response::{IntoResponse, Redirect};
use axum::routing::{get, post};
use axum::{Form, Router};
use serde::Deserialize;

use super::page::{Frame, Page, Problem, render};
use super::session::{Admin, Operator, Signed};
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
struct Freezes {
    frame: Frame,
    freezes: Vec<Freeze>,
    asked: Asked,
    may_freeze: bool,
    may_thaw: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Asked {
    scope: String,
    name: String,
    voided: Option<usize>,
    unseen: bool,
}

impl Asked {
    fn scope(self) -> Result<Scope, Problem> {
        let scope = Scope::from_parts(&self.scope, self.name);
        let scope = scope.ok_or_else(|| Problem::bad_request("Choose what to freeze."))?;
        Ok(freeze::checked(scope)?)
    }
}

async fn page(State(app): State<App>, who: Signed, Query(asked): Query<Asked>) -> Page {
    render(&Freezes {
        frame: Frame { frozen: None, ..who.frame("Freezes") },
        freezes: store::freezes::all(app.store()).await?,
        may_freeze: who.is::<Operator>(),
        may_thaw: who.is::<Admin>(),
        asked,
    })
}

async fn freeze(State(app): State<App>, who: Signed<Operator>, Form(asked): Form<Asked>) -> Page {
    let Frozen { voided, unseen } =
        freeze::freeze(&app.services.log, &app.services.holds, &asked.scope()?, &who.person.name)
            .await?;
    Ok(Redirect::to(&format!("/freezes?voided={voided}&unseen={unseen}")).into_response())
}

async fn thaw(State(app): State<App>, who: Signed<Admin>, Form(asked): Form<Asked>) -> Page {
    freeze::thaw(&app.services.log, &asked.scope()?, &who.person.name).await?;
    Ok(Redirect::to("/freezes").into_response())
}
