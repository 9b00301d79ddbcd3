//! An outside issuer: what all kinds share, and the dispatch to each kind.

use jiff::Timestamp;
use jsonwebtoken::{AlgorithmFamily, Validation};
use rustls::pki_types::CertificateDer;
use toml::Spanned;

use super::actor::{self, Actor};
use super::jwks::{Format, KeySet, Source};
use super::kubernetes::Kubernetes;
use super::settings::{ConfigError, IssuerConfig, Kind, required};
use super::substrate::Substrate;
use super::x509::Svid;
use super::{bad_token, builtin, oidc, spiffe, unidentified};
use crate::base::config::{ConfigFile, Name, Period};
use crate::model::{Claims, Principal, Refusal};
use crate::net;

pub struct Issuer {
    settings: IssuerConfig,
    /// Its tokens' `iss`, or `spiffe://<trust domain>`. No two issuers share one.
    url: String,
    /// It holds no `:`, so the first `:` of a name ends it and names never collide.
    prefix: String,
    /// The prefixes of all issuers, which a bare name may not borrow.
    taken: Vec<String>,
    keys: KeySet,
    platform: Platform,
}

enum Platform {
    Oidc,
    Github,
    Kubernetes(Kubernetes),
    Spiffe,
    Substrate(Box<Substrate>),
}

/// Who a credential says is calling, in its issuer's own names.
pub(super) struct Names {
    pub actor: String,
    pub agent: String,
    pub groups: Vec<String>,
    pub person: Option<String>,
}

/// Checks the `[[issuer]]` entries. Keys are fetched later, so an issuer may be down at start.
pub fn issuers(
    entries: &[Spanned<IssuerConfig>],
    network: &net::Settings,
) -> miette::Result<Vec<Issuer>> {
    let mut issuers = Vec::<Issuer>::new();
    let config = &*network.file;
    for entry in entries {
        let client = network.own_client()?;
        let issuer = Issuer::new(entry.get_ref(), config, client).and_then(|issuer| {
            issuers.iter().try_for_each(|other| issuer.check_no_overlap(other)).map(|()| issuer)
        });
        issuers
            .push(issuer.map_err(|ConfigError(what, fix)| config.error(entry.span(), what, fix))?);
    }
    let taken: Vec<_> = issuers.iter().map(|issuer| issuer.prefix.clone()).collect();
    issuers.iter_mut().for_each(|issuer| issuer.taken.clone_from(&taken));
    Ok(issuers)
}

impl Issuer {
    fn new(
        settings: &IssuerConfig,
        config: &ConfigFile,
        client: reqwest::Client,
    ) -> Result<Self, ConfigError> {
        settings.check()?;
        let (url, name, platform) = match settings.kind {
            Kind::Oidc => {
                let url = oidc::url(settings)?;
                let address = url.split_once("://").map_or(url, |(_, rest)| rest);
                (url.to_owned(), address.trim_end_matches('/'), Platform::Oidc)
            }
            Kind::Github => (oidc::github_url(settings)?.to_owned(), "github", Platform::Github),
            Kind::Kubernetes => {
                let cluster = Platform::Kubernetes(Kubernetes::new(settings, config)?);
                (settings.url.as_deref().unwrap_or(Kubernetes::URL).into(), "kubernetes", cluster)
            }
            Kind::Spiffe => {
                let domain = required(&settings.trust_domain, "trust_domain")?;
                (spiffe::domain_url(domain)?, domain.as_str(), Platform::Spiffe)
            }
            Kind::Substrate => {
                let domain = settings.trust_domain.as_deref().unwrap_or(Substrate::DOMAIN);
                let substrate = Platform::Substrate(Substrate::new(settings, config)?.into());
                (spiffe::domain_url(domain)?, "substrate", substrate)
            }
        };
        if url == builtin::ISSUER {
            let remedy = "It needs no entry; remove this.";
            return Err(ConfigError("`url` names the built-in issuer".into(), remedy));
        }
        let place = |place: &str, format| Source::at(place, format, config.folder());
        let source = match (&platform, &settings.jwks) {
            (Platform::Spiffe | Platform::Substrate(_), _) => {
                let domain = url.trim_start_matches("spiffe://").into();
                place(required(&settings.bundle, "bundle")?, Format::Bundle { domain })?
            }
            (_, Some(jwks)) => place(jwks, Format::Jwks)?,
            (Platform::Kubernetes(cluster), None) => Source::Cluster(cluster.api()),
            (_, None) => Source::discovery(&url)?,
        };
        let cooldown = settings.cooldown.unwrap_or(Period::seconds(5));
        Ok(Self {
            prefix: settings.name.as_ref().map_or(name, Name::as_str).replace(':', "_"),
            keys: KeySet::new(client, source, cooldown.0),
            settings: settings.clone(),
            taken: Vec::new(),
            url,
            platform,
        })
    }

    fn check_no_overlap(&self, other: &Self) -> Result<(), ConfigError> {
        if self.url == other.url {
            return Err(ConfigError(format!("two issuers are both {}", self.url), "Remove one."));
        }
        if self.prefix == other.prefix {
            let message = format!("two issuers are both named {}", self.prefix);
            return Err(ConfigError(message, "Give each its own `name`."));
        }
        let both = [&self.settings, &other.settings];
        if both.iter().all(|one| one.is_bare()) && both.iter().any(|one| one.bare.is_none()) {
            return Err(ConfigError(
                format!("{} and {} could each name the other's agents", other.prefix, self.prefix),
                "Set `bare = false` on one, so that policies name its agents and groups as \
                 \"<issuer>:<name>\". If they are meant to share names, set `bare = true` on both.",
            ));
        }
        Ok(())
    }

    pub fn url(&self) -> &str {
        &self.url
    }

    /// Fetches its keys now, and says why if that fails.
    pub async fn probe(&self) -> miette::Result<()> {
        self.keys.probe().await
    }

    pub(super) fn prefix(&self) -> &str {
        &self.prefix
    }

    pub(super) fn names_people(&self) -> bool {
        self.settings.names_people == Some(true)
    }

    pub(super) fn is_spiffe(&self) -> bool {
        matches!(self.platform, Platform::Spiffe | Platform::Substrate(_))
    }

    pub(super) fn substrate(&self) -> Option<&Substrate> {
        match &self.platform {
            Platform::Substrate(substrate) => Some(substrate),
            _ => None,
        }
    }

    pub(super) async fn verify(&self, token: &str) -> Result<Actor, Refusal> {
        let mut claims = self.decode(token).await?;
        if self.is_spiffe() {
            // A JWT-SVID's own `iss` is unchecked, and policies tell issuers apart by it.
            claims.insert("iss".into(), self.url.as_str().into());
        }
        self.check_required(&claims)?;
        let named = match &self.platform {
            Platform::Oidc => oidc::names(&self.settings, &claims)?,
            Platform::Github => oidc::github_names(&self.settings, &claims)?,
            Platform::Kubernetes(cluster) => cluster.names(&claims).await?,
            Platform::Spiffe => spiffe::token_names(&self.settings, token, &claims)?,
            Platform::Substrate(_) => {
                return Err(unidentified("A Substrate actor is identified only by its tunnel."));
            }
        };
        let principal = self.principal(named, actor::expiry(&claims)?, claims)?;
        Ok(Actor::new(principal, Some(token)).with_known_person(self.names_people()))
    }

    async fn decode(&self, token: &str) -> Result<Claims, Refusal> {
        let header = jsonwebtoken::decode_header(token).map_err(bad_token)?;
        if header.alg.family() == AlgorithmFamily::Hmac || header.crit.is_some() {
            return Err(unidentified("The token uses a shared-key algorithm or an extension."));
        }
        let mut validation = Validation::new(header.alg);
        validation.set_audience(&[self.settings.audience.as_deref().unwrap_or("tollhouse")]);
        validation.set_required_spec_claims(&["exp", "aud"]);
        // The leeway is for `nbf` and a clock that runs ahead. Expiry is checked exactly, later.
        validation.validate_nbf = true;
        self.keys.decode(token, &header, &validation).await
    }

    /// `svid` is the first of `chain`, and is of this issuer's trust domain.
    pub(super) async fn verify_chain(
        &self,
        svid: &Svid<'_>,
        chain: &[CertificateDer<'_>],
    ) -> Result<Actor, Refusal> {
        self.keys.check_chain(chain).await?;
        let mut claims = Claims::new();
        claims.insert("iss".into(), self.url.as_str().into());
        claims.insert("sub".into(), svid.id.to_string().into());
        let named = match self.substrate() {
            Some(substrate) => substrate.names(svid, &mut claims).await?,
            None => spiffe::names(&self.settings, &svid.id),
        };
        self.check_required(&claims)?;
        Ok(Actor::new(self.principal(named, svid.expires, claims)?, None))
    }

    /// Asks the platform, if there is one, whether the actor still runs.
    pub(super) async fn confirm(&self, actor: &Actor) -> Result<(), Refusal> {
        let now = match &self.platform {
            Platform::Kubernetes(cluster) => cluster.owner(&actor.claims).await?,
            Platform::Substrate(substrate) => return substrate.confirm(&actor.claims).await,
            _ => return Ok(()),
        };
        match actor.id.split_once(':') {
            Some((_, id)) if id == now => Ok(()),
            _ => Err(unidentified("The pod has changed owner since it connected.")),
        }
    }

    fn check_required(&self, claims: &Claims) -> Result<(), Refusal> {
        for (claim, wanted) in &self.settings.require {
            if !actor::optional_name(claims, claim)?.is_some_and(|value| wanted.allows(&value)) {
                let reason = format!("The credential's `{claim}` is not the required one.");
                return Err(unidentified(reason));
            }
        }
        Ok(())
    }

    fn principal(
        &self,
        named: Names,
        expires: Timestamp,
        claims: Claims,
    ) -> Result<Principal, Refusal> {
        let groups = named.groups.into_iter().map(|group| self.qualify(group));
        let everyone = format!("{}:*", self.prefix);
        Ok(Principal {
            id: format!("{}:{}", self.prefix, named.actor),
            agent: self.qualify(named.agent)?,
            groups: groups.chain([Ok(everyone)]).collect::<Result<_, _>>()?,
            person: named.person,
            parent: actor::optional_name(&claims, actor::PARENT)?
                .map(|id| format!("{}:{id}", self.prefix)),
            claims,
            expires,
        })
    }

    /// Keeps an agent or a group of this issuer from passing for another issuer's.
    fn qualify(&self, name: String) -> Result<String, Refusal> {
        if !self.settings.is_bare() {
            return Ok(format!("{}:{name}", self.prefix));
        }
        match name.split_once(':') {
            Some((start, _)) if self.taken.iter().any(|prefix| prefix == start) => {
                Err(unidentified("The credential names an agent or a group of another issuer."))
            }
            _ => Ok(name),
        }
    }
}
