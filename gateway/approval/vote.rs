//! Who may vote on a hold, and what a vote does.

use miette::Diagnostic;

use super::Holds;
use crate::model::{ApprovalRequirement, Content, Entry, Event, Hold, HoldState, Person, Vote};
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
    Approve,
    Reject { reason: Option<String> },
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
    #[error("this hold is no longer pending: it is {}", .0.as_str())]
    NotPending(HoldState),
    #[error("the call that you were shown is not this hold's call")]
    OtherDigest,
    #[error("this hold needs a member of {0}, and you are not one")]
    Outsider(String),
    #[error("this agent acts on your behalf, so someone else must approve")]
    OwnAgent,
    #[error("you have already approved this hold; it needs someone else's vote")]
    AlreadyVoted,
    #[error("a reason may have at most {LONGEST_REASON} bytes")]
    ReasonTooLong,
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

    /// The rules under which this person may decide the hold. One of them may reject it.
    pub fn standing<'a>(&self, hold: &'a Hold) -> Result<Vec<&'a ApprovalRequirement>, VoteError> {
        if hold.state != HoldState::Pending {
            return Err(VoteError::NotPending(hold.state));
        }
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
        if hold.subject.person.as_deref().is_some_and(|person| self.is(person)) {
            return Err(VoteError::OwnAgent);
        }
        needs.retain(|need| hold.approvers(need).all(|approver| approver != self.name));
        if needs.is_empty() { Err(VoteError::AlreadyVoted) } else { Ok(needs) }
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
        let groups: std::collections::BTreeSet<_> = hold.needs.iter().map(|n| &*n.group).collect();
        Self::Outsider(Vec::from_iter(groups).join(" or "))
    }
}

impl Holds {
    /// Casts a vote, and returns the hold as it then stands.
    pub async fn vote(&self, ballot: Ballot<'_>) -> Result<Hold, VoteError> {
        store::within(self.limits.commit.0, self.cast(ballot)).await
    }

    async fn cast(&self, ballot: Ballot<'_>) -> Result<Hold, VoteError> {
        let Ballot { hold: id, digest, voter, choice } = ballot;
        let actor = self.get(id).await?.ok_or(VoteError::NoSuchHold)?.subject.actor;
        let mut batch = self.begin(&actor).await?;
        let mut hold = holds::get(batch.connection(), id).await?.ok_or(VoteError::NoSuchHold)?;
        if digest.is_some_and(|digest| digest != hold.digest) {
            return Err(VoteError::OtherDigest);
        }
        let approve = matches!(choice, Choice::Approve);
        let needs = if approve { voter.may_approve(&hold)? } else { voter.standing(&hold)? };
        let votes: Vec<_> = needs
            .iter()
            .map(|need| Vote {
                approver: voter.name.clone(),
                rule: need.rule.clone(),
                group: need.group.clone(),
            })
            .collect();
        let event = Event::Vote {
            hold: hold.id.clone(),
            call: hold.call.clone(),
            approver: voter.name.clone(),
            approve,
            rules: votes.iter().map(|vote| vote.rule.clone()).collect(),
        };
        let mut entry = Entry::new(Some(hold.subject.clone()), event);
        match choice {
            Choice::Approve => {
                batch.push(entry);
                hold.votes.extend(votes);
                super::drop_lapsed_votes(batch.connection(), &mut hold).await?;
                if hold.is_met() {
                    self.change(&mut batch, &mut hold, HoldState::Approved).await?;
                } else {
                    hold = holds::update(batch.connection(), &hold, hold.state, None, None).await?;
                }
            }
            Choice::Reject { reason } => {
                let reason = reason.map(|text| text.trim().to_owned()).filter(|r| !r.is_empty());
                if reason.as_ref().is_some_and(|reason| reason.len() > LONGEST_REASON) {
                    return Err(VoteError::ReasonTooLong);
                }
                hold.rejected_by = Some(voter.name.clone());
                entry.content = reason.map(Content::Text);
                hold.rejection = Some(batch.push(entry));
                self.change(&mut batch, &mut hold, HoldState::Rejected).await?;
            }
        }
        if hold.state != HoldState::Pending {
            store::totals::decided(batch.connection(), hold.state).await?;
        }
        batch.commit().await?;
        Ok(hold)
    }
}
