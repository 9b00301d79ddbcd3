//! `tollhouse tools manifest`.

use miette::{Result, bail};

use super::draft::Draft;
use crate::app::Config;
use crate::base::text;
use crate::cli::output::{self, print};
use crate::pipeline::Operator;
use crate::sandbox::{Need, draft_manifest};
use crate::upstream::mcp::Survey;

pub async fn run(operator: &Operator, mut config: Config, name: &str) -> Result<()> {
    let has_url = config.mcp.get(name).is_some_and(|entry| entry.get_ref().url.is_some());
    if has_url {
        bail!("{name} is a remote server, which runs in no sandbox of the gateway's");
    }
    config.mcp.get_mut(name).into_iter().for_each(|entry| entry.get_mut().confine_for_trial());
    let server = config.server(name).await?;
    let trial = Survey::take(operator, &server).await;
    let Some(entry) = config.mcp.get(name).map(|entry| entry.get_ref()) else { return Ok(()) };
    let grants = entry.grants().cloned().unwrap_or_default();

    // A value from the gateway's environment may be a secret, so only what the config spells counts.
    let spelt =
        entry.env.values().filter_map(|it| it.get_ref().expand_with(|it| Err(it.into())).ok());
    let settings =
        Vec::from_iter(spelt.map(|it| secrecy::ExposeSecret::expose_secret(&it).to_owned()));
    let mut draft =
        Draft::of(entry.command().unwrap_or_default(), &settings, &entry.folder(&config.file));
    draft.needs.extend(server.attempts().into_iter().map(|need| (need, "it tried to use it")));
    // What it has been granted stays.
    draft.needs.retain(|need, _| !grants.covers(need, &config.file));
    let read = grants.read.iter().map(|it| Need::Read(it.resolve(&config.file)));
    let write = grants.write.iter().map(|it| Need::Write(it.resolve(&config.file)));
    let hosts = grants.hosts.iter().map(|it| Need::Host(it.to_string()));
    draft.needs.extend(read.chain(write).chain(hosts).map(|need| (need, "it is granted already")));

    match trial {
        Ok(survey) => print(format_args!(
            "With no network, and only its present grants, {name} listed {} tools.",
            survey.tools.len()
        )),
        Err(error) => print(format_args!("With no network, and only its present grants: {error}")),
    }
    if !draft.needs.is_empty() {
        print("");
        output::table(
            ["GRANT", "WHY"],
            draft.needs.iter().map(|(need, why)| [need.to_string(), (*why).into()]),
        );
    }
    let unset =
        draft.secrets.iter().filter(|it| !entry.env.contains_key(*it) && !grants.env.contains(it));
    let unset = Vec::from_iter(unset.map(String::as_str)).join(", ");
    if !unset.is_empty() {
        print(format_args!("\nIts code also reads {unset}, which it is not given."));
    }
    let reads_variables =
        !entry.env.is_empty() || !grants.env.is_empty() || !draft.secrets.is_empty();
    let manifest = draft_manifest(name, draft.needs.keys(), reads_variables, draft.runs_programs);
    let mut table = draft.settings();
    table.insert("manifest".into(), format!("{name}.manifest.json").into());
    for (key, names) in [("env", &grants.env), ("keys", &grants.keys)] {
        table.extend((!names.is_empty()).then(|| (key.into(), names.clone().into())));
    }
    print(format_args!(
        "\nThis is a guess, from the server's own word. Review it, and save it as {name}.manifest.json:\n\n{manifest}"
    ));
    print(format_args!(
        "In the config, in place of its `sandbox`:\n\n[mcp.{name}.sandbox]\n{}",
        text::block(&table.to_string())
    ));
    Ok(())
}
