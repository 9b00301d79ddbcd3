//! A hold's page, with its raw request and its reply.

use askama::Template;
use axum::Router;
use axum::extract::{Path, Query, State};
use axum::http::header::{CONTENT_DISPOSITION, CONTENT_TYPE};
use axum::response::IntoResponse;
use axum::routing::get;
use serde::Deserialize;

use super::call_view::CallView;
use super::page::{Layout, Page, Problem, render, render_with};
use super::queue::Filter;
use super::reading;
use super::session::{Operator, SignedIn};
use super::{App, show};
use crate::approval::{self, VoteError, Voter};
use crate::base::diff::{self, Row};
use crate::base::text;
use crate::model::evidence::{ChangedFile, Push};
use crate::model::run::ChangeKind;
use crate::model::{ApprovalRequirement, GrantTerms, Hold, HoldState, Person, Role};
use crate::present::detail::{self, Detail, Offer};
use crate::present::evidence;
use crate::present::hold::Tone;
use crate::present::story::Erasure;
use crate::store;
use axum::http::StatusCode;

/// The characters of a raw request or a reply that its page shows.
pub const MAX_RAW_CHARS: usize = 200_000;
/// How much of a push's diffs the page has, unless it is asked for all that were kept.
const MAX_DIFF_BYTES: usize = 400_000;
/// What the form for a grant starts with.
const USUAL_GRANT: GrantTerms = GrantTerms { seconds: 30 * 60, calls: 20 };

pub fn routes() -> Router<App> {
    Router::new()
        .route("/holds/{id}", get(page))
        .route("/holds/{id}/version", get(version))
        .route("/holds/{id}/raw", get(raw_page))
        .route("/holds/{id}/download", get(download))
        .route("/holds/{id}/reply", get(reply_page))
}

#[derive(Template)]
#[template(path = "hold.html")]
struct HoldPage<'a> {
    layout: Layout,
    /// That of the queue which led here.
    filter: &'a Filter,
    typed: &'a Fields,
    detail: &'a Detail,
    version: String,
    call_view: Option<CallView>,
    push_view: Option<PushView>,
    is_diff_cut: bool,
    may_approve: bool,
    cannot_approve: Option<String>,
    may_run: bool,
    may_reject: bool,
    may_freeze: bool,
    is_auditor: bool,
}

#[derive(Template)]
#[template(path = "push.html")]
struct PushView {
    push: Push,
}

#[derive(Template)]
#[template(path = "raw.html")]
struct RawPage<'a> {
    layout: Layout,
    id: &'a str,
    text: &'a str,
    is_reply: bool,
}

/// The fields of the page's forms, as they were typed.
#[derive(Default, Deserialize)]
pub struct Fields {
    /// A vote names the digest that was on the screen.
    pub digest: String,
    #[serde(default)]
    pub reason: String,
    #[serde(default)]
    pub note: String,
    #[serde(default)]
    pub run: bool,
    #[serde(default)]
    pub grant: bool,
    #[serde(default)]
    pub minutes: String,
    #[serde(default)]
    pub calls: String,
    #[serde(skip)]
    wants_all_diffs: bool,
}

#[derive(Deserialize)]
struct DiffsQuery {
    diffs: Option<String>,
}

/// Whether one of these rules asks for this person's vote.
pub fn is_approver_for(person: &Person, needs: &[ApprovalRequirement]) -> bool {
    needs.iter().any(|need| person.votes_in(&need.group))
}

async fn visible(app: &App, person: &Person, id: &str) -> Result<Hold, Problem> {
    let Some(hold) = app.services.holds.get(id).await? else { return Err(missing(app, id).await?) };
    if is_approver_for(person, &hold.needs) || person.has(Role::Auditor) {
        return Ok(hold);
    }
    Err(VoteError::outsider(&hold).into())
}

/// Why there is no such hold.
async fn missing(app: &App, id: &str) -> Result<Problem, Problem> {
    let (mut reader, _turn) = reading::counted(app).await?;
    let Some(hold) = store::activity::holds::get(reader.db().await?.get(), id).await? else {
        return Ok(VoteError::NoSuchHold.into());
    };
    let why = Erasure::of(&mut reader, &hold.actor).await?.map(|erasure| erasure.to_string());
    let why =
        why.unwrap_or("Retention has removed this hold's content. Its records remain.".into());
    Ok(Problem::new(
        StatusCode::GONE,
        format!("{why} An auditor finds them by searching for {id}."),
    ))
}

/// A hold whose call is about to be shown. Anyone but its approvers reads it as an auditor, which
/// is recorded.
async fn open(app: &App, person: &Person, id: &str) -> Result<Hold, Problem> {
    let hold = visible(app, person, id).await?;
    let mut hold = detail::with_evidence(&app.services.state, hold).await?;
    if !is_approver_for(person, &hold.needs) {
        app.services.log.append(hold.action("read_hold", &person.name)).await?;
    }
    if hold.state == HoldState::Pending {
        approval::drop_lapsed_votes(&mut *app.store().connection().await?, &mut hold.votes).await?;
    }
    Ok(hold)
}

pub async fn read(app: &App, person: &Person, id: &str) -> Result<(Hold, Detail), Problem> {
    let hold = open(app, person, id).await?;
    let detail = Detail::load(&app.services.state, &hold, &Voter::from(person)).await?;
    Ok((hold, detail))
}

/// The reply to a hold's call. Reading it is recorded.
pub async fn read_reply(app: &App, person: &Person, id: &str) -> Result<String, Problem> {
    let hold = visible(app, person, id).await?;
    let reply = detail::reply(&app.services.log, &hold, &person.name).await?;
    reply.ok_or_else(|| Problem::not_found("This hold's call has no reply."))
}

fn version_of(hold: &Hold) -> String {
    let Hold { state, changed, awaits_evidence, has_run_ended, loan, .. } = hold;
    format!("{state:?}-{}-{awaits_evidence}-{has_run_ended}-{loan:?}", changed.as_millisecond())
}

async fn page(
    State(app): State<App>,
    user: SignedIn,
    Path(id): Path<String>,
    Query(filter): Query<Filter>,
    Query(DiffsQuery { diffs }): Query<DiffsQuery>,
) -> Page {
    show(
        &app,
        &user,
        &id,
        &filter,
        &Fields { wants_all_diffs: diffs.is_some(), ..Fields::default() },
        None,
    )
    .await
}

pub async fn show(
    app: &App,
    user: &SignedIn,
    id: &str,
    filter: &Filter,
    typed: &Fields,
    problem: Option<&Problem>,
) -> Page {
    let (hold, detail) = read(app, &user.person, id).await?;
    let voter = Voter::from(&user.person);
    let cannot_approve = match voter.may_approve(&hold) {
        Err(VoteError::NotPending(_)) => None,
        Err(VoteError::AlreadyVoted) => Some("You have approved. It needs another vote.".into()),
        Err(error) => Some(show::sentence(&error)),
        Ok(_) => detail.call.is_none().then(|| "The call was erased, so it cannot run.".into()),
    };
    let may_approve = hold.state == HoldState::Pending && cannot_approve.is_none();
    let call = detail.call.clone();
    let call_view = tokio::task::spawn_blocking(move || call.as_deref().map(CallView::of)).await;
    let mut push = detail.evidence.as_deref().and_then(|evidence| evidence.push.clone());
    let is_diff_cut = !typed.wants_all_diffs && push.as_mut().is_some_and(cut_diffs);
    let page = HoldPage {
        layout: user.layout(format!("Hold {}", hold.id)).with_problem(problem),
        filter,
        typed,
        version: version_of(&hold),
        call_view: call_view.map_err(miette::Report::from_err)?,
        push_view: push.map(|push| PushView { push }),
        is_diff_cut,
        may_approve,
        cannot_approve,
        may_run: detail.cannot_run.is_none()
            && hold.run_by.is_none()
            && (may_approve || voter.may_run(&hold).is_ok()),
        may_reject: voter.may_reject(&hold).is_ok(),
        may_freeze: user.is::<Operator>(),
        is_auditor: user.person.has(Role::Auditor),
        detail: &detail,
    };
    render_with(problem, &page)
}

/// Says whether that left any out.
fn cut_diffs(push: &mut Push) -> bool {
    let files = push.refs.iter_mut().flat_map(|change| &mut change.files);
    let diffs = Vec::from_iter(files.flat_map(crate::model::evidence::Files::diffs));
    let is_cut = diffs.iter().map(|diff| diff.size()).sum::<usize>() > MAX_DIFF_BYTES;
    diff::share_out(diffs, MAX_DIFF_BYTES);
    is_cut
}

/// Lets an open page notice other people's votes.
async fn version(State(app): State<App>, user: SignedIn, Path(id): Path<String>) -> Page {
    Ok(version_of(&visible(&app, &user.person, &id).await?).into_response())
}

async fn raw_text(app: &App, person: &Person, id: &str) -> Result<String, Problem> {
    let call = app.services.holds.call(&open(app, person, id).await?).await?;
    let call = call.ok_or_else(|| Problem::not_found("This hold's call was erased."))?;
    let text = tokio::task::spawn_blocking(move || call.transcript()).await;
    Ok(text.map_err(miette::Report::from_err)?)
}

async fn raw_page(State(app): State<App>, user: SignedIn, Path(id): Path<String>) -> Page {
    let whole = raw_text(&app, &user.person, &id).await?;
    let text = &text::shorten(&whole, MAX_RAW_CHARS);
    render(&RawPage { layout: user.layout("Raw request"), id: &id, text, is_reply: false })
}

async fn reply_page(State(app): State<App>, user: SignedIn, Path(id): Path<String>) -> Page {
    let whole = read_reply(&app, &user.person, &id).await?;
    let text = &text::shorten(&whole, MAX_RAW_CHARS);
    render(&RawPage { layout: user.layout("The reply"), id: &id, text, is_reply: true })
}

async fn download(State(app): State<App>, user: SignedIn, Path(id): Path<String>) -> Page {
    Ok(as_download(&id, &raw_text(&app, &user.person, &id).await?))
}

/// Hidden characters are spelt out here too, since the file may be printed in a terminal.
pub fn as_download(name: &str, text: &str) -> axum::response::Response {
    let file = format!("attachment; filename=\"{}.txt\"", show::in_url(name));
    let headers = [(CONTENT_TYPE, "text/plain; charset=utf-8".into()), (CONTENT_DISPOSITION, file)];
    (headers, text::block(text).into_owned()).into_response()
}

fn change_tone(file: &ChangedFile) -> Tone {
    match file.change {
        ChangeKind::Created => Tone::Good,
        ChangeKind::Deleted => Tone::Bad,
        _ => Tone::Plain,
    }
}

impl HoldPage<'_> {
    fn path(&self, rest: &str) -> String {
        format!("/holds/{}{rest}", self.detail.view.id)
    }

    /// What earlier voters would grant.
    fn offered(&self) -> Option<GrantTerms> {
        self.detail.view.needs.iter().filter_map(|need| need.offer).reduce(GrantTerms::within)
    }

    /// The minutes and the calls in the form for a grant.
    fn terms(&self, offer: &Offer) -> (String, String) {
        if !self.typed.calls.is_empty() {
            return (self.typed.minutes.clone(), self.typed.calls.clone());
        }
        let GrantTerms { seconds, calls } = self.offered().unwrap_or(USUAL_GRANT);
        ((seconds.min(offer.longest_seconds) / 60).to_string(), calls.to_string())
    }
}
