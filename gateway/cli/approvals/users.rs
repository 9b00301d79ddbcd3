//! `tollhouse users`, on the gateway's host.

use std::collections::BTreeSet;
use std::fmt::Display;

use miette::Result;

use crate::accounts::{Change, People};
use crate::app::Config;
use crate::approval::Voter;
use crate::cli::output::{self, OutputFormat, print};
use crate::console::welcome_url;
use crate::model::{Person, Role};

#[derive(clap::Subcommand)]
pub enum Users {
    /// List the accounts
    List {
        /// Print one JSON object a line
        #[arg(long)]
        json: bool,
    },
    /// Make an account, and print the one-time link that sets its password
    ///
    /// With no --role it is an approver. An approver with no --group is in `approvers`.
    Add(Account),
    /// Replace an account's roles, groups or aliases
    Set(Account),
    /// Print a one-time link that sets a new password
    Link { name: String },
    /// Print a personal API token for an account
    Token {
        name: String,
        /// What the token is for
        #[arg(long, default_value = "terminal")]
        label: String,
    },
    /// Lock an account, and end its sessions and tokens
    Disable { name: String },
    /// Unlock an account
    Enable { name: String },
}

#[derive(clap::Args)]
pub struct Account {
    name: String,
    /// A role (repeatable)
    #[arg(long = "role", value_name = "ROLE", value_delimiter = ',', ignore_case = true)]
    roles: Option<Vec<Role>>,
    /// A group, as @approval names it (repeatable; "" for none)
    #[arg(long = "group", value_name = "NAME")]
    groups: Option<Vec<String>>,
    /// Another name by which agents' tokens call this person (repeatable; "" for none; '"Doe, Jane"' with a comma)
    #[arg(long = "alias", value_name = "NAME")]
    aliases: Option<Vec<String>>,
}

impl Account {
    fn change(&self) -> Change {
        let names = |names: &Vec<String>| Change::names(&names.join(","));
        Change {
            roles: self.roles.clone().map(BTreeSet::from_iter),
            groups: self.groups.as_ref().map(names),
            aliases: self.aliases.as_ref().map(names),
            ..Change::default()
        }
    }
}

pub async fn run(config: &Config, people: &People, command: Users) -> Result<()> {
    let Voter { name: by, groups: usual_groups, .. } = Voter::host();
    let url = |link: String| welcome_url(&config.console.url(config.listen.console), &link);
    let lock = |disabled| Change { disabled: Some(disabled), ..Change::default() };
    match command {
        Users::List { json } => list(&people.all().await?, OutputFormat::from_flag(json))?,
        Users::Add(account) => {
            let mut change = account.change();
            if change.roles.get_or_insert([Role::Approver].into()).contains(&Role::Approver) {
                change.groups.get_or_insert(usual_groups.into_iter().collect());
            }
            print(url(people.add(&account.name, change, &by).await?));
        }
        Users::Set(account) => {
            table(&[people.change(&account.name, account.change(), &by).await?])
        }
        Users::Link { name } => print(url(people.new_link(&name, &by).await?)),
        Users::Token { name, label } => print(people.new_token(&name, &label, &by).await?),
        Users::Disable { name } => table(&[people.change(&name, lock(true), &by).await?]),
        Users::Enable { name } => table(&[people.change(&name, lock(false), &by).await?]),
    }
    Ok(())
}

pub fn list(people: &[Person], format: OutputFormat) -> Result<()> {
    if format == OutputFormat::Json {
        return people.iter().try_for_each(output::json);
    }
    table(people);
    Ok(())
}

fn table(people: &[Person]) {
    fn joined(items: &BTreeSet<impl Display>) -> String {
        items.iter().map(ToString::to_string).collect::<Vec<_>>().join(",")
    }
    let rows = people.iter().map(|person| {
        [
            person.name.clone(),
            joined(&person.roles),
            joined(&person.groups),
            person.sign_in_method().into(),
        ]
    });
    output::table(["NAME", "ROLES", "GROUPS", "SIGN-IN"], rows);
}
