//! `tollhouse audit verify`.

use std::path::Path;
use std::process::ExitCode;

use miette::Result;

use super::{Site, exit, progress};
use crate::audit::{self, Reader};
use crate::cli::output::print;
use crate::text;

#[derive(clap::Args)]
pub struct Args {}

pub async fn run(config: &Path, _args: Args) -> Result<ExitCode> {
    let site = Site::open(config).await?;
    let mut reader = Reader::still(&site.state).await?;
    let report = audit::verify(&mut reader, Vec::new(), &progress()).await?;
    for damage in &report.damage {
        print(format_args!("DAMAGED  {}", text::line(damage)));
    }
    if report.findings == 0 {
        print(format_args!("Verified {} records in {} logs.", report.records, report.logs));
    }
    Ok(exit(report.findings == 0))
}
