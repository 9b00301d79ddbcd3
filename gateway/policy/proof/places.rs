//! The sets of destinations, as formulas. It follows `Facts::destination_set`.

use std::collections::{BTreeMap, BTreeSet};

use super::atoms::{Fact, Slot};
use super::effects::Classification;
use super::formula::{FALSE, Formula};
use super::side::Side;
use crate::policy::Rules;
use crate::policy::destinations::{Destination, UNNAMED};
use crate::policy::rule::{Field, Source, Type};

/// For each side: whether its own lists have a destination, and whether any of its lists has.
pub type Listing = [(bool, bool); 2];

pub struct Lists<'a> {
    sides: [&'a Rules; 2],
    /// One destination of each type, for each way in which one can be listed.
    samples: Vec<(Destination, Listing)>,
}

/// That the call goes to a destination like this one.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Place {
    pub named_in: NamedIn,
    pub sample: Destination,
    pub origin: Origin,
    /// Reads are traced in another way, so nothing carries over from one side's write to the other's read.
    is_read: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum NamedIn {
    Argument(Field),
    /// One of a pin's `changes`.
    Change(Field),
    Text,
    /// It is the call's own host.
    Url,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Origin {
    Token,
    Person,
    Reply,
    Agent,
}

#[derive(Debug)]
pub struct DestinationSet {
    pub has_any: Formula,
    pub fails: Formula,
}

const ORIGINS: [Origin; 4] = [Origin::Token, Origin::Person, Origin::Reply, Origin::Agent];

impl Place {
    /// A link in text is traced only where a URL that it lies in was.
    pub fn is_usual(&self) -> bool {
        let is_link = self.named_in == NamedIn::Text && matches!(self.sample, Destination::Host(_));
        !is_link || matches!(self.origin, Origin::Token | Origin::Agent)
    }
}

impl<'a> Lists<'a> {
    pub fn new(sides: [&'a Rules; 2]) -> Self {
        let mut lists = Self { sides, samples: Vec::new() };
        let is_listed =
            |name: &String| lists.of(&Destination::Host(name.clone())).iter().any(|it| it.1);
        let unlisted = Some(format!("{UNNAMED}.example"))
            .filter(|it| !is_listed(it))
            .unwrap_or(format!("{UNNAMED}.{UNNAMED}"));
        let mut all = BTreeSet::from_iter(sides.iter().flat_map(|side| side.known.samples()));
        all.extend([
            Destination::Address(format!("someone@{unlisted}")),
            Destination::Host(unlisted),
        ]);
        let mut kinds = BTreeMap::new();
        for sample in all {
            let ty =
                (matches!(sample, Destination::Host(_)), matches!(sample, Destination::Name(_)));
            kinds.entry((lists.of(&sample), ty)).or_insert(sample);
        }
        lists.samples = kinds.into_iter().map(|((listing, _), sample)| (sample, listing)).collect();
        lists
    }

    pub fn of(&self, destination: &Destination) -> Listing {
        self.sides.map(|side| (side.own.covers(destination), side.known.covers(destination)))
    }

    /// The same for both sides if their own lists are.
    pub fn own_key(&self, side: usize) -> usize {
        let is_same = self.samples.iter().all(|(_, [one, other])| one.0 == other.0);
        if is_same { 0 } else { side }
    }
}

fn is_in(set: Source, (is_own, is_known): (bool, bool), origin: Origin) -> bool {
    match set {
        Source::Destinations => true,
        _ if is_own => false,
        Source::Strangers => !is_known && origin != Origin::Token,
        Source::Outsiders => matches!(origin, Origin::Reply | Origin::Agent),
        Source::Named => matches!(origin, Origin::Token | Origin::Person),
        Source::Received => origin == Origin::Reply,
        _ => origin == Origin::Agent,
    }
}

impl Side<'_> {
    pub fn destinations(&self, set: Source) -> DestinationSet {
        let f = self.formulas;
        let Classification { is_read, goes_outside, is_open, has_undeclared, ref declared, .. } =
            *self.classification();
        let is_stated = matches!(set, Source::Destinations | Source::Strangers);
        let is_declared = f.any(declared.iter().filter(|it| !it.1).map(|it| it.2));
        let is_looked_at = !is_stated || self.target.call.as_mcp().is_some();
        let counts = f.any([is_declared, f.all([goes_outside, is_looked_at.into()])]);
        let (mut members, mut any_declared, mut failures) = (Vec::new(), Vec::new(), Vec::new());
        for (field, is_change, applies) in declared.iter().filter(|it| !(it.1 && is_stated)) {
            let named_in =
                if *is_change { NamedIn::Change } else { NamedIn::Argument }((*field).clone());
            members.push(f.all([*applies, self.names(set, &named_in, |_| true)]));
            any_declared
                .push(f.all([*applies, self.names(Source::Destinations, &named_in, |_| true)]));
            let slot = Slot::new(field, 0);
            let mistyped = self.atoms.fact(Fact::Mistyped(slot.clone(), Type::Entity));
            failures.push(f.all([*applies, f.any([self.is_unreadable(&slot), mistyped])]));
        }
        let names_none = f.any([!f.any(any_declared), has_undeclared]);
        let is_implied = f.all([(!is_stated).into(), is_open, names_none]);
        let is_huge = f.all([!is_declared, self.atoms.other("the body is huge")]);
        let reads_text = !f.all([is_implied, f.any([is_read, is_huge])]);
        let links = self.names(set, &NamedIn::Text, |it| matches!(it, Destination::Host(_)));
        let addresses = self.names(set, &NamedIn::Text, |it| matches!(it, Destination::Address(_)));
        let in_text = f.any([links, f.all([addresses, f.any([!is_read, is_declared])])]);
        members.extend([f.all([is_implied, self.implied(set)]), f.all([reads_text, in_text])]);
        failures.push(f.all([reads_text, self.has_unreadable_text()]));
        DestinationSet {
            has_any: f.all([counts, f.any(members)]),
            fails: f.all([counts, f.any(failures)]),
        }
    }

    /// That the call names a member of the set there.
    fn names(
        &self,
        set: Source,
        named_in: &NamedIn,
        has_type: impl Fn(&Destination) -> bool,
    ) -> Formula {
        if self.is_present(&Slot::root(Source::Args)) == FALSE {
            return FALSE;
        }
        let [if_read, otherwise] = [true, false].map(|is_read| {
            let samples = self.lists.samples.iter().filter(|(sample, _)| has_type(sample));
            let places = samples.flat_map(|(sample, listing)| {
                let is_member = move |origin: &Origin| {
                    listing.get(self.number).is_some_and(|it| is_in(set, *it, *origin))
                };
                ORIGINS.into_iter().filter(is_member).map(move |origin| Place {
                    named_in: named_in.clone(),
                    sample: sample.clone(),
                    origin,
                    is_read,
                })
            });
            self.formulas.any(places.map(|place| self.atoms.fact(Fact::GoesTo(place))))
        });
        self.formulas.either(self.classification().is_read, if_read, otherwise)
    }

    /// That the call's host, or a tool's unknown readers, would be in the set.
    fn implied(&self, set: Source) -> Formula {
        let Some(host) = self.target.call.host() else {
            return is_in(set, (false, false), Origin::Agent).into();
        };
        let listing = self.lists.of(&Destination::Host(host.to_string()));
        let listing = listing.get(self.number).copied().unwrap_or_default();
        // The first origin that holds is the one, and else it is the agent.
        ORIGINS.into_iter().rev().skip(1).fold(
            is_in(set, listing, Origin::Agent).into(),
            |later, origin| {
                let sample = Destination::Host(String::new());
                let place = Place { named_in: NamedIn::Url, sample, origin, is_read: true };
                self.formulas.either(
                    self.atoms.fact(Fact::GoesTo(place)),
                    is_in(set, listing, origin).into(),
                    later,
                )
            },
        )
    }
}
