//! Who may vote on a hold, and what a vote does.

use miette::Diagnostic;

use super::Holds;
use super::grants::{self, NoGrant};
use super::unattended::{self, CannotRun};
use crate::audit::Batch;
use crate::model::{
    ApprovalRequirement, Content, Entry, Event, GrantTerms, Hold, HoldState, Person, Vote,
};
use crate::store::{self, holds};

const LONGEST_REASON: usize = 4096;

#[derive(Debug, Clone)]
pub struct Voter {
    /// Unique among people, so that a quorum counts each once.
    pub name: String,
    /// Other names by which a token may say that an agent acts for this person.
    pub aliases: Vec<String>,
    pub groups: Vec<String>,
}

#[derive(Debug, Clone)]
pub enum Choice {
    Approve(Approve),
    Reject { reason: Option<String> },
}

/// What may come with an approval.
#[derive(Debug, Clone, Default)]
pub struct Approve {
    /// The gateway is to send the call itself, once the hold has all its votes.
    pub run: bool,
    pub grant: Option<GrantTerms>,
    /// For the agent.
    pub note: Option<String>,
}

pub struct Ballot<'a> {
    pub hold: &'a str,
    /// The digest that the voter was shown.
    pub digest: Option<&'a str>,
    pub voter: &'a Voter,
    pub choice: Choice,
}

#[derive(Debug, thiserror::Error, Diagnostic)]
pub enum VoteError {
    #[error("there is no hold with this id")]
    #[diagnostic(help("`tollhouse approvals list` shows the pending ones."))]
    NoSuchHold,
    #[error("this hold is no longer pending: it is {0}")]
    NotPending(&'static str),
    #[error("the call that you were shown is not this hold's call")]
    OtherDigest,
    #[error("this hold needs a member of {0}, and you are not one")]
    Outsider(String),
    #[error("this agent acts on your behalf, so someone else must approve")]
    OwnAgent,
    #[error("you have already approved this hold; it needs someone else's vote")]
    AlreadyVoted,
    #[error("your groups have given all the votes that it needs of them; it waits for {0}")]
    NotNeeded(String),
    #[error("a reason or a note may have at most {LONGEST_REASON} bytes")]
    ReasonTooLong,
    #[error("the gateway cannot send this call itself: {0}")]
    CannotRun(CannotRun),
    #[error("no grant can be given: {0}")]
    NoGrant(NoGrant),
    #[error(transparent)]
    Store(#[from] store::Error),
}

impl Voter {
    /// Whoever can read the state folder. It is one person, so that it cannot fill a quorum.
    pub fn host() -> Self {
        Self { name: "host".into(), aliases: Vec::new(), groups: vec!["approvers".into()] }
    }

    fn is(&self, person: &str) -> bool {
        let mut names = self.aliases.iter().chain([&self.name]);
        names.any(|name| name.to_lowercase() == person.to_lowercase())
    }

    /// The rules under which this person may reject the hold, or take back an approval that lies unused.
    pub fn may_reject<'a>(
        &self,
        hold: &'a Hold,
    ) -> Result<Vec<&'a ApprovalRequirement>, VoteError> {
        if hold.is_unsent() { self.own_needs(hold) } else { self.standing(hold) }
    }

    /// The rules under which this person may decide the hold.
    pub fn standing<'a>(&self, hold: &'a Hold) -> Result<Vec<&'a ApprovalRequirement>, VoteError> {
        if hold.state != HoldState::Pending {
            return Err(VoteError::NotPending(hold.state_in_a_word()));
        }
        self.own_needs(hold)
    }

    fn own_needs<'a>(&self, hold: &'a Hold) -> Result<Vec<&'a ApprovalRequirement>, VoteError> {
        let own: Vec<_> = hold.needs.iter().filter(|n| self.groups.contains(&n.group)).collect();
        if own.is_empty() {
            return Err(VoteError::outsider(hold));
        }
        Ok(own)
    }

    /// The rules toward which this person's approval would count.
    pub fn may_approve<'a>(
        &self,
        hold: &'a Hold,
    ) -> Result<Vec<&'a ApprovalRequirement>, VoteError> {
        let mut needs = self.standing(hold)?;
        self.check_not_asker(hold)?;
        needs.retain(|need| hold.approvers(need).all(|approver| approver != self.name));
        if needs.is_empty() {
            return Err(VoteError::AlreadyVoted);
        }
        needs.retain(|need| !hold.meets(need));
        let unmet = || groups(hold.needs.iter().filter(|need| !hold.meets(need)), " and ");
        if needs.is_empty() { Err(VoteError::NotNeeded(unmet())) } else { Ok(needs) }
    }

    /// Whether this person may have the gateway send a call that is already approved.
    pub fn may_run(&self, hold: &Hold) -> Result<(), VoteError> {
        if hold.state != HoldState::Approved {
            return Err(VoteError::NotPending(hold.state_in_a_word()));
        }
        self.own_needs(hold)?;
        self.check_not_asker(hold)
    }

    fn check_not_asker(&self, hold: &Hold) -> Result<(), VoteError> {
        let is_asker = hold.subject.person.as_deref().is_some_and(|person| self.is(person));
        if is_asker { Err(VoteError::OwnAgent) } else { Ok(()) }
    }
}

impl From<&Person> for Voter {
    fn from(person: &Person) -> Self {
        Self {
            name: person.name.clone(),
            aliases: person.aliases.iter().cloned().collect(),
            groups: person.groups.iter().filter(|group| person.votes_in(group)).cloned().collect(),
        }
    }
}

impl VoteError {
    pub fn outsider(hold: &Hold) -> Self {
        Self::Outsider(groups(&hold.needs, " or "))
    }
}

fn groups<'a>(needs: impl IntoIterator<Item = &'a ApprovalRequirement>, between: &str) -> String {
    let groups: std::collections::BTreeSet<_> = needs.into_iter().map(|n| &*n.group).collect();
    Vec::from_iter(groups).join(between)
}

/// `None` for blank text.
fn message(text: Option<String>) -> Result<Option<Content>, VoteError> {
    match text.as_deref().map(str::trim).filter(|text| !text.is_empty()) {
        Some(text) if text.len() > LONGEST_REASON => Err(VoteError::ReasonTooLong),
        text => Ok(text.map(|text| Content::Text(text.into()))),
    }
}

fn entry(hold: &Hold, voter: &Voter, needs: &[&ApprovalRequirement], choice: &Choice) -> Entry {
    let approve = if let Choice::Approve(approve) = choice { Some(approve) } else { None };
    let event = Event::Vote {
        hold: hold.id.clone(),
        call: hold.call.clone(),
        approver: voter.name.clone(),
        approve: approve.is_some(),
        rules: needs.iter().map(|need| need.rule.clone()).collect(),
        offer: approve.and_then(|approve| approve.grant),
    };
    Entry::new(Some(hold.subject.clone()), event)
}

impl Holds {
    /// Casts a vote, and returns the hold as it then stands.
    pub async fn vote(&self, ballot: Ballot<'_>) -> Result<Hold, VoteError> {
        store::within(self.limits.commit.0, self.cast(ballot)).await
    }

    async fn cast(&self, ballot: Ballot<'_>) -> Result<Hold, VoteError> {
        let Ballot { hold: id, digest, voter, choice } = ballot;
        let seen = self.get(id).await?.ok_or(VoteError::NoSuchHold)?;
        if digest.is_some_and(|digest| digest != seen.digest) {
            return Err(VoteError::OtherDigest);
        }
        if matches!(choice, Choice::Approve(Approve { run: true, .. })) {
            voter.own_needs(&seen)?;
            unattended::check(&seen, self.call(&seen).await?.as_deref())
                .map_err(VoteError::CannotRun)?;
        }
        let mut batch = self.begin(&seen.subject.actor).await?;
        let mut hold = holds::get(batch.connection(), id).await?.ok_or(VoteError::NoSuchHold)?;
        super::drop_lapsed_votes(batch.connection(), &mut hold.votes).await?;
        match &choice {
            Choice::Approve(Approve { run: true, grant: None, note: None })
                if hold.state == HoldState::Approved =>
            {
                voter.may_run(&hold)?;
                unattended::order(&mut batch, &mut hold, voter);
                hold = holds::update(batch.connection(), &hold, hold.state, None, None).await?;
            }
            Choice::Approve(approve) => {
                let entry = entry(&hold, voter, &voter.may_approve(&hold)?, &choice);
                self.approve(&mut batch, &mut hold, voter, approve, entry).await?;
            }
            Choice::Reject { reason } => {
                let entry = entry(&hold, voter, &voter.may_reject(&hold)?, &choice);

                (hold.run_by, hold.reason) = (None, None);
                hold.rejected_by = Some(voter.name.clone());
                hold.rejection =
                    Some(batch.push(Entry { content: message(reason.clone())?, ..entry }));
                store::totals::decided(batch.connection(), id, HoldState::Rejected).await?;
                self.change(&mut batch, &mut hold, HoldState::Rejected).await?;
            }
        }
        batch.commit().await?;
        Ok(hold)
    }

    async fn approve(
        &self,
        batch: &mut Batch,
        hold: &mut Hold,
        voter: &Voter,
        approve: &Approve,
        entry: Entry,
    ) -> Result<(), VoteError> {
        let needs = voter.may_approve(hold)?;
        if let Some(terms) = approve.grant {
            let held = super::held_call(&self.state, &hold.summary).await?;
            let offer = grants::offer(batch.connection(), hold, held.as_ref(), &needs).await?;
            offer.and_then(|offer| offer.check(terms)).map_err(VoteError::NoGrant)?;
        }
        let content = message(approve.note.clone())?;
        let has_note = content.is_some();
        let record = batch.push(Entry { content, ..entry });
        let votes = Vec::from_iter(needs.into_iter().map(|need| Vote {
            approver: voter.name.clone(),
            rule: need.rule.clone(),
            group: need.group.clone(),
            grant: approve.grant.filter(|_| need.grant.is_some()),
            note: has_note.then(|| record.clone()),
        }));
        hold.votes.extend(votes);
        if approve.run {
            unattended::order(batch, hold, voter);
        }
        if !hold.is_met() {
            *hold = holds::update(batch.connection(), hold, hold.state, None, None).await?;
            return Ok(());
        }
        store::totals::decided(batch.connection(), &hold.id, HoldState::Approved).await?;
        self.change(batch, hold, HoldState::Approved).await?;
        Ok(self.give_grant(batch, hold).await?)
    }
}
