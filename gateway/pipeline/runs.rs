//! Puts a `tollhouse run` on its actor's timeline, tells it of its holds, and sums it up when it ends.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::sync::broadcast;

use super::Gateway;
use crate::audit::{Reader, Search};
use crate::base::text::word;
use crate::identity::Actor;
use crate::model::flow::ResultKind;
use crate::model::run::{Denial, FileChange, FileSummary, HoldNotice, RunAccount, RunReport};
use crate::model::{
    Code, Content, Decided, Disposition, Entry, Event, HoldState, RecordId, Refusal, Verdict,
};
use crate::policy::packs;
use crate::store::holds::work;
use crate::store::{self, history};

const MAX_DENIALS: usize = 10;
const OPEN_HOLDS_POLL: Duration = Duration::from_secs(1);

impl Gateway {
    /// Gives the account of a run that has ended. A frozen actor's run is recorded too.
    pub async fn record_run(
        &self,
        actor: &Actor,
        report: RunReport,
    ) -> store::Result<Option<RunAccount>> {
        let mut account = None;
        let (event, content) = match report {
            RunReport::Start(mut run) => {
                self.mask_all(&mut run.command);
                // Its folder may hold anything.
                let labels = actor
                    .label_holders()
                    .flat_map(|id| ResultKind::ALL.map(|kind| (id.into(), kind.label().into())));
                let mut db = self.store().begin().await?;
                history::add_labels(&mut db, self.store().dialect(), &Vec::from_iter(labels))
                    .await?;
                db.commit().await?;
                (Event::RunStart, Content::Run(run))
            }
            RunReport::Files(mut files) => {
                self.mask_files(&mut files);
                (Event::Files { count: files.len() as u64 }, Content::Files(files))
            }
            RunReport::End(ending, mut files) => {
                self.mask_files(&mut files.first);
                self.mask_all(&mut files.notes);
                let mut db = self.store().begin().await?;
                work::end_run(&mut db, &actor.id).await?;
                db.commit().await?;
                let made = account.insert(self.account(actor, files).await?);
                (Event::RunEnd(ending), Content::Account(made.clone().into()))
            }
        };
        let content = (!self.was_erased(actor).await?).then_some(content);
        let entry = Entry { content, ..Entry::new(Some(actor.subject().clone()), event) };
        self.parts.log.append(entry).await?;
        Ok(account)
    }

    /// Word of the holds that runs' calls meet, each with its actor's id.
    pub fn watch_holds_of_runs(&self) -> broadcast::Receiver<(String, HoldNotice)> {
        self.holds_of_runs.subscribe()
    }

    pub(super) fn tell_run(&self, actor: &Actor, held: &Refusal) {
        if let (Code::Pending, Some(hold)) = (held.code, &held.hold) {
            let notice =
                HoldNotice { hold: hold.clone(), rule: held.rule.clone().unwrap_or_default() };
            let _ = self.holds_of_runs.send((actor.id.clone(), notice));
        }
    }

    /// Tells approvers, until this is dropped, that the gateway has what the run lent.
    pub async fn keep_vouching_for_loan(&self, actor: &str) -> std::convert::Infallible {
        let lease = self.parts.approval.lease.0;
        loop {
            self.vouch_for_loan(actor, lease).await;
            tokio::time::sleep(lease / 3).await;
        }
    }

    /// For a gateway that is about to forget what the run lent.
    pub async fn stop_vouching_for_loan(&self, actor: &str) {
        self.vouch_for_loan(actor, Duration::ZERO).await;
    }

    async fn vouch_for_loan(&self, actor: &str, time: Duration) {
        if self.parts.secrets.has_loan_for(actor) {
            let _ = self.in_time(work::renew_loan(self.store(), actor, time)).await;
        }
    }

    /// Resolves once none of the actor's calls can be sent any more.
    pub async fn holds_closed(&self, actor: &str) {
        // A gateway whose state folder was deleted has nobody to stay up for.
        while self.state().folder.exists()
            && self.in_time(work::any_open(self.store(), actor)).await.unwrap_or(true)
        {
            tokio::time::sleep(OPEN_HOLDS_POLL).await;
        }
    }

    fn mask_all<'a>(&self, texts: impl IntoIterator<Item = &'a mut String>) {
        for text in texts {
            *text = self.parts.secrets.mask_text(text);
        }
    }

    fn mask_files(&self, files: &mut [FileChange]) {
        for FileChange { path, from, diff, .. } in files {
            self.mask_all([path].into_iter().chain(from).chain(diff));
        }
    }

    /// Whether `audit erase` has ended this actor, of which no more content may then be stored.
    async fn was_erased(&self, actor: &Actor) -> store::Result<bool> {
        if self.parts.freezes.check(actor).is_ok() {
            return Ok(false);
        }
        let mut reader = Reader::open(self.parts.log.state()).await?;
        Ok(Search::of_actor(&actor.id).next(&mut reader).await?.is_some_and(|first| first.erased))
    }

    /// It reads no content, and so discloses none.
    async fn account(&self, actor: &Actor, files: FileSummary) -> store::Result<RunAccount> {
        let mut account = RunAccount { files, ..RunAccount::default() };
        let mut denials = BTreeMap::<_, (u64, RecordId)>::new();
        let mut holds = BTreeSet::new();
        let mut reader = Reader::open(self.parts.log.state()).await?;
        let mut search = Search::of_actor(&actor.id);
        while let Some(stored) = search.next(&mut reader).await? {
            let event = &stored.record.event;
            holds.extend(event.hold().map(str::to_owned));
            let (count, denial) = match event {
                Event::Decision(decided) if !decided.unattended => (1, denial(decided)),
                Event::Refused { code, resource, count, .. } => {
                    let call = resource.as_deref().unwrap_or("a request").to_owned();
                    (*count, Some((call, Remedy::Told(remedy_for(*code)))))
                }
                _ => continue,
            };
            account.calls += count;
            if let Some(denial) = denial {
                account.denied += count;
                denials.entry(denial).or_insert((0, stored.record.id.clone())).0 += count;
            }
        }
        drop(reader);
        let denials = denials.into_iter();
        account.denials.extend(denials.map(|((call, remedy), (count, first))| Denial {
            count,
            call,
            remedy: remedy.words(&first),
        }));
        account.denials.sort_by_key(|denial| std::cmp::Reverse(denial.count));
        account.denials.truncate(MAX_DENIALS);
        for id in holds {
            let state = self.parts.holds.get(&id).await?.map(|hold| hold.state);
            if matches!(state, Some(HoldState::Pending | HoldState::Approved)) {
                account.open_holds.push(id);
            }
        }
        Ok(account)
    }
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Remedy {
    /// With the pack that has rules for its host, if there is one.
    Permit(Option<&'static str>),
    Told(String),
}

impl Remedy {
    fn words(self, record: &RecordId) -> String {
        match self {
            Self::Permit(None) => format!("To permit it: tollhouse policy allow {record}"),
            Self::Permit(Some(pack)) => {
                format!("To permit it: tollhouse policy allow {record}  # or see the pack {pack}")
            }
            Self::Told(words) => words,
        }
    }
}

/// The call and what would let it through, if it was refused.
fn denial(decided: &Decided) -> Option<(String, Remedy)> {
    let Decided { action, resource, rules, .. } = decided;
    let remedy = match decided.disposition {
        Disposition::Rejected => Remedy::Told("An approver rejected it.".into()),
        Disposition::Refused if decided.verdict != Verdict::Deny => {
            Remedy::Told("It needs an approval, and no more holds could be opened.".into())
        }
        Disposition::Refused if rules.is_empty() => Remedy::Permit(packs::naming(resource)),
        Disposition::Refused => {
            Remedy::Told(format!("To permit it, change the rule {}.", rules.join(", ")))
        }
        Disposition::Forwarded
        | Disposition::Quiet
        | Disposition::Pending
        | Disposition::StoredResult => return None,
    };
    Some((format!("{action} {resource}"), remedy))
}

fn remedy_for(code: Code) -> String {
    match code {
        Code::Blocked => {
            "Its address or port is not public. To permit it, add it to `egress.reach`.".into()
        }
        Code::Frozen => "The actor was frozen: see `tollhouse freezes`, and `thaw`.".into(),
        Code::Leak => {
            "It carried one of the gateway's secrets, which nothing permits. If the agent read it, \
 remove it from that file and start a new conversation."
                .into()
        }
        other => format!("It was refused as {}: `tollhouse audit show` says why.", word(other)),
    }
}
