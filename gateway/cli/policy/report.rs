//! Prints what a comparison of two sets of rules found.

use std::process::ExitCode;

use miette::Result;
use serde_json::json;

use crate::base::text;
use crate::cli::output::{json, print};
use crate::policy::proof::{Comparison, Direction};

#[derive(clap::Args)]
pub struct Format {
    /// Print Markdown, for a pull request
    #[arg(long)]
    markdown: bool,
    /// Print one object for each difference, and one for each doubt
    #[arg(long, conflicts_with = "markdown")]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Answer {
    Within,
    Wider,
    CannotTell,
}

/// Status 1 means "wider", so an error has that of "cannot tell".
pub fn exit_code(answer: Result<Answer>) -> ExitCode {
    match answer.inspect_err(|error| eprintln!("{error:?}")) {
        Ok(Answer::Within) => ExitCode::SUCCESS,
        Ok(Answer::Wider) => ExitCode::FAILURE,
        Ok(Answer::CannotTell) | Err(_) => ExitCode::from(2),
    }
}

impl Answer {
    pub fn of(comparison: &Comparison) -> Self {
        match (comparison.differences.is_empty(), comparison.doubts.is_empty()) {
            (false, _) => Self::Wider,
            (true, false) => Self::CannotTell,
            (true, true) => Self::Within,
        }
    }
}

/// Longer than any run of backticks in the text, so that none of it is read as Markdown.
fn fence(text: &str, least: usize) -> String {
    let longest = text.split(|c| c != '`').map(str::len).max().unwrap_or(0);
    "`".repeat(least.max(longest + 1))
}

fn code(text: &str) -> String {
    let text = text::line(text);
    format!("{0} {text} {0}", fence(&text, 1))
}

impl Format {
    /// A line of our own words.
    pub fn say(&self, line: &str) {
        if !self.json {
            print(line);
        }
    }

    /// A line with names from the rules in it.
    pub fn note(&self, line: &str) {
        self.say(&if self.markdown {
            format!("- {}", code(line))
        } else {
            text::line(line).into()
        });
    }

    pub fn show(&self, comparison: &Comparison, direction: Direction) -> Result<()> {
        if self.json {
            return show_json(comparison, direction);
        }
        let mut differences = Vec::from_iter(&comparison.differences);
        differences.sort_by_key(|difference| &difference.widening);
        for difference in differences {
            let case = text::block(&difference.case(direction)).into_owned();
            if self.markdown {
                let [before, after] = difference.verdicts(direction).map(|it| code(&it));
                let (title, subject) = (difference.widening.title(direction), difference.subject());
                let title = if difference.widening.names_a_rule() { code(&title) } else { title };
                let earlier =
                    if direction == Direction::BeyondCeiling { "In the ceiling" } else { "Before" };
                let fence = fence(&case, 3);
                print(format_args!(
                    "### {title}: {}\n\n{earlier}: {before}. Now: {after}.\n",
                    code(&subject)
                ));
                print(format_args!("{fence}toml\n{case}\n{fence}\n"));
            } else {
                print(text::line(&difference.describe(direction)));
                case.lines().for_each(|line| print(format_args!("    {line}")));
                print("");
            }
        }
        for (action, resource) in &comparison.unlisted {
            self.note(&format!("{action} on {resource} has more differences than these."));
        }
        for doubt in &comparison.doubts {
            self.note(&format!("Cannot tell. {}", doubt.describe(direction)));
        }
        if !comparison.unlisted.is_empty() || !comparison.doubts.is_empty() {
            print("");
        }
        Ok(())
    }
}

fn show_json(comparison: &Comparison, direction: Direction) -> Result<()> {
    let is_wider = direction != Direction::OldIsWider;
    for difference in &comparison.differences {
        let [before, after] = difference.verdicts(direction);
        json(&json!({
            "id": difference.subject(), "wider": is_wider, "change": difference.widening.title(direction),
            "before": before, "after": after, "case": difference.case(direction),
        }))?;
    }
    comparison.doubts.iter().try_for_each(|doubt| {
        json(&json!({ "id": doubt.subject(), "wider": is_wider, "doubt": doubt.describe(direction) }))
    })
}
