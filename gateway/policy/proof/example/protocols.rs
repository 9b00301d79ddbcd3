//! The parts of an example that git, GraphQL, AWS and Kubernetes each spell in their own way.

use std::collections::BTreeSet;

use serde_json::Value;

use super::{Builder, Style, filled};
use crate::model::call::{Api, aws, kubernetes};
use crate::policy::proof::atoms::{Fact, Slot};
use crate::policy::rule::Source;

impl Builder<'_> {
    pub(super) fn add_git(&mut self) {
        let is_present = |slot| self.facts.contains(&Fact::Present(slot));
        let refs = (0..8).filter(|reading| {
            is_present(Slot { reading: *reading, ..Slot::named(Source::Git, "ref") })
        });
        let refs = Vec::from_iter(refs.map(|reading| {
            let name = self.text(Source::Git, "ref", reading).unwrap_or("refs/heads/x".into());
            let deletes = self.value(Source::Git, "deletion", reading) == Some(&Value::Bool(true));
            format!("{}{name}", if deletes { ":" } else { "" })
        }));
        let service = match is_present(Slot::named(Source::Git, "operation")) {
            true => "git-receive-pack",
            false => "git-upload-pack",
        };
        let is_listing = is_present(Slot::root(Source::Git));
        if self.path.ends_with("/git-receive-pack") && self.target.action == "POST" {
            let named =
                self.set(Source::Git, "refs").into_iter().filter(|it| it.starts_with("refs/"));
            // A push that names a ref twice is refused.
            let mut seen = BTreeSet::new();
            let is_new = |name: &String| seen.insert(name.trim_start_matches(':').to_owned());
            let all = Vec::from_iter(refs.into_iter().chain(named).filter(is_new));
            self.case.push_options = filled(self.set(Source::Git, "options"))
                .map(|all| all.into_iter().map(|it| filled(it).unwrap_or("x".into())).collect());
            self.case.push.get_or_insert(all);
        } else if is_listing {
            *self.place(&Slot::named(Source::Query, "service")) = service.into();
        }
    }

    /// The repository that rules read comes from the path.
    pub(super) fn add_repository(&mut self) {
        let is_known =
            self.facts.contains(&Fact::Present(Slot::named(Source::Github, "repository")));
        let of_github = self.text(Source::Github, "repository", 0).filter(|_| is_known);
        let name = self.text(Source::Git, "repository", 0).or(of_github.clone());
        let name = name.unwrap_or("x/y".into()).to_lowercase();
        self.case.repositories = of_github.map(|name| [name.to_lowercase()].into());
        let endings =
            ["/git-receive-pack", "/git-upload-pack", "/git-upload-archive", "/info/refs"];
        let ending = endings.into_iter().find(|ending| self.path.ends_with(ending));
        let below = self
            .path
            .strip_prefix("/repos/")
            .filter(|_| is_known)
            .map(|it| it.splitn(3, '/').nth(2));
        match (self.style, ending, below) {
            (Style::Consistent, Some(ending), _) => self.path = format!("/{name}.git{ending}"),
            (Style::Consistent, _, Some(rest)) => {
                self.path =
                    format!("/repos/{name}{}", rest.map(|it| format!("/{it}")).unwrap_or_default());
            }
            _ => {}
        }
    }

    pub(super) fn add_graphql(&mut self) {
        let is_endpoint = self.path.split('/').any(|segment| segment == "graphql");
        let is_forced = self.facts.contains(&Fact::Present(Slot::root(Source::Graphql)));
        let is_read = ["GET", "HEAD"].contains(&&*self.target.action);
        if !is_forced && (!is_endpoint || is_read) {
            return;
        }
        if !is_endpoint {
            *self.place(&Slot::named(Source::Headers, "content-type")) =
                "application/graphql+json".into();
        }
        let mut operations = Vec::new();
        for reading in 0..8 {
            let [operation, field] =
                ["operation", "field"].map(|it| self.text(Source::Graphql, it, reading));
            if reading == 0 || operation.is_some() || field.is_some() {
                let listed =
                    self.set(Source::Graphql, "fields").into_iter().filter(|it| !it.is_empty());
                let fields = Vec::from_iter(field.into_iter().chain(listed));
                let fields = filled(fields.join(" ")).unwrap_or("x".into());
                operations.push(format!(
                    "{} o{reading} {{ {fields} }}",
                    operation.unwrap_or("query".into())
                ));
            }
        }
        let keeps_own = self.style == Style::Raw;
        let document =
            self.place(&Slot::named(if is_read { Source::Query } else { Source::Args }, "query"));
        if document.is_null() || !keeps_own {
            *document = operations.join(" ").into();
        }
    }

    pub(super) fn add_api(&mut self) {
        let is_present = |slot| self.facts.contains(&Fact::Present(slot));
        let text = |source, name| self.text(source, name, 0).unwrap_or_default();
        let optional = |name, reading| {
            let slot = Slot { reading, ..Slot::named(Source::Aws, name) };
            is_present(slot).then(|| self.text(Source::Aws, name, reading).unwrap_or("x".into()))
        };
        let api = if self.target.api == Some(Source::Aws) {
            let [service, operation, region] =
                aws::Request::MEMBERS.map(|name| text(Source::Aws, name));
            let [bucket, key, source_bucket, source_key] =
                ["bucket", "key", "source_bucket", "source_key"].map(|name| optional(name, 0));
            let accounts = (0..8).filter_map(|reading| optional("account", reading)).collect();
            Api::Aws(aws::Request {
                service,
                operation,
                region,
                bucket,
                key,
                source_bucket,
                source_key,
                accounts,
                ..Default::default()
            })
        } else if self.target.api == Some(Source::Kubernetes) {
            let [cluster, verb, group, resource, subresource, namespace, name] =
                kubernetes::Request::MEMBERS.map(|name| text(Source::Kubernetes, name));
            Api::Kubernetes(kubernetes::Request {
                cluster,
                verb,
                group,
                resource,
                subresource,
                namespace,
                name,
            })
        } else {
            return;
        };
        self.case.set_api(api);
    }
}
