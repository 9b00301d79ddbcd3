//! `tollhouse init --from`: moves the servers in MCP clients' files behind the gateway.

mod clients;
mod packages;
mod remote;
mod section;
#[cfg(test)]
mod tests;
mod values;

use std::collections::BTreeSet;
use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use miette::{IntoDiagnostic, Result, WrapErr, bail};
use serde::Deserialize;
use serde_json::Value;

use crate::base::text;
pub use clients::ClientFile;
use clients::Entry;
pub use remote::Endpoint;
use section::Section;
use values::Values;

/// Beside the config: each server's manifest, and its package if that was installed.
const SERVERS: &str = "servers";

/// Whether a person is asked about each thing.
#[derive(Clone, Copy)]
pub struct Questions(bool);

#[derive(Default)]
pub struct Imported {
    /// Sections to append to `tollhouse.toml`. They hold no credential.
    pub toml: String,
    /// Manifests, by their place from the config's folder.
    pub manifests: Vec<(PathBuf, String)>,
    /// Rules, by their place in the policies folder.
    pub rules: Vec<(PathBuf, String)>,
    /// The new sections' names.
    pub servers: Vec<String>,
    /// What the operator must know or do, as sentences.
    pub notes: Vec<String>,
    pub clients: Vec<ClientChange>,
    endpoints: Vec<Endpoint>,
}

/// What a person must change in a client's file. The rest of it may hold secrets, and is not shown.
pub struct ClientChange {
    pub path: PathBuf,
    pub moved: Vec<String>,
    /// The entry for `tollhouse stdio`, in the file's own format.
    pub entry: String,
}

impl Questions {
    /// A file that a script names is taken as it is. One that was only found never is.
    pub fn new(is_named: bool, yes: bool) -> Self {
        Self(!yes && (!is_named || std::io::stdin().is_terminal()))
    }

    /// No answer means no.
    fn ask(self, question: &str) -> bool {
        if !self.0 {
            return true;
        }
        eprint!("{} [y/N] ", text::line(question));
        let mut answer = String::new();
        if !matches!(std::io::stdin().read_line(&mut answer), Ok(1..))
            || !std::io::stdin().is_terminal()
        {
            eprintln!();
        }
        ["y", "yes"].contains(&&*answer.trim().to_ascii_lowercase())
    }
}

/// The named file, or with none every one that has servers.
pub fn read(named: Option<&Path>) -> Result<Vec<ClientFile>> {
    let here = std::env::current_dir().into_diagnostic()?;
    let read = |path: &Path| {
        let text = std::fs::read_to_string(path).into_diagnostic();
        let file = text.and_then(|text| {
            ClientFile::parse(&std::path::absolute(path).into_diagnostic()?, &text, &here)
        });
        file.wrap_err_with(|| format!("cannot import {}", path.display()))
    };
    let files = match named {
        Some(path) => Vec::from_iter(read(path)?),
        None => {
            let warn = |error| eprintln!("{}", text::line(&format!("{error:#}")));
            clients::find(&here).iter().filter_map(|path| read(path).map_err(warn).ok()?).collect()
        }
    };
    match named {
        Some(path) if files.is_empty() => {
            bail!(
                "{} has no servers under `mcpServers`, `servers`, `mcp_servers` or `mcp`",
                path.display()
            )
        }
        None if files.is_empty() => bail!(
            help = "Name the file: --from FILE.",
            "no client's file here or in the home folder has servers"
        ),
        _ => Ok(files),
    }
}

/// `text` with `filler` for each character that a name cannot hold.
fn spelt(text: &str, filler: char) -> String {
    text.chars().map(|c| if c.is_ascii_alphanumeric() || c == '_' { c } else { filler }).collect()
}

/// The name in the config for what a client calls `title`.
pub fn name_of(title: &str) -> String {
    Some(spelt(title, '-').chars().take(60).collect())
        .filter(|it: &String| !it.is_empty())
        .unwrap_or("server".into())
}

/// `folder` is the config's, `taken` the names in it and `endpoints` its remote servers.
/// `bridge` is what clients are to run.
pub fn import(
    files: &[ClientFile],
    folder: &Path,
    taken: &BTreeSet<String>,
    endpoints: Vec<Endpoint>,
    bridge: &[String],
    questions: Questions,
) -> Result<Imported> {
    let mut imported = Imported { endpoints, ..Imported::default() };
    // Several clients often have the same server.
    let mut moved: Vec<(String, Value)> = Vec::new();
    for file in files {
        if questions.0 {
            eprintln!("\nIn {}:", text::line(&file.path.display().to_string()));
        }
        let mut titles = Vec::new();
        for server in file.servers() {
            let (title, entry) = &server;
            // One client wants the transport named, and another does not.
            let mut same = entry.clone();
            same.as_object_mut().map(|it| it.remove("type"));
            let same = (title.clone(), same);
            let outcome = match taken.contains(&name_of(title)) {
                _ if moved.contains(&same) => Ok(()),
                true => {
                    imported
                        .notes
                        .push(format!("{title} is skipped: the config has a server of that name."));
                    continue;
                }
                false => imported.add(file, folder, taken, questions, title, entry),
            };
            match outcome {
                Ok(()) => titles.push(moved.push_mut(same).0.clone()),
                Err(why) => imported
                    .notes
                    .push(format!("{title} is left as it was, and is not governed: {why}.")),
            }
        }
        if !titles.is_empty() {
            imported.clients.push(ClientChange {
                path: file.path.clone(),
                moved: titles,
                entry: file.entry_for(bridge)?,
            });
        }
    }
    Ok(imported)
}

impl Imported {
    fn add(
        &mut self,
        file: &ClientFile,
        folder: &Path,
        taken: &BTreeSet<String>,
        questions: Questions,
        title: &str,
        entry: &Value,
    ) -> Result<(), String> {
        // Its error could quote a secret.
        let entry = Entry::deserialize(entry)
            .map_err(|_| "one of its keys has a value of the wrong kind")?;
        let base = name_of(title);
        let mut candidates =
            [base.clone()].into_iter().chain((2..).map(|number| format!("{base}-{number}")));
        let name = candidates
            .find(|name| !self.servers.contains(name) && !taken.contains(name))
            .unwrap_or_default();
        let values = Values { server: &name, notes: Vec::new(), keys: BTreeSet::new() };
        let mut section = Section {
            file,
            folder,
            questions,
            values,
            manifest: None,
            hosts: Vec::new(),
            endpoints: &mut self.endpoints,
        };
        self.toml += &format!("\n{}", section.write(&entry)?);
        self.notes.append(&mut section.values.notes);
        self.manifests.extend(
            section.manifest.map(|it| (Path::new(SERVERS).join(&name).join("manifest.json"), it)),
        );
        if !section.hosts.is_empty() {
            self.rules.push((
                Path::new(SERVERS).join(format!("{name}.cedar")),
                permits(&name, &section.hosts),
            ));
        }
        self.servers.push(name);
        Ok(())
    }
}

/// A confined server's requests need a permit as well as a grant.
fn permits(server: &str, hosts: &[String]) -> String {
    let hosts = BTreeSet::from_iter(hosts.iter().map(|it| {
        it.rsplit_once(':').filter(|_| !it.ends_with(']')).map_or(&**it, |(host, _)| host)
    }));
    let permit = |host: &str| {
        format!(
            "\n@id(\"{server}-calls-{host}\")\npermit (principal, action, resource == Host::{host:?})\n\
             when {{ principal.claims has via_server && principal.claims.via_server == {server:?} }};\n"
        )
    };
    let heading = format!(
        "// The requests that the MCP server {server} makes itself. Other rules may still hold them.\n"
    );
    heading + &hosts.into_iter().map(permit).collect::<String>()
}
