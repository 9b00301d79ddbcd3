//! `tollhouse trust`.

use std::path::Path;

use miette::{IntoDiagnostic, Result, WrapErr};

use super::output::print;
use crate::base::text;
use crate::workspace::trust;

pub fn run(config: &Path) -> Result<()> {
    let path = std::path::absolute(config).into_diagnostic()?;
    let read = std::fs::read_to_string(&path).into_diagnostic();
    let content = read.wrap_err_with(|| format!("cannot read {}", path.display()))?;
    trust::grant(&path, &content).into_diagnostic().wrap_err("cannot note that")?;
    print(text::line(&format!("{} is trusted as it now stands.", path.display())));
    Ok(())
}
