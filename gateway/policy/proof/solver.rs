//! Asks cvc5 whether a formula can hold, by writing it as one Cedar policy for Cedar's own compiler.

use std::collections::BTreeMap;
use std::error::Error;
use std::path::PathBuf;
use std::time::Duration;

use cedar_policy::{Context, EvalResult, Policy, RequestEnv, Schema};
use cedar_policy_symcc::solver::LocalSolver;
use cedar_policy_symcc::{CedarSymCompiler, CompiledPolicy, CompiledSchema};
use foldhash::HashSet;
use miette::{IntoDiagnostic, Result, miette};
use tokio::process::Command;
use tokio::runtime::Runtime;

use super::atoms::{Atom, Atoms, Variable};
use super::formula::{FALSE, Formula, Node, TRUE};
use crate::policy::rule::schema::cedar_type;

/// For one question.
const TIME_LIMIT: Duration = Duration::from_secs(10);

pub const HOW_TO_INSTALL: &str = "Install it with `apt install cvc5`, or from https://cvc5.github.io, \
    and put it on the PATH or name it in CVC5.";

pub struct Solver {
    program: PathBuf,
    running: Option<CedarSymCompiler<LocalSolver>>,
    runtime: Runtime,
}

/// A call for which a formula holds.
#[derive(Clone, Default)]
pub struct Model {
    pub true_atoms: HashSet<Formula>,
    pub values: Vec<(Variable, EvalResult)>,
}

/// A formula as Cedar. Each node is a boolean in the context, so that shared ones stand once.
#[derive(Default)]
struct Question {
    types: BTreeMap<String, String>,
    clauses: Vec<String>,
    atoms: Vec<Formula>,
    variables: Vec<usize>,
}

pub fn program() -> Option<PathBuf> {
    which::which(std::env::var_os("CVC5").unwrap_or("cvc5".into())).ok()
}

fn name(formula: Formula) -> String {
    format!("n{}", formula.positive().number())
}

fn literal(formula: &Formula) -> String {
    format!("{}context.{}", if formula.is_negated() { "!" } else { "" }, name(*formula))
}

/// As a shallow tree, since Cedar recurses once for each level.
fn conjunction(parts: &[String]) -> String {
    match parts {
        [] => "true".into(),
        [one] => one.clone(),
        _ => {
            let (left, right) = parts.split_at(parts.len() / 2);
            format!("({} && {})", conjunction(left), conjunction(right))
        }
    }
}

impl Question {
    fn new(atoms: &Atoms, formula: Formula) -> Self {
        let mut question = Self { clauses: vec![literal(&formula)], ..Self::default() };
        for (at, node) in atoms.formulas.below([formula]) {
            question.types.insert(name(at), "Bool".into());
            match node {
                Node::All(parts) => {
                    let all = conjunction(&Vec::from_iter(parts.iter().map(literal)));
                    question.clauses.push(format!("({} == {all})", literal(&at)));
                }
                Node::Atom(atom) => question.add_atom(atoms, at, &atom),
                Node::Path(_) => {}
            }
        }
        question
    }

    fn add_atom(&mut self, atoms: &Atoms, at: Formula, atom: &Atom) {
        self.atoms.push(at);
        let Atom::Test { cedar, variables, overflow } = atom else { return };
        for number in variables {
            let ty = atoms.variable(*number).map(|it| cedar_type(&it.ty())).unwrap_or_default();
            if self.types.insert(format!("v{number}"), ty).is_none() {
                self.variables.push(*number);
            }
        }
        // An error would make the whole policy miss the call.
        let unless = overflow.as_ref().map_or("false".into(), literal);
        self.types.extend(overflow.map(|fact| (name(fact), "Bool".into())));
        self.clauses.push(format!("({unless} || {} == ({cedar}))", literal(&at)));
    }

    fn compile(&self) -> Result<CompiledPolicy, Box<dyn Error>> {
        let members = Vec::from_iter(self.types.iter().map(|(name, ty)| format!("{name}: {ty}")));
        let schema = format!(
            "entity E; action a appliesTo {{ principal: E, resource: E, context: {{ {} }} }};",
            members.join(", ")
        );
        let schema = CompiledSchema::new(&Schema::from_cedarschema_str(&schema)?.0)?;
        let text = format!(
            "permit (principal, action, resource) when {{ {} }};",
            conjunction(&self.clauses)
        );
        let request = RequestEnv::new("E".parse()?, r#"Action::"a""#.parse()?, "E".parse()?);
        Ok(CompiledPolicy::compile(&Policy::parse(None, text)?, &request, &schema)?)
    }

    fn model(&self, atoms: &Atoms, context: &Context) -> Model {
        let is_true = |at: &Formula| context.get(&name(*at)) == Some(EvalResult::Bool(true));
        let value =
            |number: &usize| Some((atoms.variable(*number)?, context.get(&format!("v{number}"))?));
        Model {
            true_atoms: self.atoms.iter().copied().filter(is_true).collect(),
            values: self.variables.iter().filter_map(value).collect(),
        }
    }
}

impl Solver {
    /// Make and use it on a thread that runs no async tasks.
    pub fn new() -> Result<Self> {
        let missing =
            || miette!(help = HOW_TO_INSTALL, "proofs need the solver cvc5, which was not found");
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        Ok(Self {
            program: program().ok_or_else(missing)?,
            running: None,
            runtime: runtime.into_diagnostic()?,
        })
    }

    /// `None` if it never holds. The formula has no path pattern.
    pub fn solve(&mut self, atoms: &Atoms, formula: Formula) -> Result<Option<Model>, String> {
        if formula == TRUE || formula == FALSE {
            return Ok((formula == TRUE).then(Model::default));
        }
        let question = Question::new(atoms, formula);
        match self.ask(&question) {
            Ok(context) => Ok(context.map(|context| question.model(atoms, &context))),
            Err(error) => Err(format!("the solver gave no answer: {error}")),
        }
    }

    fn ask(&mut self, question: &Question) -> Result<Option<Context>, Box<dyn Error>> {
        let policy = question.compile()?;
        let _entered = self.runtime.enter();
        // After an error it is dropped, so that no answer is taken for a later question's.
        let mut solver = match self.running.take() {
            Some(solver) => solver,
            None => {
                let mut command = Command::new(&self.program);
                let limit = format!("--tlimit-per={}", TIME_LIMIT.as_millis());
                // Debian's cvc5 takes some patterns only with `--strings-exp`.
                command
                    .args(["--lang", "smt", "--strings-exp", &limit])
                    .env_clear()
                    .kill_on_drop(true);
                command.envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
                CedarSymCompiler::new(LocalSolver::from_command(&mut command)?)?
            }
        };
        let asked = solver.check_never_matches_with_counterexample_opt(&policy);
        let example = self.runtime.block_on(tokio::time::timeout(TIME_LIMIT * 2, asked))??;
        self.running = Some(solver);
        Ok(example.map(|env| env.request.context().cloned().unwrap_or_else(Context::empty)))
    }
}
