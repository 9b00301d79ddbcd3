//! What a provider's claims make of someone: their name, roles and groups.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::config::Sso;
use super::page::Problem;
use crate::accounts::SsoIdentity;
use crate::identity::find_claim;
use crate::model::Claims;

const GOOGLE: &str = "https://accounts.google.com";

/// In the config these stand for addresses, so no group of the provider's can go by them.
const ADDRESS_PREFIXES: [&str; 2] = ["email:", "domain:"];

fn text(claims: &Claims, claim: &str) -> Option<String> {
    find_claim(claims, claim)?.as_str().map(str::to_owned)
}

fn is(claims: &Claims, claim: &str, wanted: bool) -> bool {
    claims.get(claim).is_some_and(|it| *it == wanted || it.as_str() == Some(&wanted.to_string()))
}

pub fn reads_addresses(sso: &Sso) -> bool {
    let mut names =
        sso.roles.values().chain(sso.groups.iter().flat_map(BTreeMap::values)).flatten();
    names.any(|name| ADDRESS_PREFIXES.iter().any(|it| name.starts_with(it)))
}

/// The ID token's claims win. An address is verified only by the answer that has it.
pub fn merged(mut token: Claims, mut user_info: Claims) -> Claims {
    if token.get("email") != user_info.get("email") {
        let other = if token.contains_key("email") { &mut user_info } else { &mut token };
        if is(other, "email_verified", true) {
            other.remove("email_verified");
        }
    }
    user_info.extend(token);
    user_info
}

/// The names by which the config can mean a verified address.
fn address_names(sso: &Sso, claims: &Claims) -> Vec<String> {
    let email = text(claims, "email").filter(|_| is(claims, "email_verified", true));
    let Some(email) = email else { return Vec::new() };
    // Anyone can make a private Google account with an address from work.
    let domain = match sso.issuer == GOOGLE {
        true => text(claims, "hd"),
        false => email.rsplit_once('@').map(|(_, domain)| domain.to_owned()),
    };
    let domain = domain.map(|domain| format!("domain:{domain}"));
    domain.into_iter().chain([format!("email:{email}")]).collect()
}

/// The keys that list one of the person's groups, or their address.
fn granted<T: Ord + Clone>(
    map: &BTreeMap<T, Vec<String>>,
    groups: &BTreeSet<String>,
    addresses: &[String],
) -> BTreeSet<T> {
    let is_theirs = |name: &String| match ADDRESS_PREFIXES.iter().any(|it| name.starts_with(it)) {
        true => addresses.iter().any(|address| address.eq_ignore_ascii_case(name)),
        false => groups.contains(name),
    };
    let held = map.iter().filter(|(_, names)| names.iter().any(is_theirs));
    held.map(|(key, _)| key.clone()).collect()
}

fn why_no_role(claim: &str, claims: &Claims) -> String {
    // Entra ID sends one of these in place of a list that is too long.
    let is_overage = claims.get("_claim_names").is_some_and(|it| it.get(claim).is_some())
        || is(claims, "hasgroups", true);
    match find_claim(claims, claim) {
        Some(_) => "none of your groups gives you a role here (console.sso.roles)".into(),
        None if is_overage => "you are in too many groups for the provider to list; have it send \
                               only the groups that are assigned to this application"
            .into(),
        None => format!(
            "the provider sent no `{claim}` claim, and your address gives you no role (console.sso.roles)"
        ),
    }
}

pub fn identity(sso: &Sso, claims: &Claims) -> Result<SsoIdentity, Problem> {
    let Sso { issuer, name_claim, groups_claim, roles, groups, .. } = sso;
    let needed = |claim: &str| {
        text(claims, claim).filter(|text| !text.contains('\0')).ok_or_else(|| {
            Problem::forbidden(format!("The provider sent no `{claim}` claim for you."))
        })
    };
    if name_claim == "email" && is(claims, "email_verified", false) {
        return Err(Problem::forbidden("Verify your e-mail address with the provider first."));
    }
    let theirs: BTreeSet<String> = match find_claim(claims, groups_claim) {
        Some(Value::Array(list)) => list.iter().filter_map(Value::as_str).map(Into::into).collect(),
        _ => text(claims, groups_claim).into_iter().collect(),
    };
    let addresses = address_names(sso, claims);
    let aliases = ["sub", "email", "preferred_username", name_claim];
    Ok(SsoIdentity {
        subject: format!("{issuer} {}", needed("sub")?),
        name: needed(name_claim)?,
        aliases: aliases.into_iter().filter_map(|claim| text(claims, claim)).collect(),
        roles: granted(roles, &theirs, &addresses),
        groups: groups
            .as_ref()
            .map_or_else(|| theirs.clone(), |map| granted(map, &theirs, &addresses)),
        without_role: why_no_role(groups_claim, claims),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::Role;

    fn identity_at(issuer: &str, groups_claim: &str, mut claims: Value) -> SsoIdentity {
        let roles = json!({"admin": ["email:Ann@a.test"], "auditor": ["domain:a.test"], "approver": ["staff"]});
        let sso = json!({"issuer": issuer, "client_id": "c", "groups_claim": groups_claim, "roles": roles});
        let sso: Sso = toml::from_str(&toml::to_string(&sso).unwrap()).unwrap();
        (claims["sub"], claims["email"]) = ("1".into(), "ann@a.test".into());
        identity(&sso, &serde_json::from_value(claims).unwrap()).ok().unwrap()
    }

    #[test]
    fn only_a_verified_address_earns_a_role() {
        let other = "https://login.test";
        for (issuer, claims, roles) in [
            (other, json!({"email_verified": "true"}), vec![Role::Auditor, Role::Admin]),
            (other, json!({"groups": ["domain:a.test", "email:Ann@a.test"]}), vec![]),
            (GOOGLE, json!({"email_verified": true}), vec![Role::Admin]),
            (
                GOOGLE,
                json!({"email_verified": true, "hd": "a.test"}),
                vec![Role::Auditor, Role::Admin],
            ),
        ] {
            assert_eq!(identity_at(issuer, "groups", claims).roles, roles.into_iter().collect());
        }
    }

    #[test]
    fn one_address_is_not_verified_by_anothers_flag() {
        let claims = |it: Value| -> Claims { serde_json::from_value(it).unwrap() };
        let token = claims(json!({"email": "boss@a.test"}));
        for (email, is_verified) in [("boss@a.test", true), ("me@b.test", false)] {
            let user_info = claims(json!({"email": email, "email_verified": true}));
            assert_eq!(is(&merged(token.clone(), user_info), "email_verified", true), is_verified);
        }
    }

    #[test]
    fn groups_may_be_nested_and_their_absence_is_explained() {
        let nested = json!({"realm_access": {"roles": ["staff"]}});
        assert_eq!(identity_at("i", "/realm_access/roles", nested).roles, [Role::Approver].into());
        let overage = json!({"_claim_names": {"groups": "src1"}});
        assert!(identity_at("i", "groups", overage).without_role.contains("too many groups"));
        assert!(identity_at("i", "groups", json!({})).without_role.contains("no `groups` claim"));
    }
}
